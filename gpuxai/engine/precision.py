"""Choosing, for each input, the fastest variant of the model whose outputs agree with the probe's."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gpuxai.core.method import Needs
from gpuxai.core.model import ModelAdapter
from gpuxai.engine.batches import Batcher, Job, Runner
from gpuxai.engine.devices import fast_dtypes
from gpuxai.engine.options import EngineOptions
from gpuxai.engine.probe import Probe, without_empty_mask
from gpuxai.engine.variants import TunedVariants, Tuning

_LEAST_TUNED_BUDGET = 64  # below it, running the probe again costs more than tuning saves

# The greatest errors that are accepted, as shares of the outputs' standard deviation over the probe's masks.
_SHARE_FOR_16_BITS = 0.1  # errors add in squares, so this is 1% of the outputs' variance
SHARE_FOR_ROUNDING = 1e-3  # for a variant that should only round differently


def choose_tunings(
    probes: Sequence[Probe],
    variants: TunedVariants,
    batcher: Batcher,
    options: EngineOptions,
    needs: Needs,
    tolerance: float | None,
) -> list[Probe]:
    """The probes, each with the tuning that its input is to run with, and the error that was measured for it."""
    chosen = list(probes)
    if not options.tune or needs.reads != "outputs":
        return chosen

    search = _Search(variants, batcher, options, needs, tolerance)
    for own_precision in (False, True):
        indices = [
            index
            for index, probe in enumerate(probes)
            if _is_worth_tuning(probe, options) and _needs_own_precision(probe, needs) == own_precision
        ]
        if indices:
            tuned = search.run([probes[index] for index in indices], own_precision)
            for index, probe in zip(indices, tuned, strict=True):
                chosen[index] = probe
    return chosen


def _is_worth_tuning(probe: Probe, options: EngineOptions) -> bool:
    if options.forced_dtype is not None:
        return True
    return probe.budget >= _LEAST_TUNED_BUDGET and not probe.is_too_light_to_tune


def _needs_own_precision(probe: Probe, needs: Needs) -> bool:
    """A budget that covers every mask asks for an exact answer, which 16 bits would spoil."""
    return needs.own_precision or probe.game.features.is_enumerated_by(probe.budget)


class _Search:
    """Tries tunings from the fastest down, until every input has accepted one or none is left."""

    def __init__(
        self, variants: TunedVariants, batcher: Batcher, options: EngineOptions, needs: Needs, tolerance: float | None
    ) -> None:
        self._variants = variants
        self._batcher = batcher
        self._options = options
        self._needs = needs
        self._tolerance = tolerance

    def run(self, probes: list[Probe], own_precision: bool) -> list[Probe]:
        is_forced = self._options.forced_dtype is not None and not own_precision
        waiting = list(range(len(probes)))
        model, device = self._variants.model, self._variants.device
        for tuning in candidate_tunings(model, device, probes[0].masker.shape, self._options, own_precision):
            is_16_bit = not own_precision and self._computes_in_16_bits(tuning)
            limit = math.inf if is_forced else self._error_limit(is_16_bit)
            errors = self._errors(tuning, [probes[index] for index in waiting])
            for index, error in zip(waiting, errors, strict=True):
                probe = probes[index]
                probe = replace(probe, n_evals=probe.n_evals + len(probe.masks))
                if math.isfinite(error) and error <= limit:
                    # A model that is given in 16 bits has an error already.
                    total_error = math.hypot(probe.game.precision_error, error if is_16_bit else 0.0)
                    game = replace(probe.game, precision_error=total_error)
                    probe = replace(probe, tuning=tuning, game=game)
                probes[index] = probe
            waiting = [index for index in waiting if probes[index].tuning is None]
            if not waiting:
                break
        if is_forced and waiting:
            raise ValueError(
                f"The model fails, or its outputs overflow, in {self._options.precision}. "
                "Use precision='auto' or 'full'."
            )
        return probes

    def _computes_in_16_bits(self, tuning: Tuning) -> bool:
        dtype = tuning.half or self._variants.model.dtype
        return dtype is not None and dtype.itemsize == 2

    def _error_limit(self, is_16_bit: bool) -> float:
        limit = _SHARE_FOR_16_BITS if is_16_bit else SHARE_FOR_ROUNDING
        if self._tolerance is None:
            return limit
        return min(limit, self._tolerance / 2)  # more masks cannot remove this error, so it must leave them room

    def _errors(self, tuning: Tuning, probes: Sequence[Probe]) -> list[float]:
        try:
            runner = self._variants.get(tuning).runner()
            return measure_errors(runner, probes, self._batcher, self._needs.sums_to_difference)
        except Exception:  # the model ran as given a moment ago, so whatever failed is this tuning's fault
            return [math.inf] * len(probes)


def candidate_tunings(
    model: ModelAdapter, device: torch.device, row_shape: tuple[int, ...], options: EngineOptions, own_precision: bool
) -> list[Tuning]:
    """What to try, the fastest first."""
    channels_last = len(row_shape) == 3 and model.may_prefer_channels_last
    if options.forced_dtype is not None and not own_precision:
        layouts = [True, False] if channels_last else [False]
        return [Tuning(options.forced_dtype, layout) for layout in layouts]

    tunings = []
    if options.precision == "auto" and not own_precision and model.dtype in (torch.float32, None):
        tunings += [Tuning(half, channels_last) for half in fast_dtypes(device)]
    if channels_last:
        tunings.append(Tuning(None, channels_last=True))
    return tunings


def measure_errors(runner: Runner, probes: Sequence[Probe], batcher: Batcher, with_empty_mask: bool) -> list[float]:
    """Run each probe's masks again, and give the error as a share of the outputs' spread, in the worst target.

    The wholly hidden input often lies far from all others, and would make any error look small. So it counts only
    `with_empty_mask`, which is for a method whose values account for that whole gap.
    """
    jobs = [Job(probe.masker, probe.masks, {"values": probe.readout}, first_background_only=True) for probe in probes]
    errors = []
    for probe, outputs in zip(probes, batcher.run(runner, jobs), strict=True):
        values, reference = outputs["values"], probe.outputs
        if not with_empty_mask:
            values, reference = without_empty_mask(values), without_empty_mask(reference)
        errors.append(_relative_error(values, reference))
    return torch.stack(errors).tolist()


def _relative_error(values: Tensor, reference: Tensor) -> Tensor:
    """The greatest of the targets' root-mean-square errors over their spreads. NaN counts as infinite."""
    error = (values - reference).square().mean(0).sqrt()
    share = torch.where(error == 0, 0.0, error / reference.std(0))
    return share.nan_to_num(nan=torch.inf, posinf=torch.inf).max()
