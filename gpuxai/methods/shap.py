"""Shapley values."""

from dataclasses import dataclass, replace

from gpuxai.core.attribution import Attribution
from gpuxai.core.evaluator import Evaluator
from gpuxai.core.method import Needs, SamplingOptions
from gpuxai.estimation.distributions import ShapleyDistribution
from gpuxai.estimation.each_background import shap_by_background
from gpuxai.estimation.rounds import estimate
from gpuxai.methods.least_squares import LeastSquares


@dataclass(frozen=True, kw_only=True)
class Shap(LeastSquares):
    """Shapley values: each feature's fair share of the prediction minus the output with all hidden.

    Args:
        estimator: "regression", "surrogate", "feature_map", or "auto" to choose by the input and the model.
    """

    name = "shap"

    def requirements(self) -> Needs:
        return replace(super().requirements(), sums_to_difference=True, backgrounds_apart=True)

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        if evaluator.games[0].features.differences is not None:
            return shap_by_background(self.estimator, evaluator, options)
        return estimate(ShapleyDistribution(), self.estimator, evaluator, options)
