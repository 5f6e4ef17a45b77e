"""Giving each background row, or each group of them, masks of its own.

A table's game is a mean of games, one for each background row, so its values are the mean of theirs. If every row were
shown the same masks, they would all repeat one sampling error. Instead each group of rows reads the columns of one
shared sample in its own random order. The groups' errors are then independent and average out, while one factorisation
still serves them all: to the regression, J groups of T targets are one game with J·T targets.

This requires that a mask's weight depend on its size alone, since a reordered mask keeps the weight of the original.
The two distributions that break that rule, `BinDistribution` and `CustomKernelDistribution`, are used only for games
with one background, which are never grouped.

Errors average out only if they have no common bias. For SHAP, `balancing` removes that. Banzhaf weighs all masks alike,
so each group can also flip a random set of the features, which leaves the groups nothing in common.

A group is a single row unless that would keep too many outputs. The package's docstring has the key to the shapes.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gpuxai.core.evaluator import Evaluator, Game, OutputName, Outputs
from gpuxai.core.method import SamplingOptions
from gpuxai.estimation.background_sample import calibrated_mean
from gpuxai.estimation.balancing import balancing_factors
from gpuxai.estimation.distributions import AnyDistribution, CoinDistribution, ShapleyDistribution, sample_for
from gpuxai.estimation.evaluated import FittedAttribution
from gpuxai.estimation.grouping import LEAST_BACKGROUNDS, Grouping
from gpuxai.estimation.sampling import Sample
from gpuxai.estimation.uncertainty import TINY

_BLOCK_ELEMENTS = 1 << 22  # of reordered masks at a time


class _SharedRequest(NamedTuple):
    """Games that ask for the same masks under the same grouping, so that those are reordered only once."""

    grouping: Grouping
    masks: Tensor
    indices: list[int]


def group_backgrounds(evaluator: Evaluator, options: SamplingOptions, distribution: AnyDistribution) -> Evaluator:
    """An evaluator that splits games by background where they gain by it, or the same one if none does."""
    with_flips = distribution == CoinDistribution(math.inf)
    groupings: dict[int, Grouping] = {}
    shared: dict[object, Grouping] = {}  # the games of one evaluator share their backgrounds
    for index, (game, budget) in enumerate(zip(evaluator.games, options.budgets, strict=True)):
        features = game.features
        is_sampled = not features.is_enumerated_by(budget)
        if features.cheap and features.backgrounds.count > 1 and is_sampled:
            # A sample of the rows follows the targets' outputs. Where all are used, only the targets' number matters.
            targets = game.targets if features.backgrounds.count > LEAST_BACKGROUNDS else game.n_targets
            key = (budget, game.n_features, targets)
            if key not in shared:
                shared[key] = Grouping.of(game, budget, options.seed, with_flips)
            groupings[index] = shared[key]
    if not groupings:
        return evaluator
    return BackgroundGroups(evaluator, groupings)


class BackgroundGroups(Evaluator):
    """Shows each game that has a grouping as one with J·T targets, group after group. Other games pass through."""

    def __init__(self, evaluator: Evaluator, groupings: Mapping[int, Grouping]) -> None:
        self._whole = evaluator
        self._groupings = groupings
        # With none kept each group has an output of its own. With all kept no background shows, unless it is flipped.
        unknown_ends = {}
        for index, grouping in groupings.items():
            ends = torch.tensor([[True], [False]]).repeat(1, evaluator.games[index].n_features)
            unknown_ends[index] = ends[1:] if grouping.flips is None else ends
        games = list(evaluator.games)
        for index, group_ends in self._values_by_group(unknown_ends).items():
            games[index] = _side_by_side(games[index], groupings[index].n_groups, group_ends)
        self.games = games

    def sample(self, index: int, distribution: AnyDistribution, n_masks: int, seed: int) -> Sample:
        """As `sample_for`, but suited to being shared by the game's groups."""
        features = self.games[index].features
        sample = sample_for(distribution, features, n_masks, seed)
        grouping = self._groupings.get(index)
        if grouping is None:
            return sample
        if grouping.flips is not None:  # a flipped mask may have any size, so none is drawn in full
            unsampled = 1 - len(sample.masks) / (1 << features.count)
            return replace(sample, unsampled=torch.full_like(sample.unsampled, unsampled))
        # With fewer groups the bias is lost in their noise, and removing it would cost more than their calls.
        if distribution == ShapleyDistribution() and grouping.n_groups >= max(features.count, n_masks / features.count):
            return replace(sample, weights=sample.weights * balancing_factors(features.count, n_masks, seed))
        return sample

    def evaluate(
        self,
        masks: Mapping[int, Tensor],
        *,
        outputs: Sequence[OutputName] = ("values",),
        backgrounds: Mapping[int, Tensor] | None = None,
    ) -> dict[int, Outputs]:
        """As `Evaluator.evaluate`, but `outputs` and `backgrounds` apply only to the games that pass through.

        A grouped game takes its backgrounds from its grouping. It always gives "values", and "logits" with no columns.
        """
        assert self._groupings.keys().isdisjoint(backgrounds or ()), "a grouped game chooses its own backgrounds"
        whole_masks = {index: rows for index, rows in masks.items() if index not in self._groupings}
        grouped_masks = {index: rows for index, rows in masks.items() if index in self._groupings}
        evaluated: dict[int, Outputs] = {}
        if whole_masks:
            evaluated.update(self._whole.evaluate(whole_masks, outputs=outputs, backgrounds=backgrounds))
        for index, values in self._values_by_group(grouped_masks).items():
            evaluated[index] = {"values": values, "logits": values[:, :0]}
        return evaluated

    def end_logits(self, index: int) -> Tensor:
        if index in self._groupings:
            return super().end_logits(index)
        return self._whole.end_logits(index)

    def mean_over_groups(self, index: int, by_group: Tensor) -> Tensor:
        """From a number for each group and target, `[J * T]`, to their mean by the groups' weights, `[T]`."""
        if index not in self._groupings:
            return by_group
        grouping = self._groupings[index]
        return grouping.group_weights @ by_group.cpu().view(grouping.n_groups, -1)

    def end_gap(self, index: int) -> Tensor:
        """How far the output with all kept is from that with none kept, as a mean over the groups, `[T]`."""
        game = self._whole.games[index]
        if index not in self._groupings:
            return (game.ends[0] - game.ends[1]).abs()
        return self.mean_over_groups(index, (self._group_bases(index) - game.ends[0].cpu()).abs().flatten())

    def _group_bases(self, index: int) -> Tensor:
        """Each group's output with none kept, `[J, T]`."""
        grouping = self._groupings[index]
        if grouping.flips is None:
            return self.games[index].ends[1].cpu().view(grouping.n_groups, -1)
        by_background = self._whole.games[index].background_outputs
        assert by_background is not None
        return grouping.group_means(by_background[grouping.backgrounds])

    def merge(self, index: int, attribution: FittedAttribution, outputs: Tensor) -> FittedAttribution:
        """The whole game's attribution, from that of its groups and their outputs `[M, J * T]`."""
        if index not in self._groupings:
            return attribution
        assert attribution.fidelity is not None
        grouping = self._groupings[index]
        game = self._whole.games[index]
        n_groups = grouping.n_groups
        weights = grouping.group_weights

        group_values = grouping.by_feature(attribution.values)  # [J, T, D]
        group_uncertainty = attribution.uncertainty.map(grouping.by_feature)
        base = self.mean_over_groups(index, attribution.base)
        if grouping.flips is not None:  # a slope on 1 - z is its negative on z, and moves the intercept by itself
            flipped_values = group_values * grouping.flips[:, None]
            group_values = group_values - 2 * flipped_values
            base = base + weights @ flipped_values.sum(2)
        if len(grouping.backgrounds) == game.features.backgrounds.count:
            values = torch.tensordot(weights, group_values, 1)
            uncertainty = group_uncertainty.of_weighted_sum(weights)
        else:
            base_gaps = self._group_bases(index) - game.ends[1].cpu()  # [J, T]
            controls = grouping.control_variates(game.features.backgrounds, base_gaps)
            unsampled = grouping.group_means(1 - grouping.chances[:, None])[:, 0]
            values, uncertainty = calibrated_mean(
                group_values, group_uncertainty, weights, unsampled, controls, n_exact=game.n_targets
            )
            base = base - weights @ base_gaps

        # Each group's R² counts by the variance that it had to explain.
        weighted_variances = weights[:, None] * outputs.var(0).cpu().view(n_groups, -1)  # [J, T]
        explained = weighted_variances * attribution.fidelity.view(n_groups, -1)
        return replace(
            attribution,
            values=values,
            stderr=(uncertainty.squared_stderr() + game.precision_variance(values)).sqrt(),
            base=base,
            fidelity=explained.sum(0) / weighted_variances.sum(0).clamp_min(TINY),
            constant=attribution.constant.view(n_groups, -1).all(0),
            uncertainty=uncertainty,
        )

    def _values_by_group(self, masks: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """From each grouped game's masks `[M, D]` to its outputs `[M, J * T]`."""
        requests: list[_SharedRequest] = []
        for index, rows in masks.items():
            grouping = self._groupings[index]
            for request in requests:
                if request.grouping is grouping and torch.equal(request.masks, rows):
                    request.indices.append(index)
                    break
            else:
                requests.append(_SharedRequest(grouping, rows, [index]))

        values: dict[int, Tensor] = {}
        for request in requests:
            values.update(self._evaluate_request(request))
        return values

    def _evaluate_request(self, request: _SharedRequest) -> dict[int, Tensor]:
        grouping, masks, indices = request
        ends = self._whole.games[indices[0]].ends
        n_masks = len(masks)
        n_targets = ends.shape[1]
        if not n_masks:
            return {index: ends.new_zeros((0, grouping.n_groups * n_targets)) for index in indices}

        means = {index: ends.new_zeros((grouping.n_groups, n_masks, n_targets)) for index in indices}
        columns = masks.T.contiguous().numpy()  # whole rows of this are quicker to pick than columns of the masks
        step = max(1, _BLOCK_ELEMENTS // masks.numel())
        for start in range(0, len(grouping.backgrounds), step):
            block = slice(start, start + step)  # of background rows
            groups = grouping.groups[block]
            # Reordering keeps each mask's size, and so its weight.
            by_feature = columns[grouping.orders[groups].numpy()]  # [rows, D, M]
            if grouping.flips is not None:
                by_feature ^= grouping.flips[groups, :, None].numpy()
            reordered = torch.from_numpy(by_feature.transpose(0, 2, 1).copy()).flatten(0, 1)  # [rows * M, D]
            backgrounds = grouping.backgrounds[block].repeat_interleave(n_masks)
            evaluated = self._whole.values(dict.fromkeys(indices, reordered), dict.fromkeys(indices, backgrounds))

            groups = groups.to(ends.device)
            weights = grouping.weights_in_group[block, None, None].to(ends.device)
            for index, outputs in evaluated.items():
                means[index].index_add_(0, groups, outputs.view(len(groups), n_masks, -1) * weights)
        return {index: outputs.transpose(0, 1).flatten(1) for index, outputs in means.items()}


def _side_by_side(game: Game, n_groups: int, group_ends: Tensor) -> Game:
    """The game whose targets are those of J groups, given their own last end or both, `[1 or 2, J * T]`."""
    ends = game.ends.repeat(1, n_groups)
    ends[-len(group_ends) :] = group_ends
    return replace(
        game,
        targets=game.targets * n_groups,
        ends=ends,
        spread=game.spread.repeat(n_groups),
        cheap=True,
        precision_error=0.0,  # this error does not average out over groups, so `merge` adds it once
    )
