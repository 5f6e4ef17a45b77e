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

_LEAST_INPUTS = 8  # fewer do not repay starting the workers
_MOST_GPU_WORKERS = 8
_MOST_CPU_WORKERS = 4
_CORES_PER_CPU_WORKER = 4  # the model wants the cores too: with two cores, one worker made runs a tenth slower
_INPUTS_AHEAD = 16  # over all workers
_PARENT_CHECK_SECONDS = 0.2


def default_workers(device: torch.device, n_inputs: int | None) -> int:
    # A process that cannot fork gets none: spawning would run the user's script again, and needs all to pickle.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if not can_fork or (n_inputs is not None and n_inputs < _LEAST_INPUTS):
        return 0
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type == "cuda":
        return min(_MOST_GPU_WORKERS, max(1, cores - 1))
    return min(_MOST_CPU_WORKERS, cores // _CORES_PER_CPU_WORKER)


class _Preparer(Dataset[bytes | None]):
    """Prepares a pickled ticket, and gives the result pickled, or None if that failed.

    Both travel as bytes, since each tensor would take a shared-memory file, and containers allow few of those.
    """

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
            time.sleep(_PARENT_CHECK_SECONDS)
        os._exit(1)  # sys.exit would end only this thread

    threading.Thread(target=watch, daemon=True).start()


def _unchanged(packed: Any) -> Any:
    return packed


def prepare_ahead(
    tickets: Iterable[In], prepare: Callable[[In], Out], workers: int
) -> Generator[Out | Exception, None, None]:
    """`prepare` of each ticket, or its error, in order. An error of `tickets` itself is the last outcome."""
    # For each ticket that was sent and not yet answered: its pickle, or its outcome if it could not be pickled.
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
        if answer is None:  # the worker failed or died, so this process tries
            return _attempt(prepare, pickle.loads(sent))
        prepared: Out = pickle.loads(answer)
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
    with warnings.catch_warnings(action="ignore"):  # of more workers than cores, and of forking beside threads
        loader = DataLoader(
            _Preparer(prepare),
            batch_size=None,
            sampler=packed,
            num_workers=workers,
            collate_fn=_unchanged,
            worker_init_fn=_follow_parent,
            prefetch_factor=max(2, _INPUTS_AHEAD // workers),
            generator=torch.Generator(),  # or it would draw from the global one
            multiprocessing_context="fork" if sys.platform == "linux" else None,
        )
        return iter(loader)
