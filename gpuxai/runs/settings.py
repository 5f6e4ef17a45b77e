"""What decides a run's answers, and how two such descriptions differ."""

import hashlib
import json
from dataclasses import asdict
from typing import Any

import numpy as np
from PIL import Image

from gpuxai.engine.outputs import Target
from gpuxai.explainers.image import ImageExplainer
from gpuxai.explainers.request import Request

_EVIDENCE = {
    "weights": "the model has other weights",
    "input": "the preprocessing gives the model another input",
    "scores": "the model gives other scores",
    "class_names": "the classes have other names",
    "segmenter": "the segments function gives other regions",
}


def _witness() -> Image.Image:
    """A fixed picture of coloured waves and fine grain, on which preprocessing and models are told apart."""
    y, x = np.mgrid[:256, :320]
    waves = np.stack([np.sin(x / 9 + y / 31), np.sin(y / 5) * np.cos(x / 43), np.sin(np.hypot(x - 90, y - 70) / 13)], 2)
    return Image.fromarray(np.rint(127.5 + 90 * waves + 37 * np.sin(x * y + x**2)[:, :, None]).astype(np.uint8))


def describe(explainer: ImageExplainer, request: Request, target: Target) -> dict[str, Any]:
    """As JSON. It calls the model, so a fault that every image would meet is raised here, before any is read."""
    witness = explainer._prepare(_witness(), target, None, False, Request(request.method, None, None, 0))
    masker: Any = witness.masker
    pixels = masker.planes.flatten()
    settings = {
        "method": request.method.name,
        **asdict(request.method),  # type: ignore[call-overload]
        "budget": request.budget,
        "tolerance": request.tolerance,
        "seed": request.seed,
        "target": witness.target,
        **explainer._identity(witness),
        "device": explainer._model.device(masker.device).type,
        "input_shape": masker.shape,
        "input": pixels[np.linspace(0, len(pixels) - 1, 101).astype(int)].tolist(),
    }
    if callable(explainer._reader.segmenter):  # a function's name says too little
        settings["segmenter"] = hashlib.sha256(masker.segments.numpy().tobytes()).hexdigest()[:16]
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
