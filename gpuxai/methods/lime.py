"""LIME: a weighted linear model around the input."""

from dataclasses import dataclass, replace

from torch import Tensor

from gpuxai.core.checks import number_above, one_of, whole_number
from gpuxai.core.game import Attribution, Bins, Budgets, Effort, Features, Player
from gpuxai.estimation import selection
from gpuxai.estimation.distributions import BinLaw, CoinLaw, SizeLaw
from gpuxai.estimation.estimators import Played
from gpuxai.estimation.nonlinear import interactions, local_tree
from gpuxai.estimation.rounds import estimate
from gpuxai.estimation.sampling import Law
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

    def budgets(self, features: Features) -> Budgets:
        budgets, n_features = super().budgets(features), features.n_features
        if features.law != "sizes" or n_features < 16:
            return budgets
        # Half of a text's masks have almost no weight. Near 2D the rest barely fix the line, or its error bars.
        return budgets._replace(least=5 * n_features // 2)

    def _law(self, features: Features) -> Law | BinLaw:
        if isinstance(features.law, Bins):
            return BinLaw(self.kernel_width)
        return (SizeLaw if features.law == "sizes" else CoinLaw)(self.kernel_width or 0.25)

    def attribute(self, player: Player, effort: Effort) -> list[Attribution]:
        select = None if self.top_k is None else self._select
        extend = self._extend if self.tree_depth or self.interactions else None
        return estimate(self._law(player.games[0].features), self.estimator, player, effort, select, extend)

    def _extend(self, played: Played, found: Attribution) -> Attribution:
        sample, targets = played.sample, played.columns[:, : played.n_targets].T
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
