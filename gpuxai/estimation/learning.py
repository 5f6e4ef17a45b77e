"""Learning a covariance's hyperparameters. It reads nothing back from the GPU.

They are learnt from *fit targets*. These are not the game's T targets, nor what the process is to predict, but
whatever columns best show which features matter.

The package's docstring has the key to the shapes. The numbers here are not derived. They were set on other photos and
texts than those of the accuracy suite (docs/benchmarks.md).
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.estimation.covariance import AMOUNTS, Covariance, Hyperparameters, TrainingSet
from gpuxai.estimation.gaussian_process import centre, solve
from gpuxai.estimation.uncertainty import TINY

# The first guess at the features' relevance.
_GUESS_NOISE = 0.3  # of its regression, beside a variance of 1 for the linear part
_GUESS_SIZE_VARIANCE = 2.0  # of a smooth function of the mask's size, which no one feature is to be blamed for
_GUESS_SIZE_DECAY = 3.0
_GUESS_NOISE_FLOOR = 0.8  # of the median squared slope, which is taken off each
_GUESS_FLOOR = 0.1  # of an equal share, added to each, so that no feature is ruled out before learning
_LEAST_DIVISOR = 1e-20

# Adam. The number of steps is fixed, as a test for convergence would read a value back from the GPU at each one.
_BETA_1 = 0.8  # the decay of the gradient's running mean
_BETA_2 = 0.95  # the decay of the running mean of its square
_EPSILON = 0.01  # a gradient much smaller than this takes less than a full step


@dataclass(frozen=True)
class Recipe:
    """Which terms a covariance has, and how it is learnt."""

    initial_log_scales: Mapping[str, float]  # by the names that `Covariance` reads; for outputs of unit variance
    n_steps: int
    rows_per_step: int  # a step's cost is cubic in these
    # Adam's learning rates for the first half of the steps; they then fall linearly.
    amount_rate: float = 0.32  # of the terms' amounts, and of the noise
    shape_rate: float = 0.32  # of the other scales
    offset_rate: float = 0.32
    offset_variance: float = 1.0  # of the normal prior on each feature's offset


def standardise(fit_targets: Tensor, importance: Tensor, valid_rows: Tensor) -> Tensor:
    """Centre the fit targets `[G, N, F]`, and make each one's variance its share of the importance `[G, F]`.

    The variances then sum to 1. So the likelihood of all the columns together is the mean, weighted by importance, of
    the likelihoods of columns of unit variance. A constant column says nothing, and gets no share.
    """
    centred, _ = centre(fit_targets, valid_rows)
    variance = centred.square().sum(1, keepdim=True) / valid_rows.sum(1)[:, None, None]  # [G, 1, F]
    importance = importance[:, None] * (variance > 0)
    share = importance / importance.sum(2, keepdim=True).clamp_min(TINY)
    return centred * (share / variance.clamp_min(TINY)).sqrt()


def learn(recipe: Recipe, training: TrainingSet, fit_targets: Tensor) -> Hyperparameters:
    """Adam on the negative log marginal likelihood of standardised `fit_targets` `[G, N, F]`, and a prior.

    If the training set is of one input and there are G sets of fit targets, the G covariances share their scales.
    """
    fit_targets = fit_targets.to(training.dtype)
    guess, local_guess = _guess_relevance(training, fit_targets)
    names = list(recipe.initial_log_scales)
    n_scales = len(names)
    are_scales_shared = len(training.masks) < len(fit_targets)

    def unpack(parameters: Tensor) -> Hyperparameters:
        log_scales = dict(zip(names, parameters[:, None, :n_scales].split(1, 2), strict=True))
        return Hyperparameters(log_scales, guess, local_guess, offsets=parameters[:, None, n_scales:])

    log_scales = torch.tensor(list(recipe.initial_log_scales.values()), dtype=training.dtype).to(guess.device)
    parameters = torch.cat([log_scales.expand(len(guess), -1), torch.zeros_like(guess[:, 0])], 1)

    n_valid_rows = training.valid_rows.sum(1, keepdim=True)  # [G, 1]
    positions = torch.arange(min(recipe.rows_per_step, training.masks.shape[1]), device=guess.device)
    in_minibatch = positions < n_valid_rows  # [G, B]: an input with few rows has a padded minibatch
    # The gradient of the offsets' prior is in proportion to each offset; the scales have none. A minibatch holds only
    # a share of the rows' likelihood, so the prior is scaled by that share to keep the two in balance.
    is_offset = torch.arange(parameters.shape[1], device=guess.device) >= n_scales
    weight_decay = is_offset * in_minibatch.sum(1, keepdim=True) / (n_valid_rows * recipe.offset_variance)
    scale_rates = [recipe.amount_rate if name in AMOUNTS else recipe.shape_rate for name in names]
    rates = torch.tensor(scale_rates + [recipe.offset_rate] * guess.shape[2], dtype=training.dtype).to(guess.device)

    first_moment = torch.zeros_like(parameters)
    second_moment = torch.zeros_like(parameters)
    for step in range(1, recipe.n_steps + 1):
        rows = ((step - 1) * recipe.rows_per_step + positions) % n_valid_rows  # the next ones, wrapping round
        with torch.enable_grad():
            variables = parameters.clone().requires_grad_()
            signs = training.signs(training.masks.take_along_dim(rows[:, :, None], 1))
            covariance = Covariance(unpack(variables), training, signs)
            observed_covariance = covariance.of_observations(training.noise.gather(1, rows), in_minibatch)
        observed = fit_targets.take_along_dim(rows[:, :, None], 1) * in_minibatch[:, :, None]
        slope = _likelihood_slope(observed_covariance.detach(), observed)
        (gradient,) = torch.autograd.grad(observed_covariance, variables, slope * in_minibatch[:, :, None])
        gradient = gradient.nan_to_num(0, 0, 0)  # a failed factorisation must not spoil the later steps
        if are_scales_shared:
            gradient[:, :n_scales] = gradient[:, :n_scales].sum(0)
        gradient = gradient + weight_decay * parameters

        first_moment.lerp_(gradient, 1 - _BETA_1)
        second_moment.lerp_(gradient * gradient, 1 - _BETA_2)
        schedule = min(1, 2 * (recipe.n_steps + 1 - step) / recipe.n_steps)
        step_size = schedule / (1 - _BETA_1**step)
        denominator = (second_moment / (1 - _BETA_2**step)).sqrt() + _EPSILON
        parameters = parameters.addcdiv(rates * first_moment, denominator, value=-step_size)
    return unpack(parameters)


def _likelihood_slope(covariance: Tensor, observed: Tensor) -> Tensor:
    """The gradient in cov of the negative log marginal likelihood, ½·log det cov + ½·Σ yᵀ·cov⁻¹·y.

    It has the closed form ½·(cov⁻¹ - Σ cov⁻¹·y·yᵀ·cov⁻¹). So autograd has only to carry that from cov back to the
    hyperparameters, and never sees the factorisation.
    """
    solved, inverse_factor, _ = solve(covariance, observed)
    return torch.baddbmm(inverse_factor.mT @ inverse_factor, solved, solved.mT, beta=0.5, alpha=-0.5)


def _guess_relevance(training: TrainingSet, fit_targets: Tensor) -> tuple[Tensor, Tensor]:
    """Two first guesses at each feature's log relevance, `[G, 1, D]`: its own, and that of it with its neighbours.

    Both come from the size of its slopes in a kernel ridge regression, which needs no least number of masks.
    """
    is_valid = training.valid_features[:, None]  # [G, 1, D]
    n_features = is_valid.sum(2, keepdim=True)
    signs = training.signs(training.masks) * training.valid_rows[:, :, None]
    sizes = signs.sum(2, keepdim=True) / n_features
    by_size = (-_GUESS_SIZE_DECAY * (sizes - sizes.mT).square()).exp()
    kernel = signs @ signs.mT / n_features + 1 + _GUESS_SIZE_VARIANCE * by_size
    kernel *= training.valid_rows[:, :, None] & training.valid_rows[:, None]
    kernel.diagonal(dim1=1, dim2=2).add_(_GUESS_NOISE * training.noise)
    influence = solve(kernel, signs).solved  # [G, N, D]: how each row's output moves each slope
    squared_slopes = (fit_targets.mT @ influence).square().sum(1, keepdim=True)

    # Most features are irrelevant, so the median shows what noise alone gives, in units of each one's own influence.
    unit_noise = influence.square().sum(1, keepdim=True).clamp_min(_LEAST_DIVISOR)
    median = (squared_slopes / unit_noise).masked_fill(~is_valid, torch.nan).nanmedian(2, keepdim=True).values
    signal = (squared_slopes - _GUESS_NOISE_FLOOR * median * unit_noise).clamp_min(0)
    shares = signal / signal.sum(2, keepdim=True).clamp_min(_LEAST_DIVISOR) + _GUESS_FLOOR / n_features

    def with_neighbours(by_feature: Tensor) -> Tensor:
        rows = by_feature.reshape(len(training.masks), -1, by_feature.shape[2])
        first, second = training.at_edges(rows)
        is_edge = training.valid_edges[:, None]
        return by_feature + training.sum_at_features(second * is_edge, first * is_edge).view_as(by_feature)

    local_shares = with_neighbours(shares) / with_neighbours(torch.ones_like(shares))
    return shares.log() / 2, local_shares.log() / 2
