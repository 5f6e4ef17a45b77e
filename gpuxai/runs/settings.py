"""What decides a run's answers, and how two such descriptions differ."""

import hashlib
import json
from typing import Any

import numpy as np
import torch

from gpuxai.core.masker import DeviceMasker
from gpuxai.core.method import BatchedMethod, Needs
from gpuxai.core.targets import Target, plain_target
from gpuxai.engine.probe import Query
from gpuxai.explainers.dry_run import made_up_values
from gpuxai.explainers.explainer import Explainer
from gpuxai.explainers.request import Request

_MOST_SCORES = 256  # of the reference input, which are enough to tell two models apart

# How far computed numbers may differ and still be the same, as shares of their size.
_INPUT_TOLERANCE = 0.005
_METHOD_TOLERANCE = 1e-4
_SCORES_TOLERANCE = 0.02  # allows for another device's rounding
_STRICT_SCORES_TOLERANCE = 0.002  # on the CPU, where the scores are all that is known of the model

# The digest of no weights at all, which format 1 holds for a function that was given a tokenizer.
_NO_WEIGHTS = hashlib.sha256().hexdigest()[:16]

# What a change in each fingerprint means. Any other setting is shown with its two values.
_EVIDENCE = {
    "weights": "the model has other weights",
    "input": "the preprocessing gives the model another input",
    "scores": "the model gives other scores",
    "class_names": "the classes have other names",
    "method_values": "the method gives other values",
    "segmenter": "the segments function gives other regions",
    "background": "the background or its groups differ",
}


def describe(explainer: Explainer, request: Request, target: Target) -> dict[str, Any]:
    """As JSON. It calls the model, so a fault that every input would meet is raised here, before any is read."""
    target = [target] if isinstance(target, int | str) else plain_target(target)
    options = request.method.recorded_options()
    settings = {
        "method": request.method.name,
        "budget": request.budget,
        "tolerance": request.tolerance,
        "seed": request.seed,
        "target": target,
        **_fingerprint(explainer, request, target),
    }
    # A user's own method may have an option with the name of a setting, and neither may hide the other.
    for key, value in options.items():
        settings[f"the method's {key}" if key in settings else key] = value
    as_stored: dict[str, Any] = json.loads(json.dumps(settings, default=int))
    return as_stored


def _fingerprint(explainer: Explainer, request: Request, target: Target) -> dict[str, Any]:
    """The explainer's options, its weights, and its scores on one fixed input."""
    masker = explainer.masker(explainer.masker.reference_input(), request.method)
    with explainer.engine.open([Query(masker, target)], Needs(), class_names=explainer.class_names) as ((probe,), _):
        scores = probe.scores[0, :_MOST_SCORES].tolist()
        if probe.game.features.backgrounds.count > 1:
            scores += probe.game.ends[1].tolist()
    class_names = None
    if explainer.class_names:
        class_names = hashlib.sha256(json.dumps(explainer.class_names).encode()).hexdigest()[:16]
    return {
        **masker.describe().masking,
        "output": explainer.output,
        "precision": explainer.engine.options.precision,
        "class_names": class_names,
        "weights": explainer.adapter.digest(),
        "scores": scores,
        **explainer.masker.fingerprint(masker),
        **_method_fingerprint(request, masker),
        "device": explainer.engine.device(masker.device).type,
    }


def _method_fingerprint(request: Request, masker: DeviceMasker) -> dict[str, Any]:
    """A user's method may change while its name and options do not. Its values on a made-up game show that."""
    if isinstance(request.method, BatchedMethod):
        return {}
    try:
        query = Query(masker, None, request.budget_for(masker.features))
        values, again = made_up_values(request, query), made_up_values(request, query)
    except Exception:  # it need not suit the reference input, and each real input reports its own error
        return {}
    if not torch.allclose(values, again):  # it draws from a generator that the seed does not set
        return {}
    return {"method_values": values[0, :_MOST_SCORES].tolist()}


def differences(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """How the settings of a stored run differ from these, in words."""
    is_strict = stored.get("device") == current["device"] == "cpu" and not current["weights"]
    tolerances = {
        "input": _INPUT_TOLERANCE,
        "scores": _STRICT_SCORES_TOLERANCE if is_strict else _SCORES_TOLERANCE,
        "method_values": _METHOD_TOLERANCE,
    }
    ignored = {"device", "weights"} if stored.get("weights") == _NO_WEIGHTS else {"device"}

    compared = [key for key in current if key in stored and key not in ignored]
    changed = [key for key in compared if not _same(stored[key], current[key], tolerances.get(key))]
    if set(changed) & {"weights", "input", "output"}:  # then other scores are no news
        changed = [key for key in changed if key != "scores"]
    return [_EVIDENCE.get(key) or f"{key} was {stored[key]!r}, and is now {current[key]!r}" for key in changed]


def _same(stored: Any, current: Any, tolerance: float | None) -> bool:
    are_lists = isinstance(stored, list) and isinstance(current, list)
    if tolerance is None or not are_lists or len(stored) != len(current):
        return bool(stored == current)
    before = np.nan_to_num(stored, posinf=0, neginf=0)
    now = np.nan_to_num(current, posinf=0, neginf=0)
    # Mostly the spread, as a large common offset would hide a change; and some of the size, as one number has none.
    scale = np.linalg.norm(before - before.mean()) + np.linalg.norm(before) / 4
    return bool(np.linalg.norm(before - now) <= tolerance * scale)
