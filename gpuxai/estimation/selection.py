"""LIME's choice of a few features, from the Gram matrix and the fit on all of them."""

import torch
from torch import Tensor

from gpuxai.core.features import Features
from gpuxai.estimation.distributions import AnyDistribution, BinDistribution


def exact_gram(distribution: AnyDistribution, features: Features) -> Tensor:
    """The covariance of the features under a distribution, `[D, D]`. A sample's own would only add noise to the choice."""
    if isinstance(distribution, BinDistribution):
        chances = distribution.chances(features).clamp(1e-6, 1 - 1e-6)
        return torch.diag(chances * (1 - chances))
    n_features = features.count
    mass = torch.from_numpy(distribution.mass(n_features))
    hidden = torch.arange(n_features, -1, -1, dtype=torch.float64)  # counting these stays exact as weight nears "all"
    mean = mass @ hidden / n_features
    both = mass @ (hidden * (hidden - 1)) / max(1, n_features * (n_features - 1))
    return (both - mean**2) + torch.eye(n_features, dtype=torch.float64) * (mean - both)


def highest_weights(gram: Tensor, values: Tensor, k: int) -> Tensor:
    """The `k` features of greatest absolute value, `[T, k]`."""
    return values.abs().argsort(dim=1, descending=True, stable=True)[:, :k]


def forward(gram: Tensor, values: Tensor, k: int) -> Tensor:
    """Greedily add the feature that raises the weighted R² most, `[T, k]`: a pivoted Cholesky factorisation."""
    moment = values @ gram  # [T, D]: each feature's covariance with what is still unexplained
    free = gram.diagonal().expand_as(moment)  # its variance beyond the chosen features
    taken = torch.zeros_like(moment, dtype=torch.bool)
    factor = moment.new_zeros((len(moment), k, len(gram)))
    chosen = []
    for step in range(k):
        best = (moment.square() / free).masked_fill(taken, -1).argmax(1, keepdim=True)
        earlier = factor.take_along_dim(best[:, None], 2)
        length = free.gather(1, best).sqrt()
        column = (gram[best[:, 0]] - (earlier * factor).sum(1)) / length
        factor[:, step] = column
        moment = moment - column * moment.gather(1, best) / length
        free = free - column.square()
        taken = taken.scatter(1, best, True)
        chosen.append(best)
    return torch.cat(chosen, 1)


def refit(gram: Tensor, values: Tensor, variance: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The values and variance `[T, D]` of the fit on the chosen features alone; the others get zero."""
    rows = gram[chosen]  # [T, k, D]
    projection = torch.linalg.solve_ex(rows.take_along_dim(chosen[:, None], 2), rows).result
    zeros = torch.zeros_like(values)
    return (
        zeros.scatter(1, chosen, (projection @ values[:, :, None])[:, :, 0]),
        zeros.scatter(1, chosen, (projection.square() @ variance[:, :, None])[:, :, 0]),
    )
