"""The sparse fits that shap and captum offer, from a distribution's Gram matrix and the fit on all features."""

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.features import Features
from gpuxai.estimation.distributions import sample_for
from gpuxai.estimation.sampling import MaskDistribution


def lasso(distribution: MaskDistribution, features: Features, values: Tensor, alpha: float) -> Tensor:
    """The values `[T, D]` that minimise half the weighted mean squared error plus `alpha` times their L1 norm."""
    sample = sample_for(distribution, features, max(1 << 14, 16 * features.count), 0)  # these masks cost no calls
    gram = torch.atleast_2d(torch.cov(sample.masks.double().T, correction=0, aweights=sample.weights)).to(values.device)
    step = 1 / torch.linalg.eigvalsh(gram)[-1]
    sparse = values
    for _ in range(500):  # coins are nearly independent, so each proximal step gains a digit or so
        moved = sparse - step * (sparse - values) @ gram
        sparse = moved.sign() * (moved.abs() - step * alpha).clamp_min(0)
    return sparse


def least_angle(values: Tensor, k: int) -> Tensor:
    """Shapley values `[T, D]` refitted on the features that `k` steps of least-angle regression choose.

    shap poses that regression on each mask twice, as it is and less one. Under the Shapley weights every two of
    those columns have one correlation, and the refit shares what was dropped equally.
    """
    from sklearn.linear_model import lars_path_gram  # a dependency of shap

    n_features = values.shape[1]
    if k >= n_features:
        return values
    correlation = (n_features - 2) / (2 * n_features - 2)
    gram = correlation + (1 - correlation) * np.eye(n_features)
    chosen = torch.zeros_like(values, dtype=torch.bool)
    for flags, row in zip(chosen, values.numpy(), strict=True):
        scaled = row / (np.abs(row).max() or 1)  # the path ends at an absolute threshold
        flags[list(lars_path_gram(gram @ scaled, gram, n_samples=1, max_iter=k)[1])] = True
    dropped = (values * ~chosen).sum(1, keepdim=True)
    return (values + dropped / chosen.sum(1, keepdim=True).clamp_min(1)) * chosen
