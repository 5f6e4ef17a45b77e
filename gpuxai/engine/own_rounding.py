"""The rounding error of a model that is given in 16 bits, which its error bars must include."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from gpuxai.core.method import Needs
from gpuxai.engine import cost
from gpuxai.engine.batches import Batcher, Runner
from gpuxai.engine.options import HALF_DTYPES
from gpuxai.engine.precision import measure_errors
from gpuxai.engine.probe import FULL_PROBE_BUDGET, Probe, probe_masks

_MOST_ERROR = 1.0  # as a share of the outputs' spread: by then, the outputs are all rounding


def with_own_rounding(
    probes: Sequence[Probe], half: torch.dtype, runner: Runner, batcher: Batcher, needs: Needs
) -> list[Probe]:
    """The probes, each with the error of the model as given, measured against the same masks in float32."""
    if needs.reads != "outputs":  # such methods have no error bars
        return [replace(probe, own_half=half) for probe in probes]

    masks = [probe_masks(probe.game.n_features, FULL_PROBE_BUDGET) for probe in probes]
    scores = batcher.scores(runner, [probe.masker for probe in probes], masks)
    samples = [
        replace(probe, masks=probe_rows, outputs=probe.readout(probe_scores))
        for probe, probe_rows, probe_scores in zip(probes, masks, scores, strict=True)
    ]
    errors = [0.0] * len(probes)
    with suppress(RuntimeError, TypeError):  # a model with kernels of its own may need its 16 bits
        errors = measure_errors(in_float32(runner), samples, batcher, needs.sums_to_difference)

    measured = []
    for probe, sample, error in zip(probes, samples, errors, strict=True):
        # No error at all means that the model stayed in 16 bits, as TorchScript may.
        error = error or _one_rounding(sample.outputs, half)
        # A few masks may all be ones where the output is saturated, so the type's own epsilon is added.
        error = min(math.hypot(error, torch.finfo(half).eps), _MOST_ERROR)
        game = replace(probe.game, precision_error=error)
        measured.append(replace(probe, game=game, own_half=half, n_evals=probe.n_evals + 2 * len(sample.masks)))
    return measured


def in_float32(runner: Runner) -> Runner:
    """The same model, with each of its operations in float32."""

    def forward(batch: Any, n_rows: int) -> Tensor:
        with cost.uncompiled(), _InFloat32(runner.format.device):
            return runner.forward(batch, n_rows)

    dtype = None if runner.format.dtype is None else torch.float32
    return Runner(forward, replace(runner.format, dtype=dtype))


def _one_rounding(outputs: Tensor, half: torch.dtype) -> float:
    """The gap between neighbouring 16-bit numbers of the outputs' size, as a share of their spread."""
    gap = torch.finfo(half).eps * outputs.square().mean(0).sqrt()
    return float((gap / outputs.std(0)).nan_to_num(nan=0).max())


class _InFloat32(TorchFunctionMode):
    """Widens each operation's 16-bit arguments as it runs, so that no copy of the whole model is needed."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device_type = device.type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "__get__":  # reading a tensor's shape or device needs no copy of it
            return func(*args, **(kwargs or {}))
        wide_args, wide_kwargs = tree_map(_widened, (args, kwargs or {}))
        with torch.autocast(self._device_type, enabled=False):  # the model may have turned it on
            return func(*wide_args, **wide_kwargs)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in HALF_DTYPES.values():
        return value.float()
    if isinstance(value, torch.dtype) and value in HALF_DTYPES.values():
        return torch.float32
    return value
