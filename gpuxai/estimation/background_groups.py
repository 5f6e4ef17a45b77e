"""Giving each background row, or each group of them, masks of its own.

A table's game is a mean of games, one for each background row, so its values are the mean of theirs. If every row were
shown the same masks, they would all repeat one sampling error. Instead each group of rows reads the columns of one
shared sample in its own random order. The groups' errors are then independent and average out, while one factorisation
still serves them all: to the regression, J groups of T targets are one game with J·T targets.

This requires that a mask's weight depend on its size alone, since a reordered mask keeps the weight of the original.
The two distributions that break that rule, `BinDistribution` and `CustomKernelDistribution`, are used only for games
with one background, which are never grouped.

A group is a single row unless that would keep too many outputs. The package's docstring has the key to the shapes.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.evaluator import Evaluator, Game, OutputName, Outputs
from gpuxai.core.features import Backgrounds
from gpuxai.core.method import SamplingOptions
from gpuxai.estimation.background_sample import calibrated_mean, sample_backgrounds
from gpuxai.estimation.evaluated import FittedAttribution
from gpuxai.estimation.uncertainty import TINY

_LEAST_BACKGROUNDS = 1000  # up to this many rows, all are used
_BACKGROUNDS_PER_MASK_PER_FEATURE = 250  # of more rows, this times budget / D are drawn
_MOST_OUTPUTS = 1 << 20  # kept for one game; past it, rows share groups
_LEAST_GROUPS = 32  # however many outputs that keeps
_BLOCK_ELEMENTS = 1 << 22  # of reordered masks at a time
_GROUPS_PER_COVARIATE = 8  # with fewer, the background's covariates are not used as control variates
_GROUPING_STREAM = 2  # streams 0 and 1 of a seed draw masks


@dataclass(frozen=True, eq=False)
class _Grouping:
    """The background rows that are used, the group of each, and each group's order of the features."""

    backgrounds: Tensor  # [R] indices
    weights: Tensor  # [R], summing to 1
    chances: Tensor  # [R]: each row's chance of being used
    groups: Tensor  # [R]: each row's group
    orders: Tensor  # [J, D]: the column of the shared sample that each feature reads

    @staticmethod
    def of(game: Game, budget: int, seed: int) -> "_Grouping":
        rng = np.random.default_rng([seed, _GROUPING_STREAM])
        n_wanted = max(_LEAST_BACKGROUNDS, _BACKGROUNDS_PER_MASK_PER_FEATURE * budget // game.n_features)
        sample = sample_backgrounds(game.features.backgrounds, game.background_outputs, n_wanted, rng)
        n_used = len(sample.rows)

        n_groups = min(n_used, max(_LEAST_GROUPS, _MOST_OUTPUTS // (budget * game.n_targets)))
        # Rows of like chance share a group. An extreme row that is certain to be used then adds no spread to others.
        groups = torch.arange(n_used) * n_groups // n_used
        orders = torch.from_numpy(rng.random((n_groups, game.n_features)).argsort(1))
        return _Grouping(sample.rows, sample.weights, sample.chances, groups, orders)

    @property
    def n_groups(self) -> int:
        return len(self.orders)

    @functools.cached_property
    def group_weights(self) -> Tensor:
        """`[J]`, summing to 1."""
        return self.weights.new_zeros(self.n_groups).index_add_(0, self.groups, self.weights)

    @functools.cached_property
    def weights_in_group(self) -> Tensor:
        """`[R]`, summing to 1 in each group."""
        return self.weights / self.group_weights[self.groups]

    def group_means(self, by_row: Tensor) -> Tensor:
        """From `[R, V]` to `[J, V]`."""
        weighted = by_row * self.weights_in_group[:, None]
        return by_row.new_zeros(self.n_groups, by_row.shape[1]).index_add_(0, self.groups, weighted)

    def by_feature(self, columns: Tensor) -> Tensor:
        """From `[J * T, D]` in the order of the sample's columns to `[J, T, D]` in that of the features."""
        return columns.view(self.n_groups, -1, columns.shape[1]).take_along_dim(self.orders[:, None], 2)


class _SharedRequest(NamedTuple):
    """Games that ask for the same masks under the same grouping, so that those are reordered only once."""

    grouping: _Grouping
    masks: Tensor
    indices: list[int]


def group_backgrounds(evaluator: Evaluator, options: SamplingOptions) -> Evaluator:
    """An evaluator that splits games by background where they gain by it, or the same one if none does."""
    groupings: dict[int, _Grouping] = {}
    shared: dict[object, _Grouping] = {}  # the games of one evaluator share their backgrounds
    for index, (game, budget) in enumerate(zip(evaluator.games, options.budgets, strict=True)):
        features = game.features
        is_sampled = not features.is_enumerated_by(budget)
        if features.cheap and features.backgrounds.count > 1 and is_sampled:
            # A sample of the rows follows the targets' outputs. Where all are used, only the targets' number matters.
            targets = game.targets if features.backgrounds.count > _LEAST_BACKGROUNDS else game.n_targets
            key = (budget, game.n_features, targets)
            if key not in shared:
                shared[key] = _Grouping.of(game, budget, options.seed)
            groupings[index] = shared[key]
    if not groupings:
        return evaluator
    return BackgroundGroups(evaluator, groupings)


class BackgroundGroups(Evaluator):
    """Shows each game that has a grouping as one with J·T targets, group after group. Other games pass through."""

    def __init__(self, evaluator: Evaluator, groupings: Mapping[int, _Grouping]) -> None:
        self._whole = evaluator
        self._groupings = groupings
        games = list(evaluator.games)
        # With all kept no background shows, but with none kept each group has an output of its own.
        none_kept = {index: torch.zeros((1, games[index].n_features), dtype=torch.bool) for index in groupings}
        for index, group_bases in self._values_by_group(none_kept).items():
            games[index] = _side_by_side(games[index], groupings[index].n_groups, group_bases[0])
        self.games = games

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
        if len(grouping.backgrounds) == game.features.backgrounds.count:
            values = torch.tensordot(weights, group_values, 1)
            uncertainty = group_uncertainty.of_weighted_sum(weights)
        else:
            base_gaps = self.games[index].ends[1].cpu().view(n_groups, -1) - game.ends[1].cpu()  # [J, T]
            controls = _control_variates(grouping, game.features.backgrounds, base_gaps)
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
        step = max(1, _BLOCK_ELEMENTS // masks.numel())
        for start in range(0, len(grouping.backgrounds), step):
            block = slice(start, start + step)  # of background rows
            groups = grouping.groups[block]
            # Reordering keeps each mask's size, and so its weight.
            reordered = torch.from_numpy(masks.numpy()[:, grouping.orders[groups].numpy()])  # [M, rows, D]
            reordered = reordered.transpose(0, 1).flatten(0, 1).contiguous()  # [rows * M, D]
            backgrounds = grouping.backgrounds[block].repeat_interleave(n_masks)
            evaluated = self._whole.values(dict.fromkeys(indices, reordered), dict.fromkeys(indices, backgrounds))

            groups = groups.to(ends.device)
            weights = grouping.weights_in_group[block, None, None].to(ends.device)
            for index, outputs in evaluated.items():
                means[index].index_add_(0, groups, outputs.view(len(groups), n_masks, -1) * weights)
        return {index: outputs.transpose(0, 1).flatten(1) for index, outputs in means.items()}


def _side_by_side(game: Game, n_groups: int, group_bases: Tensor) -> Game:
    """The game whose targets are those of J groups, given their outputs with none kept, `[J * T]`."""
    return replace(
        game,
        targets=game.targets * n_groups,
        ends=torch.stack([game.ends[0].repeat(n_groups), group_bases]),
        spread=game.spread.repeat(n_groups),
        cheap=True,
        precision_error=0.0,  # this error does not average out over groups, so `merge` adds it once
    )


def _control_variates(grouping: _Grouping, backgrounds: Backgrounds, base_gaps: Tensor) -> Tensor:
    """Numbers for each group, `[J, V]`, whose mean over all background rows is known to be zero.

    `base_gaps` `[J, T]` is each group's output with none kept, less the mean over all rows. Correcting for it restores
    the sum of SHAP's values. Correcting for the means of the table's columns makes a linear model exact.
    """
    if backgrounds.covariates is None:
        return base_gaps
    covariates = backgrounds.covariates(grouping.backgrounds)
    if _GROUPS_PER_COVARIATE * covariates.shape[1] >= grouping.n_groups:
        return base_gaps
    return torch.cat([base_gaps, grouping.group_means(covariates)], 1)
