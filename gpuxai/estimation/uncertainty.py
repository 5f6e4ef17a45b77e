"""From estimated variances to error bars whose 95% intervals, value ± 1.96·stderr, hold the truth.

A variance that is estimated from a sample is itself uncertain, and it is lowest in just the samples that missed what
matters most. So the bars are widened by Student's t, and for the draws that a sample may have missed. Each allowance
fades as the sample grows.

The package's docstring has the key to the shapes. This module reads nothing back from the GPU.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

TINY = 1e-300  # a floor for float64 divisors, so that 0 / 0 gives 0

# The 97.5% point of Student's t over the normal's is a power series in 1 / degrees of freedom (Cornish-Fisher). These
# are its coefficients, from the highest power. From two degrees of freedom up it is within 1% of the true ratio.
_T_SERIES = (0.811, 1.304, 1.440, 1.210, 1.0)
_LEAST_DEGREES_OF_FREEDOM = 2  # with fewer, `Uncertainty.floor` gives a steadier bar than Student's t would
# With few pairs to spare, a line may pass through every one by luck. From this many, that is under one chance in 20
# even where each pair misses the line only half of the time.
_SPARE_PAIRS_TO_RULE_OUT_LUCK = 5


@dataclass(frozen=True)
class Uncertainty:
    """What a sample shows of its values' errors. All fields have the values' shape."""

    variance: Tensor  # a sum over independent draws
    inverse_degrees: Tensor  # 1 / the degrees of freedom of that variance
    missed_draw: Tensor  # what one more draw would add to the variance, if it mattered as much as any did
    floor: Tensor  # the least variance that the sample can vouch for

    @staticmethod
    def known(variance: Tensor) -> "Uncertainty":
        """A variance that is to be taken as it is."""
        zeros = torch.zeros_like(variance)
        return Uncertainty(variance, zeros, zeros, zeros)

    @staticmethod
    def of_draws(terms: Tensor) -> "Uncertainty":
        """From each of J draws' term in the variance, `[J, T, D]`. One term has one degree of freedom."""
        draws = Uncertainty(terms, torch.ones_like(terms), terms, torch.zeros_like(terms))
        return draws.of_weighted_sum(terms.new_ones(len(terms)))

    @staticmethod
    def stack(parts: Sequence["Uncertainty"]) -> "Uncertainty":
        by_field = zip(*(part._fields() for part in parts), strict=True)
        return Uncertainty(*map(torch.stack, by_field))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Uncertainty":
        """With every field moved, cut or reordered alike."""
        return Uncertainty(*map(function, self._fields()))

    def _fields(self) -> tuple[Tensor, ...]:
        return self.variance, self.inverse_degrees, self.missed_draw, self.floor

    def of_weighted_sum(self, weights: Tensor) -> "Uncertainty":
        """From J independent estimates `[J, T, D]` to their sum `[T, D]` under these weights `[J]`.

        Their samples count as one large sample, which allows for a missed draw once, and not J times.
        """
        squared_weights = weights.square()[:, None, None]
        variances = squared_weights * self.variance
        variance = variances.sum(0)
        shares = variances / variance.clamp_min(TINY)
        return Uncertainty(
            variance=variance,
            inverse_degrees=(shares.square() * self.inverse_degrees).sum(0),  # the Welch-Satterthwaite formula
            missed_draw=(squared_weights * self.missed_draw).amax(0),
            floor=(squared_weights * self.floor).sum(0),
        )

    def squared_stderr(self) -> Tensor:
        """The square of the error bar."""
        inverse_degrees = self.inverse_degrees.clamp_max(1 / _LEAST_DEGREES_OF_FREEDOM)
        t_factor = torch.zeros_like(inverse_degrees)
        for coefficient in _T_SERIES:
            t_factor.mul_(inverse_degrees).add_(coefficient)
        return torch.maximum((self.variance + self.missed_draw) * t_factor.square(), self.floor)


