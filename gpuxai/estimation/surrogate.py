"""The surrogate estimator, which gets a lower error than plain regression from the same model calls.

Plain regression's error comes from whatever a line cannot fit. A Gaussian process can learn much of that, and once it
has, its calls are free. Values are linear in the game, so the surrogate can serve as a control variate:

    values(game) = values(surrogate) + values(game - surrogate)

The first term is estimated on very many *free masks*, which only the surrogate is asked about. Only the second rests
on the model's calls, and it is small if the surrogate is good. `refine` takes these steps, and reads nothing back
from the GPU:

1. Learn the surrogate from the evaluated masks.
2. Attribute it, by plain regression on free masks.
3. Correct that by the attribution of its residuals, as far as those can be trusted.
4. Estimate the variance of the result.
5. Blend the result with the plain fit, by which has less variance.

The package's docstring has the key to the shapes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.estimation.covariance import TrainingSet
from gpuxai.estimation.distributions import sample_for
from gpuxai.estimation.evaluated import EvaluatedSample
from gpuxai.estimation.gaussian_process import GaussianProcess
from gpuxai.estimation.links import Link
from gpuxai.estimation.regression import Design, Fit, Regression
from gpuxai.estimation.sampling import MaskDistribution
from gpuxai.estimation.uncertainty import TINY, Uncertainty

# Step 1.
# The factorisation is cubic in the training rows. Later rows still count in step 3.
_MOST_TRAINING_ROWS = 2048  # must be even, so that no pair is split
_CALIBRATION_RIDGE = 10  # times one row's mean squared error: a prior variance of 1/10 on each adjustment's amount

# Step 2. The free masks that are wanted, and three limits on that number.
_FREE_MASKS_PER_CALL = 32  # so that their sampling error is small beside that of the evaluated masks
MOST_FREE_MASKS = 1 << 18
_MOST_FREE_MASK_ELEMENTS = 1 << 26  # masks times features
_MOST_FREE_OUTPUTS = 1 << 24  # masks times targets
# The number is then rounded to whole steps, so that inputs share a sample where it is small enough for `draw` to
# cache. It is at least one step, and at least so many for each feature. The rounding and both floors override the
# limits above.
_FREE_MASKS_STEP = 16_384
_LEAST_FREE_MASKS_PER_FEATURE = 8
_FREE_SEED = 1 << 40  # far from any that a user would choose, so that the free masks are not the evaluated ones

# Step 3.
_MASKS_PER_FEATURE_FOR_HALF_TRUST = 50
_SIGNAL_TO_NOISE_FOR_TRUST = 1.5  # a correction whose square exceeds this many times its variance earns trust

# Step 4. These are not derived. They were set on the accuracy benchmark's tuning games, and checked on the others.
_UNTRUSTED_VARIANCE = 0.45  # the share of the residuals' variance that remains at no trust, with many masks
_LEAST_SPARE_SHARE = 0.25  # a floor for the share of the pairs that are left over once the D slopes are fixed
_SHRINKAGE_VARIANCE = 0.2  # the most that shrinkage adds to a value's variance, as a share of its square
# These two were set on the coverage benchmark.
_MOST_PEAK_FACTOR = 4  # a missed peak at most doubles a bar, so a game that was learnt well keeps narrow ones
_SMALL_MASKS_PER_FEATURE = 6

# Step 5.
_GAIN_FOR_FULL_SHARE = 0.5  # the share of the plain fit's variance that the surrogate must remove to replace it

# Memory.
_MOST_INPUTS_AT_ONCE = 16
_COVARIANCE_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 24}  # of the training covariances [G, N, N]
_BLOCK_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 23}  # of the covariances of one block of predictions
_LEAST_BLOCK_ROWS = 64
_BLOCKS_PER_CHUNK = 16  # the link is cheap, so it is applied to this many blocks at once


def inputs_at_once(n_masks: int, device: torch.device) -> int:
    """How many inputs to refine together, within a fixed amount of memory."""
    n_training_rows = min(n_masks, _MOST_TRAINING_ROWS)
    n_that_fit = _COVARIANCE_ELEMENTS[device.type] // n_training_rows**2
    return min(_MOST_INPUTS_AT_ONCE, max(1, n_that_fit))


@dataclass(frozen=True)
class Refined:
    """The result of `refine`."""

    fit: Fit
    share: Tensor  # [G, T]: the surrogate's part in `fit`, from 0 to 1; the plain fit has the rest
    factorised: Tensor  # [G] bool: the Gaussian process could be solved
    saturated: Tensor  # [G, T] bool: the outputs held too little to learn from

    def fallback(self, index: int, constant: Tensor) -> str | None:
        """Why input `index` got the plain fit, or None if it did not. `constant` `[T]` marks its constant targets."""
        targets = slice(len(constant))  # without the padding
        if self.share[index, targets].any():
            return None
        if constant.all():
            return "the game is constant"
        if self.saturated[index, targets].all():
            return "the outputs are saturated"
        if not self.factorised[index]:
            return "the factorisation failed"
        return "plain regression had less held-out error"


def refine(
    distribution: MaskDistribution,
    batch: Sequence[EvaluatedSample],
    regression: Regression,
    plain: Fit,
    outputs: Tensor,
) -> Refined:
    """Improve on a plain fit.

    Args:
        batch: G samples that were drawn from `distribution`.
        regression: on their masks.
        plain: its fit of `outputs`.
        outputs: `[G, M, T]`, the samples' outputs, padded.
    """
    design = regression.design

    # Step 1.
    surrogate = Surrogate(batch, design, outputs)
    in_sample, held_out = surrogate.residuals(design.masks, outputs)

    # Step 2.
    surrogate_fit = _attribute_surrogate(surrogate, distribution, batch, ends=outputs[:, :2])

    # Step 3. Each row stands for masks of its size, of which the share `unsampled` was not drawn. For the share that
    # was drawn, the surrogate's error is known: it is the in-sample residual, and is added in full. For the rest it
    # can only be estimated, by the held-out residual, which is added as far as it is trusted. Each row mixes the two
    # by those shares, so a size that was drawn in full gets the model's outputs in place of the surrogate's.
    residual_fit = regression.fit(held_out)
    trust = _trust(design, residual_fit)  # [G, T]
    unsampled = design.unsampled.repeat_interleave(2, 1)[:, :, None]  # [G, M, 1]
    residuals = unsampled * trust[:, None] * held_out + (1 - unsampled) * in_sample
    value_correction, base_correction = regression.solve(residuals)
    values = surrogate_fit.values + value_correction
    base = surrogate_fit.base + base_correction

    # Step 4. The error bars take the residuals' variance as it is widened for a small sample.
    variance = _variance(design, values, trust, residual_fit.variance, surrogate_fit.variance)
    squared_stderr = _variance(design, values, trust, residual_fit.uncertainty.squared_stderr(), surrogate_fit.variance)
    floor = _least_variance(design, outputs, squared_stderr, plain.uncertainty)
    squared_stderr = squared_stderr.maximum(floor).maximum(residual_fit.uncertainty.floor)

    # Step 5. A plain fit with no variance is exact, as it is for an additive game, and stays as it is.
    gain = 1 - _ratio_of_sums(variance, plain.variance)
    usable = surrogate.factorised[:, None] & ~surrogate.saturated & (plain.variance > 0).any(2)
    share = (gain / _GAIN_FOR_FULL_SHARE).nan_to_num(0).clamp(0, 1) * usable  # [G, T]
    fit = Fit(
        values=_blend(plain.values, values, share[:, :, None]),
        base=_blend(plain.base, base, share),
        uncertainty=Uncertainty.known(_blend(plain.uncertainty.squared_stderr(), squared_stderr, share[:, :, None])),
        residuals=plain.residuals,  # fidelity says how well a line fits the game, whichever estimator found the line
    )
    return Refined(fit, share, surrogate.factorised, surrogate.saturated)


class Surrogate:
    """G games as learnt from their first N masks: a Gaussian process, a link, and a calibration of the result.

    Attributes:
        factorised: `[G]` bool, as in `GaussianProcess`.
        saturated: `[G, T]` bool, as in `Link`.
    """

    def __init__(self, batch: Sequence[EvaluatedSample], design: Design, outputs: Tensor) -> None:
        rows = slice(_MOST_TRAINING_ROWS)
        self._link = Link(batch, outputs[:, rows], design.valid_rows[:, rows])
        training = TrainingSet.of([evaluated.game for evaluated in batch], design, self._link.noise())
        fit_targets, importance = self._link.fit_targets()
        self._process = GaussianProcess(training, fit_targets, importance, self._link.columns())

        held_out_terms = self._link.output_terms(self._process.held_out)  # [G, N, T, 4]
        self._term_weights = _calibrate(held_out_terms, outputs[:, rows], design.weights[:, rows])
        self._held_out = (held_out_terms * self._term_weights).sum(3)  # [G, N, T]

        self.factorised = self._process.factorised
        self.saturated = self._link.saturated

    def __call__(self, masks: Tensor) -> Tensor:
        """From any masks `[G, B, D]` to predicted outputs `[G, B, T]`, in blocks whose covariances fit the cache."""
        n_inputs, n_training_rows, n_targets = self._held_out.shape
        n_masks = masks.shape[1]
        block_rows = max(_LEAST_BLOCK_ROWS, _BLOCK_ELEMENTS[masks.device.type] // (n_inputs * n_training_rows))
        chunk_rows = _BLOCKS_PER_CHUNK * block_rows

        outputs = self._held_out.new_empty((n_inputs, n_masks, n_targets))
        for start in range(0, n_masks, chunk_rows):
            chunk = slice(start, start + chunk_rows)
            blocks = masks[:, chunk].split(block_rows, 1)
            predicted = torch.cat([self._process.predict(block) for block in blocks], 1)
            outputs[:, chunk] = (self._link.output_terms(predicted) * self._term_weights).sum(3)
        return outputs

    def residuals(self, masks: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The true outputs `[G, M, T]` less the surrogate's, on all the evaluated masks: in sample, and held out.

        The surrogate fits its training rows too well for their residuals to show its error elsewhere. A held-out
        residual comes much closer, as the row's pair is left out of the process's solve. It is still a little
        optimistic, since the hyperparameters and the calibration saw that pair. Rows past the first N are unseen.
        """
        n_training_rows = self._held_out.shape[1]
        in_sample = outputs - self(masks)
        held_out = torch.cat([outputs[:, :n_training_rows] - self._held_out, in_sample[:, n_training_rows:]], 1)
        # The surrogate is attributed with the true ends in place of its own, so there it has no error.
        in_sample[:, :2] = 0
        held_out[:, :2] = 0
        return in_sample, held_out


