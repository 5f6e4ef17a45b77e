"""Progress bars."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def progress_bar(show: bool | None, total: int | None, unit: str, done: int = 0) -> Iterator[Callable[[float], Any]]:
    """Yields a function that counts work done. None shows a bar in a terminal or notebook, once work proves long."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if show is None else show):
        yield lambda count: None
        return
    from tqdm.auto import tqdm

    # Results arrive in bursts, so the rate is the overall mean. A log file gets a line now and then.
    timing = {"delay": 0 if show else 1, "smoothing": 0, "miniters": 1, "mininterval": 0.1 if watched else 30}
    with tqdm(total=total, initial=done, unit=unit, leave=bool(show), **timing) as bar:  # type: ignore[call-overload]
        counted = float(done)

        def advance(count: float) -> None:
            nonlocal counted
            counted = min(counted + count, math.inf if total is None else total)  # probes run a little past the budget
            bar.update(round(counted) - bar.n)

        yield advance
