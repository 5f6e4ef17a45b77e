"""The probe's forward passes, which settle how rows may be batched and show what kind of model this is."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpuxai.core.masker import DeviceMasker
from gpuxai.core.model import ModelAdapter, UnreadableScoresError
from gpuxai.engine import cost, independence
from gpuxai.engine.batches import Batcher, Batching, Runner
from gpuxai.engine.folding import FoldFinder, Folds
from gpuxai.engine.independence import Trial
from gpuxai.engine.options import HALF_DTYPES, EngineOptions
from gpuxai.engine.own_rounding import in_float32
from gpuxai.engine.pooling import PoolingWatcher
from gpuxai.engine.replica import can_replicate
from gpuxai.engine.training_mode import CALL_EVAL, ScriptedNorms
from gpuxai.engine.variants import Variant

REFUSALS = (RuntimeError, ValueError, TypeError, IndexError, AssertionError)  # how a model rejects an input


class Observed(NamedTuple):
    """What watching the probe's forward passes showed of the model."""

    folds: Folds  # the batch norms that a tuned copy may fold into their convolutions
    is_cheap: bool = False  # as in `Game.cheap`
    is_too_light_to_tune: bool = False
    is_non_torch: bool = False  # it runs in another library, such as NumPy
    half: torch.dtype | None = None  # the 16-bit type that it computes in as given, if any
    n_poolings: int = 0  # the global average poolings in a forward pass
    repays_map: bool = False  # it does enough work for the fit to its feature map to save time


class Answers(NamedTuple):
    scores: list[Tensor]  # [P, C] for each input
    n_evals: list[int]
    observed: Observed


def run_independently(
    as_given: Variant,
    batcher: Batcher,
    options: EngineOptions,
    maskers: Sequence[DeviceMasker],
    masks: Sequence[Tensor],
) -> Answers:
    """Each input's scores on its masks, batched in the fastest way in which a row gets the answer that it would alone.

    The batcher is left set to that way.
    """
    is_trusted = as_given.model.promises_independent_rows
    trials = [Trial.of(masker, input_masks, is_trusted) for masker, input_masks in zip(maskers, masks, strict=True)]
    calls = _Calls(batcher, trials)
    for batching in _ways_to_batch(maskers[0], as_given.model, options):
        batcher.batching = batching
        scores, observed = _run_watched(as_given, calls, options)
        if _is_independent(calls, as_given.runner(), scores, observed.half):
            asked_for = [rows[: len(input_masks)] for rows, input_masks in zip(scores, masks, strict=True)]
            return Answers(asked_for, calls.n_evals, observed)
        if batching is not Batching.ALONE:
            calls.check_not_training(as_given.runner())
    raise ValueError(
        "The model gave two different answers for one input, so it has no one prediction to explain. "
        f"Turn off whatever in it is random or remembers earlier calls. {CALL_EVAL}."
    )


def _ways_to_batch(masker: DeviceMasker, model: ModelAdapter, options: EngineOptions) -> list[Batching]:
    if not masker.pads_rows:
        return [Batching.ANY, Batching.ALONE]
    # A network of the user's own may feel its padding on only a few texts, as one that pools by a maximum does.
    # So it gets none, unless compiling asks for one shape.
    if model.text_input.needs_tokenizer or options.compile:
        return list(Batching)
    return [Batching.UNPADDED, Batching.ALONE]


