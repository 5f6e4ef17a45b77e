"""Giving each background masks of its own.

A mean over backgrounds of games has the mean of their values. Each background, or fold of them, is played as its own
game, with the features of one shared sample in its own random order. One factorisation then serves all, and their
errors are independent, so they average out. Masks that were the same for all would repeat one error.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.game import Attribution, Effort, Features, Game, Player

LEAST_BACKGROUNDS = 1000  # so many are always played in full
_MOST_OUTPUTS = 1 << 20  # kept for one game; past it, backgrounds share folds
_BLOCK_ENTRIES = 1 << 22


@dataclass(frozen=True, eq=False)
class _Plan:
    backgrounds: Tensor  # [F]; the i-th is in fold i mod K
    weights: Tensor  # [F], summing to 1
    orders: Tensor  # [K, D]: the column of the sample that each fold's features read
    left_out: float  # the share of the backgrounds that is not played

    @staticmethod
    def of(features: Features, budget: int, n_targets: int, seed: int) -> "_Plan":
        rng, total, n_features = np.random.default_rng([seed, 2]), features.n_backgrounds, features.n_features
        count = min(total, max(LEAST_BACKGROUNDS, 250 * budget // n_features))
        equal = torch.full((count,), 1 / count, dtype=torch.float64)
        if count == total:
            backgrounds, weights, left_out = torch.arange(total), features.weights, 0.0
        else:
            chances = None if features.weights is None else features.weights.numpy()
            backgrounds = torch.from_numpy(rng.choice(total, count, replace=chances is not None, p=chances))
            weights, left_out = None, 1 - count / total if chances is None else 1.0
        n_folds = min(count, max(32, _MOST_OUTPUTS // (budget * n_targets)))
        orders = torch.from_numpy(rng.random((n_folds, n_features)).argsort(1))
        return _Plan(backgrounds, equal if weights is None else weights, orders, left_out)

    @functools.cached_property
    def folds(self) -> Tensor:
        return torch.arange(len(self.backgrounds)) % len(self.orders)

    @functools.cached_property
    def fold_weights(self) -> Tensor:
        return self.weights.new_zeros(len(self.orders)).index_add_(0, self.folds, self.weights)

    @functools.cached_property
    def shares(self) -> Tensor:
        """Of each background in its fold, `[F]`."""
        return self.weights / self.fold_weights[self.folds]


class FoldedGame:
    """A game whose K folds have T targets each, side by side."""

    def __init__(self, whole: Game, plan: _Plan) -> None:
        self.whole, self.plan = whole, plan
        self.n_features, self.features, self.neighbours = whole.n_features, whole.features, None
        self.spread, self.precision_error, self.cheap = whole.spread, 0.0, True
        self.ends = whole.ends.repeat(1, len(plan.orders))  # the player fills in the second row
        self.end_logits, self.logit_places = self.ends[:, :0], ()

    def merge(self, found: Attribution, outputs: Tensor) -> Attribution:
        """The whole game's attribution, from that of its folds and their outputs `[M, K * T]`."""
        plan, n_folds, n_features = self.plan, *self.plan.orders.shape
        weights, ends = plan.fold_weights, self.whole.ends.cpu()
        assert found.stderr is not None and found.fidelity is not None  # noqa: PT018

        def by_feature(columns: Tensor) -> Tensor:
            return columns.view(n_folds, -1, n_features).take_along_dim(plan.orders[:, None], 2)

        each, base = by_feature(found.values), weights @ found.base.view(n_folds, -1)
        values = torch.tensordot(weights, each, 1)
        variance = torch.tensordot(weights.square(), by_feature(found.stderr).square(), 1)
        if plan.left_out:
            gaps = self.ends[1].cpu().view(n_folds, -1) - ends[1]
            values, between = self._adjusted(each, gaps)
            variance, base = variance.lerp(between, plan.left_out), base - weights @ gaps
        rounding = self.whole.precision_error**2 * values.square().mean(1, keepdim=True)
        spread = weights[:, None] * outputs.var(0).cpu().view(n_folds, -1)
        return replace(
            found,
            values=values,
            stderr=(variance + rounding).sqrt(),
            base=base,
            fidelity=(spread * found.fidelity.view(n_folds, -1)).sum(0) / spread.sum(0).clamp_min(1e-300),
            constant=found.constant.view(n_folds, -1).all(0),
        )

    def _adjusted(self, each: Tensor, gaps: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of a sample's values `[K, T, D]` and its variance, corrected for how the sample is known to differ.

        `gaps` `[K, T]` is each fold's own output less the mean over all backgrounds. Correcting for that restores the
        sum of SHAP's values; correcting for the columns' means makes a linear model exact.
        """
        plan, n_folds = self.plan, len(each)
        offsets = self.features.offsets(plan.backgrounds) * plan.shares[:, None]
        offsets = offsets.new_zeros(n_folds, offsets.shape[1]).index_add_(0, plan.folds, offsets)
        known = torch.cat([gaps, offsets], 1) if 8 * offsets.shape[1] < n_folds else gaps
        known = known / known.square().mean(0).sqrt().clamp_min(1e-300)
        centred = known - known.mean(0)
        pull = 1 / n_folds - known.mean(0) @ (inverse := torch.linalg.pinv(centred, rtol=1e-6))
        flat = each.flatten(1)
        residuals = flat - flat.mean(0) - centred @ (inverse @ flat)
        variance = pull.square() @ residuals.square() * n_folds / max(1, n_folds - known.shape[1] - 1)
        return (pull @ flat).view_as(each[0]), variance.view_as(each[0])


class FoldPlayer:
    """Folds the games that gain by it, and passes the others through."""

    def __init__(self, player: Player, effort: Effort) -> None:
        self._player = player
        self._folded: dict[int, FoldedGame] = {}
        plans: dict[tuple[int, ...], _Plan] = {}
        for index, (game, budget) in enumerate(zip(player.games, effort.budgets, strict=True)):
            features, n_targets = game.features, game.ends.shape[1]
            if features.cheap and features.n_backgrounds > 1 and budget < 1 << game.n_features:
                if (key := (budget, game.n_features, n_targets)) not in plans:  # one player's games share backgrounds
                    plans[key] = _Plan.of(features, budget, n_targets, effort.seed)
                self._folded[index] = FoldedGame(game, plans[key])
        self.games: Sequence[Game] = [self._folded.get(index, game) for index, game in enumerate(player.games)]
        hidden = {i: torch.zeros((1, game.n_features), dtype=torch.bool) for i, game in self._folded.items()}
        for index, outputs in self.play(hidden).items():
            self._folded[index].ends[1] = outputs[0]

    def play(
        self, masks: dict[int, Tensor], logits: bool = False, backgrounds: Mapping[int, Tensor] | None = None
    ) -> dict[int, Tensor]:
        plain = {index: rows for index, rows in masks.items() if index not in self._folded}
        outputs = self._player.play(plain, logits, backgrounds) if plain else {}
        alike = defaultdict(list)  # one law and seed draw the same masks for games of one plan
        for index in (index for index in masks if index in self._folded):
            alike[self._folded[index].plan, len(masks[index])].append(index)
        for (plan, _), indices in alike.items():
            outputs |= self._play_folds(plan, masks[indices[0]], indices)
        return outputs

    def _play_folds(self, plan: _Plan, masks: Tensor, indices: Sequence[int]) -> dict[int, Tensor]:
        ends = self._folded[indices[0]].whole.ends
        sums = {index: ends.new_zeros((len(plan.orders), len(masks), ends.shape[1])) for index in indices}
        step = max(1, _BLOCK_ENTRIES // max(1, masks.numel()))
        for start in range(0, len(plan.backgrounds) if len(masks) else 0, step):
            block = slice(start, start + step)
            folds = plan.folds[block]
            shuffled = torch.from_numpy(masks.numpy()[:, plan.orders[folds].numpy()]).transpose(0, 1).flatten(0, 1)
            shown = plan.backgrounds[block].repeat_interleave(len(masks))
            played = self._player.play(
                dict.fromkeys(indices, shuffled.contiguous()), False, dict.fromkeys(indices, shown)
            )
            folds, shares = folds.to(ends.device), plan.shares[block, None, None].to(ends.device)
            for index, outputs in played.items():
                sums[index].index_add_(0, folds, outputs.view(len(folds), len(masks), -1) * shares)
        return {index: outputs.transpose(0, 1).flatten(1) for index, outputs in sums.items()}
