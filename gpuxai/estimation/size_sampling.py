"""Drawing masks of the sizes at which the output varies. A mask's *size* is the number of features that it keeps.

A classifier's probability is often stuck near 0 for small masks, or near 1 for large ones. Masks there teach the
surrogate little, and half of each complementary pair is such a mask. So the first few masks are a pilot. If they show
the probability saturating, the rest are drawn singly, and each size more often the more the output varies there.
The masks' weights make up for that, so the values that are estimated stay the same.

Otherwise the game is nearer to a low-order polynomial, of which complementary pairs cancel much, and it keeps them.
"""

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.evaluator import N_ENDS
from gpuxai.estimation.sampling import (
    LEAST_RATE,
    Bools,
    Floats,
    MaskDistribution,
    Sample,
    allocate,
    distinct_masks,
    n_masks_of_size,
)

# The spread is estimated after so many masks. Each is a wait for the GPU.
STAGE_STARTS = (N_ENDS + 16, N_ENDS + 48, N_ENDS + 512)

_LEAST_PROBABILITY = 1e-7
_SATURATING = 0.3  # the least standard deviation of p(1 - p) over the pilot, as a share of its mean
_BANDWIDTH = 0.1  # of the smoothing over sizes, as a share of D
_SLOPE_RIDGE = 1e-4
_DOUBT = 4  # times the variance of the curve's mean
_N_QUANTILES = 32
_LEAST_SPREAD = 0.06  # of the greatest, added to each, in case the first masks misled
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_STREAM = 1 << 20  # of the seed; `sampling` uses the first few


class SizeSampler:
    """Grows one game's sample in stages. The outputs of all earlier masks set each stage's rates.

    Args:
        pilot: the first masks `[STAGE_STARTS[0], D]`, which are evaluated.
        has_map: the surrogate will learn a feature map.

    Attributes:
        spread: `[D + 1]`, the latest estimate of the output's relative variance at each size.
    """

    def __init__(self, distribution: MaskDistribution, pilot: Tensor, seed: int, has_map: bool) -> None:
        self._distribution = distribution
        self._seed = seed
        self._has_map = has_map
        self._earlier = _Drawn.of(pilot.numpy())  # the masks of the finished stages
        self._latest = self._earlier
        self.spread = np.ones(pilot.shape[1] + 1)

    def sample(self, n_masks: int, outputs: Tensor) -> Sample:
        """The first `n_masks`, where `outputs` are those of the last sample. It must not pass a stage's start."""
        if len(outputs) in STAGE_STARTS:
            self._earlier = self._latest
            self.spread = _spread_by_size(self._earlier.masks, outputs.cpu())
        self._latest = self._earlier.extended(self._rates(), n_masks, self._seed)
        return self._latest.as_sample(self._distribution)

    def _rates(self) -> Floats:
        n_features = len(self.spread) - 1
        sizes = np.arange(n_features + 1)
        # A mask's influence on the values is its weight over this, so the first power of it is Neyman's allocation.
        balance = np.sqrt(sizes * (n_features - sizes))
        # A feature map learns most from masks of middling sizes, and carries that over to the others. That counts
        # until the sample is large enough for its residuals to correct the values.
        power = 2 if self._has_map and len(self._earlier.masks) < STAGE_STARTS[-1] else 1
        rates: Floats = self._distribution.size_weights(n_features) * balance**power * self.spread
        return rates


def is_saturating(outputs: Tensor) -> bool:
    """Whether a pilot's outputs `[M, T]` are probabilities, some of them much nearer to 0 or 1 than others."""
    sampled = outputs[N_ENDS:].cpu()
    if (sampled < 0).any() or (sampled > 1).any():
        return False
    sensitivity = (sampled * (1 - sampled)).sum(1)
    return bool(sensitivity.std() > _SATURATING * sensitivity.mean())


def draw_by_spread(distribution: MaskDistribution, spread: Floats, n_masks: int, seed: int) -> Sample:
    """A sample in one stage, at the distribution's usual rates times a `spread` `[D + 1]` that is already known."""
    n_features = len(spread) - 1
    ends = _Drawn.of(np.array([[True], [False]]).repeat(n_features, 1))
    return ends.extended(distribution.size_rates(n_features) * spread, n_masks, seed).as_sample(distribution)


