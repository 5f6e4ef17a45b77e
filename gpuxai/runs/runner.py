"""Explaining every image in a folder, and resuming."""

import collections
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from gpuxai.checks import one_line, whole_number
from gpuxai.engine.outputs import Target
from gpuxai.explainers.image import ImageExplainer
from gpuxai.explainers.progress import progress_bar
from gpuxai.explainers.request import Request
from gpuxai.explainers.sources import Source
from gpuxai.explanation import Explanation
from gpuxai.game import Method
from gpuxai.runs import folder as images
from gpuxai.runs.reader import Run
from gpuxai.runs.settings import describe, differences
from gpuxai.runs.store import Store
from gpuxai.runs.team import join


def run(
    explainer: ImageExplainer,
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    method: str | Method = "shap",
    *,
    target: Target = None,
    budget: int | None = None,
    tolerance: float | None = None,
    seed: int = 0,
    workers: int | None = None,
    redo_changed: bool = False,
    progress: bool | None = None,
) -> Run:
    """Explain every image under `folder`, saving each result in `out`. The same call resumes.

    An image that cannot be explained is listed in the result's `failures`, and is tried again next time.
    Under torchrun, or in a process group, every process must make this call, and they share the images.
    The other options are those of `explain` and `explain_many`.

    Args:
        redo_changed: replace the results of images whose files have changed, instead of refusing.
    """
    if not isinstance(explainer, ImageExplainer):
        raise TypeError(
            f"run takes an ImageExplainer, then the folder and out; not a {type(explainer).__name__} first."
        )
    request = Request.of(method, budget, tolerance, seed)
    workers = None if workers is None else whole_number("workers", workers, 0)
    folder, store = Path(folder), Store(Path(out))
    settings = describe(explainer, request, target)
    with join(explainer._model.device(torch.device("cpu"))) as team, ExitStack() as held:

        def plan() -> tuple[list[str], int]:
            names = images.find_images(folder)
            held.enter_context(store.locked())
            return _plan(folder, names, store, settings, redo_changed)

        pending, n_done = team.gather(lambda: ([], 0) if team.rank else plan())[0]
        team.gather(lambda: _check_settings(store, settings))
        share = pending[team.rank :: team.size]
        # The first process shows the whole run's progress, taking the others to be as fast as itself.
        with progress_bar(False if team.rank else progress, n_done + len(pending), "image", n_done) as advance:
            _work(explainer, request, target, workers, folder, share, store, lambda: advance(team.size))
        team.gather(lambda: None)  # wait for the others; a process that fails ends at once, and torchrun ends them
    return Run(store.folder)


def _check_settings(store: Store, settings: dict[str, Any]) -> None:
    stored = store.settings()
    if stored is None:
        raise FileNotFoundError(
            f"This process cannot see {str(store.folder)!r}. Put it on a disk that all machines share."
        )
    if changes := differences(stored, settings):
        raise ValueError(
            f"{str(store.folder)!r} holds a run made otherwise: {'; '.join(changes)}. "
            "Resume it with the same model and options, or use another folder."
        )


def _plan(
    folder: Path, names: list[str], store: Store, settings: dict[str, Any], redo_changed: bool
) -> tuple[list[str], int]:
    """The names still to explain, and the number done."""
    stored = store.settings()
    done, failures = store.scan() if stored else ({}, {})
    if done:  # until something is finished there is nothing to contradict, and a mistaken option can be mended
        _check_settings(store, settings)
        if done.keys().isdisjoint(names):
            raise ValueError(f"{str(store.folder)!r} holds the results of other images than these. Use another folder.")
    changed = [name for name in names if name in done and images.has_changed(folder, done[name])]
    if changed and not redo_changed:
        raise ValueError(
            f"{len(changed)} of the images differ from those explained in {str(store.folder)!r}, first {changed[0]!r}. "
            "Use another folder for the results, or replace theirs with --redo-changed (redo_changed=True)."
        )
    store.begin(None if done else settings)
    for name in changed:
        store.path(name).unlink()
        del done[name]
    for name in failures.keys() - set(names):  # the file has been taken away
        store.forget_failure(name)
    pending = [name for name in names if name not in done]
    return pending, len(names) - len(pending)


def _work(
    explainer: ImageExplainer,
    request: Request,
    target: Target,
    workers: int | None,
    folder: Path,
    names: Sequence[str],
    store: Store,
    advance: Callable[[], Any],
) -> None:
    def keep(name: str, outcome: Explanation | Exception) -> None:
        if isinstance(outcome, Explanation):
            try:
                source = images.describe(folder, name, stamps[name])
            except OSError as error:
                outcome = error
            else:
                return store.add(source, outcome)
        store.add_failure(name, one_line(outcome))

    stamps = {name: images.stamp(folder / name) for name in names}
    source = Source([folder / name for name in names], [target] * len(names), None)
    stream = explainer._explain_stream(source, explainer._preparer(source, request), request, workers)
    writes: collections.deque[Future[None]] = collections.deque()
    # A thread writes, so that the model never waits for the disk. Leaving the block finishes what it was given.
    with closing(stream), ThreadPoolExecutor(1) as writer:
        for name, outcome in zip(names, stream, strict=True):
            if isinstance(outcome, RuntimeError):  # a model or device that has broken is no fault of the images
                describe(explainer, request, target)
            writes.append(writer.submit(keep, name, outcome))
            while writes and (writes[0].done() or len(writes) > 128):
                writes.popleft().result()
            advance()
        for write in writes:
            write.result()
