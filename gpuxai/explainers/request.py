"""The options of one call, checked once."""

from dataclasses import dataclass

from gpuxai.core.checks import number_above, whole_number
from gpuxai.core.game import Features, Method
from gpuxai.methods import resolve

MAX_FEATURES = 10_000
MAX_BUDGET = 20_000_000
MAX_MASK_ENTRIES = 4_000_000_000  # budget times features: the bytes that the masks take


@dataclass(frozen=True)
class Request:
    method: Method
    budget: int | None
    tolerance: float | None
    seed: int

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
        """The masks to spend on an input: never more than the method can use."""
        n_features = features.n_features
        if n_features > MAX_FEATURES:
            raise ValueError(f"There are {n_features:,} features, and the limit is {MAX_FEATURES:,}. Group them first.")
        least, default, useful = self.method.budgets(features)
        budget = min(self.budget or default, useful)
        if budget < least:
            raise ValueError(
                f"A budget of {budget} is too small for {n_features} features: the least is {least}. "
                "Raise the budget, or use fewer features (fewer cells, for occlusion)."
            )
        most = min(MAX_BUDGET, MAX_MASK_ENTRIES // n_features)
        if budget > most:
            raise ValueError(
                f"A budget of {budget:,} is past the limit of {most:,} for {n_features} features. Lower it."
            )
        return budget
