"""Shapley values."""

from dataclasses import dataclass

from gpuxai.core.attribution import Attribution
from gpuxai.core.evaluator import Evaluator
from gpuxai.core.method import Needs, SamplingOptions
from gpuxai.estimation.distributions import ShapleyDistribution
from gpuxai.estimation.rounds import estimate
from gpuxai.methods.least_squares import LeastSquares


@dataclass(frozen=True, kw_only=True)
class Shap(LeastSquares):
    """Shapley values: each feature's fair share of the prediction minus the output with all hidden.

    Args:
        estimator: "regression", "surrogate", or "auto" to choose by the kind of input.
    """

    name = "shap"

    def requirements(self) -> Needs:
        return Needs(sums_to_difference=True)

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        return estimate(ShapleyDistribution(), self.estimator, evaluator, options)
