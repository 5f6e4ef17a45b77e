"""The loop that renders masks and runs the model, one batch at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpuxai.game import Format, Masker

# Input elements in a default batch. On a CPU that is 10 photos of 224 pixels, whose activations stay in the cache.
# On a GPU it is 250, which divides the usual budgets.
_BATCH_ELEMENTS = {"cpu": 10 * 3 * 224 * 224, "cuda": 250 * 3 * 224 * 224}
_MOST_ROWS = {"cpu": 2000, "cuda": 16000}


@dataclass(frozen=True)
class Runner:
    """One way to call the model."""

    forward: Callable[[Tensor], Tensor]  # from a batch to scores [B, C]
    format: Format
    fixed_shape: bool = False  # pad every batch to full size, so that one compiled graph serves all


@dataclass(frozen=True)
class Job:
    masker: Masker
    masks: Tensor  # [M, D], M > 0
    reduce: Callable[[Tensor], Tensor]  # from scores [B, C] to what is kept of them, [B, T]


def default_batch_size(shape: Sequence[int], device: torch.device) -> int:
    return min(max(1, _BATCH_ELEMENTS[device.type] // math.prod(shape)), _MOST_ROWS[device.type])


def out_of_memory(error: BaseException) -> bool:
    signs = ("DefaultCPUAllocator", "out of memory", "STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


class Batcher:
    """Runs jobs end to end through full batches, and halves the batch when memory runs out."""

    def __init__(self, size: int, advance: Callable[[int], Any]) -> None:
        self.size = size
        self._advance = advance

    def run(self, runner: Runner, jobs: Sequence[Job]) -> list[Tensor]:
        """Each job's reduced scores, `[M, T]`, on the runner's device. The loop never waits for the device."""
        device = runner.format.device
        masks = [job.masks.to(device) for job in jobs]
        renderers: dict[int, Callable[[Tensor], Tensor]] = {}
        results: list[Tensor] = []
        index = start = 0  # the next job and row
        while index < len(jobs):
            spans = _spans(masks, index, start, self.size)
            try:
                renderers = {i: renderers.get(i) or jobs[i].masker.renderer(runner.format) for i, _ in spans}
                scores = self._forward(runner, [(renderers[i], masks[i][rows]) for i, rows in spans]).to(device)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                self._halve(self.size if runner.fixed_shape else sum(r.stop - r.start for _, r in spans), error)
                continue
            used = 0
            for i, rows in spans:
                kept = jobs[i].reduce(scores[used : (used := used + rows.stop - rows.start)])
                if rows.start == 0:  # one allocation per job: a small tensor per batch would fragment the heap
                    results.append(kept.new_empty((len(masks[i]), kept.shape[1])))
                results[i][rows] = kept
            self._advance(used)
            index, start = (i + 1, 0) if rows.stop == len(masks[i]) else (i, rows.stop)
        return results

    def _forward(self, runner: Runner, parts: list[tuple[Callable[[Tensor], Tensor], Tensor]]) -> Tensor:
        missing = self.size - sum(len(masks) for _, masks in parts)
        if runner.fixed_shape and missing:
            render, masks = parts[-1]
            parts[-1] = render, torch.cat([masks, masks[-1:].expand(missing, -1)])
        rendered = [render(masks) for render, masks in parts]
        batch = rendered[0] if len(rendered) == 1 else torch.cat(rendered)
        del rendered
        return runner.forward(batch)

    def _halve(self, rows: int, error: BaseException) -> None:
        if rows == 1:
            raise MemoryError(
                "Out of memory with a batch of one. Use a smaller input or model, free the device, or choose another."
            ) from error
        self.size = rows // 2


def _spans(masks: Sequence[Tensor], index: int, start: int, size: int) -> list[tuple[int, slice]]:
    """The jobs and rows that make up the batch beginning at one row of one job."""
    spans = []
    while size and index < len(masks):
        stop = min(len(masks[index]), start + size)
        spans.append((index, slice(start, stop)))
        size -= stop - start
        index, start = index + 1, 0
    return spans
