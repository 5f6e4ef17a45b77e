"""Gaussian process regression on masks, G processes at once. It reads nothing back from the GPU.

With cov the covariance of the training outputs y, and cross that of a new mask with the training masks, the prediction
is cross·cov⁻¹·y. `covariance.py` defines both, and `learning.py` finds their hyperparameters.

The package's docstring has the key to the shapes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gpuxai.estimation.covariance import Covariance, Hyperparameters, TrainingSet
from gpuxai.estimation.uncertainty import TINY

_BLOCK_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 24}  # of the largest tensor that one block of masks makes
_LEAST_BLOCK_ROWS = 256  # of a matrix product; with fewer, making its other side would take most of the time


class GaussianProcess:
    """Predicts P columns from masks. The columns share one covariance, and so one factorisation.

    Args:
        columns: `[G, N, P]` float64, what is to be predicted, on the training masks.

    Attributes:
        held_out: `[G, N, P]`, the prediction for each training mask, with its pair left out of the solve. The
            hyperparameters and the columns' means are not learnt again, so those have seen the pair.
        fitted: `[G, N, P]`, the prediction for each training mask.
        factorised: `[G]` bool. Where it is false, cov was not positive definite, and the predictions mean nothing.
    """

    def __init__(self, training: TrainingSet, hyperparameters: Hyperparameters, columns: Tensor) -> None:
        self._training = training
        self._hyperparameters = hyperparameters

        # Solve for the weights cov⁻¹·y. Each column is scaled to at most 1, as it may lie far outside float32's range.
        centred, mean = centre(columns, training.valid_rows)
        self._scale = centred.abs().amax(1, keepdim=True).clamp_min(TINY)  # [G, 1, P]
        covariance = self._covariance()
        observed_covariance = covariance.of_observations(training.noise, training.valid_rows)
        solution = solve(observed_covariance, (centred / self._scale).to(training.dtype))
        self._weights = solution.solved  # [G, N, P]
        self.factorised = solution.factorised

        # The covariance's constant 1 adds the sum of the weights to every prediction, so it joins the mean here.
        self._mean = mean + self._weights.sum(1, keepdim=True) * self._scale  # [G, 1, P]
        self.held_out = columns - _leave_pair_out(solution.inverse_factor, self._weights) * self._scale
        self.fitted = columns - covariance.noise_variance(training.noise)[:, :, None] * self._weights * self._scale

    def predict(self, masks: Tensor) -> Tensor:
        """From masks `[G, B, D]` to the posterior mean `[G, B, P]`, in float64."""
        covariance = self._covariance()
        scaled = torch.cat([covariance(signs) @ self._weights for signs in self._blocks(masks, rows_per_mask=1)], 1)
        return torch.addcmul(self._mean, scaled, self._scale)

    def predict_changes(self, masks: Tensor) -> tuple[Tensor, Tensor]:
        """As `predict`, and also how that changes when each feature is flipped, `[G, B, P, D]`."""
        covariance = self._covariance()
        products = []
        changes = []
        for signs in self._blocks(masks, rows_per_mask=self._weights.shape[2]):
            product, flipped = covariance.times_with_flips(signs, self._weights)
            products.append(product)
            changes.append(flipped.sub_(product[..., None]))
        return torch.addcmul(self._mean, torch.cat(products, 1), self._scale), torch.cat(changes, 1) * self._scale[
            ..., None
        ]

    def _covariance(self) -> Covariance:
        """It is quick to make and large to keep, as a feature map has many processes."""
        return Covariance(self._hyperparameters, self._training, self._training.signs(self._training.masks))

    def _blocks(self, masks: Tensor, rows_per_mask: int) -> Iterator[Tensor]:
        """The masks' signs, in blocks whose covariances fit the cache."""
        n_processes, n_training_rows, _ = self._weights.shape
        rows_that_fit = _BLOCK_ELEMENTS[masks.device.type] // (n_processes * n_training_rows)
        step = max(1, max(_LEAST_BLOCK_ROWS, rows_that_fit) // rows_per_mask)
        return map(self._training.signs, masks.split(step, 1))


def centre(columns: Tensor, valid_rows: Tensor) -> tuple[Tensor, Tensor]:
    """Any columns `[G, N, ...]` less their means, with padding at zero; and those means, `[G, 1, ...]`."""
    is_valid = valid_rows[:, :, None]
    mean = (columns * is_valid).sum(1, keepdim=True) / is_valid.sum(1, keepdim=True)
    return (columns - mean) * is_valid, mean


class Solution(NamedTuple):
    solved: Tensor  # matrix⁻¹·columns
    inverse_factor: Tensor  # [G, N, N]: matrix⁻¹ = inverse_factorᵀ·inverse_factor
    factorised: Tensor  # [G] bool: the matrix was positive definite


def solve(matrix: Tensor, columns: Tensor) -> Solution:
    """Solve for `columns` by the Cholesky factorisation of `matrix` `[G, N, N]`, which is overwritten."""
    factor, error_code = torch.linalg.cholesky_ex(matrix)
    # Solve by substitution. In float32, a product with the inverse is off by more than an easy game's error bars.
    half_solved = torch.linalg.solve_triangular(factor, columns, upper=False)
    solved = torch.linalg.solve_triangular(factor.mT, half_solved, upper=True)

    # These are the surrogate's largest tensors, so the factor's inverse is written over the matrix.
    identity = matrix.mT.zero_()  # transposed, since LAPACK works by columns and would otherwise copy it
    identity.diagonal(dim1=1, dim2=2).fill_(1)
    inverse_factor = torch.linalg.solve_triangular(factor, identity, upper=False, out=identity)
    return Solution(solved, inverse_factor, factorised=error_code == 0)


def _leave_pair_out(inverse_factor: Tensor, weights: Tensor) -> Tensor:
    """Each training output less its prediction without its pair, `[G, N, P]`, from the weights cov⁻¹·y.

    This is the leave-one-out shortcut, weight / cov⁻¹[row, row], for two rows at once: solve the pair's two weights
    with its 2 by 2 block of cov⁻¹, by Cramer's rule. The pair goes out together because it was drawn together.
    Plain regression has its own form of this, from the hat matrix.
    """
    first_column = inverse_factor.mT[:, ::2]
    second_column = inverse_factor.mT[:, 1::2]
    first_diagonal = first_column.square().sum(2, keepdim=True)  # [G, N / 2, 1]
    second_diagonal = second_column.square().sum(2, keepdim=True)
    off_diagonal = (first_column * second_column).sum(2, keepdim=True)
    determinant = first_diagonal * second_diagonal - off_diagonal * off_diagonal

    first_weight = weights[:, ::2]  # [G, N / 2, P]
    second_weight = weights[:, 1::2]
    first_residual = second_diagonal * first_weight - off_diagonal * second_weight
    second_residual = first_diagonal * second_weight - off_diagonal * first_weight
    residuals = torch.stack([first_residual, second_residual], 2) / determinant[:, :, None]
    return residuals.flatten(1, 2)