class _Calls:
    """Runs some inputs' trials, and counts each input's model calls."""

    def __init__(self, batcher: Batcher, trials: Sequence[Trial]) -> None:
        self.trials = trials
        self.n_evals = [0] * len(trials)
        self._batcher = batcher

    def together(self, runner: Runner) -> list[Tensor]:
        scores = independence.run_together(self._batcher, runner, self.trials)
        for index, trial in enumerate(self.trials):
            self.n_evals[index] += len(trial.masks)
        return scores

    def agree_apart(self, runner: Runner, together: list[Tensor], rounding: float = 0.0) -> bool:
        failure_alone = None
        try:
            apart = independence.run_apart(self._batcher, runner, self.trials)
        except REFUSALS as error:  # such as from a model that ends in squeeze(), and so loses an axis of one row
            failure_alone = error
            apart = independence.run_apart(self._batcher, runner, self.trials, copies=2)
            self.n_evals[0] += len(self.trials[0].checked)
        for index, trial in enumerate(self.trials):
            self.n_evals[index] += len(trial.checked)

        agree = independence.all_agree(self.trials, together, apart, rounding)
        if not agree and failure_alone is not None:
            raise ValueError(
                "The model's answer for a row changes with the rest of its batch, and it fails on one row alone, so it "
                f"has no one prediction to explain. Give it fixed statistics. {CALL_EVAL}."
            ) from failure_alone
        return agree

    def check_not_training(self, runner: Runner) -> None:
        ends = self.trials[0].only([0, 1])
        with cost.uncompiled(), ScriptedNorms() as norms:
            independence.run_together(self._batcher, runner, [ends])
        norms.check()
        self.n_evals[0] += len(ends.masks)


def _is_independent(calls: _Calls, runner: Runner, scores: list[Tensor], half: torch.dtype | None) -> bool:
    if half is None:
        return calls.agree_apart(runner, scores)
    # The rounding of 16 bits would hide much, so the rows are compared in float32 if the model allows that.
    wide_runner = in_float32(runner)
    try:
        wide_scores = calls.together(wide_runner)
    except (RuntimeError, TypeError):
        return calls.agree_apart(runner, scores, rounding=torch.finfo(half).eps)
    return calls.agree_apart(wide_runner, wide_scores)


def _run_watched(as_given: Variant, calls: _Calls, options: EngineOptions) -> tuple[list[Tensor], Observed]:
    """The scores, with the torch operations that made them watched for batch norms and counted."""
    masker = calls.trials[0].masker
    device = as_given.format.device
    finder = _fold_finder(as_given)
    runner, poolings = as_given.runner(), PoolingWatcher()

    def forward(batch: Any, n_rows: int) -> Tensor:
        with poolings:
            return runner.forward(batch, n_rows)

    try:
        with finder or nullcontext(), cost.counting() as work:
            scores = calls.together(replace(runner, forward=forward))
    except UnreadableScoresError:  # the model ran, and this error says what to do
        raise
    except (RuntimeError, TypeError) as error:
        error.add_note(masker.batch_note(device))
        raise

    n_rows = sum(len(rows) for rows in scores)
    on_cpu = device.type == "cpu"
    cheap_limit = options.cheap_multiply_adds or cost.cheap_limit(masker.shape)
    is_rendering_bound = on_cpu and work.is_under(cost.RENDERING_BOUND * math.prod(masker.shape), n_rows)
    # An image model that shows no work is more likely to be a scripted or exported network than NumPy code.
    shows_no_torch = as_given.model.module is None and work.multiply_adds == 0
    dtypes = (work.half, as_given.model.dtype, scores[0].dtype)
    return scores, Observed(
        folds=finder.folds() if finder else {},
        is_cheap=work.is_under(cheap_limit, n_rows),
        is_too_light_to_tune=is_rendering_bound or work.multiply_adds < masker.least_work_to_tune * n_rows,
        is_non_torch=on_cpu and shows_no_torch and masker.features.cheap,
        half=next((dtype for dtype in dtypes if dtype in HALF_DTYPES.values()), None),
        n_poolings=0 if masker.pads_rows else poolings.count,  # a text's tokens move as its words are hidden
        repays_map=work.multiply_adds >= cost.MAP_WORK * n_rows,
    )


def _fold_finder(as_given: Variant) -> FoldFinder | None:
    """None unless a tuned copy could be made of the very module that is about to run, with something to fold."""
    module = as_given.function
    if module is not as_given.model.function or not isinstance(module, nn.Module) or not can_replicate(module):
        return None
    finder = FoldFinder(module)
    return finder if finder.has_candidates else None
