"""The processes that share a run, under torchrun."""

import datetime
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    group: Any = None

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every process's result of `work`. If any fails, all raise its error, rather than wait for it."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size  # each process's result, and the cause if it failed
        try:
            result = work()
        except Exception as error:
            dist.all_gather_object(outcomes, (None, str(error)), self.group)
            raise
        dist.all_gather_object(outcomes, (result, None), self.group)
        for rank, (_, cause) in enumerate(outcomes):
            if cause is not None:
                raise RuntimeError(f"Process {rank} stopped: {cause}")
        return [result for result, _ in outcomes]


@contextmanager
def process_group(device: torch.device) -> Iterator[ProcessGroup]:
    """The caller's process group if there is one, else torchrun's, else this process alone."""
    caller_has_group = dist.is_available() and dist.is_initialized()
    is_under_torchrun = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if not caller_has_group and not is_under_torchrun:
        yield ProcessGroup()
        return
    # The first to finish waits for the last. If one dies, torchrun ends the rest, so no timeout is needed.
    timeout = datetime.timedelta(days=7)
    with torch.cuda.device(device if device.type == "cuda" else -1):  # NCCL sends objects through the current GPU
        group = None
        if caller_has_group:  # a group of our own, as theirs would time out
            group = dist.new_group(backend="gloo", timeout=timeout)
        else:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
        try:
            yield ProcessGroup(dist.get_rank(), dist.get_world_size(), group)
        finally:
            dist.destroy_process_group(group)
