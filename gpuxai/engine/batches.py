"""The loop that renders masks and runs the model, one batch at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpuxai.core.game import Format, Masker, Rows
from gpuxai.engine.devices import threads


@dataclass(frozen=True)
class Runner:
    """One way to call the model."""

    forward: Callable[[Any], Tensor]  # from a batch to scores [B, C]
    format: Format
    fixed_shape: bool = False  # pad every batch to full size, so that one compiled graph serves all


@dataclass(frozen=True)
class Job:
    masker: Masker
    masks: Tensor  # [M, D], M > 0
    reduce: Callable[[Tensor], Tensor]  # from scores [B, C] to what is kept of them, [B, T]
    averaged: bool = True  # over the masker's backgrounds; otherwise only the first is shown
    backgrounds: Tensor | None = None  # [M]: the one that each mask shows, in place of either


class _Task:
    """A job under way. Its rows run through the backgrounds of one mask, then those of the next."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job = job
        self._order = job.masker.order(job.masks)
        self._on_host = job.masks if self._order is None else job.masks[self._order]
        self._masks = self._on_host.to(device)
        self._repeats = job.masker.n_backgrounds if job.averaged and job.backgrounds is None else 1
        self.n_rows = len(job.masks) * self._repeats
        chosen, weights = job.backgrounds, job.masker.weights if self._repeats > 1 else None
        self._chosen = None if chosen is None else (chosen if self._order is None else chosen[self._order]).to(device)
        self._weights = None if weights is None else (weights * self._repeats).to(device)

    def _places(self, rows: slice, device: torch.device) -> Tensor:
        return torch.arange(rows.start, rows.stop, device=device).clamp_max(self.n_rows - 1)

    def rows(self, rows: slice) -> Rows:
        """Rows past the end repeat the last."""
        if rows.stop <= self.n_rows and (self._chosen is not None or self.job.masker.n_backgrounds == 1):
            return Rows(self._masks[rows], self._on_host[rows], None if self._chosen is None else self._chosen[rows])
        places, on_host = self._places(rows, self._masks.device), self._places(rows, self._on_host.device)
        return Rows(
            self._masks.index_select(0, places // self._repeats),
            self._on_host.index_select(0, on_host // self._repeats),
            places % self._repeats if self._chosen is None else self._chosen[places],
        )

    def keep(self, rows: slice, scores: Tensor) -> None:
        kept = self.job.reduce(scores)
        if rows.start == 0:  # one allocation per job: a small tensor per batch would fragment the heap
            self._sums = kept.new_zeros((len(self._masks), kept.shape[1]))
        if self._repeats == 1:
            self._sums[rows] = kept
        else:
            places = self._places(rows, kept.device)
            kept = kept if self._weights is None else kept * self._weights[places % self._repeats, None]
            self._sums.index_add_(0, places // self._repeats, kept)

    def result(self) -> Tensor:
        means = self._sums if self._repeats == 1 else self._sums / self._repeats
        return means if self._order is None else means[self._order.argsort().to(means.device)]


def out_of_memory(error: BaseException) -> bool:
    signs = ("DefaultCPUAllocator", "out of memory", "STATUS_ALLOC_FAILED", "a valid cuDNN algorithm")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


class Batcher:
    """Runs jobs end to end through full batches, and halves the batch when memory runs out."""

    def __init__(self, size: int, advance: Callable[[float], Any]) -> None:
        self.size = size
        self.model_threads: int | None = None  # to give back to the model, while the rest runs on fewer
        self._advance = advance

    def run(self, runner: Runner, jobs: Sequence[Job]) -> list[Tensor]:
        """Each job's reduced scores, `[M, T]`, on the runner's device. The loop never waits for the device."""
        tasks = [_Task(job, runner.format.device) for job in jobs]
        renderers: dict[int, Callable[[Rows], Any]] = {}
        index = start = 0  # the next task and row
        while index < len(tasks):
            spans = _spans(tasks, index, start, self.size)
            n_rows = sum(rows.stop - rows.start for _, rows in spans)
            last, end = spans[-1]
            padded = (
                [*spans[:-1], (last, slice(end.start, end.stop + self.size - n_rows))] if runner.fixed_shape else spans
            )
            try:
                renderers = {i: renderers.get(i) or jobs[i].masker.renderer(runner.format) for i, _ in spans}
                batch = jobs[index].masker.join([renderers[i](tasks[i].rows(rows)) for i, rows in padded])
                with threads(self.model_threads):
                    scores = runner.forward(batch).to(runner.format.device)
            except (RuntimeError, MemoryError) as error:
                self.halve(self.size if runner.fixed_shape else n_rows, error)
                continue
            finally:
                batch = None
            used = 0
            for i, rows in spans:
                tasks[i].keep(rows, scores[used : (used := used + rows.stop - rows.start)])
            self._advance(n_rows / jobs[index].masker.n_backgrounds)
            index, start = (last + 1, 0) if end.stop == tasks[last].n_rows else (last, end.stop)
        return [task.result() for task in tasks]

    def halve(self, rows: int, error: BaseException) -> None:
        """After a batch of `rows` raised `error`: go on with half as many if that may help, or else raise."""
        if not out_of_memory(error):
            raise error
        if rows == 1:
            raise MemoryError(
                "Out of memory with a batch of one. Use a smaller input or model, free the device, or choose another."
            ) from error
        self.size = rows // 2


def _spans(tasks: Sequence[_Task], index: int, start: int, size: int) -> list[tuple[int, slice]]:
    """The jobs and rows that make up the batch beginning at one row of one job."""
    spans = []
    while size and index < len(tasks):
        stop = min(tasks[index].n_rows, start + size)
        spans.append((index, slice(start, stop)))
        size -= stop - start
        index, start = index + 1, 0
    return spans
