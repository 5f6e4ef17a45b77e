"""Estimating a mean over a large background from a sample of its rows.

Under heavy tails a few rows make up much of the mean, and a uniform sample that misses them shows no sign of it. But
every row's columns are known, and so is its output with none kept. They serve twice: extreme rows are drawn more often
(importance sampling), and the sample's weights are adjusted to reproduce the known means (calibration, which is the
same as using control variates).

Here A is the number of all the rows. The package's docstring has the key to the other shapes.
"""

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.features import Backgrounds
from gpuxai.estimation.uncertainty import TINY, Uncertainty

_EXTREME_SHARE = 0.1  # of the rows, those that lie furthest out, are drawn in proportion to how far
# For each row drawn at the usual rate, at most so many more are drawn for their outputs, and for their columns. The
# output shows that the model follows a tail, whereas it may well ignore a column's.
_MOST_EXTRA_FOR_OUTPUTS = 0.5
_MOST_EXTRA_FOR_COLUMNS = 0.15
_ROWS_PER_BLOCK = 4096
_RANK_TOLERANCE = 1e-6  # control variates that are this nearly dependent count as one
_LEAST_UNEXPLAINED = 1e-4  # a floor for 1 - leverage as a divisor

_Z_SCORES: WeakKeyDictionary[Backgrounds, Tensor] = WeakKeyDictionary()  # found once for all the inputs explained


class BackgroundSample(NamedTuple):
    """R of a background's rows, without repeats. Those that were likeliest to be drawn come first."""

    rows: Tensor  # [R] indices
    weights: Tensor  # [R], summing to 1: each row's own weight over its chance
    chances: Tensor  # [R]: of being drawn


def sample_backgrounds(
    backgrounds: Backgrounds, outputs: Tensor | None, count: int, rng: np.random.Generator
) -> BackgroundSample:
    """Draw `count` rows, or all if there are no more. `outputs` `[A, T]` are the rows' own, with none kept."""
    weights = backgrounds.shares
    if count >= backgrounds.count:
        return BackgroundSample(torch.arange(backgrounds.count), weights, torch.ones_like(weights))

    usual_rates = count * weights
    rates = usual_rates
    if outputs is not None:
        distances = (outputs - _quantile(outputs, 0.5)).norm(dim=1)
        rates = rates + _extra_rates(distances, usual_rates, _MOST_EXTRA_FOR_OUTPUTS * count)
    if backgrounds.covariates is not None:
        if backgrounds not in _Z_SCORES:
            _Z_SCORES[backgrounds] = _largest_squared_z_scores(backgrounds.covariates, weights)
        rates = rates + _extra_rates(_Z_SCORES[backgrounds], usual_rates, _MOST_EXTRA_FOR_COLUMNS * count)

    # Priority sampling: each row arrives at a uniformly random time up to 1 / rate, and the earliest are taken. The
    # first that is left out sets the deadline that the others met.
    times = torch.from_numpy(rng.random(backgrounds.count)) / rates
    earliest_times, earliest = times.topk(count + 1, largest=False)
    rows = earliest[:count]
    rows = rows[rates[rows].argsort(descending=True, stable=True)]
    chances = (earliest_times[count] * rates[rows]).clamp_max(1)
    sample_weights = weights[rows] / chances
    # A certain row stands for itself alone, so the others take up whatever the sum is off by.
    is_certain = chances == 1
    sample_weights[~is_certain] *= (1 - sample_weights[is_certain].sum()) / sample_weights[~is_certain].sum()
    return BackgroundSample(rows, sample_weights / sample_weights.sum(), chances)


