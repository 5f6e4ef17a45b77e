"""The surrogate estimator, which gets a lower error than plain regression from the same model calls.

Plain regression's error comes from whatever a line cannot fit. A Gaussian process can learn much of that, and once it
has, its calls are free. Values are linear in the game, so the surrogate can serve as a control variate:

    values(game) = values(surrogate) + values(game - surrogate)

Only the second term rests on the model's calls, and it is small if the surrogate is good. `refine` takes these steps:

1. Learn the surrogate from the evaluated masks, with the model's feature map if that predicts held-out ones better.
2. Attribute it.
3. Correct that by the attribution of its residuals, as far as those can be trusted.
4. Estimate the variance of the result.
5. Blend the result with the plain fit, by which has less variance.

Only the choice of the feature map reads anything back from the GPU. The package's docstring has the key to the shapes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from gpuxai.core.checks import is_out_of_memory
from gpuxai.core.evaluator import N_ENDS
from gpuxai.estimation import marginals, surrogate_error
from gpuxai.estimation.distributions import CustomKernelDistribution
from gpuxai.estimation.evaluated import EvaluatedSample
from gpuxai.estimation.moments import MomentRegression, SizeMoments
from gpuxai.estimation.regression import Design, Fit, Regression
from gpuxai.estimation.sampling import MaskDistribution
from gpuxai.estimation.surrogate import MOST_TRAINING_ROWS, Surrogate
from gpuxai.estimation.uncertainty import TINY, Uncertainty

# Step 1.
# The map is kept while its held-out error is within an allowance of the other surrogate's; see `_learn_map`.
_LEAST_ALLOWANCE = 1.25  # for the noise of the comparison
_OPTIMISM = 0.75  # times D / M, added to that
_MOST_OPTIMISM = 0.5  # the most that is added
_LEAST_SHARE_WITH_MAP = 0.95  # of the masks, which must have shown a map

# Step 3.
_MASKS_PER_FEATURE_FOR_HALF_TRUST = 50
_TIMES_MORE_IF_UNEVEN = 3  # masks that were drawn by the output's spread give a noisier correction
_SIGNAL_TO_NOISE_FOR_TRUST = 1.5  # a correction whose square exceeds this many times its variance earns trust

# Step 5.
_GAIN_FOR_FULL_SHARE = 0.5  # the share of the plain fit's variance that the surrogate must remove to replace it
# Masks that were drawn by the output's spread have very uneven weights. Plain regression's variance then rests on a few
# of them, and may be far too low, so it counts this many times.
_UNEVEN_SAMPLE_FACTOR = 20

# Memory.
_MOST_INPUTS_AT_ONCE = 16
_COVARIANCE_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 24}  # of the training covariances [G, N, N]


def inputs_at_once(n_masks: int, device: torch.device) -> int:
    """How many inputs to refine together, within a fixed amount of memory."""
    n_training_rows = min(n_masks, MOST_TRAINING_ROWS)
    n_that_fit = _COVARIANCE_ELEMENTS[device.type] // n_training_rows**2
    return min(_MOST_INPUTS_AT_ONCE, max(1, n_that_fit))


@dataclass(frozen=True)
class Refined:
    """The result of `refine`."""

    fit: Fit
    share: Tensor  # [G, T]: the surrogate's part in `fit`, from 0 to 1; the plain fit has the rest
    factorised: Tensor  # [G] bool: the Gaussian process could be solved
    saturated: Tensor  # [G, T] bool: the outputs held too little to learn from
    uses_map: bool
    map_fallback: str | None  # why a feature map that was read is not used

    def outcome(self, index: int, constant: Tensor) -> tuple[str, str | None]:
        """Input `index`'s estimator, and why it is not a better one. `constant` `[T]` marks its constant targets."""
        targets = slice(len(constant))  # without the padding
        if self.share[index, targets].any():
            return "feature_map" if self.uses_map else "surrogate", self.map_fallback
        if constant.all():
            return "regression", "the game is constant"
        if self.saturated[index, targets].all():
            return "regression", "the outputs are saturated"
        if not self.factorised[index]:
            return "regression", "the factorisation failed"
        return "regression", "plain regression had less held-out error"


