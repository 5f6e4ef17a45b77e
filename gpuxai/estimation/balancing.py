"""Weights under which SHAP's regression is unbiased over random orders of the features.

Least squares on a small sample has a bias. It is slight beside that sample's noise, but groups of background rows share
one sample, so their noise averages out while the bias stays.

Averaged over all orders of the features, the fit is a sum over sizes of each feature's mean effect at that size, times
the total leverage of the masks of that size. Shapley values are the same sum with every total equal to 1. So the masks
of each size are reweighted until their leverages sum to 1. The fit is still exact for additive and pairwise games.
"""

import functools

import torch
from torch import Tensor

from gpuxai.estimation.distributions import ShapleyDistribution
from gpuxai.estimation.sampling import draw

_MOST_STEPS = 12
_LEVERAGE_TOLERANCE = 1e-3
# Near the least budget a size may have too few masks to reach its total. Its weight then stops within this factor.
_MOST_REWEIGHTING = 30.0
_LEAST_SHARE = 1e-3  # a mean leverage is kept this far from 0 and 1, where its odds are finite


@functools.lru_cache(maxsize=64)
def balancing_factors(n_features: int, budget: int, seed: int) -> Tensor:
    """By which to multiply the weights `[M]` of SHAP's sample. Callers must not change the result."""
    sample = draw(ShapleyDistribution(), n_features, budget, seed)
    # A complement's row of the design matrix differs only in sign, so one mask stands for its pair.
    masks = sample.masks[2::2].double()
    sizes = masks.sum(1)
    x = (masks - sizes[:, None] / n_features)[:, 1:]  # each row sums to zero, so one column adds nothing
    smaller_sizes, strata, counts = torch.minimum(sizes, n_features - sizes).unique(
        return_inverse=True, return_counts=True
    )
    wanted = torch.where(2 * smaller_sizes == n_features, 1.0, 2.0).double()  # a stratum of pairs holds two sizes

    log_factors = torch.zeros_like(wanted)
    for _ in range(_MOST_STEPS):
        weighted = x * (sample.weights[2::2] * log_factors.exp()[strata]).sqrt()[:, None]
        leverages = torch.linalg.qr(weighted).Q.square().sum(1)
        totals = strata.bincount(leverages)
        if (totals - wanted).abs().max() < _LEVERAGE_TOLERANCE:
            break
        # With all other weights fixed, the odds of a pair's leverage are in proportion to its weight.
        log_factors += (wanted / counts).logit(_LEAST_SHARE) - (totals / counts).logit(_LEAST_SHARE)
        log_factors = log_factors.exp().clamp(1 / _MOST_REWEIGHTING, _MOST_REWEIGHTING).log()
    return torch.cat([torch.ones(1), log_factors.exp()[strata]]).repeat_interleave(2)