def _calibrate(terms: Tensor, outputs: Tensor, weights: Tensor) -> Tensor:
    """How much to take of each of the link's held-out terms `[G, N, T, 4]`, as `[G, 1, T, 4]`.

    The first term is taken whole. What it misses of `outputs` `[G, N, T]` is fitted to the three adjustments, by a
    ridge regression under the masks' own `weights` `[G, N]`.
    """
    sampled = slice(2, None)  # the ends are known, and are never predicted
    root_weights = weights[:, sampled, None, None].sqrt()
    adjustments = (terms[:, sampled, :, 1:] * root_weights).transpose(1, 2)  # [G, T, N - 2, 3]
    errors = outputs - terms[..., 0]
    errors = (errors[:, sampled, :, None] * root_weights).transpose(1, 2)  # [G, T, N - 2, 1]

    n_weighted_rows = (root_weights > 0).sum(1)
    ridge = _CALIBRATION_RIDGE * errors.square().sum(2) / n_weighted_rows + TINY
    gram = adjustments.mT @ adjustments
    gram.diagonal(dim1=2, dim2=3).add_(ridge)
    amounts = torch.linalg.solve_ex(gram, adjustments.mT @ errors).result[..., 0]  # [G, T, 3]
    return torch.cat([torch.ones_like(amounts[..., :1]), amounts], 2)[:, None]