class _Drawn:
    """Distinct masks `[M, D]`, the two ends first, and how many of each size `[D + 1]` were to be expected."""

    def __init__(self, masks: Bools, expected_counts: Floats) -> None:
        self.masks = masks
        self._sizes = masks.sum(1)
        self._counts = np.bincount(self._sizes, minlength=masks.shape[1] + 1)
        self._expected_counts = expected_counts
        n_features = masks.shape[1]
        self._capacity = np.array([n_masks_of_size(n_features, size) for size in range(n_features + 1)], float)

    @staticmethod
    def of(masks: Bools) -> "_Drawn":
        return _Drawn(masks, np.bincount(masks.sum(1), minlength=masks.shape[1] + 1).astype(float))

    def extended(self, rates: Floats, n_masks: int, seed: int) -> "_Drawn":
        """With more masks, up to `n_masks`, whose sizes come at these rates. A longer extension begins with this."""
        n_known, n_features = self.masks.shape
        n_new = min(n_masks, 1 << n_features) // 2 * 2 - n_known
        stream = [seed, _STREAM, n_known]
        # Phases a golden ratio apart spread even a few masks evenly over the sizes.
        phases = (np.random.default_rng(stream).random() + _GOLDEN_RATIO * np.arange(n_features + 1)) % 1
        rates = np.maximum(rates / rates.sum(), LEAST_RATE)
        sizes, expected_counts = allocate(rates, self._capacity - self._counts, n_new, phases)

        new_masks = np.empty((n_new, n_features), bool)
        for size in np.unique(sizes).tolist():
            is_of_size = sizes == size
            rng = np.random.default_rng([*stream, size])
            new_masks[is_of_size] = distinct_masks(self.masks[self._sizes == size], size, int(is_of_size.sum()), rng)
        # As in `draw`, a size that was sure to come up goes by its count, and a rarer one by its chance.
        new_counts = np.where(expected_counts < 1, expected_counts, np.bincount(sizes, minlength=n_features + 1))
        return _Drawn(np.concatenate([self.masks, new_masks]), self._expected_counts + new_counts)

    def as_sample(self, distribution: MaskDistribution) -> Sample:
        size_weights = distribution.size_weights(self.masks.shape[1])
        return Sample(
            masks=torch.from_numpy(self.masks),
            weights=torch.from_numpy(size_weights[self._sizes] / self._expected_counts[self._sizes]),
            unsampled=torch.from_numpy((1 - self._counts / self._capacity)[self._sizes]),
            size_counts=self._expected_counts,
            complementary=False,
        )


def _spread_by_size(masks: Bools, outputs: Tensor) -> Floats:
    """The relative variance `[D + 1]` of probabilities `[M, T]` among masks of each size.

    A few probabilities that are mostly 0 or 1 show that poorly, but their log-odds lie about a smooth curve. So the
    log-odds at each size are taken as normal, about a local linear regression on the size.
    """
    n_features = masks.shape[1]
    sizes = torch.from_numpy(masks.sum(1))
    log_odds = outputs.logit(_LEAST_PROBABILITY)
    gaps = (sizes - torch.arange(n_features + 1)[:, None]).double() / n_features  # [D + 1, M]
    nearness = (-0.5 * (gaps / _BANDWIDTH).square()).softmax(1)
    mean_gaps = (nearness * gaps).sum(1, keepdim=True)
    centred_gaps = gaps - mean_gaps
    gap_variances = (nearness * centred_gaps.square()).sum(1, keepdim=True)
    slopes = (nearness * centred_gaps) @ log_odds / (gap_variances + _SLOPE_RIDGE)
    means = nearness @ log_odds - slopes * mean_gaps  # [D + 1, T]

    squared_residuals = (log_odds - means[sizes]).square()
    deviations = ((nearness @ squared_residuals + squared_residuals.mean(0)) / 2).sqrt()
    # Where few masks lie near a size the curve itself is unsure, and that size must not be ruled out for good.
    deviations = deviations * (1 + _DOUBT * nearness.square().sum(1, keepdim=True)).sqrt()
    quantiles = torch.special.ndtri((torch.arange(_N_QUANTILES).double() + 0.5) / _N_QUANTILES)
    variances = (means + quantiles[:, None, None] * deviations).sigmoid().var(0)
    relative = variances / variances.amax(0).clamp_min(LEAST_RATE)  # each target's counts alike
    spread: Floats = (relative.mean(1) + _LEAST_SPREAD).numpy()
    return spread
