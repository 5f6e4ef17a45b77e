"""Gaussian process regression on masks, for G inputs at once. Nothing here waits for the device.

Shapes: G inputs, N training masks, B other masks, D features, L columns to predict, and C columns to learn from.

With K the covariance of the training outputs y, and k that of a new mask with the training masks, the prediction is
k·K⁻¹·y. `covariance.py` defines both. This module learns their hyperparameters, and solves for K⁻¹·y.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gpuxai.estimation.covariance import INITIAL_LOG_SCALES, Covariance, TrainingSet
from gpuxai.estimation.regression import TINY

# The first guess at the features' relevance.
_GUESS_RIDGE = 3
_GUESS_FLOOR = 0.3  # of the mean slope, added to each, so that no feature is ruled out before learning
_LEAST_SLOPE = 1e-9  # keeps the logarithm finite where every slope is zero

# Adam. The number of steps is fixed, as a test for convergence would wait for the device.
_STEPS = 12
_ROWS_PER_STEP = 320  # a step's cost is cubic in these
_LEARNING_RATE = 0.32  # for the first half of the steps; it then falls linearly
_BETA_1 = 0.8
_BETA_2 = 0.95
_EPSILON = 0.01


class GaussianProcess:
    """Predicts L columns from masks. The columns share one covariance, and so one factorisation.

    Args:
        fit_targets: `[G, N, C]`, the columns from which the covariance's hyperparameters are learnt.
        importance: `[G, C]`, how much each of those counts, up to a factor.
        columns: `[G, N, L]` float64, what is to be predicted, on the training masks.

    Attributes:
        held_out: `[G, N, L]`, the prediction for each training mask by the process without that mask's pair.
        factorised: `[G]` bool. Where it is false, K was not positive definite, and the predictions mean nothing.
    """

    def __init__(self, training: TrainingSet, fit_targets: Tensor, importance: Tensor, columns: Tensor) -> None:
        self._training = training

        # Learn the covariance.
        fit_targets = _standardise(fit_targets, importance, training.real_rows).to(training.dtype)
        relevance_guess = _guess_relevance(training, fit_targets)
        hyperparameters = _learn_hyperparameters(training, fit_targets, relevance_guess)
        self._covariance = Covariance(hyperparameters, relevance_guess, training, training.encode(training.masks))

        # Solve for the weights K⁻¹·y. Each column is scaled to at most 1, as it may lie far outside float32's range.
        centred, mean = _centre(columns, training.real_rows)
        self._scale = centred.abs().amax(1, keepdim=True).clamp_min(TINY)  # [G, 1, L]
        covariance = self._covariance.of_observations(training.noise, training.real_rows)
        solution = _solve(covariance, (centred / self._scale).to(training.dtype))
        self._weights = solution.solved  # [G, N, L]
        self.factorised = solution.factorised

        # The covariance's constant 1 adds the sum of the weights to every prediction, so it joins the mean here.
        self._mean = mean + self._weights.sum(1, keepdim=True) * self._scale  # [G, 1, L]
        self.held_out = columns - _held_out_residuals(solution.inverse, self._weights) * self._scale

    def predict(self, masks: Tensor) -> Tensor:
        """From masks `[G, B, D]` to the posterior mean `[G, B, L]`, in float64."""
        scaled = self._covariance(self._training.encode(masks)) @ self._weights
        return torch.addcmul(self._mean, scaled, self._scale)


def _centre(columns: Tensor, real_rows: Tensor) -> tuple[Tensor, Tensor]:
    """The columns `[G, N, L]` less their means, with padding at zero; and those means, `[G, 1, L]`."""
    is_real = real_rows[:, :, None]
    mean = (columns * is_real).sum(1, keepdim=True) / is_real.sum(1, keepdim=True)
    return (columns - mean) * is_real, mean


def _standardise(fit_targets: Tensor, importance: Tensor, real_rows: Tensor) -> Tensor:
    """Centre the columns `[G, N, C]`, and make each one's variance its share of the importance.

    The variances then sum to 1. So the likelihood of all the columns together is the mean, weighted by importance, of
    the likelihoods of columns of unit variance. A constant column says nothing, and gets no share.
    """
    centred, _ = _centre(fit_targets, real_rows)
    variance = centred.square().sum(1, keepdim=True) / real_rows.sum(1)[:, None, None]  # [G, 1, C]
    importance = importance[:, None] * (variance > 0)
    share = importance / importance.sum(2, keepdim=True).clamp_min(TINY)
    return centred * (share / variance.clamp_min(TINY)).sqrt()


def _guess_relevance(training: TrainingSet, fit_targets: Tensor) -> Tensor:
    """A first guess at each feature's log relevance, `[G, D]`: the size of its slopes in a ridge regression."""
    signs = training.encode(training.masks).signs
    design = torch.cat([signs, torch.ones_like(signs[:, :, :1])], 2)  # [G, N, D + 1], with an intercept
    row_weights = training.real_rows / training.noise
    weighted = (design * row_weights[:, :, None]).mT
    gram = weighted @ design
    gram.diagonal(dim1=1, dim2=2).add_(_GUESS_RIDGE)
    slopes = _solve(gram, weighted @ fit_targets).solved[:, :-1]  # [G, D, C]

    size = slopes.norm(dim=2)
    floor = _GUESS_FLOOR * size.sum(1, keepdim=True) / training.real_features.sum(1, keepdim=True)
    return torch.log(size + floor + _LEAST_SLOPE)


