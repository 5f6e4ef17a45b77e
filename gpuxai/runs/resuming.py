"""Deciding what a run has left to do, and refusing to mix its results with those of another model or options."""

from collections.abc import Sequence
from typing import Any

import torch

from gpuxai.core.targets import Column
from gpuxai.explainers.explainer import Explainer
from gpuxai.explainers.request import Request
from gpuxai.io import storage
from gpuxai.runs.inputs import Inputs
from gpuxai.runs.settings import differences
from gpuxai.runs.store import Store

_MOST_RECHECKED = 8  # finished inputs that the model is asked about again
_RECHECK_TOLERANCE = 0.01  # of a prediction, and of the total size of its values


def pending_names(
    inputs: Inputs, names: list[str], store: Store, settings: dict[str, Any], redo_changed: bool
) -> list[str]:
    """Make the store ready for writing, and give the names that are still to be explained."""
    done, failures = store.scan() if store.settings() else ({}, {})
    if done:  # until something is finished there is nothing to contradict, and a mistaken option can be mended
        check_settings(store, settings)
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
    return [name for name in names if name not in done]


def check_settings(store: Store, settings: dict[str, Any]) -> None:
    stored = store.settings()
    if stored is None:
        raise FileNotFoundError(
            f"This process cannot see {str(store.folder)!r}. Put it on a disk that all machines share."
        )
    changes = differences(stored, settings)
    if changes:
        raise _made_otherwise(store, "; ".join(changes))


def check_model(explainer: Explainer, request: Request, inputs: Inputs, done: Sequence[str], store: Store) -> None:
    """A function shows no weights, and one reference input may not tell two apart. So ask it again about real ones."""
    if request.method.requirements().reads != "outputs":  # other methods may store a prediction in other units
        return
    explainer = explainer.with_options(tune=False, compile=False)  # a stored prediction is from the model as given
    for name in done[:: len(done) // _MOST_RECHECKED + 1]:
        stored = storage.read(store.path(name), pictures=False)
        masker = explainer.masker(inputs.fetch(name), request.method)
        whole_input = torch.ones((1, masker.features.count), dtype=torch.bool)
        (outputs,) = explainer.evaluate([masker], [whole_input], [Column(target) for target in stored.targets])
        allowed = _RECHECK_TOLERANCE * float(stored.values.abs().sum())
        if not torch.allclose(outputs[0], stored.prediction.double(), rtol=_RECHECK_TOLERANCE, atol=allowed):
            raise _made_otherwise(store, f"the model gives other scores for {name!r}")


def _made_otherwise(store: Store, how: str) -> ValueError:
    return ValueError(
        f"{str(store.folder)!r} holds a run made otherwise: {how}. "
        "Resume it with the same model and options, or use another folder."
    )
