"""The sparse fits that shap and captum offer. They follow from the fit on all features and the features' covariance."""

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.features import Features
from gpuxai.estimation.distributions import sample_for
from gpuxai.estimation.sampling import MaskDistribution

# The masks from which the lasso measures the features' covariance. They cost no model calls.
_LEAST_MASKS = 1 << 14
_MASKS_PER_FEATURE = 16
# A fixed number of steps is enough. Where a coin keeps each feature, the features are nearly uncorrelated, so their
# covariance is well conditioned and each step cuts the remaining error about tenfold.
_LASSO_STEPS = 500


def lasso(distribution: MaskDistribution, features: Features, values: Tensor, alpha: float) -> Tensor:
    """The values `[T, D]` that minimise half the weighted mean squared error plus `alpha` times their L1 norm.

    `values` is the fit without that penalty. The minimum is found by proximal gradient descent (ISTA).
    """
    sample = sample_for(distribution, features, max(_LEAST_MASKS, _MASKS_PER_FEATURE * features.count), seed=0)
    gram = torch.cov(sample.masks.double().T, correction=0, aweights=sample.weights)
    gram = torch.atleast_2d(gram).to(values.device)
    step_size = 1 / torch.linalg.eigvalsh(gram)[-1]
    sparse = values
    for _ in range(_LASSO_STEPS):
        descended = sparse - step_size * (sparse - values) @ gram
        sparse = descended.sign() * (descended.abs() - step_size * alpha).clamp_min(0)  # soft thresholding
    return sparse


def least_angle(values: Tensor, k: int) -> Tensor:
    """Shapley values `[T, D]`, refitted on the features that `k` steps of least-angle regression choose.

    shap gives that regression two rows for each mask z: z itself, for the output's change from none kept, and z - 1,
    for its change from all kept. Over those rows, under the Shapley weights, every two features have the same
    correlation, so the Gram matrix is known without any masks. By the same symmetry the refit, which must keep the
    values' sum, shares the dropped features' values equally among the chosen ones.
    """
    from sklearn.linear_model import lars_path_gram

    n_features = values.shape[1]
    if k >= n_features:
        return values
    correlation = (n_features - 2) / (2 * n_features - 2)
    gram = correlation + (1 - correlation) * np.eye(n_features)

    is_chosen = torch.zeros_like(values, dtype=torch.bool)
    for target, target_values in enumerate(values.numpy()):
        scaled = target_values / (np.abs(target_values).max() or 1)  # since the path ends at an absolute threshold
        _, chosen, _ = lars_path_gram(gram @ scaled, gram, n_samples=1, max_iter=k)
        is_chosen[target, list(chosen)] = True
    dropped = (values * ~is_chosen).sum(1, keepdim=True)
    n_chosen = is_chosen.sum(1, keepdim=True).clamp_min(1)
    return (values + dropped / n_chosen) * is_chosen
