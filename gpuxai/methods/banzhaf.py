"""Banzhaf values."""

import math
from dataclasses import dataclass

from gpuxai.core.attribution import Attribution
from gpuxai.core.evaluator import Evaluator
from gpuxai.core.method import SamplingOptions
from gpuxai.estimation.distributions import CoinDistribution
from gpuxai.estimation.rounds import estimate
from gpuxai.methods.least_squares import LeastSquares


@dataclass(frozen=True, kw_only=True)
class Banzhaf(LeastSquares):
    """Each feature's mean effect when every other is kept by a fair coin: LIME with no kernel.

    Args:
        estimator: "regression", "surrogate", "feature_map", or "auto" to choose by the input and the model.
    """

    name = "banzhaf"

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        return estimate(CoinDistribution(math.inf), self.estimator, evaluator, options)
