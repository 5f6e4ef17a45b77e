"""Telling another model's numbers from the same model's, rounded otherwise."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

# How far one model's scores may differ between batch sizes, machines and devices, as a share of their size.
ESTIMATOR = 1e-4  # scikit-learn and its kin, which compute in float32 at worst, in few steps
CPU = 0.002
GPU = 0.02  # where convolutions run in TF32, which has 10 bits of mantissa
SIXTEEN_BITS = 0.1

_OFFSET_SHARE = 0.005  # with the allowance for a CPU, this makes about 100 of float32's last places
_PROBABILITY_FLOOR = 2e-6  # float32 resolves a probability near 1, and so one less that, no finer than this


def on_device(device_type: str) -> float:
    return CPU if device_type == "cpu" else GPU


def are_close(stored: Sequence[float], current: Sequence[float], rounding: float) -> bool:
    """Whether two lists of scores are the same as a whole."""
    if len(stored) != len(current):
        return False
    before = np.nan_to_num(stored, posinf=0, neginf=0)
    now = np.nan_to_num(current, posinf=0, neginf=0)
    # Mostly the spread, as a large common offset would hide a change; and some of the size, as one number has none.
    scale = np.linalg.norm(before - before.mean()) + np.linalg.norm(before) / 4
    return bool(np.linalg.norm(before - now) <= rounding * scale)


def allowed_in_outputs(outputs: Tensor, spread: float, rounding: float) -> Tensor:
    """How far each of these outputs may move, where hiding moves the model's outputs by `spread`."""
    size = outputs.abs() / 4
    if rounding < SIXTEEN_BITS and spread > 0:  # a large constant must not excuse any change in what varies
        size = size.minimum((_OFFSET_SHARE * outputs.abs()).clamp_min(spread))
    return rounding * (spread + size)


def allowed_in_probabilities(probabilities: Tensor, rounding: float) -> Tensor:
    """Rounding happens in the logits. So a probability near 0 or 1 hardly moves, and a small change there is real."""
    inside = probabilities.clamp(_PROBABILITY_FLOOR, 1 - _PROBABILITY_FLOOR)
    slope = inside * (1 - inside)
    floor = _PROBABILITY_FLOOR
    if rounding >= SIXTEEN_BITS:  # then the probabilities may have been rounded themselves
        floor = 2**-7
    return rounding * (1 + inside.logit().abs()) * slope + floor
