"""The weightings of masks that define SHAP, LIME and Banzhaf. A mask's size k is how many of D features it keeps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from torch import Tensor

from gpuxai.core.features import Bins, Features
from gpuxai.estimation.sampling import Floats, MaskDistribution, Sample, draw, draw_independent

# The lime package's defaults.
_LIME_SAMPLES = 5000
_LIME_TABLE_WIDTH = 0.75  # times the square root of the number of features


@dataclass(frozen=True)
class ShapleyDistribution:
    """The Shapley kernel, whose constrained fit is the Shapley values: size k has the weight 1 / k(D - k)."""

    constrained = True

    def size_weights(self, n_features: int) -> Floats:
        sizes = np.arange(1, n_features)
        return np.concatenate([[0.0], 1 / (sizes * (n_features - sizes)), [0.0]])  # the ends are constraints instead

    def size_rates(self, n_features: int) -> Floats:
        """Every size equally often, which for this kernel is leverage-score sampling."""
        return np.ones(n_features + 1)


@dataclass(frozen=True)
class CoinDistribution:
    """LIME's weights: a fair coin for each feature, times a Gaussian in the cosine distance to the whole input."""

    kernel_width: float
    constrained = False

    def size_weights(self, n_features: int) -> Floats:
        log_factorials = np.array([math.lgamma(size + 1) for size in range(n_features + 1)])
        log_binomials = -log_factorials - log_factorials[::-1]  # of D choose k, but for a constant
        return _apply_kernel(log_binomials, self.kernel_width)

    def size_rates(self, n_features: int) -> Floats:
        """Drawing by weight, and not by the coin, keeps a narrow kernel's fit from resting on a handful of masks."""
        return self.size_weights(n_features)


@dataclass(frozen=True)
class UniformSizeDistribution(CoinDistribution):
    """LIME's weights for text: the number of features hidden is uniform from 1 to all, under the same Gaussian."""

    def size_weights(self, n_features: int) -> Floats:
        log_chances = np.zeros(n_features + 1)
        if n_features > 2:
            log_chances[-1] = -math.inf  # the last size keeps all, and at least one feature is always hidden
        else:
            # With so few features, a line can pass through every other mask and take no account of the whole input.
            # So that gets the chance that it has in lime, as one sample of 5,000, beside 1 / D for each other size.
            log_chances[-1] = math.log(n_features / _LIME_SAMPLES)
        return _apply_kernel(log_chances, self.kernel_width)


@dataclass(frozen=True, kw_only=True)
class CustomKernelDistribution(CoinDistribution):
    """A fair coin for each feature, times a kernel that depends on which features are kept, and not just how many."""

    kernel: Callable[[Features, Tensor], Tensor]  # from masks [M, D] to weights [M]
    kernel_width: float = math.inf  # of the usual Gaussian, which is thus flat


@dataclass(frozen=True)
class BinDistribution:
    """LIME's weights for tables: each feature is kept as often as the data shares its bin, times a Gaussian.

    The Gaussian is exp(-hidden / 2·width²) in the number of features hidden. That is a product over the features, so
    it only raises the log-odds of keeping each, and masks can be drawn by the raised chances with no weights.
    """

    kernel_width: float | None  # None is lime's default
    constrained = False

    def keep_chances(self, features: Features) -> Tensor:
        """`[D]` float64."""
        bins = cast(Bins, features.neighbourhood)
        width = self.kernel_width or _LIME_TABLE_WIDTH * math.sqrt(bins.n_all_features)
        return (bins.keep_probabilities.logit() + 0.5 / width**2).sigmoid()


AnyDistribution = MaskDistribution | BinDistribution


def sample_for(distribution: AnyDistribution, features: Features, budget: int, seed: int) -> Sample:
    """At most `budget` masks of these features, weighted to stand for the distribution."""
    if isinstance(distribution, BinDistribution):
        return draw_independent(distribution.keep_chances(features), budget, seed)
    if isinstance(distribution, CustomKernelDistribution):
        sample = draw(CoinDistribution(distribution.kernel_width), features.count, budget, seed)
        return replace(sample, weights=sample.weights * distribution.kernel(features, sample.masks))
    return draw(distribution, features.count, budget, seed, nested=features.has_feature_map)


def _apply_kernel(log_chances: Floats, kernel_width: float) -> Floats:
    """From the log chance of each size, `[D + 1]`, to its weight under LIME's Gaussian kernel. The weights sum to 1."""
    share_kept = np.linspace(0, 1, len(log_chances))
    cosine_distance = 1 - np.sqrt(share_kept)  # between a mask and the one that keeps all
    log_weights = log_chances - cosine_distance**2 / (2 * kernel_width**2)
    weights: Floats = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    return weights
