"""What a method that reads trees is told of the model."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class TreeContext:
    """The model on one row, for a method that reads its trees."""

    ensemble: Any  # the estimator, or the model as it was given
    scores: Tensor  # [C] float64, on the whole row
    score_units: str  # "probability" if the scores are known to be that, or else "raw"
    output: Any  # the explainer's `output` option
    predicted: int  # the column with the greatest score