def _extra_rates(distances: Tensor, usual_rates: Tensor, most: float) -> Tensor:
    """What to add to the `usual_rates` `[A]` for rows at these `distances` `[A]`: no more than `most` rows in all."""
    usual_distance = _quantile(distances, 1 - _EXTREME_SHARE)
    excess = usual_rates * (distances - usual_distance).clamp_min(0)

    # A row is drawn once at most. If the k furthest are certain, the others can share `most` - k draws.
    furthest = excess.topk(int(most)).values
    rest = furthest.flip(0).cumsum(0).flip(0) + (excess.sum() - furthest.sum()).clamp_min(0)
    affordable = ((most - torch.arange(len(furthest))) / rest.clamp_min(TINY)).amax()
    in_proportion = 1 / usual_distance.clamp_min(TINY)
    return excess * torch.minimum(affordable, in_proportion)


def _quantile(rows: Tensor, share: float) -> Tensor:
    """Along the first axis. NumPy's selection is several times quicker than PyTorch's."""
    rank = int(share * len(rows))
    return torch.as_tensor(np.partition(rows.numpy(), rank, axis=0)[rank])


def _largest_squared_z_scores(covariates: Callable[[Tensor], Tensor], weights: Tensor) -> Tensor:
    """Of each row's covariates, `[A]`. It is large for an outlier in any column, and for a rare category."""
    blocks = torch.arange(len(weights)).split(_ROWS_PER_BLOCK)
    variances = torch.stack([weights[block] @ covariates(block).square_() for block in blocks]).sum(0)
    return torch.cat([covariates(block).square_().div_(variances.clamp_min(TINY)).amax(1) for block in blocks])


def calibrated_mean(
    values: Tensor, uncertainty: Uncertainty, weights: Tensor, unsampled: Tensor, controls: Tensor, n_exact: int
) -> tuple[Tensor, Uncertainty]:
    """The mean `[T, D]` over all rows, and its uncertainty, from those of a sample of J rows or groups, `[J, T, D]`.

    Args:
        weights: `[J]`, summing to 1.
        unsampled: `[J]`, the chance of not being drawn, which is the finite-population correction.
        controls: `[J, V]`, numbers whose mean over all rows is known to be zero.
        n_exact: so many of the first controls get that mean even if a sample cannot give it to all.
    """
    # Each row counts in the regression on the controls as it counts in the variance. A certain row adds none, and so
    # keeps its weight.
    scales = weights * unsampled.sqrt()
    columns = torch.cat([torch.ones_like(controls[:, :1]), controls], 1)  # the weights' sum is a control too
    known_means = torch.zeros_like(columns[0])
    known_means[0] = 1
    norms = (scales.square() @ columns.square()).sqrt()
    norms = torch.maximum(norms, _RANK_TOLERANCE * (weights.square() @ columns.square()).sqrt()).clamp_min(TINY)
    columns = columns / norms
    known_means = known_means / norms

    design = scales[:, None] * columns
    pseudoinverse = torch.linalg.pinv(design, rtol=_RANK_TOLERANCE)  # [1 + V, J]
    weights = weights + scales * ((known_means - weights @ columns) @ pseudoinverse)
    # Controls may contradict each other, as where the sample missed a rare category. The first ones then prevail.
    for first in (slice(1 + n_exact), slice(1)):
        still_missing = known_means[first] - weights @ columns[:, first]
        weights = weights + scales * (still_missing @ torch.linalg.pinv(design[:, first], rtol=_RANK_TOLERANCE))

    # The jackknife (HC3): each row's residual is that of the regression without it. An extreme row would otherwise pull
    # the regression to itself, and hide its own error.
    flat = values.flatten(1)
    residuals = flat - columns @ (pseudoinverse @ (scales[:, None] * flat))
    leverages = (design * pseudoinverse.T).sum(1)
    residuals = residuals / (1 - leverages[:, None]).clamp_min(_LEAST_UNEXPLAINED)
    terms = (unsampled * weights.square())[:, None] * residuals.square()

    # The residuals hold the error of each row's masks too, so that is added only for the share that they leave out.
    between_rows = Uncertainty.of_draws(terms.view_as(values))
    within_rows = uncertainty.of_weighted_sum(weights * (1 - unsampled).sqrt())
    both = Uncertainty.stack([between_rows, within_rows])
    return torch.tensordot(weights, values, 1), both.of_weighted_sum(weights.new_ones(2))
