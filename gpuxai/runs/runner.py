"""Explaining a whole dataset, and resuming."""

import collections
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from gpuxai.core.checks import one_line, whole_number
from gpuxai.core.explanation import Explanation
from gpuxai.core.method import Method
from gpuxai.core.targets import Target
from gpuxai.explainers.explainer import Explainer
from gpuxai.explainers.progress import progress_bar
from gpuxai.explainers.request import Request
from gpuxai.runs.inputs import Inputs, inputs_for, reference_for
from gpuxai.runs.processes import process_group
from gpuxai.runs.reader import Run
from gpuxai.runs.resuming import Resumption
from gpuxai.runs.settings import describe
from gpuxai.runs.store import Store

_MOST_WAITING_WRITES = 128  # past these, the model waits for the disk, so that memory stays flat


def run(
    explainer: Explainer,
    inputs: Any,
    out: str | os.PathLike[str],
    method: str | Method = "shap",
    *,
    target: Target = None,
    budget: int | None = None,
    tolerance: float | None = None,
    seed: int = 0,
    workers: int | None = None,
    redo_changed: bool = False,
    column: str | None = None,
    progress: bool | None = None,
) -> Run:
    """Explain every input, saving each result in `out`. The same call resumes.

    An input that cannot be explained is listed in the result's `failures`, and is tried again next time.
    Under torchrun, or in a process group, every process must make this call, and they share the inputs.
    The other options are those of `explain` and `explain_many`.

    Args:
        inputs: a folder of images or text files; a file of lines, a CSV file or a JSON Lines file; or a list, dict,
            Dataset or table. Files are named by their paths, a dict's values by their keys, and other inputs by
            their places, counting from 0.
        redo_changed: replace the results of inputs that have changed, instead of refusing.
        column: the one that holds the texts or images, in a table.
    """
    if not isinstance(explainer, Explainer):
        raise TypeError(f"run takes an explainer, then the inputs and out; not a {type(explainer).__name__} first.")
    request = explainer.request(method, budget, tolerance, seed)
    workers = None if workers is None else whole_number("workers", workers, 0)
    inputs = inputs_for(explainer, inputs, column)
    store = Store(Path(out))
    resumption = Resumption(explainer, request, target, store, reference_for(explainer, inputs))

    with process_group(explainer.device) as processes, ExitStack() as lock:

        def plan() -> tuple[list[str], int]:
            """The names still to explain, and the number of all. Only the first process reads the folder."""
            if processes.rank != 0:
                return [], 0
            names = inputs.names()
            lock.enter_context(store.locked())
            pending = resumption.pending_names(inputs, names, redo_changed)
            return pending, len(names)

        pending, n_inputs = processes.gather(plan)[0]
        processes.gather(resumption.check_settings)
        share = pending[processes.rank :: processes.size]
        # The first process shows the whole run's progress, taking the others to be as fast as itself.
        show = progress if processes.rank == 0 else False
        with progress_bar(show, n_inputs, inputs.unit, done=n_inputs - len(pending)) as advance:
            _explain_and_save(
                explainer, request, target, workers, inputs, share, store, lambda: advance(processes.size)
            )
        # Wait for the others. A process that fails ends at once, and torchrun then ends the rest.
        processes.gather(lambda: None)
    return Run(store.folder)


class _Fetched(Dataset[Any]):
    """A run's inputs, each fetched when its turn comes. One that cannot be is None, and its error is in `errors`."""

    def __init__(self, inputs: Inputs, names: Sequence[str]) -> None:
        self._inputs = inputs
        self._names = names
        self.errors: dict[str, Exception] = {}

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> Any:
        name = self._names[index]
        try:
            return self._inputs.fetch(name)
        except Exception as error:  # to raise it here would end the run
            self.errors[name] = error
            return None


def _explain_and_save(
    explainer: Explainer,
    request: Request,
    target: Target,
    workers: int | None,
    inputs: Inputs,
    names: Sequence[str],
    store: Store,
    advance: Callable[[], Any],
) -> None:
    fetched = _Fetched(inputs, names)
    source = explainer.masker.source(fetched, [target] * len(names), False)
    stream = explainer.stream(source, request, workers)
    writes: collections.deque[Future[None]] = collections.deque()
    # A thread writes, so that the model never waits for the disk. Leaving the block finishes what it was given.
    # No code of the user's runs between two inputs, so the weights cannot change.
    with explainer.engine.frozen_weights(), closing(stream), ThreadPoolExecutor(1) as writer:
        for name, outcome in zip(names, stream, strict=True):
            if isinstance(outcome, RuntimeError):
                # A model or device that has broken is no fault of the input. If so, this raises and ends the run.
                describe(explainer, request, target, reference_for(explainer, inputs))
            writes.append(writer.submit(_save, store, inputs, name, fetched.errors.pop(name, outcome)))
            while writes and (writes[0].done() or len(writes) > _MOST_WAITING_WRITES):
                writes.popleft().result()
            advance()
        for write in writes:
            write.result()


def _save(store: Store, inputs: Inputs, name: str, outcome: Explanation | Exception) -> None:
    if isinstance(outcome, Exception):
        store.add_failure(name, one_line(outcome))
        return
    try:
        source = inputs.describe(name)
    except OSError as error:  # the file has changed or gone since it was read
        store.add_failure(name, one_line(error))
    else:
        store.add(source, outcome)
