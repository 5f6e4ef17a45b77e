"""Gaussian process regression on masks, for G inputs at once. It reads nothing back from the GPU.

With cov the covariance of the training outputs y, and cross that of a new mask with the training masks, the prediction
is cross·cov⁻¹·y. `covariance.py` defines both. This module learns their hyperparameters, and solves for cov⁻¹·y.

The process is given two sets of columns. It *predicts* one set. The other, the *fit targets*, serves only to fit the
hyperparameters: they are not the game's T targets, but whatever best shows which features matter (`Link.fit_targets`).

The package's docstring has the key to the shapes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gpuxai.estimation.covariance import INITIAL_LOG_SCALES, Covariance, TrainingSet
from gpuxai.estimation.uncertainty import TINY

# The numbers below are not derived. They are settings of the estimator, which was tuned as a whole on four of the
# accuracy suite's twelve cases (docs/benchmarks.md).

# The first guess at the features' relevance.
_GUESS_RIDGE = 3  # the penalty of its ridge regression, in which a row of unit noise has a weight of 1
_GUESS_FLOOR = 0.3  # of the mean slope, added to each, so that no feature is ruled out before learning
_LEAST_SLOPE = 1e-9  # keeps the logarithm finite where every slope is zero

# Adam. The number of steps is fixed, as a test for convergence would read a value back from the GPU at each one.
_STEPS = 12
_ROWS_PER_STEP = 320  # a step's cost is cubic in these
_LEARNING_RATE = 0.32  # for the first half of the steps; it then falls linearly
_BETA_1 = 0.8  # the decay of the gradient's running mean
_BETA_2 = 0.95  # the decay of the running mean of its square
_EPSILON = 0.01  # a gradient much smaller than this takes less than a full step


class GaussianProcess:
    """Predicts P columns from masks. The columns share one covariance, and so one factorisation.

    Args:
        fit_targets: `[G, N, F]`, the columns from which the covariance's hyperparameters are learnt.
        importance: `[G, F]`, how much each of those counts, up to a factor.
        columns: `[G, N, P]` float64, what is to be predicted, on the training masks.

    Attributes:
        held_out: `[G, N, P]`, the prediction for each training mask, with its pair left out of the solve. The
            hyperparameters and the columns' means are not learnt again, so those have seen the pair.
        factorised: `[G]` bool. Where it is false, cov was not positive definite, and the predictions mean nothing.
    """

    def __init__(self, training: TrainingSet, fit_targets: Tensor, importance: Tensor, columns: Tensor) -> None:
        self._training = training

        # Learn the covariance.
        fit_targets = _standardise(fit_targets, importance, training.valid_rows).to(training.dtype)
        relevance_guess = _guess_relevance(training, fit_targets)
        hyperparameters = _learn_hyperparameters(training, fit_targets, relevance_guess)
        self._covariance = Covariance(hyperparameters, relevance_guess, training, training.encode(training.masks))

        # Solve for the weights cov⁻¹·y. Each column is scaled to at most 1, as it may lie far outside float32's range.
        centred, mean = _centre(columns, training.valid_rows)
        self._scale = centred.abs().amax(1, keepdim=True).clamp_min(TINY)  # [G, 1, P]
        covariance = self._covariance.of_observations(training.noise, training.valid_rows)
        solution = _solve_in_place(covariance, (centred / self._scale).to(training.dtype))
        self._weights = solution.solved  # [G, N, P]
        self.factorised = solution.factorised

        # The covariance's constant 1 adds the sum of the weights to every prediction, so it joins the mean here.
        self._mean = mean + self._weights.sum(1, keepdim=True) * self._scale  # [G, 1, P]
        held_out_residuals = _leave_pair_out_by_inverse_covariance(solution.inverse, self._weights)
        self.held_out = columns - held_out_residuals * self._scale

    def predict(self, masks: Tensor) -> Tensor:
        """From masks `[G, B, D]` to the posterior mean `[G, B, P]`, in float64."""
        scaled = self._covariance(self._training.encode(masks)) @ self._weights
        return torch.addcmul(self._mean, scaled, self._scale)


def _centre(columns: Tensor, valid_rows: Tensor) -> tuple[Tensor, Tensor]:
    """Any columns `[G, N, ...]` less their means, with padding at zero; and those means, `[G, 1, ...]`."""
    is_valid = valid_rows[:, :, None]
    mean = (columns * is_valid).sum(1, keepdim=True) / is_valid.sum(1, keepdim=True)
    return (columns - mean) * is_valid, mean


def _standardise(fit_targets: Tensor, importance: Tensor, valid_rows: Tensor) -> Tensor:
    """Centre the fit targets `[G, N, F]`, and make each one's variance its share of the importance.

    The variances then sum to 1. So the likelihood of all the columns together is the mean, weighted by importance, of
    the likelihoods of columns of unit variance. A constant column says nothing, and gets no share.
    """
    centred, _ = _centre(fit_targets, valid_rows)
    variance = centred.square().sum(1, keepdim=True) / valid_rows.sum(1)[:, None, None]  # [G, 1, F]
    importance = importance[:, None] * (variance > 0)
    share = importance / importance.sum(2, keepdim=True).clamp_min(TINY)
    return centred * (share / variance.clamp_min(TINY)).sqrt()


def _guess_relevance(training: TrainingSet, fit_targets: Tensor) -> Tensor:
    """A first guess at each feature's log relevance, `[G, D]`: the size of its slopes in a ridge regression."""
    signs = training.encode(training.masks).signs
    design = torch.cat([signs, torch.ones_like(signs[:, :, :1])], 2)  # [G, N, D + 1], with an intercept
    row_weights = training.valid_rows / training.noise
    weighted = (design * row_weights[:, :, None]).mT
    gram = weighted @ design
    gram.diagonal(dim1=1, dim2=2).add_(_GUESS_RIDGE)
    slopes = _solve_in_place(gram, weighted @ fit_targets).solved[:, :-1]  # [G, D, F]

    size = slopes.norm(dim=2)
    floor = _GUESS_FLOOR * size.sum(1, keepdim=True) / training.valid_features.sum(1, keepdim=True)
    return torch.log(size + floor + _LEAST_SLOPE)


