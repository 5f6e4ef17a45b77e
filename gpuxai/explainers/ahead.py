"""Preparing inputs ahead of the model, in DataLoader workers."""

import collections
import io
import multiprocessing
import os
import pickle
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

In = TypeVar("In")
Out = TypeVar("Out")


def default_workers(device: torch.device, n_inputs: int | None) -> int:
    """None where a process cannot fork: spawning would run the user's script again, and needs all to pickle."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon or (n_inputs is not None and n_inputs < 8):
        return 0
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # On the CPU the model wants the cores too: with two, a worker made runs a tenth slower.
    return min(8, max(1, cores - 1)) if device.type == "cuda" else min(4, cores // 4)


class _Preparer(Dataset[bytes | None]):
    """Both ways travel as bytes: tensors would each take a shared-memory file, of which containers allow few."""

    def __init__(self, prepare: Callable[[Any], Any]) -> None:
        self._prepare = prepare

    def __getitem__(self, packed: bytes | None) -> bytes | None:
        try:
            return None if packed is None else _pack(self._prepare(pickle.loads(packed)))
        except Exception:  # the main process tries again, and so meets the error with its own type and traceback
            return None


class _HostPickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if not isinstance(thing, Tensor):
            return NotImplemented
        # A row of a large tensor would take all of its storage along. numpy() also refuses what is on a GPU,
        # which a forked process cannot touch.
        return torch.from_numpy, (thing.detach().numpy(),)


def _pack(thing: Any) -> bytes | None:
    buffer = io.BytesIO()
    try:
        _HostPickler(buffer).dump(thing)
    except Exception:  # then the main process prepares it
        return None
    return buffer.getvalue()


def _attempt(prepare: Callable[[In], Out], ticket: In) -> Out | Exception:
    try:
        return prepare(ticket)
    except Exception as error:
        return error


def _follow_parent(worker: int) -> None:
    """A worker whose parent was killed would block for ever on a full pipe."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _unchanged(packed: Any) -> Any:
    return packed


def prepare_ahead(
    tickets: Iterable[In], prepare: Callable[[In], Out], workers: int
) -> Generator[Out | Exception, None, None]:
    """`prepare` of each ticket, or its error, in order. An error of `tickets` itself is the last outcome."""
    waiting: collections.deque[bytes | Out | Exception] = collections.deque()
    failed: list[Exception] = []

    def until_error() -> Iterator[In]:
        try:
            yield from tickets
        except Exception as error:  # held back, so that the inputs before it are still explained
            failed.append(error)

    def send() -> Iterator[bytes | None]:
        for ticket in remaining:
            # Either way the input is read now, as the caller may reuse its buffer for the next.
            packed = _pack(ticket)
            waiting.append(_attempt(prepare, ticket) if packed is None else packed)
            yield packed

    def receive(answer: bytes | None) -> Out | Exception:
        sent = waiting.popleft()
        if not isinstance(sent, bytes):
            return sent
        prepared: Out | Exception = _attempt(prepare, pickle.loads(sent)) if answer is None else pickle.loads(answer)
        return prepared

    remaining = until_error()
    if workers:
        loader = _start(prepare, send(), workers)
        try:
            yield from map(receive, loader)
        except RuntimeError as error:
            warnings.warn(f"A worker died ({error}), so inputs are now prepared without workers.", stacklevel=2)
        finally:
            del loader  # stops the workers now, even while a traceback holds this frame
    while waiting:
        yield receive(None)
    yield from (_attempt(prepare, ticket) for ticket in remaining)
    yield from failed


def _start(prepare: Callable[[Any], Any], packed: Iterable[bytes | None], workers: int) -> Iterator[bytes | None]:
    """A sampler runs in the main process and may yield anything, which lets any iterable feed the workers."""
    with warnings.catch_warnings(action="ignore"):  # it counts cores, and frowns on forking beside threads
        loader = DataLoader(
            _Preparer(prepare),
            batch_size=None,
            sampler=packed,
            num_workers=workers,
            collate_fn=_unchanged,
            worker_init_fn=_follow_parent,
            prefetch_factor=max(2, 16 // workers),
            generator=torch.Generator(),  # or it would draw from the global one
            multiprocessing_context="fork" if sys.platform == "linux" else None,
        )
        return iter(loader)
