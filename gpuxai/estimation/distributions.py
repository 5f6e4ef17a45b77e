"""The weightings of masks that define SHAP and LIME."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from torch import Tensor

from gpuxai.core.features import Bins, Features
from gpuxai.estimation.sampling import Floats, MaskDistribution, Sample, draw, draw_coins


@dataclass(frozen=True)
class ShapleyDistribution:
    """The weights whose constrained fit is the Shapley values. Equal counts per size is leverage-score sampling."""

    constrained = True

    def mass(self, n_features: int) -> Floats:
        inner = np.arange(1, n_features)
        return np.concatenate([[0.0], 1 / (inner * (n_features - inner)), [0.0]])

    def rate(self, n_features: int) -> Floats:
        return np.ones(n_features + 1)


@dataclass(frozen=True)
class CoinDistribution:
    """LIME's weights: a fair coin per feature, times a Gaussian in the cosine distance to the whole input."""

    kernel_width: float
    constrained = False

    def mass(self, n_features: int) -> Floats:
        log_factorial = np.array([math.lgamma(k + 1) for k in range(n_features + 1)])
        return _weigh(-log_factorial - log_factorial[::-1], self.kernel_width)

    def rate(self, n_features: int) -> Floats:
        # Drawing by weight, not by the coin, keeps a narrow kernel from resting on a handful of masks.
        return self.mass(n_features)


@dataclass(frozen=True)
class UniformSizeDistribution(CoinDistribution):
    """LIME's weights for text: the number of features hidden is uniform from 1 to all, under the same Gaussian."""

    def mass(self, n_features: int) -> Floats:
        # With one or two features the other masks fix the line, which would then ignore the input itself.
        whole = -math.inf if n_features > 2 else math.log(n_features / 5000)
        return _weigh(np.append(np.zeros(n_features), whole), self.kernel_width)


@dataclass(frozen=True, kw_only=True)
class CustomKernelDistribution(CoinDistribution):
    """A fair coin per feature, times a kernel that depends on which features are kept, and not just on how many."""

    kernel: Callable[[Features, Tensor], Tensor]  # from masks [M, D] to weights [M]
    kernel_width: float = math.inf


@dataclass(frozen=True)
class BinDistribution:
    """LIME's weights for tables: each feature is kept as often as the data shares its bin.

    The Gaussian is in the number of features hidden. It is a product over them, so it only shifts each one's chance.
    """

    kernel_width: float | None  # None is 0.75 times the root of the number of features
    constrained = False

    def chances(self, features: Features) -> Tensor:
        bins = cast(Bins, features.neighbourhood)
        width = self.kernel_width or 0.75 * math.sqrt(bins.n_all_features)
        return (bins.keep_probabilities.logit() + 0.5 / width**2).sigmoid()


AnyDistribution = MaskDistribution | BinDistribution


def sample_for(distribution: AnyDistribution, features: Features, budget: int, seed: int) -> Sample:
    if isinstance(distribution, BinDistribution):
        return draw_coins(distribution.chances(features), budget, seed)
    if isinstance(distribution, CustomKernelDistribution):
        sample = draw(CoinDistribution(distribution.kernel_width), features.count, budget, seed)
        return replace(sample, weights=sample.weights * distribution.kernel(features, sample.masks))
    return draw(distribution, features.count, budget, seed)


def _weigh(log_chance: Floats, kernel_width: float) -> Floats:
    distance = 1 - np.sqrt(np.linspace(0, 1, len(log_chance)))
    log_mass = log_chance - distance**2 / (2 * kernel_width**2)
    mass: Floats = np.exp(log_mass - log_mass.max())
    mass /= mass.sum()
    return mass
