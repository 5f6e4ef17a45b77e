"""The loop that renders masks and runs the model, one batch at a time."""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuxai.core.batches import TokenIds
from gpuxai.core.checks import is_out_of_memory
from gpuxai.core.masker import DeviceMasker, Format, Rows
from gpuxai.engine.devices import threads
from gpuxai.engine.map_reader import MapReader
from gpuxai.engine.pooling import PoolingWatcher

Reader = Callable[[Tensor], Tensor]  # from a batch's scores [B, C] to the columns that are kept of them

CHANGING_COLUMNS = (
    "The number of the model's scores changes with its input, as when it scores each token. "
    "Pass output= a function that reduces them to one score or row of scores per input."
)


class Batching(enum.Enum):
    """Which rows may share a forward pass, from the fastest way to the one that suits every model."""

    ANY = enum.auto()
    UNPADDED = enum.auto()  # texts of one length, for a model that feels its padding
    ALONE = enum.auto()  # for a model whose rows affect each other


@dataclass(frozen=True)
class Runner:
    """One way to call the model."""

    forward: Callable[[Any, int], Tensor]  # from a batch and its number of rows to scores [B, C]
    format: Format
    fixed_shape: bool = False  # pad every batch to full size, so that one compiled graph serves all


@dataclass(frozen=True)
class Job:
    """The masks of one input, and what to keep of their scores.

    By default each mask is run with every one of the masker's backgrounds, and what is kept is averaged over them.
    """

    masker: DeviceMasker
    masks: Tensor  # [M, D] on the CPU, with M > 0
    readers: Mapping[Any, Reader]  # by the name of the output that each gives
    backgrounds: Tensor | None = None  # [M]: run each mask with only this background
    first_background_only: bool = False  # or run each with only the first
    map_reader: MapReader | None = None  # gives one more output, named "map"

    @property
    def rows_per_mask(self) -> int:
        is_averaged = self.backgrounds is None and not self.first_background_only
        return self.masker.features.backgrounds.count if is_averaged else 1

    @property
    def n_rows(self) -> int:
        """The model calls that the job takes."""
        return len(self.masks) * self.rows_per_mask


class Batcher:
    """Runs jobs one after another through full batches, so that a batch may hold the rows of several inputs.

    It halves the batch when memory runs out, and keeps that size for later jobs.
    """

    def __init__(
        self, size: int, on_progress: Callable[[float], Any] | None = None, batching: Batching = Batching.ANY
    ) -> None:
        self.batching = batching
        self._most_rows = size
        self._on_progress = on_progress
        self._model_threads: int | None = None

    @property
    def size(self) -> int:
        return 1 if self.batching is Batching.ALONE else self._most_rows

    def run(self, runner: Runner, jobs: Sequence[Job]) -> list[dict[Any, Tensor]]:
        """Each job's named outputs, with a row for each mask, on the runner's device.

        Nothing is read back from a GPU here, so the host can queue the next batch while the last one runs.
        """
        tasks = [_Task(job, runner.format) for job in jobs]
        first_task = 0
        while first_task < len(tasks):
            spans = _next_batch(tasks, first_task, self.size)
            n_rows = sum(span.n_rows for span in spans)
            n_run = self.size if runner.fixed_shape else n_rows
            map_readers = [span.task.job.map_reader for span in spans if span.task.job.map_reader is not None]
            watcher = PoolingWatcher(map_readers[0].n_poolings) if map_readers else None
            try:
                scores = self._forward(runner, spans, n_run, watcher)
            except (RuntimeError, MemoryError) as error:
                self.halve(n_run, error)
                continue
            start = 0
            for span in spans:
                rows = slice(start, start + span.n_rows)
                outputs = {name: read(scores[rows]) for name, read in span.task.job.readers.items()}
                if watcher is not None and span.task.job.map_reader is not None:
                    outputs["map"] = span.task.job.map_reader(watcher.of_head, n_run, rows)
                span.task.add(outputs, span.n_rows)
                start += span.n_rows
            first_task += sum(span.task.is_done for span in spans)
            if self._on_progress is not None:
                self._on_progress(n_rows / spans[0].task.n_backgrounds)
        return [task.result() for task in tasks]

    def scores(
        self,
        runner: Runner,
        maskers: Sequence[DeviceMasker],
        masks: Sequence[Tensor],
        backgrounds: Sequence[Tensor | None] | None = None,
    ) -> list[Tensor]:
        """All scores `[M, C]` for each masker's masks, with the backgrounds that are named or else the first."""
        readers = {"scores": _unchanged}
        jobs = []
        for index, masker in enumerate(maskers):
            named = None if backgrounds is None else backgrounds[index]
            jobs.append(Job(masker, masks[index], readers, named, first_background_only=True))
        return [outputs["scores"] for outputs in self.run(runner, jobs)]

    def _forward(self, runner: Runner, spans: Sequence["_Span"], n_rows: int, watcher: PoolingWatcher | None) -> Tensor:
        """The scores of the spans' rows, and of the padding that makes them up to `n_rows`."""
        padding = n_rows - sum(span.n_rows for span in spans)
        parts = [span.task.render(span.n_rows) for span in spans[:-1]]
        parts.append(spans[-1].task.render(spans[-1].n_rows + padding))
        batch = spans[0].task.job.masker.join(parts)
        del parts  # or they would take as much memory again during the forward pass
        with threads(self._model_threads), watcher or nullcontext():
            if self.batching is not Batching.ANY and isinstance(batch, TokenIds):
                scores = torch.cat([runner.forward(*piece) for piece in batch.without_padding()])
            else:
                scores = runner.forward(batch, n_rows)
        return scores.to(runner.format.device)

    def halve(self, n_rows: int, error: BaseException) -> None:
        """After a batch of `n_rows` raised `error`: go on with half as many if memory ran out, or else raise."""
        if not is_out_of_memory(error):
            raise error
        if n_rows == 1:
            raise MemoryError(
                "Out of memory with a batch of one. Use a smaller input or model, free the device, or choose another."
            ) from error
        self._most_rows = n_rows // 2

    @contextmanager
    def leaving_threads_to_model(self) -> Iterator[None]:
        """Run everything but the model on one thread.

        This is for a model in another library, such as NumPy. That library's threads spin on after each call, and
        PyTorch's threads would then fight them for the cores, and take several times as long as one does.
        """
        self._model_threads = torch.get_num_threads()
        try:
            with threads(1):
                yield
        finally:
            self._model_threads = None