class _Learnt(NamedTuple):
    """A surrogate, and its residuals `[G, M, T]` on the evaluated masks."""

    surrogate: Surrogate
    in_sample: Tensor
    held_out: Tensor
    held_out_fit: Fit

    @property
    def error(self) -> Tensor:
        """`[G, T]`, up to a factor: the geometric mean of two measures, as each is noisy by itself."""
        return self.held_out_fit.variance.sum(2).sqrt() * self.held_out.square().sum(1).sqrt()


def refine(
    distribution: MaskDistribution,
    batch: Sequence[EvaluatedSample],
    regression: Regression,
    plain: Fit,
    outputs: Tensor,
) -> Refined:
    """Improve on a plain fit.

    Args:
        batch: G samples that were drawn from `distribution`. One that has a feature map comes alone.
        regression: on their masks.
        plain: its fit of `outputs`.
        outputs: `[G, M, T]`, the samples' outputs, padded.
    """
    design = regression.design
    # A kernel that looks at more than a mask's size has no closed forms.
    is_by_size = not isinstance(distribution, CustomKernelDistribution)
    residual_regression: Regression | MomentRegression = regression
    if is_by_size:
        moments = [SizeMoments.of(distribution, evaluated.game.n_features) for evaluated in batch]
        residual_regression = MomentRegression(design, moments)

    def learn(with_map: bool) -> _Learnt:
        surrogate = Surrogate(batch, design, outputs, with_map)
        in_sample, held_out = surrogate.residuals(design, outputs)
        return _Learnt(surrogate, in_sample, held_out, residual_regression.fit(held_out))

    # Step 1.
    map_fallback = None
    if batch[0].maps is not None and not _is_whole(batch[0].maps):
        batch = [replace(batch[0], maps=None)]
        map_fallback = "some batches showed no feature map"
    learnt = learn(with_map=False)
    if batch[0].maps is not None:
        outcome = _learn_map(learn, learnt, batch[0])
        if isinstance(outcome, str):
            map_fallback = outcome
        else:
            learnt = outcome
    surrogate, in_sample, held_out, residual_fit = learnt

    # Step 2.
    attribute = marginals.by_marginals if is_by_size else marginals.by_regression
    surrogate_fit = attribute(surrogate, distribution, batch, outputs[:, :2])

    # Step 3. Each row stands for masks of its size, of which the share `unsampled` was not drawn. For the share that
    # was drawn, the surrogate's error is known: it is the in-sample residual, and is added in full. For the rest it
    # can only be estimated, by the held-out residual, which is added as far as it is trusted. Each row mixes the two
    # by those shares, so a size that was drawn in full gets the model's outputs in place of the surrogate's.
    trust = _trust(design, residual_fit)  # [G, T]
    unsampled = design.unsampled[:, :, None]  # [G, M, 1]
    residuals = unsampled * trust[:, None] * held_out + (1 - unsampled) * in_sample
    value_correction, base_correction = residual_regression.solve(residuals)
    values = surrogate_fit.values + value_correction
    base = surrogate_fit.base + base_correction

    # Step 4.
    variance, squared_stderr = surrogate_error.variances(
        design, values, trust, residual_fit, surrogate_fit.variance, surrogate.uses_map
    )
    squared_stderr = squared_stderr.maximum(surrogate_error.floor(batch, design, outputs, squared_stderr, plain))

    # Step 5. A plain fit with no variance is exact, as it is for an additive game, and stays as it is.
    plain_variance = torch.where(design.complementary, plain.variance, _UNEVEN_SAMPLE_FACTOR * plain.variance)
    gain = 1 - _ratio_of_sums(variance, plain_variance)
    usable = surrogate.factorised[:, None] & ~surrogate.saturated & (plain.variance > 0).any(2)
    share = (gain / _GAIN_FOR_FULL_SHARE).nan_to_num(0).clamp(0, 1) * usable  # [G, T]
    # With too few masks to fix its slopes, the plain fit is only the last resort.
    n_masks, n_features = design.counts()
    is_finite = values.isfinite().all(2) & squared_stderr.isfinite().all(2)
    share = torch.where(n_masks < 2 * n_features + 2, surrogate.factorised[:, None].double(), share) * is_finite
    fit = Fit(
        values=_blend(plain.values, values, share[:, :, None]),
        base=_blend(plain.base, base, share),
        uncertainty=Uncertainty.known(_blend(plain.uncertainty.squared_stderr(), squared_stderr, share[:, :, None])),
        residuals=plain.residuals,  # fidelity says how well a line fits the game, whichever estimator found the line
    )
    return Refined(fit, share, surrogate.factorised, surrogate.saturated, surrogate.uses_map, map_fallback)


