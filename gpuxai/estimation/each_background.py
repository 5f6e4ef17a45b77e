"""Shapley values of a sparse row, from a small game for each background row.

A table's game is a mean of games, one for each background row, so its values are the mean of theirs. Two sparse rows
differ in few columns, and no other column matters to their game. So each fit has a hundred features or so, even where
the background as a whole uses tens of thousands.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.attribution import Attribution, Stop
from gpuxai.core.evaluator import Evaluator, OutputName, Outputs
from gpuxai.core.features import Features, least_budget, one_fit_budget
from gpuxai.core.method import SamplingOptions
from gpuxai.estimation.distributions import ShapleyDistribution
from gpuxai.estimation.rounds import estimate, worst_error

_MASK_ENTRIES_AT_ONCE = 1 << 20  # of the games that are evaluated and fitted together
_ORDER_STREAM = 3  # the lower streams of a seed draw masks and groups


def shap_by_background(estimator: str, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
    """Each game's Shapley values, for all the features of its `differences`."""
    attributions = []
    for index, budget in enumerate(options.budgets):
        attribution = _mean_attribution(estimator, evaluator, index, replace(options, budgets=[budget]))
        if attribution.stop == "tolerance" and not _is_within(attribution, options.tolerance):
            # Each background met the tolerance, but their values cancel in the mean.
            attribution = _mean_attribution(estimator, evaluator, index, SamplingOptions([budget], None, options.seed))
        attributions.append(attribution)
    return attributions


def _is_within(attribution: Attribution, tolerance: float | None) -> bool:
    assert tolerance is not None
    return worst_error(attribution) <= tolerance


def _mean_attribution(estimator: str, evaluator: Evaluator, index: int, options: SamplingOptions) -> Attribution:
    game = evaluator.games[index]
    differences = game.features.differences
    assert differences is not None
    weights = game.features.backgrounds.shares

    values = torch.zeros((game.n_targets, differences.n_features), dtype=torch.float64)
    variance = torch.zeros_like(values)
    explained = torch.zeros(game.n_targets, dtype=torch.float64)
    total = torch.zeros_like(explained)
    constant = torch.ones(game.n_targets, dtype=torch.bool)
    stops: set[Stop] = set()
    estimator_used = "regression"

    sizes = [len(features) for features in differences.by_background]
    budgets = [_share_of_budget(options.budgets[0], size, game.n_features) for size in sizes]
    rng = np.random.default_rng([options.seed, _ORDER_STREAM])
    for backgrounds in _blocks(sizes, budgets):
        # Games of one size draw the same masks. Each reads them in its own order, so that their errors are independent.
        orders = [torch.from_numpy(rng.permutation(sizes[background])) for background in backgrounds]
        apart = _BackgroundsApart(evaluator, index, backgrounds, orders)
        block_options = replace(options, budgets=[budgets[background] for background in backgrounds])
        parts = estimate(ShapleyDistribution(), estimator, apart, block_options)

        for background, order, part in zip(backgrounds, orders, parts, strict=True):
            assert part.stderr is not None
            assert part.fidelity is not None
            features = differences.by_background[background][order]
            weight = weights[background]
            values.index_add_(1, features, weight * part.values)
            variance.index_add_(1, features, (weight * part.stderr).square())
            # Each R² counts by the size of the effects that it had to explain.
            effect = weight * part.values.square().sum(1)
            explained += effect * part.fidelity
            total += effect
            constant &= part.constant
            stops.add(part.stop)
            if part.estimator != "regression":
                estimator_used = part.estimator

    return Attribution(
        values=values,
        stderr=variance.sqrt(),
        base=game.ends[1].cpu(),
        fidelity=(explained / total).nan_to_num(0),
        constant=constant,
        estimator=estimator_used,
        stop=_least_complete(stops),
    )


def _least_complete(stops: set[Stop]) -> Stop:
    if "budget" in stops:
        return "budget"
    if "tolerance" in stops:
        return "tolerance"
    return "enumerated"


def _share_of_budget(budget: int, n_features: int, most_features: int) -> int:
    """The masks for one background. `budget` is for the one that differs most, and others get fewer in proportion."""
    share = math.ceil(budget * one_fit_budget(n_features) / one_fit_budget(most_features))
    return min(max(share, least_budget(n_features)), 1 << n_features)


def _blocks(sizes: Sequence[int], budgets: Sequence[int]) -> Iterator[list[int]]:
    """The backgrounds that differ from the input at all, with those of like size together, which saves padding."""
    block: list[int] = []
    for background in np.argsort(sizes, kind="stable").tolist():
        if block and (len(block) + 1) * sizes[background] * budgets[background] > _MASK_ENTRIES_AT_ONCE:
            yield block
            block = []
        if sizes[background]:
            block.append(background)
    if block:
        yield block


class _BackgroundsApart(Evaluator):
    """Shows a few backgrounds of one game as a game each. Feature k of game i is entry `orders[i][k]` of a mask."""

    def __init__(self, whole: Evaluator, index: int, backgrounds: Sequence[int], orders: Sequence[Tensor]) -> None:
        self._whole = whole
        self._index = index
        self._backgrounds = torch.tensor(backgrounds)
        self._orders = orders
        game = whole.games[index]
        none_kept = torch.zeros((len(backgrounds), game.n_features), dtype=torch.bool)
        bases = whole.values({index: none_kept}, {index: self._backgrounds})[index]

        games = []
        for order, base in zip(orders, bases, strict=True):
            features = Features(count=len(order), default_budget=one_fit_budget(len(order)), cheap=True)
            ends = torch.stack([game.ends[0], base])
            games.append(replace(game, features=features, ends=ends, background_outputs=None))
        self.games = games

    def evaluate(
        self,
        masks: Mapping[int, Tensor],
        *,
        outputs: Sequence[OutputName] = ("values",),
        backgrounds: Mapping[int, Tensor] | None = None,
    ) -> dict[int, Outputs]:
        """As `Evaluator.evaluate`. It always gives "values", and "logits" with no columns."""
        counts = [len(rows) for rows in masks.values()]
        whole_masks = torch.zeros((sum(counts), self._whole.games[self._index].n_features), dtype=torch.bool)
        for (game, rows), destination in zip(masks.items(), whole_masks.split(counts), strict=True):
            destination[:, self._orders[game]] = rows
        shown = self._backgrounds[list(masks)].repeat_interleave(torch.tensor(counts))
        values = self._whole.values({self._index: whole_masks}, {self._index: shown})[self._index]
        by_game = zip(masks, values.split(counts), strict=True)
        return {game: {"values": rows, "logits": rows[:, :0]} for game, rows in by_game}
