"""LIME: a weighted linear model around the input."""

from dataclasses import dataclass, replace

from torch import Tensor

from gpuxai.core.attribution import Attribution
from gpuxai.core.checks import number_above, one_of, whole_number
from gpuxai.core.evaluator import Evaluator
from gpuxai.core.features import Bins, Features, UniformSizes
from gpuxai.core.method import Budgets, Needs, SamplingOptions
from gpuxai.estimation import selection
from gpuxai.estimation.distributions import AnyDistribution, BinDistribution, CoinDistribution, UniformSizeDistribution
from gpuxai.estimation.evaluated import EvaluatedSample
from gpuxai.estimation.nonlinear import interactions, local_tree
from gpuxai.estimation.rounds import estimate, estimate_with_samples
from gpuxai.methods.least_squares import LeastSquares

_SELECTIONS = {"forward": selection.forward, "highest_weights": selection.highest_weights}


@dataclass(frozen=True, kw_only=True)
class Lime(LeastSquares):
    """The weighted linear fit that the lime package converges to, without its ridge penalty.

    Args:
        kernel_width: how fast a mask's weight falls with its distance from the whole input. The default is 0.25
            in cosine distance; for tables, 0.75·√D in the root of the number of features hidden.
        top_k: fit only this many features for each target; the others get zero.
        selection: how they are chosen: "forward", "highest_weights", or "auto", which is forward up to six.
        tree_depth: also fit a decision tree of this depth to the same calls, as the result's `trees`.
        interactions: also find up to this many pairs that act together, as the result's `interactions`.
        estimator: "regression", "surrogate", or "auto" to choose by the kind of input.
    """

    kernel_width: float | None = None
    top_k: int | None = None
    selection: str = "auto"
    tree_depth: int = 0
    interactions: int = 0

    name = "lime"

    def __post_init__(self) -> None:
        if self.kernel_width is not None:  # below 0.03 only the whole input has any weight, and no line is defined
            object.__setattr__(self, "kernel_width", number_above("kernel_width", self.kernel_width, 0.03))
        if self.top_k is not None:
            object.__setattr__(self, "top_k", whole_number("top_k", self.top_k, 1))
        object.__setattr__(self, "tree_depth", whole_number("tree_depth", self.tree_depth, 0, 6))
        object.__setattr__(self, "interactions", whole_number("interactions", self.interactions, 0, 100))
        one_of("selection", self.selection, ("auto", *_SELECTIONS))
        super().__post_init__()

    def requirements(self) -> Needs:
        return Needs(table_fill="bins")

    def budgets(self, features: Features) -> Budgets:
        budgets, n_features = super().budgets(features), features.count
        if not isinstance(features.neighbourhood, UniformSizes) or n_features < 16:
            return budgets
        # Half of a text's masks have almost no weight. Near 2D the rest barely fix the line, or its error bars.
        return budgets._replace(least=5 * n_features // 2)

    def _law(self, features: Features) -> AnyDistribution:
        if isinstance(features.neighbourhood, Bins):
            return BinDistribution(self.kernel_width)
        return (UniformSizeDistribution if isinstance(features.neighbourhood, UniformSizes) else CoinDistribution)(
            self.kernel_width or 0.25
        )

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        select = None if self.top_k is None else self._select
        distribution = self._law(evaluator.games[0].features)
        if not self.tree_depth and not self.interactions:
            return estimate(distribution, self.estimator, evaluator, options, select)
        estimates = estimate_with_samples(distribution, self.estimator, evaluator, options, select)
        return [self._extend(evaluated, attribution) for attribution, evaluated in estimates]

    def _extend(self, played: EvaluatedSample, found: Attribution) -> Attribution:
        sample, targets = played.sample, played.outputs.T
        if self.tree_depth:
            found = replace(found, trees=tuple(local_tree(sample, own, self.tree_depth) for own in targets))
        if self.interactions:
            found = replace(found, interactions=tuple(interactions(sample, own, self.interactions) for own in targets))
        return found

    def _select(self, features: Features, values: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        if self.top_k is None or self.top_k >= values.shape[1]:
            return values, variance
        choose = _SELECTIONS.get(self.selection, selection.forward if self.top_k <= 6 else selection.highest_weights)
        gram = selection.exact_gram(self._law(features), features).to(values.device)
        return selection.refit(gram, values, variance, choose(gram, values, self.top_k))
