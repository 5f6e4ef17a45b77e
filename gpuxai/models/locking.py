"""One thread at a time for a module.

An explanation changes a module for a while: its mode, its hooks, and the engine's copy of its weights. The lock covers
each layer, so two models that share a backbone take turns too, while unrelated models run side by side.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_released = threading.Condition()
_in_use: list[tuple[int, set[int]]] = []  # each thread that holds a module, with the ids of its layers


@contextmanager
def exclusive_use(module: nn.Module) -> Iterator[None]:
    """Wait until no other thread holds any of the module's layers, and hold them. A thread may nest this."""
    thread = threading.get_ident()
    layers = set(map(id, module.modules()))

    def is_free() -> bool:
        return all(holder == thread or layers.isdisjoint(held) for holder, held in _in_use)

    with _released:
        _released.wait_for(is_free)
        _in_use.append((thread, layers))
    try:
        yield
    finally:
        with _released:
            _in_use.remove((thread, layers))
            _released.notify_all()
