"""Attributing the surrogate, from its marginal effects on *free masks*, which the model is never asked about.

A feature's marginal effect at level m is the output with it kept less that with it hidden, where m others are kept.
SHAP, LIME and Banzhaf values are all weighted sums of the mean effect at each level. The surrogate gives all D effects
of a mask at once. So each free mask tells of every feature by itself, where in a regression it would give one number
for all to share, and the noise that is left does not grow with D.

The package's docstring has the key to the shapes. This module reads nothing back from the GPU.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuxai.estimation.distributions import sample_for
from gpuxai.estimation.evaluated import EvaluatedSample
from gpuxai.estimation.moments import SizeMoments
from gpuxai.estimation.regression import Design, Regression, pad, valid_flags
from gpuxai.estimation.sampling import Floats, MaskDistribution, Sample, draw
from gpuxai.estimation.size_sampling import draw_by_spread
from gpuxai.estimation.surrogate import Surrogate
from gpuxai.estimation.uncertainty import TINY

_FREE_SEED = 1 << 40  # added to the user's, so that the free masks are not the evaluated ones
# The values' squared error goes with D / M, and the free masks' share of it with 1 / their number. So many for each
# call per feature keep that share to a few percent.
_FREE_MASKS_PER_CALL_PER_FEATURE = 160
_LEAST_FREE_MASKS = 256
# With no map and few logits a free mask costs little, and an easy game's error is small enough to feel its noise.
_FEW_LOGITS = 4
_TIMES_MORE_IF_CHEAP = 4
_MOST_FREE_MASKS = 1 << 16
_BLOCK_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 24}  # of the columns for every flip of a block of masks
_GROUP = 4  # the variance comes from the difference between two pairs, so blocks hold whole groups of four masks

# For `by_regression`.
_REGRESSION_MASKS_PER_CALL = 32
_LEAST_REGRESSION_MASKS = 1 << 14
_MOST_REGRESSION_ELEMENTS = 1 << 26  # masks times features


class SurrogateValues(NamedTuple):
    values: Tensor  # [G, T, D]
    base: Tensor  # [G, T]
    variance: Tensor  # [G, T, D]: from drawing the free masks


def by_marginals(
    surrogate: Surrogate, distribution: MaskDistribution, batch: Sequence[EvaluatedSample], ends: Tensor
) -> SurrogateValues:
    """For a distribution that weighs masks by their size alone. `ends` `[G, 2, T]` are the true ones."""
    device = ends.device
    free = [_FreeMasks.of(distribution, evaluated, surrogate.uses_map) for evaluated in batch]
    masks, weights, effect_weights, root_unsampled, level_sum = (
        pad(field).to(device) for field in zip(*free, strict=True)
    )
    valid_features = valid_flags([evaluated.game.n_features for evaluated in batch], device)[:, None]  # [G, 1, D]

    for_differences = _WeightedMean()
    for_total = _WeightedMean()
    mean_output = torch.zeros_like(ends[:, :1])
    mean_mask = torch.zeros_like(valid_features, dtype=torch.float64)
    n_inputs, n_masks, most_features = masks.shape
    rows_that_fit = _BLOCK_ELEMENTS[device.type] // (n_inputs * most_features * surrogate.n_columns)
    step = _GROUP * max(1, rows_that_fit // _GROUP)
    for start in range(0, n_masks, step):
        rows = slice(start, start + step)
        block = masks[:, rows]
        outputs, effects = surrogate.effects(block)  # [G, B, T] and [G, B, T, D]
        if_hidden, if_kept = effect_weights[:, rows, :, :, None].unbind(2)
        block_weights = torch.where(block[:, :, None], if_kept, if_hidden)  # [G, B, 2, D]
        for_differences.add(effects, block_weights[:, :, :1], root_unsampled[:, rows])
        if not distribution.constrained:
            for_total.add(effects, block_weights[:, :, 1:], root_unsampled[:, rows])
            mean_output += weights[:, None, rows] @ outputs
            mean_mask += weights[:, None, rows] @ block.double()

    values = level_sum * for_differences.mean() * valid_features
    variance = level_sum.square() * for_differences.variance() * valid_features
    if distribution.constrained:  # SHAP's values keep their true sum
        total = (ends[:, :1] - ends[:, 1:]).mT
    else:
        total = (for_total.mean() * valid_features).sum(2, keepdim=True)
    values += (total - values.sum(2, keepdim=True)) / valid_features.sum(2, keepdim=True) * valid_features
    if distribution.constrained:
        return SurrogateValues(values, ends[:, 1], variance)
    return SurrogateValues(values, mean_output[:, 0] - (values * mean_mask).sum(2), variance)


class _WeightedMean:
    """Each feature's mean effect, summed over blocks of masks.

    It divides by the weight that the feature happened to get, so an effect that never varies comes out exactly.
    """

    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def add(self, effects: Tensor, weights: Tensor, root_unsampled: Tensor) -> None:
        """`effects` are `[G, B, T, D]`, `weights` `[G, B, 1, D]`, and `root_unsampled` `[G, B]`."""

        def gaps(by_mask: Tensor) -> Tensor:
            """Neighbouring pairs have like sizes, so their difference shows the noise within a stratum."""
            by_pair = torch.unflatten(by_mask * root_unsampled[:, :, None, None], 1, (-1, 2, 2)).sum(3)
            return by_pair[:, :, 0] - by_pair[:, :, 1]

        terms = effects * weights
        term_gaps = gaps(terms)
        weight_gaps = gaps(weights)
        parts = (terms, weights, term_gaps.square(), term_gaps * weight_gaps, weight_gaps.square())
        sums = [part.sum(1) for part in parts]
        if self._sums:
            sums = [new + old for new, old in zip(sums, self._sums, strict=True)]
        self._sums = sums

    def mean(self) -> Tensor:
        terms, weights, *_ = self._sums
        return terms / weights.clamp_min(TINY)

    def variance(self) -> Tensor:
        """That of a ratio: the sum of (term gap - mean·weight gap)², over the squared total weight."""
        _, weights, term_squares, products, weight_squares = self._sums
        mean = self.mean()
        squares = term_squares - 2 * mean * products + mean.square() * weight_squares
        return squares.clamp_min(0) / weights.square().clamp_min(TINY)


def by_regression(
    surrogate: Surrogate, distribution: MaskDistribution, batch: Sequence[EvaluatedSample], ends: Tensor
) -> SurrogateValues:
    """For any other distribution: plain regression on the surrogate's outputs, for a large new sample."""
    samples = []
    for evaluated in batch:
        features = evaluated.game.features
        wanted = max(_LEAST_REGRESSION_MASKS, _REGRESSION_MASKS_PER_CALL * evaluated.n_masks)
        n_masks = max(evaluated.n_masks, min(wanted, _MOST_REGRESSION_ELEMENTS // features.count))
        samples.append(sample_for(distribution, features, n_masks, _FREE_SEED + evaluated.seed))
    regression = Regression(Design.of(samples, distribution.constrained, ends.device))
    fit = regression.fit(surrogate(regression.design.masks))
    return SurrogateValues(fit.values, fit.base, fit.variance)


class _FreeMasks(NamedTuple):
    """One game's free masks, with their pairs in order of size."""

    masks: Tensor  # [B, D]
    weights: Tensor  # [B], summing to 1
    # [B, 2, 2]: of the effect of a feature that the mask hides, and of one that it keeps; each as in `level_weights`
    effect_weights: Tensor
    root_unsampled: Tensor  # [B]
    level_sum: Tensor  # [1, 1]: of the first column of `level_weights`; that of the second is 1

    @staticmethod
    def of(distribution: MaskDistribution, evaluated: EvaluatedSample, uses_map: bool) -> "_FreeMasks":
        n_features = evaluated.game.n_features
        sample = _draw_free_masks(distribution, evaluated, uses_map)
        sizes = sample.masks.sum(1)
        pair_order = sizes.view(-1, 2).amin(1).argsort(stable=True)
        order = (2 * pair_order[:, None] + torch.arange(2)).flatten()

        # A feature's effect at level m is seen in the masks of size m that hide it, and in those of m + 1 that keep it.
        levels = np.arange(n_features)
        counts = sample.size_counts
        n_seen = (counts[:-1] * (n_features - levels) + counts[1:] * (levels + 1)) / n_features
        by_level = level_weights(SizeMoments.of(distribution, n_features))
        level_sum = torch.tensor([[by_level[:, 0].sum()]])
        padded = torch.from_numpy(np.pad(by_level / n_seen[:, None], ((1, 1), (0, 0))))
        effect_weights = torch.stack([padded[sizes + 1], padded[sizes]], 1)

        weights = sample.weights / sample.weights.sum()
        root_unsampled = sample.unsampled.sqrt()
        return _FreeMasks(sample.masks[order], weights[order], effect_weights[order], root_unsampled[order], level_sum)


def _draw_free_masks(distribution: MaskDistribution, evaluated: EvaluatedSample, uses_map: bool) -> Sample:
    """Where they are few, at the sizes where the output varies; otherwise in pairs, which cancel pairwise effects."""
    game = evaluated.game
    # Each target costs as much again, so several share some of the precision that one would get.
    wanted = _FREE_MASKS_PER_CALL_PER_FEATURE * evaluated.n_masks / game.n_features / game.n_targets**0.5
    is_cheap = not uses_map and evaluated.logits.shape[1] <= _FEW_LOGITS
    if is_cheap:
        wanted *= _TIMES_MORE_IF_CHEAP
    n_masks = int(min(max(wanted, _LEAST_FREE_MASKS), _MOST_FREE_MASKS)) // _GROUP * _GROUP
    seed = _FREE_SEED + evaluated.seed
    if evaluated.spread is None or is_cheap:
        return draw(distribution, game.n_features, n_masks, seed, nested=True)
    return draw_by_spread(distribution, evaluated.spread, n_masks, seed)


def level_weights(moments: SizeMoments) -> Floats:
    """The weights `[D, 2]` of the mean effect at each level, for the fit that these moments define.

    Under the first column, each feature's weighted effect is its value, up to a constant that all share. Under the
    second, the weighted effects of all features sum to the sum of the values. For SHAP the first is 1 / D throughout.
    """
    n_features = len(moments.weights) - 1
    sizes = np.arange(n_features + 1)

    # The masks of size k show a feature's effects at the levels k - 1 and k. Its covariance with the output, which is
    # a sum over the sizes, is then a sum over the levels whose weights q solve q[k - 1]·(D - k) + q[k]·k = wanted[k].
    # One q is free, and the others follow stably from the middle outwards.
    wanted = moments.weights * sizes * (n_features - sizes) / n_features
    middle = (n_features - 1) // 2
    q = np.zeros(n_features)
    q[middle] = (wanted[middle] + wanted[middle + 1]) / (2 * n_features)
    for size in range(middle + 1, n_features):
        q[size] = (wanted[size] - q[size - 1] * (n_features - size)) / size
    for size in range(middle, 0, -1):
        q[size - 1] = (wanted[size] - q[size] * size) / (n_features - size)

    # The mean value is the slope of the output in the size, and each level is one step of the size.
    # The sums from below and from above are equal, but each is precise only in its own tail.
    pulls = moments.weights * (sizes - moments.mean) / moments.variance
    steps = np.where(sizes[:-1] < moments.mean, -pulls.cumsum()[:-1], pulls[::-1].cumsum()[::-1][1:])
    return np.stack([q / moments.spread, steps], 1)
