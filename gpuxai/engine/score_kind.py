"""What a model's scores mean: as the user or the adapter says, or else as the probe proves."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gpuxai.core.masker import DeviceMasker
from gpuxai.core.model import ModelAdapter, ScoreKind
from gpuxai.core.probabilities import in_unit_range, rows_sum_to_one
from gpuxai.engine import cost
from gpuxai.engine.batches import Batcher, Runner
from gpuxai.engine.last_operation import LastOperation

_EXACT_SUM = 1e-3  # rows that sum to 1 this closely are probabilities, whatever operation gave them

SAY_WHICH = "Say which with scores='logits' or scores='probabilities' (--scores on the command line)."


def kind_from_values(model: ModelAdapter, scores: Tensor) -> ScoreKind:
    """What the adapter knows, or else what a probe's scores `[P, C]` prove by themselves."""
    if model.known_kind is None:
        if _are_labels(model, scores):
            return ScoreKind.LABELS
        if not in_unit_range(scores):
            return ScoreKind.LOGITS
        return ScoreKind.PROBABILITIES if rows_sum_to_one(scores, _EXACT_SUM) else ScoreKind.UNKNOWN
    if not model.known_kind.is_probability:
        return model.known_kind
    if not in_unit_range(scores):
        raise ValueError(
            f"The model's scores should be probabilities, but they run from {float(scores.min()):.4g} to "
            f"{float(scores.max()):.4g}. If they are logits, pass scores='logits'."
        )
    return _probabilities(scores)


def kind_from_operation(
    batcher: Batcher, runner: Runner, maskers: Sequence[DeviceMasker], masks: Sequence[Tensor]
) -> ScoreKind:
    """Run the masks while watching which operation makes the scores: logits, probabilities, or still unknown."""
    kinds = set()

    def watched(batch: Any, n_rows: int) -> Tensor:
        with cost.uncompiled(), LastOperation() as operations:
            scores = runner.forward(batch, n_rows)
        kinds.add(operations.kind_of(scores))
        return scores

    batcher.scores(replace(runner, forward=watched), maskers, masks)
    return kinds.pop() if len(kinds) == 1 else ScoreKind.UNKNOWN


def with_operation(kind: ScoreKind, by_operation: ScoreKind, scores: Tensor) -> ScoreKind:
    """Settle a kind that the values left unknown, as far as can be."""
    if kind is not ScoreKind.UNKNOWN:
        return kind
    if by_operation is ScoreKind.LOGITS:
        return by_operation
    if by_operation is ScoreKind.PROBABILITIES or rows_sum_to_one(scores):
        return _probabilities(scores)
    return kind


def logits_or_probabilities(kind: ScoreKind, scores: Tensor, purpose: str) -> ScoreKind:
    """The kind, for a `purpose` that can use no other."""
    if scores.dtype == torch.bool:  # hard decisions are probabilities of 0 and 1
        return _probabilities(scores)
    if kind is ScoreKind.LABELS:  # or counts, which are judged like any other numbers
        kind = ScoreKind.UNKNOWN if in_unit_range(scores) else ScoreKind.LOGITS
    if kind is ScoreKind.AMOUNTS:
        raise ValueError(
            f"{purpose} is for a classifier, and this model is a regressor. Leave it out, or if the model does return "
            "logits or probabilities, say which with scores=."
        )
    if kind is ScoreKind.UNKNOWN:
        raise ValueError(
            f"{purpose} depends on whether the model returns logits or probabilities. Its scores lie from 0 to 1, "
            f"so they could be either. {SAY_WHICH}"
        )
    return kind


def _probabilities(scores: Tensor) -> ScoreKind:
    return ScoreKind.PROBABILITIES if rows_sum_to_one(scores) else ScoreKind.INDEPENDENT_PROBABILITIES


def _are_labels(model: ModelAdapter, scores: Tensor) -> bool:
    """One column of integers; or of whole numbers, if an `output` function made them from a classifier's scores."""
    if scores.shape[1] > 1:
        return False
    if not scores.is_floating_point():
        return True
    return model.is_classifier and bool((scores % 1 == 0).all())
