"""LIME's choice of k features, and the fit on those alone.

Neither needs the outputs again. A least-squares fit on some features follows from the fit on all D of them, `values`
`[T, D]`, and from the features' covariance, `gram` `[D, D]`.
"""

import torch
from torch import Tensor

from gpuxai.core.features import Features
from gpuxai.estimation.distributions import AnyDistribution, BinDistribution
from gpuxai.estimation.sampling import LEAST_CHANCE


def exact_gram(distribution: AnyDistribution, features: Features) -> Tensor:
    """The features' covariance under a distribution, `[D, D]`. A sample's own would only add noise to the choice.

    Unless the distribution is a `BinDistribution`, its weights must depend on a mask's size alone. For a
    `CustomKernelDistribution` the result would leave out the kernel.
    """
    if isinstance(distribution, BinDistribution):
        chances = distribution.keep_chances(features).clamp(LEAST_CHANCE, 1 - LEAST_CHANCE)
        return torch.diag(chances * (1 - chances))

    # Weights depend on size alone, so all features have one variance, and every two have one covariance. These are
    # worked out for hiding, and not for keeping, which stays exact when nearly all the weight is on keeping all.
    n_features = features.count
    size_weights = torch.from_numpy(distribution.size_weights(n_features))
    n_hidden = torch.arange(n_features, -1, -1, dtype=torch.float64)
    one_hidden = size_weights @ n_hidden / n_features  # the chance that a given feature is hidden
    both_hidden = size_weights @ (n_hidden * (n_hidden - 1)) / max(1, n_features * (n_features - 1))
    covariance = both_hidden - one_hidden**2
    return covariance + torch.eye(n_features, dtype=torch.float64) * (one_hidden - both_hidden)


def highest_weights(gram: Tensor, values: Tensor, k: int) -> Tensor:
    """The `k` features of greatest absolute value, `[T, k]`."""
    return values.abs().argsort(dim=1, descending=True, stable=True)[:, :k]


def forward(gram: Tensor, values: Tensor, k: int) -> Tensor:
    """Forward selection, `[T, k]`: add, one at a time, the feature that raises the weighted R² most.

    Each chosen feature is projected out of the others, which is one step of a pivoted Cholesky factorisation.
    """
    n_targets, n_features = values.shape
    # For each feature, [T, D]: its covariance with the output and its variance, beyond what the chosen ones explain.
    covariance = values @ gram
    variance = gram.diagonal().expand_as(covariance)
    is_chosen = torch.zeros_like(covariance, dtype=torch.bool)
    factor = covariance.new_zeros((n_targets, k, n_features))  # the Cholesky factor's columns so far
    chosen = []
    for step in range(k):
        gains = (covariance.square() / variance).masked_fill(is_chosen, -1)
        best = gains.argmax(1, keepdim=True)  # [T, 1]
        chosen.append(best)
        is_chosen = is_chosen.scatter(1, best, True)

        already_explained = (factor.take_along_dim(best[:, None], 2) * factor).sum(1)
        pivot = variance.gather(1, best).sqrt()
        column = (gram[best[:, 0]] - already_explained) / pivot  # [T, D]
        factor[:, step] = column
        covariance = covariance - column * covariance.gather(1, best) / pivot
        variance = variance - column.square()
    return torch.cat(chosen, 1)


def refit(gram: Tensor, values: Tensor, variance: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The values and variance `[T, D]` of the fit on the `chosen` features `[T, k]` alone. The others get zero.

    Each feature is regressed on the chosen ones, and its value is passed on to them by those coefficients.
    """
    chosen_rows = gram[chosen]  # [T, k, D]
    chosen_gram = chosen_rows.take_along_dim(chosen[:, None], 2)  # [T, k, k]
    coefficients = torch.linalg.solve_ex(chosen_gram, chosen_rows).result  # [T, k, D]
    chosen_values = (coefficients @ values[:, :, None])[:, :, 0]
    chosen_variance = (coefficients.square() @ variance[:, :, None])[:, :, 0]
    zeros = torch.zeros_like(values)
    return zeros.scatter(1, chosen, chosen_values), zeros.scatter(1, chosen, chosen_variance)
