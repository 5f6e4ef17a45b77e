"""The weightings of masks that define SHAP and LIME."""

import math
from dataclasses import dataclass

import numpy as np

from gpuxai.estimation.sampling import Floats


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
        distance = 1 - np.sqrt(np.arange(n_features + 1) / n_features)
        log_mass = -log_factorial - log_factorial[::-1] - distance**2 / (2 * self.kernel_width**2)
        mass: Floats = np.exp(log_mass - log_mass.max())
        mass /= mass.sum()
        return mass

    def rate(self, n_features: int) -> Floats:
        # Drawing by weight, not by the coin, keeps a narrow kernel from resting on a handful of masks.
        return self.mass(n_features)