def _learn_hyperparameters(training: TrainingSet, fit_targets: Tensor, relevance_guess: Tensor) -> Tensor:
    """The hyperparameters for a `Covariance`, by Adam on the negative log marginal likelihood and a prior.

    Each step reads the next minibatch of rows, and wraps round at the end.
    """
    n_inputs, n_rows = training.valid_rows.shape
    log_scales = torch.tensor(list(INITIAL_LOG_SCALES.values()), dtype=training.dtype).to(relevance_guess.device)
    offsets = torch.zeros_like(relevance_guess)
    hyperparameters = torch.cat([log_scales.expand(n_inputs, -1), offsets], 1)

    n_valid_rows = training.valid_rows.sum(1, keepdim=True)  # [G, 1]
    positions = torch.arange(min(_ROWS_PER_STEP, n_rows), device=relevance_guess.device)
    in_minibatch = positions < n_valid_rows  # [G, B]: an input with few rows has a padded minibatch
    # The offsets have a standard normal prior, whose gradient is the offset itself; the scales have none. A minibatch
    # holds only a share of the rows' likelihood, so the prior is scaled by that share to keep the two in balance.
    has_prior = torch.cat([torch.zeros_like(log_scales), torch.ones_like(offsets[0])])
    weight_decay = has_prior * in_minibatch.sum(1, keepdim=True) / n_valid_rows

    first_moment = torch.zeros_like(hyperparameters)
    second_moment = torch.zeros_like(hyperparameters)
    for step in range(1, _STEPS + 1):
        rows = ((step - 1) * _ROWS_PER_STEP + positions) % n_valid_rows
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
    valid_rows: Tensor,
) -> Tensor:
    """The gradient of the negative log marginal likelihood, ½·log det cov + ½·Σ yᵀ·cov⁻¹·y, on the `rows` `[G, B]`.

    Its gradient in cov has the closed form ½·(cov⁻¹ - Σ cov⁻¹·y·yᵀ·cov⁻¹). So autograd has only to carry that from
    cov back to the hyperparameters, and never sees the factorisation.
    """
    minibatch = training.encode(training.masks.take_along_dim(rows[:, :, None], 1))
    noise = training.noise.gather(1, rows)
    with torch.enable_grad():
        variables = hyperparameters.clone().requires_grad_()
        covariance = Covariance(variables, relevance_guess, training, minibatch).of_observations(noise, valid_rows)

    observed = fit_targets.take_along_dim(rows[:, :, None], 1) * valid_rows[:, :, None]  # [G, B, F]
    # This overwrites the values of `covariance`, whose memory `detach` shares. The backward pass never reads them,
    # as `of_observations` ends with only a copy and a sum. If it came to need them, autograd would raise an error.
    inverse, solved, _ = _solve_in_place(covariance.detach(), observed)
    covariance_gradient = 0.5 * (inverse - solved @ solved.mT) * valid_rows[:, :, None]
    (gradient,) = torch.autograd.grad(covariance, variables, covariance_gradient)
    return gradient.nan_to_num(0, 0, 0)  # a failed factorisation must not spoil the later steps


