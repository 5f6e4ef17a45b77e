"""The options of one call, checked once."""

from dataclasses import dataclass, field, replace

from gpuxai.core.checks import number_above, whole_number
from gpuxai.core.features import LEAST_MAP_BUDGET, MAX_FEATURES, Features, UniformSizes
from gpuxai.core.method import Method
from gpuxai.methods import resolve

MAX_BUDGET = 20_000_000
MAX_MASK_ENTRIES = 4_000_000_000  # budget times features: the bytes that the masks take


@dataclass(frozen=True)
class Request:
    method: Method
    budget: int | None
    tolerance: float | None
    seed: int
    # The numbers of features and targets on which a user's method has passed its dry run.
    tried_sizes: set[tuple[int, int]] = field(default_factory=set, compare=False)

    @staticmethod
    def of(method: str | Method, budget: int | None, tolerance: float | None, seed: int) -> "Request":
        method = resolve(method)
        if tolerance is not None and not method.stops_early:
            raise ValueError(f"The method {method.name!r} cannot work to a tolerance. Give it a budget instead.")
        return Request(
            method,
            None if budget is None else whole_number("budget", budget, 1),
            None if tolerance is None else number_above("tolerance", tolerance, 0),
            whole_number("seed", seed, 0),
        )

    def budget_for(self, features: Features) -> int:
        """The masks to spend on an input, which must be within the limits on size."""
        if self.method.requirements().reads != "trees":  # which need no masks
            check_n_features(features.count)
        budget = self.method.usable_budget(features, self.budget)
        most = min(MAX_BUDGET, MAX_MASK_ENTRIES // features.count)
        if budget > most:
            raise ValueError(
                f"A budget of {budget:,} is past the limit of {most:,} for {features.count} features. Lower it."
            )
        return budget

    def budget_before_probe(self, features: Features) -> int:
        """As `budget_for`. A budget that would do with a feature map passes for now, if the model may have one."""
        if self.budget is not None and self.budget >= LEAST_MAP_BUDGET and self._may_have_map(features):
            features = replace(features, has_feature_map=True)
        return self.budget_for(features)

    def budget_after_probe(self, features: Features, budget: int) -> int:
        """A feature map lowers the default. Without one, the budget that passed before may now be refused."""
        if not self._may_have_map(features):
            return budget
        settled = self.budget_for(features)
        return settled if self.budget is None and features.has_feature_map else budget

    def _may_have_map(self, features: Features) -> bool:
        is_text = isinstance(features.neighbourhood, UniformSizes)
        return self.method.requirements().feature_map != "never" and not features.cheap and not is_text


def check_n_features(n_features: int, remedy: str = "Group them first.") -> None:
    if n_features > MAX_FEATURES:
        raise ValueError(f"There are {n_features:,} features, and the limit is {MAX_FEATURES:,}. {remedy}")
