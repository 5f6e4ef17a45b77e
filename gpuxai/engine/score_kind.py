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
_OBJECTIONS = {
    ScoreKind.UNKNOWN: f"The model's scores lie from 0 to 1, so they could be either. {SAY_WHICH}",
    ScoreKind.LABELS: "The model returns one whole number. If that is a label, give the estimator itself, or a "
    f"function with a score for each class. Otherwise: {SAY_WHICH}",
    ScoreKind.AMOUNTS: f"The model is a regressor, so leave that out. If it does return one of those: {SAY_WHICH}",
    ScoreKind.LOG_PROBABILITIES: "The model returns the logarithms of probabilities. Pass output=torch.exp.",
}


def kind_from_values(model: ModelAdapter, scores: Tensor, output: str) -> ScoreKind:
    """What the adapter knows, or else what a probe's scores `[P, C]` prove by themselves."""
    if model.known_kind is not None and not model.known_kind.is_probability:
        return model.known_kind
    if model.known_kind is not None:
        if not in_unit_range(scores):
            raise ValueError(
                f"The model's scores should be probabilities, but they run from {float(scores.min()):.4g} to "
                f"{float(scores.max()):.4g}. If they are logits, pass scores='logits'."
            )
        return _probabilities(scores)

    if scores.dtype == torch.bool and output != "raw":  # hard decisions are probabilities of 0 and 1
        return _probabilities(scores)
    if _could_be_labels(model, scores, output):
        return ScoreKind.LABELS
    if in_unit_range(scores):
        return ScoreKind.PROBABILITIES if rows_sum_to_one(scores, _EXACT_SUM) else ScoreKind.UNKNOWN
    takes_sigmoid = output == "sigmoid" or (output != "raw" and scores.shape[1] == 1)
    could_be_logarithms = takes_sigmoid and bool((scores <= 0).all())
    return ScoreKind.UNKNOWN if could_be_logarithms else ScoreKind.LOGITS


def kind_from_operation(
    batcher: Batcher, runner: Runner, maskers: Sequence[DeviceMasker], masks: Sequence[Tensor]
) -> ScoreKind:
    """Run the masks while watching which operation makes the scores."""
    kinds = set()

    def watched(batch: Any, n_rows: int) -> Tensor:
        with cost.uncompiled(), LastOperation() as operations:
            scores = runner.forward(batch, n_rows)
        kinds.add(operations.kind_of(scores))
        return scores

    batcher.scores(replace(runner, forward=watched), maskers, masks)
    return kinds.pop() if len(kinds) == 1 else ScoreKind.UNKNOWN


def settle_unknown(scores: Tensor, by_operation: ScoreKind) -> ScoreKind:
    """The kind of scores whose values left it unknown, given what is known of the operation that made them."""
    if by_operation is ScoreKind.LOG_PROBABILITIES and not in_unit_range(scores):
        return by_operation
    if by_operation is ScoreKind.LOGITS or not in_unit_range(scores):
        return ScoreKind.LOGITS
    if by_operation is ScoreKind.PROBABILITIES or rows_sum_to_one(scores):
        return _probabilities(scores)
    return ScoreKind.UNKNOWN


def check_usable(kind: ScoreKind, purpose: str) -> None:
    """Refuse scores that are not known to be logits or probabilities, for a `purpose` that can use no others."""
    if kind in _OBJECTIONS:
        raise ValueError(f"{purpose} needs logits or probabilities. {_OBJECTIONS[kind]}")


def _probabilities(scores: Tensor) -> ScoreKind:
    return ScoreKind.PROBABILITIES if rows_sum_to_one(scores) else ScoreKind.INDEPENDENT_PROBABILITIES


def _could_be_labels(model: ModelAdapter, scores: Tensor, output: str) -> bool:
    """One column of integers; or of whole numbers, if an `output` function made them from a classifier's scores."""
    if scores.shape[1] > 1:
        return False
    if output == "sigmoid" and not in_unit_range(scores):  # whoever asks for a sigmoid of these means them as counts
        return False
    return not scores.is_floating_point() or (model.is_classifier and bool((scores % 1 == 0).all()))
