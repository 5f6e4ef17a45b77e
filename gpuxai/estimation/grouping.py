"""How a game's background rows are put into groups, each of which reads the masks in its own way.

`background_groups` says why. The package's docstring has the key to the shapes.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.evaluator import Game
from gpuxai.core.features import Backgrounds
from gpuxai.estimation.background_sample import sample_backgrounds

LEAST_BACKGROUNDS = 1000  # up to this many rows, all are used
_BACKGROUNDS_PER_MASK_PER_FEATURE = 250  # of more rows, this times budget / D are drawn
_MOST_OUTPUTS = 1 << 20  # kept for one game; past it, rows share groups
_LEAST_GROUPS = 32  # however many outputs that keeps
_GROUPS_PER_COVARIATE = 8  # with fewer, the background's covariates are not used as control variates
_GROUPING_STREAM = 2  # streams 0 and 1 of a seed draw masks


@dataclass(frozen=True, eq=False)
class Grouping:
    """The background rows that are used, the group of each, and each group's order of the features."""

    backgrounds: Tensor  # [R] indices
    weights: Tensor  # [R], summing to 1
    chances: Tensor  # [R]: each row's chance of being used
    groups: Tensor  # [R]: each row's group
    orders: Tensor  # [J, D]: the column of the shared sample that each feature reads
    flips: Tensor | None  # [J, D] bool: the features that are hidden where their column says kept, and the reverse

    @staticmethod
    def of(game: Game, budget: int, seed: int, with_flips: bool) -> "Grouping":
        rng = np.random.default_rng([seed, _GROUPING_STREAM])
        n_wanted = max(LEAST_BACKGROUNDS, _BACKGROUNDS_PER_MASK_PER_FEATURE * budget // game.n_features)
        sample = sample_backgrounds(game.features.backgrounds, game.background_outputs, n_wanted, rng)
        n_used = len(sample.rows)

        n_groups = min(n_used, max(_LEAST_GROUPS, _MOST_OUTPUTS // (budget * game.n_targets)))
        # Rows of like chance share a group. An extreme row that is certain to be used then adds no spread to others.
        groups = torch.arange(n_used) * n_groups // n_used
        orders = torch.from_numpy(rng.random((n_groups, game.n_features)).argsort(1))
        flips = torch.from_numpy(rng.random(orders.shape) < 0.5) if with_flips else None
        return Grouping(sample.rows, sample.weights, sample.chances, groups, orders, flips)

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

    def control_variates(self, backgrounds: Backgrounds, base_gaps: Tensor) -> Tensor:
        """Numbers for each group, `[J, V]`, whose mean over all background rows is known to be zero.

        `base_gaps` `[J, T]` is each group's output with none kept, less the mean over all rows. Correcting for it
        restores the sum of SHAP's values. Correcting for the means of the table's columns makes a linear model exact.
        """
        if backgrounds.covariates is None:
            return base_gaps
        covariates = backgrounds.covariates(self.backgrounds)
        if _GROUPS_PER_COVARIATE * covariates.shape[1] >= self.n_groups:
            return base_gaps
        return torch.cat([base_gaps, self.group_means(covariates)], 1)
