"""What the methods that are a weighted linear fit have in common."""

from dataclasses import dataclass

from gpuxai.core.checks import one_of
from gpuxai.core.features import Bins, Features
from gpuxai.core.method import BatchedMethod, Budgets
from gpuxai.estimation.estimators import ESTIMATORS


@dataclass(frozen=True, kw_only=True)
class LeastSquares(BatchedMethod):
    estimator: str = "auto"

    stops_early = True
    seeded = True

    def __post_init__(self) -> None:
        one_of("estimator", self.estimator, ESTIMATORS)

    def budgets(self, features: Features) -> Budgets:
        n = features.count
        most = 1 << (62 if isinstance(features.neighbourhood, Bins) else n)  # with bins, one mask has many outputs
        return Budgets(least=min(most, 2 * n + 2), default=features.default_budget, most=most)