class _Solution(NamedTuple):
    inverse: Tensor  # [G, N, N]: matrix⁻¹
    solved: Tensor  # matrix⁻¹·columns
    factorised: Tensor  # [G] bool: the matrix was positive definite


def _solve_in_place(matrix: Tensor, columns: Tensor) -> _Solution:
    """Solve for `columns` with a positive definite `matrix` `[G, N, N]`, and invert it. `matrix` is overwritten.

    Both use the Cholesky factorisation, matrix = factor·factorᵀ. The inverse is found as in plain regression, but
    in memory that is already held.
    """
    factor, error_code = torch.linalg.cholesky_ex(matrix)
    # Solve by substitution. In float32, a product with the inverse is off by more than an easy game's error bars.
    half_solved = torch.linalg.solve_triangular(factor, columns, upper=False)
    solved = torch.linalg.solve_triangular(factor.mT, half_solved, upper=True)

    # matrix⁻¹ = factor⁻ᵀ·factor⁻¹. These are the surrogate's largest tensors, so factor⁻¹ is written over the
    # matrix, and matrix⁻¹ over the factor.
    identity = matrix.mT.zero_()  # transposed, since LAPACK works by columns and would otherwise copy it
    identity.diagonal(dim1=1, dim2=2).fill_(1)
    inverse_factor = torch.linalg.solve_triangular(factor, identity, upper=False, out=identity)
    inverse = torch.bmm(inverse_factor.mT, inverse_factor, out=factor.mT)
    return _Solution(inverse, solved, factorised=error_code == 0)


def _leave_pair_out_by_inverse_covariance(inverse: Tensor, weights: Tensor) -> Tensor:
    """Each training output less its prediction without its pair, `[G, N, P]`, from cov⁻¹ and the weights cov⁻¹·y.

    This is the leave-one-out shortcut, weight / cov⁻¹[row, row], for two rows at once: solve the pair's two weights
    with its 2 by 2 block of cov⁻¹, by Cramer's rule. The pair goes out together because it was drawn together.
    Plain regression has its own form of this, from the hat matrix.
    """
    diagonal = inverse.diagonal(dim1=1, dim2=2)[:, :, None]
    first_diagonal = diagonal[:, ::2]  # [G, N / 2, 1]
    second_diagonal = diagonal[:, 1::2]
    off_diagonal = inverse.diagonal(offset=1, dim1=1, dim2=2)[:, ::2, None]
    determinant = first_diagonal * second_diagonal - off_diagonal * off_diagonal

    first_weight = weights[:, ::2]  # [G, N / 2, P]
    second_weight = weights[:, 1::2]
    first_residual = second_diagonal * first_weight - off_diagonal * second_weight
    second_residual = first_diagonal * second_weight - off_diagonal * first_weight
    residuals = torch.stack([first_residual, second_residual], 2) / determinant[:, :, None]
    return residuals.flatten(1, 2)
