"""What the methods that are a weighted linear fit have in common."""

from dataclasses import dataclass

from gpuxai.core.checks import one_of
from gpuxai.core.features import LEAST_MAP_BUDGET, Bins, Features, least_budget, map_budget
from gpuxai.core.method import UNLIMITED, BatchedMethod, Budgets, Needs
from gpuxai.estimation.estimators import ESTIMATORS


@dataclass(frozen=True, kw_only=True)
class LeastSquares(BatchedMethod):
    """The base of SHAP, LIME and Banzhaf, which differ only in the weights that they pass to `estimate`."""

    estimator: str = "auto"

    stops_early = True
    seeded = True

    def __post_init__(self) -> None:
        one_of("estimator", self.estimator, ESTIMATORS)

    def requirements(self) -> Needs:
        if self.estimator == "auto":
            return Needs(feature_map="if it pays")
        return Needs(feature_map="always" if self.estimator == "feature_map" else "never")

    def usable_budget(self, features: Features, wanted: int | None) -> int:
        try:
            return super().usable_budget(features, wanted)
        except ValueError as too_small:
            is_image = features.geometry.segments is not None
            if (
                is_image
                and self.requirements().feature_map != "never"
                and self.budgets(features).least > LEAST_MAP_BUDGET
            ):
                hint = f"Only a large network that ends in a mean over its feature map can do with {LEAST_MAP_BUDGET}."
                raise ValueError(f"{too_small} {hint}") from None
            raise

    def budgets(self, features: Features) -> Budgets:
        most = 1 << features.count
        if isinstance(features.neighbourhood, Bins):  # values are drawn anew, so one mask has many outputs
            most = UNLIMITED
        least = least_budget(features.count)
        default = features.default_budget
        if features.has_feature_map:
            least = min(least, LEAST_MAP_BUDGET)
            default = min(default, map_budget(features.count))
        return Budgets(least=min(least, most), default=default, most=most)
