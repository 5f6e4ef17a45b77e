"""What decides a run's answers, and how two such descriptions differ."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np

from gpuxai.engine.outputs import Target
from gpuxai.explainers.base import Explainer
from gpuxai.explainers.request import Request

_EVIDENCE = {
    "weights": "the model has other weights",
    "input": "the preprocessing gives the model another input",
    "scores": "the model gives other scores",
    "class_names": "the classes have other names",
    "segmenter": "the segments function gives other regions",
    "background": "the background or its groups differ",
}


def describe(explainer: Explainer, request: Request, target: Target) -> dict[str, Any]:
    """As JSON. It calls the model, so a fault that every image would meet is raised here, before any is read."""
    witness = explainer._prepare(explainer._witness(), target, Request(request.method, None, None, 0))
    settings = {
        "method": request.method.name,
        **asdict(request.method),  # type: ignore[call-overload]
        "budget": request.budget,
        "tolerance": request.tolerance,
        "seed": request.seed,
        "target": witness.target,
        **explainer._identity(witness),
        "device": explainer._model.device(witness.masker.device).type,
    }
    if isinstance(target, int | str):
        settings["target"] = [target]
    return json.loads(json.dumps(settings, default=int))  # type: ignore[no-any-return]


def differences(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """In words. Numbers that were computed may differ by what another device's rounding allows."""
    on_cpu = stored.get("device") == current["device"] == "cpu"
    allowed = {"input": 0.005, "scores": 0.002 if on_cpu and not current["weights"] else 0.02}
    shared = [key for key in current if key in stored and key != "device"]
    keys = [key for key in shared if not _same(stored[key], current[key], allowed.get(key))]
    if set(keys) & {"weights", "input", "output"}:  # then other scores are no news
        keys = [key for key in keys if key != "scores"]
    return [_EVIDENCE.get(key) or f"{key} was {stored[key]!r}, and is now {current[key]!r}" for key in keys]


def _same(stored: Any, current: Any, share: float | None) -> bool:
    if share is None or len(stored) != len(current):
        return bool(stored == current)
    before, now = np.nan_to_num(stored, posinf=0, neginf=0), np.nan_to_num(current, posinf=0, neginf=0)
    scale = np.linalg.norm(before - before.mean()) + np.linalg.norm(before) / 4
    return bool(np.linalg.norm(before - now) <= share * scale)
