"""What the methods that are a weighted linear fit have in common."""

from dataclasses import dataclass

from gpuxai.core.checks import one_of
from gpuxai.core.features import Bins, Features, least_budget
from gpuxai.core.method import UNLIMITED, BatchedMethod, Budgets
from gpuxai.estimation.estimators import ESTIMATORS


@dataclass(frozen=True, kw_only=True)
class LeastSquares(BatchedMethod):
    """The base of SHAP, LIME and Banzhaf, which differ only in the weights that they pass to `estimate`."""

    estimator: str = "auto"

    stops_early = True
    seeded = True

    def __post_init__(self) -> None:
        one_of("estimator", self.estimator, ESTIMATORS)

    def budgets(self, features: Features) -> Budgets:
        most = 1 << features.count
        if isinstance(features.neighbourhood, Bins):  # values are drawn anew, so one mask has many outputs
            most = UNLIMITED
        least = least_budget(features.count)
        return Budgets(least=min(least, most), default=features.default_budget, most=most)
