"""shapiq's best estimators. They need Python 3.12, so this file runs as a program of its own.

It reads a request per line, writes the masks that it wants, reads their outputs, and writes the values.
"""

import json
import sys
import warnings
from typing import Any

_OPTIONS: dict[str, Any] = {
    "OddSHAP": {},
    "ProxySHAP": {"max_order": 1, "index": "SV"},
    "RegressionMSR": {"index": "SV"},
    "ProxySPEX": {"max_order": 1, "index": "SV", "hpo": False},  # its search takes minutes a game
    "ShaplEIG": {"refit": "decaying", "warmstart": True, "show_progress": False},
}
NAMES = tuple(_OPTIONS)


def main() -> None:
    import numpy as np
    from shapiq import approximator

    channel, sys.stdout = sys.stdout, sys.stderr  # the tree libraries print
    warnings.simplefilter("ignore")

    def game(masks: Any) -> Any:
        print(json.dumps({"masks": masks.astype(int).tolist()}), file=channel, flush=True)
        return np.array(json.loads(sys.stdin.readline()))

    while line := sys.stdin.readline():
        name, n_features, budget, seed = json.loads(line)
        result = getattr(approximator, name)(n=n_features, random_state=seed, **_OPTIONS[name]).approximate(
            budget, game
        )
        print(json.dumps({"values": result.get_n_order_values(1).tolist()}), file=channel, flush=True)


if __name__ == "__main__":
    main()
