"""Progress bars."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Progress:
    """Call it with the amount of work just done. `bar` is tqdm's, or None to show nothing."""

    def __init__(self, bar: Any = None) -> None:
        self._bar = bar
        self._counted = 0.0 if bar is None else float(bar.n)

    def __call__(self, count: float) -> None:
        if self._bar is not None:
            self._counted = min(self._counted + count, self._bar.total or math.inf)  # probes run past the budget
            self._bar.update(round(self._counted) - self._bar.n)

    def set_total(self, total: int) -> None:
        if self._bar is not None:
            self._bar.total = total


@contextmanager
def progress_bar(show: bool | None, total: int | None, unit: str, done: int = 0) -> Iterator[Progress]:
    """None shows a bar in a terminal or notebook, once work proves long."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if show is None else show):
        yield Progress()
        return
    from tqdm.auto import tqdm

    # Results arrive in bursts, so the rate is the overall mean. A log file gets a line now and then.
    timing = {"delay": 0 if show else 1, "smoothing": 0, "miniters": 1, "mininterval": 0.1 if watched else 30}
    with tqdm(total=total, initial=done, unit=unit, leave=bool(show), **timing) as bar:  # type: ignore[call-overload]
        yield Progress(bar)
