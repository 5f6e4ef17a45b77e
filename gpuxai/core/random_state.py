"""Running code that draws from torch's global generator, without moving it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_lock = threading.RLock()  # or one thread would save another's seeded state, and put that back


@contextmanager
def seeded_generator() -> Iterator[None]:
    """In this block the CPU's generator starts from a fixed seed. Afterwards it is as it was."""
    with _lock, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
