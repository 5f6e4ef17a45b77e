"""The loop that SHAP, LIME and Banzhaf share: draw masks, evaluate them, and fit.

Without a tolerance there is one round, which spends the whole budget. With one, the sample grows round by round until
the error bars are narrow enough. A larger sample extends a smaller one, so no model call is made twice.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from gpuxai.core.attribution import Attribution
from gpuxai.core.evaluator import Evaluator
from gpuxai.core.explanation import relative_error
from gpuxai.core.features import LEAST_MAP_BUDGET, Features
from gpuxai.core.method import SamplingOptions
from gpuxai.estimation.background_groups import BackgroundGroups, group_backgrounds
from gpuxai.estimation.distributions import AnyDistribution
from gpuxai.estimation.estimators import Select, attribute_samples, wants_surrogate
from gpuxai.estimation.evaluated import EvaluatedSample
from gpuxai.estimation.growing import GrowingSamples
from gpuxai.estimation.sampling import safe_budget

_LEAST_FIRST_ROUND = 200  # with fewer masks, an error bar is too uncertain to stop on
# Each round multiplies the masks by a factor between these.
_LEAST_GROWTH = 1.3
_MOST_GROWTH = 3.0
_OVERSHOOT = 1.1  # aim just past the tolerance, so that the next round is likely to be the last
_LEAST_MOVEMENT = 0.01  # of the gap between a game's ends; sampled outputs that span less have barely moved


class Estimate(NamedTuple):
    """One game's attribution, and the masks and outputs that it was fitted to."""

    attribution: Attribution
    evaluated: EvaluatedSample


def estimate(
    distribution: AnyDistribution,
    estimator: str,
    evaluator: Evaluator,
    options: SamplingOptions,
    select: Select | None = None,
) -> list[Attribution]:
    """Estimate, for each of the evaluator's games, the weighted linear fit that `distribution` defines.

    Args:
        estimator: one of `ESTIMATORS`.
        select: cuts each fit down to a few features.
    """
    # The surrogate and a selection of features both need a game whole, as the mean over its backgrounds.
    if estimator in ("auto", "regression") and select is None:
        evaluator = group_backgrounds(evaluator, options, distribution)
    estimates = estimate_with_samples(distribution, estimator, evaluator, options, select)
    return [attribution for attribution, _ in estimates]


def estimate_with_samples(
    distribution: AnyDistribution,
    estimator: str,
    evaluator: Evaluator,
    options: SamplingOptions,
    select: Select | None = None,
) -> list[Estimate]:
    """As `estimate`, for a caller that fits something more to the same model calls.

    This does not group backgrounds itself. With a plain evaluator, all backgrounds of a game see the same masks, and
    each sample holds the whole game's outputs. With the `BackgroundGroups` that `estimate` may pass, the attributions
    are merged, but the samples still hold the groups' outputs side by side.
    """
    games = evaluator.games
    n_masks = {}  # by unfinished game: the size of its sample in the coming round
    for index, (game, budget) in enumerate(zip(games, options.budgets, strict=True)):
        n_masks[index] = _first_round(game.features, budget, options.tolerance)
    refined = {index for index, count in n_masks.items() if wants_surrogate(estimator, games[index], count)}
    samples = GrowingSamples(distribution, evaluator, options.seed, refined)

    estimates: dict[int, Estimate] = {}
    while n_masks:
        evaluated_samples = samples.grow_to(n_masks)
        attributions = attribute_samples(distribution, estimator, evaluated_samples, select)

        next_n_masks = {}
        for index, evaluated, attribution in zip(n_masks, evaluated_samples, attributions, strict=True):
            if isinstance(evaluator, BackgroundGroups):
                attribution = evaluator.merge(index, attribution, evaluated.outputs)
            if options.tolerance is not None and attribution.stop != "enumerated":
                error = worst_error(attribution)
                if _barely_moved(evaluator, index, evaluated.outputs):
                    error = math.inf
                budget = options.budgets[index]
                if error <= options.tolerance:
                    attribution = replace(attribution, stop="tolerance")
                elif n_masks[index] < budget:
                    next_n_masks[index] = min(budget, _next_round(n_masks[index], error / options.tolerance))
            estimates[index] = Estimate(attribution, evaluated)
        n_masks = next_n_masks
    return [estimates[index] for index in range(len(games))]


def _first_round(features: Features, budget: int, tolerance: float | None) -> int:
    """The masks of the first round.

    A sample of fewer than `safe_budget` masks may have been drawn again, so that plain regression can fix every slope,
    and a larger one need not begin with it. A first round is therefore that small only if it is also the last, or if
    a feature map makes plain regression unnecessary.
    """
    if tolerance is None:
        return budget
    if features.has_feature_map:
        return min(budget, LEAST_MAP_BUDGET)
    return min(budget, max(_LEAST_FIRST_ROUND, safe_budget(features.count)))


def _next_round(n_masks: int, excess: float) -> int:
    """The masks that should bring an error of `excess` times the tolerance under it, in a bounded step."""
    growth = _OVERSHOOT * min(excess, _MOST_GROWTH) ** 2  # error falls as one over the square root of the masks
    growth = min(_MOST_GROWTH, max(_LEAST_GROWTH, growth))
    return math.ceil(n_masks * growth)


def worst_error(attribution: Attribution) -> float:
    """The greatest ‖stderr‖ / ‖values‖ of any target, or infinity if there are no error bars."""
    if attribution.stderr is None:
        return math.inf
    return float(relative_error(attribution.values, attribution.stderr).max())


def _barely_moved(evaluator: Evaluator, index: int, outputs: Tensor) -> bool:
    """Whether game `index`'s sampled outputs, `[M, T]` or `[M, J * T]`, span almost nothing beside its ends' gap.

    The masks that decide the output have then not been drawn yet, and error bars cannot show what no mask met.
    """
    sampled_range = outputs[2:].amax(0) - outputs[2:].amin(0)
    gap = (outputs[0] - outputs[1]).abs()
    if isinstance(evaluator, BackgroundGroups):
        # Each group is measured by itself first. In any one row the groups saw different masks, so the mean of their
        # outputs is no output of the whole game, and their movements could cancel in it.
        sampled_range = evaluator.mean_over_groups(index, sampled_range)
        gap = evaluator.end_gap(index)
    return bool((sampled_range < _LEAST_MOVEMENT * gap).any() or not sampled_range.any())