def _attribute_surrogate(
    surrogate: Surrogate, distribution: MaskDistribution, batch: Sequence[EvaluatedSample], ends: Tensor
) -> Fit:
    """Plain regression on the surrogate's outputs, for a large new sample. `ends` `[G, 2, T]` are the true ones."""
    samples = [
        sample_for(distribution, evaluated.game.features, _n_free_masks(evaluated), _FREE_SEED) for evaluated in batch
    ]
    regression = Regression(Design.of(samples, distribution.constrained, ends.device))
    outputs = surrogate(regression.design.masks)
    outputs[:, :2] = ends  # so that SHAP's values keep their true sum
    return regression.fit(outputs)


def _n_free_masks(evaluated: EvaluatedSample) -> int:
    """The masks on which one game's surrogate is attributed."""
    game = evaluated.game
    wanted = min(
        _FREE_MASKS_PER_CALL * evaluated.n_masks,
        MOST_FREE_MASKS,
        _MOST_FREE_MASK_ELEMENTS // game.n_features,
        _MOST_FREE_OUTPUTS // game.n_targets,
    )
    n_steps = max(1, round(wanted / _FREE_MASKS_STEP))
    return max(n_steps * _FREE_MASKS_STEP, _LEAST_FREE_MASKS_PER_FEATURE * game.n_features)


