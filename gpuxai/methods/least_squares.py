"""What the methods that are a weighted linear fit have in common."""

from dataclasses import dataclass

from gpuxai.checks import one_of
from gpuxai.estimation.estimators import ESTIMATORS
from gpuxai.game import Budgets, Features, MaskMethod


@dataclass(frozen=True, kw_only=True)
class LeastSquares(MaskMethod):
    estimator: str = "auto"

    stops_early = True
    seeded = True

    def __post_init__(self) -> None:
        one_of("estimator", self.estimator, ESTIMATORS)

    def budgets(self, features: Features) -> Budgets:
        n = features.n_features
        return Budgets(least=min(1 << n, 2 * n + 2), default=max(512, 20 * n), most=1 << n)
