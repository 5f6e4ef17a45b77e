"""The weightings of masks that define SHAP and LIME."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from torch import Tensor

from gpuxai.core.game import Bins, Features
from gpuxai.estimation.sampling import Floats, Law, Sample, draw, draw_coins


@dataclass(frozen=True)
class ShapleyLaw:
    """The weights whose anchored fit is the Shapley values. Equal counts per size is leverage-score sampling."""

    anchored = True

    def mass(self, n_features: int) -> Floats:
        inner = np.arange(1, n_features)
        return np.concatenate([[0.0], 1 / (inner * (n_features - inner)), [0.0]])

    def rate(self, n_features: int) -> Floats:
        return np.ones(n_features + 1)


@dataclass(frozen=True)
class CoinLaw:
    """LIME's weights: a fair coin per feature, times a Gaussian in the cosine distance to the whole input."""

    kernel_width: float
    anchored = False

    def mass(self, n_features: int) -> Floats:
        log_factorial = np.array([math.lgamma(k + 1) for k in range(n_features + 1)])
        return _weigh(-log_factorial - log_factorial[::-1], self.kernel_width)

    def rate(self, n_features: int) -> Floats:
        # Drawing by weight, not by the coin, keeps a narrow kernel from resting on a handful of masks.
        return self.mass(n_features)


@dataclass(frozen=True)
class SizeLaw(CoinLaw):
    """LIME's weights for text: the number of features hidden is uniform from 1 to all, under the same Gaussian."""

    def mass(self, n_features: int) -> Floats:
        # With one or two features the other masks fix the line, which would then ignore the input itself.
        whole = -math.inf if n_features > 2 else math.log(n_features / 5000)
        return _weigh(np.append(np.zeros(n_features), whole), self.kernel_width)


@dataclass(frozen=True, kw_only=True)
class TiltedLaw(CoinLaw):
    """A fair coin per feature, times a kernel that depends on which features are kept, and not just on how many."""

    kernel: Callable[[Features, Tensor], Tensor]  # from masks [M, D] to weights [M]
    kernel_width: float = math.inf


@dataclass(frozen=True)
class BinLaw:
    """LIME's weights for tables: each feature is kept as often as the data shares its bin.

    The Gaussian is in the number of features hidden. It is a product over them, so it only shifts each one's chance.
    """

    kernel_width: float | None  # None is 0.75 times the root of the number of features
    anchored = False

    def chances(self, features: Features) -> Tensor:
        bins = cast(Bins, features.law)
        width = self.kernel_width or 0.75 * math.sqrt(bins.n_all)
        return (bins.chances.logit() + 0.5 / width**2).sigmoid()


def sample_for(law: Law | BinLaw, features: Features, budget: int, seed: int) -> Sample:
    if isinstance(law, BinLaw):
        return draw_coins(law.chances(features), budget, seed)
    if isinstance(law, TiltedLaw):
        sample = draw(CoinLaw(law.kernel_width), features.n_features, budget, seed)
        return replace(sample, weights=sample.weights * law.kernel(features, sample.masks))
    return draw(law, features.n_features, budget, seed)


def _weigh(log_chance: Floats, kernel_width: float) -> Floats:
    distance = 1 - np.sqrt(np.linspace(0, 1, len(log_chance)))
    log_mass = log_chance - distance**2 / (2 * kernel_width**2)
    mass: Floats = np.exp(log_mass - log_mass.max())
    mass /= mass.sum()
    return mass