def _trust(design: Design, residual_fit: Fit) -> Tensor:
    """How much of the held-out residuals' attribution to add, from 0 to 1, `[G, T]`.

    Adding all of it removes the surrogate's bias, but brings in the noise of a plain regression. With few masks that
    noise is the greater harm. Trust tends to 1 as the masks grow, so the result converges to the true values.
    """
    n_masks, n_features = _counts(design)
    # By the budget: 1 - 50·D / (M + 50·D) · N / M. The first factor falls as the masks grow. The second is 1 until
    # they outnumber the training rows. From there the surrogate stops improving while the correction still does, so
    # trust rises faster.
    half_trust_masks = _MASKS_PER_FEATURE_FOR_HALF_TRUST * n_features
    training_share = (_MOST_TRAINING_ROWS / n_masks).clamp_max(1)  # N / M
    by_budget = 1 - half_trust_masks / (n_masks + half_trust_masks) * training_share
    # By the evidence, as in James-Stein shrinkage: a correction that stands out of its own noise shows a true bias.
    noise_to_signal = _ratio_of_sums(residual_fit.uncertainty.squared_stderr(), residual_fit.values.square())
    by_evidence = 1 - _SIGNAL_TO_NOISE_FOR_TRUST * noise_to_signal
    return torch.maximum(by_budget, by_evidence)


def _variance(
    design: Design, values: Tensor, trust: Tensor, residual_variance: Tensor, surrogate_variance: Tensor
) -> Tensor:
    """The expected squared error of the corrected `values`. All but `trust` `[G, T]` are `[G, T, D]`.

    At full trust it is the sum of the two regressions' sandwich variances: on the residuals, and on the free masks.
    Less trust changes it in two ways. The values vary less, as they take in less of the residuals' noise. But they
    are also left shrunk towards zero, each by a share of itself that grows with that noise.
    """
    n_masks, n_features = _counts(design)
    # The M masks are M / 2 pairs, and it takes D pairs to fix the slopes. So the share 1 - 2·D / M of them is spare.
    spare_share = (1 - 2 * n_features / n_masks).clamp_min(_LEAST_SPARE_SHARE)
    variance_factor = trust + (1 - trust) * _UNTRUSTED_VARIANCE * spare_share  # [G, T]
    sampling_variance = residual_variance * variance_factor[:, :, None]

    noise_to_signal = _ratio_of_sums(sampling_variance, values.square()).clamp_max(1)
    shrinkage = _SHRINKAGE_VARIANCE * (1 - trust) * noise_to_signal  # [G, T]
    squared_bias = shrinkage[:, :, None] * values.square()
    variance: Tensor = sampling_variance + surrogate_variance + squared_bias
    return variance


def _least_variance(design: Design, outputs: Tensor, variance: Tensor, plain: Uncertainty) -> Tensor:
    """A floor for the surrogate's `variance` `[G, T, D]`, for a peak in the game that no mask came near.

    The surrogate cannot foresee one, so it would miss it as the plain fit does. A probability is bounded, so there the
    risk fades once the sample is not small.
    """
    n_masks, n_features = _counts(design)
    is_unbounded = ((outputs < 0) | (outputs > 1)).any(1)  # [G, T]
    is_small = n_masks < _SMALL_MASKS_PER_FEATURE * n_features
    return plain.missed_draw.minimum(_MOST_PEAK_FACTOR * variance) * (is_unbounded | is_small)[:, :, None]


def _counts(design: Design) -> tuple[Tensor, Tensor]:
    """Each input's own M and D, as `[G, 1]` float64."""
    return design.valid_rows.sum(1, keepdim=True).double(), design.valid_features.sum(1, keepdim=True).double()


def _ratio_of_sums(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Over the features: from two of `[G, T, D]` to `[G, T]`."""
    return numerator.sum(2) / denominator.sum(2).clamp_min(TINY)


def _blend(plain: Tensor, refined: Tensor, share: Tensor) -> Tensor:
    """Interpolate. A failed surrogate may hold NaN, so a share of zero must not read it at all."""
    return torch.where(share > 0, plain.lerp(refined, share), plain)
