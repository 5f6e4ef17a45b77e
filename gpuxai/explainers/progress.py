"""Progress bars."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def progress_bar(show: bool | None, total: int | None, unit: str, done: int = 0) -> Iterator[Callable[[int], Any]]:
    """Yields a function that counts work done. None shows a bar in a terminal or notebook, once work proves long."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if show is None else show):
        yield lambda count: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, initial=done, unit=unit, delay=0 if show else 1, leave=bool(show), smoothing=0.05) as bar:
        # Probes run a little past the budget.
        yield lambda count: bar.update(count if total is None else min(count, total - bar.n))
