"""LIME: a weighted linear model around the input."""

import functools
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
_MOST_FORWARD = 6  # features that "auto" chooses by forward selection, as in lime
_KERNEL_WIDTH = 0.25  # lime's, for images and text
_LEAST_KERNEL_WIDTH = 0.03  # below it only the whole input has any weight, and no line is defined
_MOST_TREE_DEPTH = 6
_MOST_INTERACTIONS = 100
_LONG_TEXT = 16  # features, from which a text has a greater least budget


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
        estimator: "regression", "surrogate", "feature_map", or "auto" to choose by the input and the model.
    """

    kernel_width: float | None = None
    top_k: int | None = None
    selection: str = "auto"
    tree_depth: int = 0
    interactions: int = 0

    name = "lime"

    def __post_init__(self) -> None:
        if self.kernel_width is not None:
            kernel_width = number_above("kernel_width", self.kernel_width, _LEAST_KERNEL_WIDTH)
            object.__setattr__(self, "kernel_width", kernel_width)
        if self.top_k is not None:
            object.__setattr__(self, "top_k", whole_number("top_k", self.top_k, 1))
        object.__setattr__(self, "tree_depth", whole_number("tree_depth", self.tree_depth, 0, _MOST_TREE_DEPTH))
        object.__setattr__(self, "interactions", whole_number("interactions", self.interactions, 0, _MOST_INTERACTIONS))
        one_of("selection", self.selection, ("auto", *_SELECTIONS))
        super().__post_init__()

    def requirements(self) -> Needs:
        needs = replace(super().requirements(), table_fill="bins")
        if self.tree_depth or self.interactions:  # these are fitted to the outputs alone, and need all their masks
            return replace(needs, feature_map="never")
        return needs

    def budgets(self, features: Features) -> Budgets:
        budgets = super().budgets(features)
        if isinstance(features.neighbourhood, UniformSizes) and features.count >= _LONG_TEXT:
            # Half of a text's masks have almost no weight. Of 2D masks, the rest barely fix the line or its error bars.
            return budgets._replace(least=5 * features.count // 2)
        return budgets

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        distribution = self._distribution(evaluator.games[0].features)
        select = None
        if self.top_k is not None:
            select = functools.partial(self._select, self.top_k)
        if not self.tree_depth and not self.interactions:
            return estimate(distribution, self.estimator, evaluator, options, select)
        estimates = estimate_with_samples(distribution, self.estimator, evaluator, options, select)
        return [self._with_nonlinear_fits(attribution, evaluated) for attribution, evaluated in estimates]

    def _distribution(self, features: Features) -> AnyDistribution:
        """lime weighs masks in one way for tables, in another for text, and in a third for images."""
        if isinstance(features.neighbourhood, Bins):
            return BinDistribution(self.kernel_width)
        kernel_width = self.kernel_width or _KERNEL_WIDTH
        if isinstance(features.neighbourhood, UniformSizes):
            return UniformSizeDistribution(kernel_width)
        return CoinDistribution(kernel_width)

    def _select(self, k: int, features: Features, values: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """From the values and variance `[T, D]` of the fit on all features to those of the fit on `k` of them."""
        if k >= features.count:
            return values, variance
        if self.selection != "auto":
            choose = _SELECTIONS[self.selection]
        elif k <= _MOST_FORWARD:
            choose = selection.forward
        else:
            choose = selection.highest_weights
        gram = selection.exact_gram(self._distribution(features), features).to(values.device)
        return selection.refit(gram, values, variance, choose(gram, values, k))

    def _with_nonlinear_fits(self, attribution: Attribution, evaluated: EvaluatedSample) -> Attribution:
        """Add the tree and the interactions that were asked for, for each target."""
        sample = evaluated.sample
        by_target = evaluated.outputs.T  # [T, M]
        if self.tree_depth:
            trees = tuple(local_tree(sample, outputs, self.tree_depth) for outputs in by_target)
            attribution = replace(attribution, trees=trees)
        if self.interactions:
            pairs = tuple(interactions(sample, outputs, self.interactions) for outputs in by_target)
            attribution = replace(attribution, interactions=pairs)
        return attribution