def _learn_hyperparameters(training: TrainingSet, fit_targets: Tensor, relevance_guess: Tensor) -> Tensor:
    """The hyperparameters for a `Covariance`, by Adam on the negative log marginal likelihood and a prior.

    Each step reads the next minibatch of rows, and wraps round at the end.
    """
    n_inputs, n_rows = training.real_rows.shape
    log_scales = torch.tensor(list(INITIAL_LOG_SCALES.values()), dtype=training.dtype).to(relevance_guess.device)
    offsets = torch.zeros_like(relevance_guess)
    hyperparameters = torch.cat([log_scales.expand(n_inputs, -1), offsets], 1)

    n_real_rows = training.real_rows.sum(1, keepdim=True)  # [G, 1]
    positions = torch.arange(min(_ROWS_PER_STEP, n_rows), device=relevance_guess.device)
    in_minibatch = positions < n_real_rows  # [G, B]: an input with few rows has a padded minibatch
    # Only the offsets have a prior, a standard normal. A minibatch bears as much of it as it has of the rows.
    has_prior = torch.cat([torch.zeros_like(log_scales), torch.ones_like(offsets[0])])
    weight_decay = has_prior * in_minibatch.sum(1, keepdim=True) / n_real_rows

    first_moment = torch.zeros_like(hyperparameters)
    second_moment = torch.zeros_like(hyperparameters)
    for step in range(1, _STEPS + 1):
        rows = ((step - 1) * _ROWS_PER_STEP + positions) % n_real_rows
        gradient = _likelihood_gradient(hyperparameters, relevance_guess, training, fit_targets, rows, in_minibatch)
        gradient = gradient + weight_decay * hyperparameters

        first_moment.lerp_(gradient, 1 - _BETA_1)
        second_moment.lerp_(gradient * gradient, 1 - _BETA_2)
        schedule = min(1, 2 * (_STEPS + 1 - step) / _STEPS)
        step_size = _LEARNING_RATE * schedule / (1 - _BETA_1**step)
        denominator = (second_moment / (1 - _BETA_2**step)).sqrt() + _EPSILON
        hyperparameters = hyperparameters.addcdiv(first_moment, denominator, value=-step_size)
    return hyperparameters


