"""Shapley values."""

from dataclasses import dataclass

from gpuxai.core.game import Attribution, Effort, Player
from gpuxai.estimation.distributions import ShapleyLaw
from gpuxai.estimation.rounds import estimate
from gpuxai.methods.least_squares import LeastSquares


@dataclass(frozen=True, kw_only=True)
class Shap(LeastSquares):
    """Shapley values: each feature's fair share of the prediction minus the output with all hidden.

    Args:
        estimator: "regression", "surrogate", or "auto" to choose by the kind of input.
    """

    name = "shap"
    sums_to_difference = True

    def attribute(self, player: Player, effort: Effort) -> list[Attribution]:
        return estimate(ShapleyLaw(), self.estimator, player, effort)