class _Task:
    """A job under way. It has a row for each background of the first mask, then for each of the second, and so on."""

    def __init__(self, job: Job, format: Format) -> None:
        self.job = job
        self._format = format
        backgrounds = job.masker.features.backgrounds
        self.n_backgrounds = backgrounds.count
        self._rows_per_mask = job.rows_per_mask
        self._n_rows = job.n_rows
        self._n_done = 0

        # A masker may want its masks in another order, such as the longest texts first.
        self._order = job.masker.order(job.masks)
        self._host_masks = self._in_order(job.masks)
        self._masks = self._host_masks.to(format.device)
        self._named_backgrounds = None
        if job.backgrounds is not None:
            self._named_backgrounds = self._in_order(job.backgrounds).to(format.device)
        self._weights = None  # of the backgrounds, with a mean of 1
        if self._rows_per_mask > 1 and backgrounds.weights is not None:
            self._weights = (backgrounds.weights * backgrounds.count).to(format.device)

        self._renderer: Callable[[Rows], Any] | None = None
        self._sums: dict[Any, Tensor] = {}  # by output, over the backgrounds of each mask

    def _in_order(self, by_mask: Tensor) -> Tensor:
        return by_mask if self._order is None else by_mask[self._order]

    @property
    def n_left(self) -> int:
        return self._n_rows - self._n_done

    @property
    def is_done(self) -> bool:
        return self.n_left == 0

    def render(self, n_rows: int) -> Any:
        """The next rows, as part of a batch. Any past the end are padding, and repeat the last."""
        # The renderer is kept until all jobs are done. It is small beside a batch, and freeing it with its last batch
        # made runs of small images slower, through several times as many page faults.
        if self._renderer is None:
            self._renderer = self.job.masker.renderer(self._format)
        return self._renderer(self._next_rows(n_rows))

    def _next_rows(self, n_rows: int) -> Rows:
        named = self._named_backgrounds
        if n_rows <= self.n_left and (named is not None or self.n_backgrounds == 1):  # slices will do
            rows = slice(self._n_done, self._n_done + n_rows)
            return Rows(self._masks[rows], self._host_masks[rows], None if named is None else named[rows])
        indices = self._next_indices(n_rows, self._masks.device)
        host_indices = self._next_indices(n_rows, self._host_masks.device)
        return Rows(
            masks=self._masks.index_select(0, indices // self._rows_per_mask),
            host_masks=self._host_masks.index_select(0, host_indices // self._rows_per_mask),
            backgrounds=indices % self._rows_per_mask if named is None else named[indices],
        )

    def _next_indices(self, n_rows: int, device: torch.device) -> Tensor:
        return torch.arange(self._n_done, self._n_done + n_rows, device=device).clamp_max(self._n_rows - 1)

    def add(self, outputs: Mapping[Any, Tensor], n_rows: int) -> None:
        """Keep the named outputs of the next rows."""
        for name, columns in outputs.items():
            if name not in self._sums:  # one allocation per job: a small tensor per batch would fragment the heap
                self._sums[name] = columns.new_zeros((len(self._masks), *columns.shape[1:]))
            if columns.shape[1] != self._sums[name].shape[1]:
                raise ValueError(CHANGING_COLUMNS)
            if self._rows_per_mask == 1:
                self._sums[name][self._n_done : self._n_done + n_rows] = columns
                continue
            indices = self._next_indices(n_rows, columns.device)
            if self._weights is not None:
                columns = columns * self._weights[indices % self._rows_per_mask, None]
            self._sums[name].index_add_(0, indices // self._rows_per_mask, columns)
        self._n_done += n_rows

    def result(self) -> dict[Any, Tensor]:
        """Each output's mean over the backgrounds, in the order in which the masks were given."""
        outputs = self._sums
        if self._rows_per_mask > 1:
            outputs = {name: sums / self._rows_per_mask for name, sums in outputs.items()}
        if self._order is not None:
            positions = self._order.argsort().to(self._format.device)
            outputs = {name: means[positions] for name, means in outputs.items()}
        return outputs


class _Span(NamedTuple):
    """A task's part in one batch: its next `n_rows` rows."""

    task: _Task
    n_rows: int


def _next_batch(tasks: Sequence[_Task], first_task: int, size: int) -> list[_Span]:
    spans = []
    room = size
    for task in tasks[first_task:]:
        spans.append(_Span(task, min(task.n_left, room)))
        room -= spans[-1].n_rows
        if room == 0:
            break
    return spans


def _unchanged(scores: Tensor) -> Tensor:
    return scores