class Sandwich:
    """Sums the sandwich variance of a least-squares fit, and the rest of its `Uncertainty`, over blocks of pairs.

    The slopes' error is a sum over pairs. For a pair with influences u and residuals r, the term is

        u₁·r₁ + u₂·r₂ = ½·(u₁ - u₂)(r₁ - r₂) + ½·(u₁ + u₂)(r₁ + r₂).

    Those two products are the pair's *parts*. Every sum of their powers is one matrix product over the pairs, so no
    `[G, B, T, D]` is made.
    """

    def __init__(self, slopes: Tensor, responses: Tensor, root_mean_square: Tensor, opposite_pairs: bool) -> None:
        """For these `slopes` `[G, T, D]` of the `responses` `[G, M, T]`, whose weighted size is `[G, 1, T]`."""
        self._mean_square = root_mean_square.square().mT  # [G, T, 1]
        # Fourth powers are taken in units of this, so that none overflows.
        self._scale = responses.abs().amax(1)[:, :, None].square().clamp_min(TINY)
        self._n_parts = 1 if opposite_pairs else 2  # where u₂ = -u₁, the second part is zero
        self._squares = torch.zeros_like(slopes)  # of each part by itself
        self._cross_products = torch.zeros_like(slopes)  # of a pair's two parts
        self._fourth_powers = torch.zeros_like(slopes)
        self._largest_term = slopes.new_zeros((*slopes.shape[:2], 1))  # one pair's squares, summed over the features
        # The variance if every part had a residual of 1: by part, and then without the finite-population correction.
        n_inputs, _, n_features = slopes.shape
        self._unit_variances = slopes.new_zeros((n_inputs, self._n_parts, n_features))
        self._uncorrected_unit_variance = slopes.new_zeros((n_inputs, 1, n_features))

    def add(self, influence: Tensor, residual_parts: tuple[Tensor, Tensor], unsampled: Tensor) -> None:
        """Add a block, from its influences `[G, B, D]` and the `pair_parts` of its residuals, `[G, B/2, T]`.

        `unsampled` `[G, B/2, 1]` is the finite-population correction: a size that was drawn in full adds nothing.
        """
        influence_parts = pair_parts(influence)
        terms = torch.zeros_like(residual_parts[0])
        for part in range(self._n_parts):
            influence_squares = influence_parts[part].square()
            residual_squares = unsampled / 4 * residual_parts[part].square()
            self._squares.baddbmm_(residual_squares.mT, influence_squares)
            terms.addcmul_(residual_squares, influence_squares.sum(2, keepdim=True))
            self._unit_variances[:, part] += (unsampled.mT @ influence_squares)[:, 0] / 4
            self._uncorrected_unit_variance += influence_squares.sum(1, keepdim=True) / 4
            residual_fourths = residual_squares.div_(self._scale.mT).square_().mul_(unsampled)
            self._fourth_powers.baddbmm_(residual_fourths.mT, influence_squares.square_())
        self._largest_term = torch.maximum(self._largest_term, terms.amax(1)[:, :, None])
        if self._n_parts == 2:
            residual_products = unsampled / 2 * residual_parts[0] * residual_parts[1]
            self._cross_products.baddbmm_(residual_products.mT, influence_parts[0] * influence_parts[1])

    def uncertainty(self, n_pairs: Tensor, n_spare: Tensor, end_residuals: Tensor, end_leverage: Tensor) -> Uncertainty:
        """That of the slopes, once all blocks are added.

        Args:
            n_pairs: `[G, 1, 1]`, the pairs beside the ends.
            n_spare: `[G, 1, 1]`, how many of those are left once the slopes are fixed.
            end_residuals: `[G, 2, T]`, with all kept and with none kept.
            end_leverage: `[G, 1, 1]`, that pair's.
        """
        variance = (self._squares + self._cross_products).clamp_min(0)

        # Degrees of freedom are few where a handful of pairs make up the variance (Kish's effective sample size), and
        # where the slopes use up most pairs, which ties the residuals to each other.
        from_unequal_terms = self._fourth_powers / (self._squares / self._scale).square().clamp_min(TINY)
        from_fitting = (1 / n_spare.clamp_min(1) - 1 / n_pairs).clamp_min(0)

        # The pair that mattered most might as well have fallen on other features, so all of them share its term.
        unit_variance = self._unit_variances.sum(1, keepdim=True)
        missed_draw = self._largest_term * unit_variance / unit_variance.sum(2, keepdim=True).clamp_min(TINY)

        # The line may miss the ends by far more than any sampled mask, as for an AND of many features. Masks like them
        # may then be just too rare to have been drawn, so allow for one such pair among those that were. Allow
        # for more where the ends have leverage, since they then bend the line further than they do the true one.
        end_parts = torch.cat(pair_parts(end_residuals)[: self._n_parts], 1)  # [G, parts, T]
        like_the_ends = end_parts.square().mT @ self._unit_variances * (1 / n_pairs + end_leverage.square())

        # With hardly a pair to spare, small residuals prove nothing, so assume that the line explains nothing. A pair's
        # difference then has twice the variance of one residual.
        luck = _SPARE_PAIRS_TO_RULE_OUT_LUCK
        doubt = ((luck - n_spare) / (luck - _LEAST_DEGREES_OF_FREEDOM)).clamp(0, 1)
        is_sampled = unit_variance.sum(2, keepdim=True) > 0
        by_luck = 2 * doubt * is_sampled * self._mean_square * self._uncorrected_unit_variance

        return Uncertainty(
            variance=variance,
            inverse_degrees=from_unequal_terms + from_fitting,
            missed_draw=missed_draw,
            floor=torch.maximum(like_the_ends, by_luck),
        )


def pair_parts(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The difference and the sum of each pair's two rows: from `[G, B, ...]` to two of `[G, B / 2, ...]`."""
    first = rows[:, ::2]
    second = rows[:, 1::2]
    return first - second, first + second
