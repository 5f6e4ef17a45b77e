"""The probe's forward passes, which settle how rows may be batched and show what kind of model this is."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpuxai.core.masker import DeviceMasker
from gpuxai.core.model import UnreadableScoresError
from gpuxai.engine import cost, independence
from gpuxai.engine.batches import Batcher, Batching
from gpuxai.engine.folding import FoldFinder, Folds
from gpuxai.engine.options import EngineOptions
from gpuxai.engine.replica import can_replicate
from gpuxai.engine.variants import Variant

REFUSALS = (RuntimeError, ValueError, TypeError, IndexError, AssertionError)  # how a model rejects an input


class Observed(NamedTuple):
    """What watching the probe's forward passes showed of the model."""

    folds: Folds  # the batch norms that a tuned copy may fold into their convolutions
    is_cheap: bool = False  # as in `Game.cheap`
    is_too_light_to_tune: bool = False
    is_non_torch: bool = False  # it runs in another library, such as NumPy
    half: torch.dtype | None = None  # the 16-bit type that it computes in as given, if any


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
    extended, checked_rows = zip(*map(independence.with_complement, masks), strict=True)
    pairs = [input_masks[rows] for input_masks, rows in zip(extended, checked_rows, strict=True)]
    ways = [way for way in Batching if way is not Batching.UNPADDED or maskers[0].pads_rows]
    runner = as_given.runner()
    for n_tries, batching in enumerate(ways, 1):
        batcher.batching = batching
        scores, observed = _run_watched(as_given, batcher, options, maskers, extended)

        failure_alone = None
        try:
            apart = independence.scores_apart(batcher, runner, maskers, pairs)
        except REFUSALS as error:  # such as from a model that ends in squeeze(), and so loses an axis of one row
            failure_alone = error
            apart = independence.scores_apart(batcher, runner, maskers, pairs, copies=2)

        comparisons = zip(scores, checked_rows, apart, strict=True)
        if all(independence.agree(*comparison, observed.half) for comparison in comparisons):
            n_evals = [n_tries * (len(input_masks) + independence.N_CHECKED) for input_masks in extended]
            if failure_alone is not None:
                n_evals[0] += independence.N_CHECKED
            asked_for = [rows[: len(input_masks)] for rows, input_masks in zip(scores, masks, strict=True)]
            return Answers(asked_for, n_evals, observed)
        if failure_alone is not None:
            raise ValueError(
                "The model's answer for a row changes with the rest of its batch, and it fails on one row alone, so it "
                f"has no one prediction to explain. {independence.CALL_EVAL}, and give it fixed statistics."
            ) from failure_alone
    raise ValueError(
        "The model gave two different answers for one input, so it has no one prediction to explain. "
        f"{independence.CALL_EVAL}, and turn off whatever else is random or remembers earlier calls."
    )


def _run_watched(
    as_given: Variant,
    batcher: Batcher,
    options: EngineOptions,
    maskers: Sequence[DeviceMasker],
    masks: Sequence[Tensor],
) -> tuple[list[Tensor], Observed]:
    """The scores, with the torch operations that made them watched for batch norms and counted."""
    device = as_given.format.device
    finder = _fold_finder(as_given)
    try:
        with finder or nullcontext(), cost.counting() as work:
            scores = batcher.scores(as_given.runner(), maskers, masks)
    except UnreadableScoresError:  # the model ran, and this error says what to do
        raise
    except (RuntimeError, TypeError) as error:
        error.add_note(maskers[0].batch_note(device))
        raise

    masker = maskers[0]
    n_rows = sum(len(rows) for rows in masks)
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
        half=next((dtype for dtype in dtypes if dtype in (torch.float16, torch.bfloat16)), None),
    )


def _fold_finder(as_given: Variant) -> FoldFinder | None:
    """None unless a tuned copy could be made of the very module that is about to run, with something to fold."""
    module = as_given.function
    if module is not as_given.model.function or not isinstance(module, nn.Module) or not can_replicate(module):
        return None
    finder = FoldFinder(module)
    return finder if finder.has_candidates else None
