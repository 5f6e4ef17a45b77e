"""Explaining a whole dataset, and resuming."""

import collections
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gpuxai.core.checks import one_line, whole_number
from gpuxai.core.explanation import Explanation
from gpuxai.core.game import MaskMethod, Method
from gpuxai.engine.outputs import Target
from gpuxai.explainers.base import Explainer
from gpuxai.explainers.progress import progress_bar
from gpuxai.explainers.request import Request
from gpuxai.io import storage
from gpuxai.runs.inputs import Inputs, inputs_for
from gpuxai.runs.reader import Run
from gpuxai.runs.settings import describe, differences
from gpuxai.runs.store import Store
from gpuxai.runs.team import join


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
        inputs: a folder of images or text files, a file with a text on each line, a CSV file, a list of texts, or
            a table. Files are named by their paths, and lines and rows by their places, counting from 0.
        redo_changed: replace the results of inputs that have changed, instead of refusing.
        column: the one that holds the texts, in a CSV file.
    """
    if not isinstance(explainer, Explainer):
        raise TypeError(f"run takes an explainer, then the inputs and out; not a {type(explainer).__name__} first.")
    request = Request.of(method, budget, tolerance, seed)
    workers = None if workers is None else whole_number("workers", workers, 0)
    inputs, store = inputs_for(explainer, inputs, column), Store(Path(out))
    settings = describe(explainer, request, target)
    with join(explainer._model.device(torch.device("cpu"))) as team, ExitStack() as held:

        def plan() -> tuple[list[str], int]:
            names = inputs.names()
            held.enter_context(store.locked())
            pending, n_done = _plan(inputs, names, store, settings, redo_changed)
            if settings["weights"] is None:
                _check_model(explainer, request, inputs, sorted(set(names) - set(pending)), store)
            return pending, n_done

        pending, n_done = team.gather(lambda: ([], 0) if team.rank else plan())[0]
        team.gather(lambda: _check_settings(store, settings))
        share = pending[team.rank :: team.size]
        # The first process shows the whole run's progress, taking the others to be as fast as itself.
        with progress_bar(False if team.rank else progress, n_done + len(pending), inputs.unit, n_done) as advance:
            _work(explainer, request, target, workers, inputs, share, store, lambda: advance(team.size))
        team.gather(lambda: None)  # wait for the others; a process that fails ends at once, and torchrun ends them
    return Run(store.folder)


def _check_settings(store: Store, settings: dict[str, Any]) -> None:
    stored = store.settings()
    if stored is None:
        raise FileNotFoundError(
            f"This process cannot see {str(store.folder)!r}. Put it on a disk that all machines share."
        )
    if changes := differences(stored, settings):
        raise _made_otherwise(store, "; ".join(changes))


def _made_otherwise(store: Store, how: str) -> ValueError:
    return ValueError(
        f"{str(store.folder)!r} holds a run made otherwise: {how}. "
        "Resume it with the same model and options, or use another folder."
    )


def _check_model(explainer: Explainer, request: Request, inputs: Inputs, done: Sequence[str], store: Store) -> None:
    """A function shows no weights, and one test input may not tell two apart. So ask it again about real ones."""
    for name in done[:: len(done) // 8 + 1] if isinstance(request.method, MaskMethod) else ():
        stored = storage.read(store.path(name), pictures=False)
        targets = stored.target_names if explainer._model.classes else stored.targets
        item = replace(explainer._prepare(inputs.fetch(name), targets, request), budget=2)
        (now,) = explainer._play([item], [torch.ones((1, item.masker.n_features), dtype=torch.bool)])
        slack = 0.01 * float(stored.values.abs().sum())
        if not torch.allclose(now[0], stored.prediction.double(), rtol=0.01, atol=slack):
            raise _made_otherwise(store, f"the model gives other scores for {name!r}")


def _plan(
    inputs: Inputs, names: list[str], store: Store, settings: dict[str, Any], redo_changed: bool
) -> tuple[list[str], int]:
    """The names still to explain, and the number done."""
    stored = store.settings()
    done, failures = store.scan() if stored else ({}, {})
    if done:  # until something is finished there is nothing to contradict, and a mistaken option can be mended
        _check_settings(store, settings)
        if done.keys().isdisjoint(names):
            raise ValueError(f"{str(store.folder)!r} holds the results of other {inputs.unit}s. Use another folder.")
    changed = [name for name in names if name in done and inputs.has_changed(done[name])]
    if changed and not redo_changed:
        raise ValueError(
            f"{len(changed)} of the {inputs.unit}s differ from those in {str(store.folder)!r}, first {changed[0]!r}. "
            "Use another folder for the results, or replace theirs with --redo-changed (redo_changed=True)."
        )
    store.begin(None if done else settings)
    for name in changed:
        store.path(name).unlink()
        del done[name]
    for name in failures.keys() - set(names):  # the input has been taken away
        store.forget_failure(name)
    pending = [name for name in names if name not in done]
    return pending, len(names) - len(pending)


def _work(
    explainer: Explainer,
    request: Request,
    target: Target,
    workers: int | None,
    inputs: Inputs,
    names: Sequence[str],
    store: Store,
    advance: Callable[[], Any],
) -> None:
    def keep(name: str, outcome: Explanation | Exception) -> None:
        if isinstance(outcome, Explanation):
            try:
                source = inputs.describe(name)
            except OSError as error:
                outcome = error
            else:
                return store.add(source, outcome)
        store.add_failure(name, one_line(outcome))

    source = explainer._source([inputs.fetch(name) for name in names], [target] * len(names), False)
    stream = explainer._explain_stream(source, explainer._preparer(source, request), request, workers)
    writes: collections.deque[Future[None]] = collections.deque()
    # A thread writes, so that the model never waits for the disk. Leaving the block finishes what it was given.
    with explainer._model.unchanging(), closing(stream), ThreadPoolExecutor(1) as writer:
        for name, outcome in zip(names, stream, strict=True):
            if isinstance(outcome, RuntimeError):  # a model or device that has broken is no fault of the inputs
                describe(explainer, request, target)
            writes.append(writer.submit(keep, name, outcome))
            while writes and (writes[0].done() or len(writes) > 128):
                writes.popleft().result()
            advance()
        for write in writes:
            write.result()
