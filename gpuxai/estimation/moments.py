"""Least squares with the distribution's exact Gram matrix, which needs no least number of masks.

Where a mask's weight depends on its size k alone, all features are alike to the Gram matrix. It then has two
eigenvalues: one for the differences between the values, and one for their mean. With r the output,

    valueⱼ = Σ weight·r·[(zⱼ - k/D) / spread + (k - mean k) / variance of k].

This is unbiased at any budget, but it is not exact for an additive game, as plain regression is. So it suits a
surrogate's residuals, which have next to no linear part.

The package's docstring has the key to the shapes. This module reads nothing back from the GPU.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuxai.estimation.regression import Design, Fit
from gpuxai.estimation.sampling import Floats, MaskDistribution
from gpuxai.estimation.uncertainty import Sandwich, pair_parts


class SizeMoments(NamedTuple):
    """What the Gram matrix of a distribution is made of."""

    weights: Floats  # [D + 1]: of each size, summing to 1
    total_weight: float  # before they were scaled to that
    spread: float  # the eigenvalue for differences: a feature's variance less its covariance with another
    mean: float  # of the size
    variance: float

    @staticmethod
    def of(distribution: MaskDistribution, n_features: int) -> "SizeMoments":
        given = distribution.size_weights(n_features)
        weights = given / given.sum()
        sizes = np.arange(n_features + 1)
        spread = weights @ (sizes * (n_features - sizes)) / (n_features * (n_features - 1))
        mean = weights @ sizes
        return SizeMoments(weights, given.sum(), spread, mean, weights @ (sizes - mean) ** 2)


class MomentRegression:
    """As `Regression`, for residuals. If the fit is constrained, they must be zero at both ends."""

    def __init__(self, design: Design, moments: Sequence[SizeMoments]) -> None:
        self._design = design
        numbers = torch.tensor([one[1:] for one in moments], dtype=torch.float64).to(design.masks.device)
        total_weight, self._spread, self._mean_size, self._size_variance = numbers[:, None].split(1, 2)  # [G, 1, 1]
        self._weights = design.weights[:, :, None] / total_weight  # [G, M, 1]
        self._valid_features = design.valid_features[:, None]
        self._n_features = self._valid_features.sum(2, keepdim=True)

    def solve(self, residuals: Tensor) -> tuple[Tensor, Tensor]:
        """The values `[G, T, D]` and base `[G, T]`."""
        values = residuals.new_zeros((len(residuals), residuals.shape[2], self._valid_features.shape[2]))
        for rows, influence in self._influences():
            values.baddbmm_(residuals[:, rows].mT, influence)
        if self._design.constrained:
            return values, torch.zeros_like(values[:, :, 0])
        mean = (self._weights.mT @ residuals)[:, 0]
        return values, mean - values.sum(2) * (self._mean_size / self._n_features)[:, 0]

    def fit(self, residuals: Tensor) -> Fit:
        """The same with their uncertainty, for residuals that are already held out."""
        design = self._design
        values, base = self.solve(residuals)
        root_mean_square = (self._weights.mT @ residuals.square()).sqrt()
        sandwich = Sandwich(values, residuals, root_mean_square, design.has_opposite_pairs)
        for rows, influence in self._influences():
            sandwich.add(influence, pair_parts(residuals[:, rows]), design.unsampled_by_pair(rows))
        n_pairs = design.valid_rows[:, 2::2, None].sum(1, keepdim=True).double().clamp_min(1)
        # No pair is spent on fixing the slopes, and the surrogate leaves the ends no residual to speak of.
        uncertainty = sandwich.uncertainty(n_pairs, n_pairs, residuals[:, :2], torch.zeros_like(n_pairs))
        return Fit(values, base, uncertainty, residuals)

    def _influences(self) -> Iterator[tuple[slice, Tensor]]:
        """For each block of rows, how each row's output moves the values, `[G, B, D]`."""
        for rows, masks in self._design.mask_blocks():
            sizes = masks.sum(2, keepdim=True)
            influence = masks.sub_(sizes / self._n_features).div_(self._spread)
            if not self._design.constrained:
                influence += (sizes - self._mean_size) / self._size_variance
            yield rows, influence.mul_(self._weights[:, rows]).mul_(self._valid_features)
