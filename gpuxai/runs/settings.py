"""What decides a run's answers, as run.json holds it."""

import hashlib
import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.masker import DeviceMasker
from gpuxai.core.method import BatchedMethod, Needs
from gpuxai.core.targets import Target, plain_target
from gpuxai.engine.options import HALF_DTYPES
from gpuxai.engine.probe import Query
from gpuxai.explainers.dry_run import made_up_values
from gpuxai.explainers.explainer import Explainer
from gpuxai.explainers.request import Request
from gpuxai.runs import rounding

_MOST_SCORES = 256  # of the reference input, which are enough to tell two models apart
_FLOAT32_SHARE = 0.05  # of a device's allowance for rounding: more than float32 uses between two batch sizes
_N_PARTLY_HIDDEN = 15  # forms of a reference row or string. Two forests may agree on every real row, and not on these


def describe(explainer: Explainer, request: Request, target: Target, reference: Any) -> dict[str, Any]:
    """As JSON. It calls the model on the input `reference`, so a fault that every input would meet is raised here."""
    target = [target] if isinstance(target, int | str) else plain_target(target)
    options = request.method.recorded_options()
    settings = {
        "method": request.method.name,
        "budget": request.budget,
        "tolerance": request.tolerance,
        "seed": request.seed,
        "target": target,
        **_fingerprint(explainer, request, target, reference),
    }
    # A user's own method may have an option with the name of a setting, and neither may hide the other.
    for key, value in options.items():
        settings[f"the method's {key}" if key in settings else key] = value
    as_stored: dict[str, Any] = json.loads(json.dumps(settings, default=int))
    return as_stored


def _fingerprint(explainer: Explainer, request: Request, target: Target, reference: Any) -> dict[str, Any]:
    """The explainer's options, its weights, and its scores on one fixed input, whole and hidden."""
    masker = explainer.masker(reference, request.method)
    with explainer.engine.open([Query(masker, target)], Needs(), class_names=explainer.class_names) as ((probe,), _):
        scores = probe.scores[0, :_MOST_SCORES].tolist()
        if probe.game.features.backgrounds.count > 1:
            scores += probe.game.ends[1].tolist()
    class_names = None
    if explainer.class_names:
        class_names = hashlib.sha256(json.dumps(explainer.class_names).encode()).hexdigest()[:16]

    device = explainer.engine.device(masker.device)
    masks, backgrounds = _whole_and_hidden(masker)
    together = explainer.scores(masker, masks, backgrounds).cpu()
    alone = explainer.scores(masker, masks[:1], backgrounds[:1]).cpu()
    return {
        **masker.describe().masking,
        "output": explainer.output,
        "precision": explainer.engine.options.precision,
        "class_names": class_names,
        "weights": explainer.adapter.digest(),
        "scores": scores,
        "hidden_scores": together[1:, : _MOST_SCORES // len(masks)].flatten().tolist(),
        **explainer.masker.fingerprint(masker),
        **method_fingerprint(explainer, request, reference),
        "device": device.type,
        "rounding": _rounding(explainer, device, together, alone),
    }


def _whole_and_hidden(masker: DeviceMasker) -> tuple[Tensor, Tensor]:
    """All kept, none kept, and if the model is cheap some fixed random masks; each with one background."""
    features = masker.features
    n_partial = _N_PARTLY_HIDDEN if features.cheap else 0
    ends = np.array([[True], [False]]).repeat(features.count, 1)
    masks = np.concatenate([ends, np.random.default_rng(0).random((n_partial, features.count)) < 0.5])
    backgrounds = np.arange(len(masks)) * features.backgrounds.count // len(masks)
    return torch.from_numpy(masks), torch.from_numpy(backgrounds)


def _rounding(explainer: Explainer, device: torch.device, together: Tensor, alone: Tensor) -> float:
    """How far this model's scores may move with the batch or the machine, given its scores in two batches."""
    has_16_bit_type = bool({together.dtype, explainer.adapter.dtype} & set(HALF_DTYPES.values()))
    # A function may use 16 bits inside, which shows as rounding that float32 is far too fine for.
    rebatched = torch.cat([alone, together[1:]])
    float32_rounding = _FLOAT32_SHARE * rounding.on_device(device.type)
    is_steady = rounding.are_close(together.flatten().tolist(), rebatched.flatten().tolist(), float32_rounding)
    if has_16_bit_type or not is_steady:
        return rounding.SIXTEEN_BITS
    if explainer.adapter.is_scikit_learn:
        return rounding.ESTIMATOR
    return rounding.on_device(device.type)


def method_fingerprint(explainer: Explainer, request: Request, reference: Any) -> dict[str, Any]:
    """A user's method may change while its name and options do not. Its values on a made-up game show that."""
    if isinstance(request.method, BatchedMethod):
        return {}
    masker = explainer.masker(reference, request.method)
    try:
        query = Query(masker, None, request.budget_for(masker.features))
        values, again = made_up_values(request, query), made_up_values(request, query)
    except Exception:  # it need not suit the reference input, and each real input reports its own error
        return {}
    if not torch.allclose(values, again):  # it draws from a generator that the seed does not set
        return {}
    return {"method_values": values[0, :_MOST_SCORES].tolist()}