def _likelihood_gradient(
    hyperparameters: Tensor,
    relevance_guess: Tensor,
    training: TrainingSet,
    fit_targets: Tensor,
    rows: Tensor,
    real_rows: Tensor,
) -> Tensor:
    """The gradient of the negative log marginal likelihood, ½·log det K + ½·Σ yᵀ·K⁻¹·y, on the `rows` `[G, B]`.

    Its gradient in K has the closed form ½·(K⁻¹ - Σ K⁻¹·y·yᵀ·K⁻¹). So autograd has only to carry that from K back
    to the hyperparameters, and never sees the factorisation.
    """
    minibatch = training.encode(training.masks.take_along_dim(rows[:, :, None], 1))
    noise = training.noise.gather(1, rows)
    with torch.enable_grad():
        variables = hyperparameters.clone().requires_grad_()
        covariance = Covariance(variables, relevance_guess, training, minibatch).of_observations(noise, real_rows)

    observed = fit_targets.take_along_dim(rows[:, :, None], 1) * real_rows[:, :, None]  # [G, B, C]
    inverse, solved, _ = _solve(covariance.detach(), observed)
    covariance_gradient = 0.5 * (inverse - solved @ solved.mT) * real_rows[:, :, None]
    (gradient,) = torch.autograd.grad(covariance, variables, covariance_gradient)
    return gradient.nan_to_num(0, 0, 0)  # a failed factorisation must not spoil the later steps


class _Solution(NamedTuple):
    inverse: Tensor  # [G, N, N]: K⁻¹
    solved: Tensor  # [G, N, L]: K⁻¹·columns
    factorised: Tensor  # [G] bool: K was positive definite


def _solve(matrix: Tensor, columns: Tensor) -> _Solution:
    """Invert a positive definite `matrix` K `[G, N, N]` by Cholesky, K = F·Fᵀ. It is overwritten."""
    factor, error_code = torch.linalg.cholesky_ex(matrix)
    # Solve by substitution. In float32, a product with the inverse is off by more than an easy game's error bars.
    half_solved = torch.linalg.solve_triangular(factor, columns, upper=False)
    solved = torch.linalg.solve_triangular(factor.mT, half_solved, upper=True)

    # K⁻¹ = F⁻ᵀ·F⁻¹. These matrices are the surrogate's largest, so F⁻¹ is written over K, and K⁻¹ over F.
    identity = matrix.mT.zero_()  # transposed, since LAPACK works by columns and would otherwise copy it
    identity.diagonal(dim1=1, dim2=2).fill_(1)
    inverse_factor = torch.linalg.solve_triangular(factor, identity, upper=False, out=identity)
    inverse = torch.bmm(inverse_factor.mT, inverse_factor, out=factor.mT)
    return _Solution(inverse, solved, factorised=error_code == 0)


def _held_out_residuals(inverse: Tensor, weights: Tensor) -> Tensor:
    """Each training output less its prediction without its pair, `[G, N, L]`, from K⁻¹ and the weights K⁻¹·y.

    This is the leave-one-out shortcut, weight / K⁻¹[row, row], for two rows at once: solve the pair's two weights
    with its 2 by 2 block of K⁻¹, by Cramer's rule. The pair goes out together because it was drawn together.
    """
    diagonal = inverse.diagonal(dim1=1, dim2=2)[:, :, None]
    first_diagonal = diagonal[:, ::2]  # [G, N / 2, 1]
    second_diagonal = diagonal[:, 1::2]
    off_diagonal = inverse.diagonal(offset=1, dim1=1, dim2=2)[:, ::2, None]
    determinant = first_diagonal * second_diagonal - off_diagonal * off_diagonal

    first_weight = weights[:, ::2]  # [G, N / 2, L]
    second_weight = weights[:, 1::2]
    first_residual = second_diagonal * first_weight - off_diagonal * second_weight
    second_residual = first_diagonal * second_weight - off_diagonal * first_weight
    residuals = torch.stack([first_residual, second_residual], 2) / determinant[:, :, None]
    return residuals.flatten(1, 2)