def _is_whole(maps: Tensor) -> bool:
    """A batch that showed no map has zeros. So may the wholly hidden input, and a mask or two that are like it."""
    return bool(maps[N_ENDS:].flatten(1).any(1).double().mean() > _LEAST_SHARE_WITH_MAP)


def _learn_map(learn: Callable[[bool], _Learnt], without_map: _Learnt, evaluated: EvaluatedSample) -> _Learnt | str:
    """The surrogate of the game's feature map; or why the one without it is the better."""
    try:
        with_map = learn(True)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return "memory ran out"

    # Each target counts alike.
    ratios = (with_map.error + TINY) / (without_map.error + TINY)
    ratio = float(ratios.log().mean().exp().where(with_map.surrogate.factorised[0], torch.nan))
    if math.isnan(ratio):
        return "the feature map's fit failed"
    # Hyperparameters are learnt from all rows, so held-out residuals are optimistic where there are few for each
    # feature. That flatters one process for the whole game, which has a few columns to learn from, more than the map.
    allowance = _LEAST_ALLOWANCE + min(_MOST_OPTIMISM, _OPTIMISM * evaluated.game.n_features / evaluated.n_masks)
    return "the feature map predicted held-out masks worse" if ratio > allowance else with_map


def _trust(design: Design, residual_fit: Fit) -> Tensor:
    """How much of the held-out residuals' attribution to add, from 0 to 1, `[G, T]`.

    Adding all of it removes the surrogate's bias, but brings in the noise of a plain regression. With few masks that
    noise is the greater harm. Trust tends to 1 as the masks grow, so the result converges to the true values.
    """
    n_masks, n_features = design.counts()
    # By the budget: 1 - 50·D / (M + 50·D) · (N / M)². The first factor falls as the masks grow. The second is 1 until
    # they outnumber the training rows. From there the surrogate stops improving while the correction still does, so
    # trust rises faster.
    half_trust_masks = _MASKS_PER_FEATURE_FOR_HALF_TRUST * n_features
    half_trust_masks = half_trust_masks * torch.where(design.complementary[:, 0], 1, _TIMES_MORE_IF_UNEVEN)
    training_share = (MOST_TRAINING_ROWS / n_masks).clamp_max(1)  # N / M
    by_budget = 1 - half_trust_masks / (n_masks + half_trust_masks) * training_share.square()
    # By the evidence, as in James-Stein shrinkage: a correction that stands out of its own noise shows a true bias.
    noise_to_signal = _ratio_of_sums(residual_fit.uncertainty.squared_stderr(), residual_fit.values.square())
    by_evidence = 1 - _SIGNAL_TO_NOISE_FOR_TRUST * noise_to_signal
    return torch.maximum(by_budget, by_evidence)


def _ratio_of_sums(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Over the features: from two of `[G, T, D]` to `[G, T]`."""
    return numerator.sum(2) / denominator.sum(2).clamp_min(TINY)


def _blend(plain: Tensor, refined: Tensor, share: Tensor) -> Tensor:
    """Interpolate. A failed surrogate may hold NaN, so a share of zero must not read it at all."""
    return torch.where(share > 0, plain.lerp(refined, share), plain)
