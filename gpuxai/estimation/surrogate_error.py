"""The error bars of the surrogate estimator. This module reads nothing back from the GPU.

The package's docstring has the key to the shapes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpuxai.estimation.evaluated import EvaluatedSample
from gpuxai.estimation.regression import Design, Fit
from gpuxai.estimation.uncertainty import TINY, Uncertainty

# These are not derived. They were set on other games than the accuracy suite's, and checked on those.
_ERROR_FACTOR = 0.8
_MAP_ERROR_FACTOR = 0.5  # less, as a cell's noise reaches only the features that it sees
_UNCONSTRAINED_ERROR_FACTOR = 1.5  # LIME and Banzhaf must also find the values' sum
_FEW_RESIDUALS = 5  # over their effective number: about what Student's t adds to a 95% interval's square
# These were set on the coverage benchmark.
_MOST_PEAK_FACTOR = 4  # a missed peak at most doubles a bar, so a game that was learnt well keeps narrow ones
_SMALL_MASKS_PER_FEATURE = 6
_TINY_SAMPLE = (24, 64)  # up to the first the bars are at least plain regression's; that fades by the second


def variances(
    design: Design, values: Tensor, trust: Tensor, residual_fit: Fit, free_variance: Tensor, uses_map: bool
) -> tuple[Tensor, Tensor]:
    """The expected squared error of the corrected `values`, and the same as it is widened for a small sample.

    At full `trust` `[G, T]` the error is the sandwich variance of the correction. At none it is the surrogate's own.

    Args:
        residual_fit: of the held-out residuals.
        free_variance: `[G, T, D]`, from drawing the free masks.
    """
    squared_trust = trust.square()[:, :, None]
    uncorrected = (1 - squared_trust) * _own_error(design, values, residual_fit, uses_map)
    variance = uncorrected + squared_trust * residual_fit.variance + free_variance
    widened = uncorrected + squared_trust * residual_fit.uncertainty.squared_stderr() + free_variance
    return variance, widened.maximum(residual_fit.uncertainty.floor)


def floor(batch: Sequence[EvaluatedSample], design: Design, outputs: Tensor, variance: Tensor, plain: Fit) -> Tensor:
    """The least that the `variance` `[G, T, D]` may be taken for, given what the sample cannot have shown."""
    # A network's logits or feature map would have shown a peak coming.
    is_opaque = torch.tensor([one.maps is None and not one.logits.shape[1] for one in batch]).to(outputs.device)
    for_peak = _missed_peak_variance(design, outputs, variance, plain.uncertainty) * is_opaque[:, None, None]
    return torch.maximum(for_peak, _tiny_sample_variance(design, plain))


def _own_error(design: Design, values: Tensor, residual_fit: Fit, uses_map: bool) -> Tensor:
    """The expected squared error `[G, T, D]` of the surrogate's own `values`, before any correction.

    A Bayesian linear fit under noise of variance σ² errs by about σ² / (M + D) in each value, with more masks than
    features or fewer. The held-out residuals give σ² in two ways: by their mean square, and by their sandwich variance,
    which also knows which rows move the values most. The geometric mean of the two foretold real errors best.
    """
    n_masks, n_features = design.counts()
    weights = (design.weights / design.weights.sum(1, keepdim=True).clamp_min(TINY))[:, None]  # [G, 1, M]
    share_kept = design.masks.sum(2, keepdim=True) / n_features[:, :, None]
    feature_variance = (weights @ (share_kept * (1 - share_kept)))[:, 0].clamp_min(TINY)  # [G, 1], within a size
    mean_square = (weights * design.unsampled[:, None]) @ residual_fit.residuals.square()
    from_mean_square = mean_square[:, 0] / feature_variance  # [G, T]
    from_sandwich = residual_fit.variance.sum(2) * n_masks / n_features
    noise = from_mean_square.sqrt() * from_sandwich.sqrt()

    factor = _MAP_ERROR_FACTOR if uses_map else _ERROR_FACTOR
    if not design.constrained:
        factor *= _UNCONSTRAINED_ERROR_FACTOR
    # Where a few residuals make up σ², it is as uncertain as a variance of so few draws (Kish's effective sample size).
    squares = residual_fit.residuals.square()
    shares = squares / squares.sum(1, keepdim=True).clamp_min(TINY)
    widening = 1 + _FEW_RESIDUALS * shares.square().sum(1)
    mean_error = factor * widening * noise / (n_masks + n_features)  # [G, T]
    # A feature that matters more is in more interactions, and its value is further off.
    relative_size = values.abs() / (values.abs().sum(2, keepdim=True) / n_features[:, :, None]).clamp_min(TINY)
    return mean_error[:, :, None] * (1 + relative_size) / 2 * design.valid_features[:, None]


def _missed_peak_variance(design: Design, outputs: Tensor, variance: Tensor, plain: Uncertainty) -> Tensor:
    """A floor for the surrogate's `variance` `[G, T, D]`, for a peak in the game that no mask came near.

    The surrogate cannot foresee one, so it would miss it as the plain fit does. A probability is bounded, so there the
    risk fades once the sample is not small.
    """
    n_masks, n_features = design.counts()
    is_unbounded = ((outputs < 0) | (outputs > 1)).any(1)  # [G, T]
    is_small = n_masks < _SMALL_MASKS_PER_FEATURE * n_features
    return plain.missed_draw.minimum(_MOST_PEAK_FACTOR * variance) * (is_unbounded | is_small)[:, :, None]


def _tiny_sample_variance(design: Design, plain: Fit) -> Tensor:
    """Another floor. The hyperparameters can fit a handful of masks so well that no held-out residual is honest."""
    n_masks, _ = design.counts()
    full_until, gone_by = _TINY_SAMPLE
    doubt = ((gone_by - n_masks) / (gone_by - full_until)).clamp(0, 1)
    return doubt[:, :, None] * plain.uncertainty.squared_stderr()
