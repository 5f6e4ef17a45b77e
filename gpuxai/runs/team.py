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
class Team:
    rank: int = 0
    size: int = 1
    group: Any = None

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every process's result of `work`. If any fails, all raise its error, rather than wait for it."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            own: tuple[T | None, str | None] = work(), None
        except Exception as error:
            dist.all_gather_object(outcomes, (None, str(error)), self.group)
            raise
        dist.all_gather_object(outcomes, own, self.group)
        for rank, (_, cause) in enumerate(outcomes):
            if cause is not None:
                raise RuntimeError(f"Process {rank} stopped: {cause}")
        return [result for result, _ in outcomes]


@contextmanager
def join(device: torch.device) -> Iterator[Team]:
    """The caller's process group if there is one, else torchrun's, else this process alone."""
    started = dist.is_available() and dist.is_initialized()
    if not started and not ("RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1):
        yield Team()
        return
    # The first to finish waits for the last. If one dies, torchrun ends the rest, so no timeout is needed.
    patience = datetime.timedelta(days=7)
    with torch.cuda.device(device if device.type == "cuda" else -1):  # NCCL sends objects through the current GPU
        group = dist.new_group(backend="gloo", timeout=patience) if started else None  # the caller's own would time out
        if not started:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=patience)
        try:
            yield Team(dist.get_rank(), dist.get_world_size(), group)
        finally:
            dist.destroy_process_group(group)
