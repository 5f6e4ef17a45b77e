"""Shapley values."""

from dataclasses import dataclass

from gpuxai.checks import one_of
from gpuxai.estimation.estimators import ESTIMATORS
from gpuxai.estimation.laws import ShapleyLaw
from gpuxai.estimation.rounds import estimate
from gpuxai.game import Attribution, Effort, Player


@dataclass(frozen=True, kw_only=True)
class Shap:
    """Shapley values: each feature's fair share of the prediction minus the output with all hidden.

    Args:
        estimator: "regression", "surrogate", or "auto" to choose by the kind of input.
    """

    estimator: str = "auto"

    name = "shap"

    def __post_init__(self) -> None:
        one_of("estimator", self.estimator, ESTIMATORS)

    def attribute(self, player: Player, effort: Effort) -> list[Attribution]:
        return estimate(ShapleyLaw(), self.estimator, player, effort)
