"""Weighted least squares of outputs on masks, in closed form, for several inputs and targets at once.

The package's docstring has the key to the shapes. All arithmetic is float64.

Write x for a mask's row of the design matrix, y for its centred output, and w for its weight; the weights sum to 1.

    gram = Σ w·x·xᵀ        influence = w·gram⁻¹·x        slopes = Σ influence·y

The fit comes in two kinds, which differ in how a mask z that keeps k features, and its output v(z), become x and y:

* LIME's has an intercept. Subtracting the weighted means from z and v(z) removes it.
* SHAP's is *constrained* to pass through v(none) and v(all), so its values sum to Δ = v(all) - v(none). Giving each
  feature Δ/D meets that constraint. What remains is to regress y = v(z) - v(none) - Δ·k/D on x = z - k/D.

This module reads nothing back from the GPU. Masks are converted in blocks, so memory beyond the masks and outputs is
bounded.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from gpuxai.estimation.sampling import Sample
from gpuxai.estimation.uncertainty import TINY, Sandwich, Uncertainty, pair_parts

_BLOCK_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 24}  # of masks in float64 at a time
_LEAST_PAIRS_PER_BLOCK = 128
_JITTER = 1e-13  # of the Gram matrix's mean diagonal; it lets a singular one be factorised
# A pair whose determinant in `_leave_pair_out_by_leverage` is below this is taken to fix a slope all by itself.
_INDISPENSABLE_DETERMINANT = 1e-6
_LEAST_DETERMINANT = 1e-12  # a floor for that determinant as a divisor
_UNDETERMINED_SHARE = 1e-4  # a slope counts as undetermined if the jitter, and not the masks, fixes this share of it


def pad(tensors: Sequence[Tensor]) -> Tensor:
    """Stack tensors of different shapes, with zeros after each along every axis."""
    if len(tensors) == 1:
        return tensors[0][None]
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    if all(list(tensor.shape) == shape for tensor in tensors):
        return torch.stack(list(tensors))
    stacked = tensors[0].new_zeros((len(tensors), *shape))
    for slot, tensor in zip(stacked, tensors, strict=True):
        corner = tuple(slice(size) for size in tensor.shape)
        slot[corner] = tensor
    return stacked


def valid_flags(lengths: Sequence[int], device: torch.device) -> Tensor:
    """Which entries are valid, `[G, longest]`, when G axes of these lengths are padded to the longest."""
    return pad([torch.ones(length, dtype=torch.bool) for length in lengths]).to(device)


@dataclass(frozen=True)
class Design:
    """The samples of G inputs, padded to one shape. Padding has no weight.

    As in a `Sample`, rows 2i and 2i + 1 are a pair, and the first pair is all kept, none kept.
    """

    masks: Tensor  # [G, M, D] bool
    weights: Tensor  # [G, M]
    unsampled: Tensor  # [G, M]: of all the masks of this one's size, the share that was not drawn
    valid_rows: Tensor  # [G, M] bool: not padding
    valid_features: Tensor  # [G, D] bool: not padding
    constrained: bool  # the fit must pass through the outputs of the first pair
    complementary: Tensor  # [G, 1, 1] bool: the masks of a pair are each other's complements, and not independent
    has_opposite_pairs: bool  # the two masks of every pair have opposite influences on the fit

    @staticmethod
    def of(samples: Sequence[Sample], constrained: bool, device: torch.device) -> "Design":
        return Design(
            masks=pad([sample.masks for sample in samples]).to(device),
            weights=pad([sample.weights for sample in samples]).to(device),
            unsampled=pad([sample.unsampled for sample in samples]).to(device),
            valid_rows=valid_flags([sample.masks.shape[0] for sample in samples], device),
            valid_features=valid_flags([sample.masks.shape[1] for sample in samples], device),
            constrained=constrained,
            complementary=torch.tensor([[[sample.complementary]] for sample in samples]).to(device),
            has_opposite_pairs=constrained and all(sample.complementary for sample in samples),
        )

    def mask_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Blocks of whole pairs: their rows, and a fresh float64 copy of their masks, `[G, B, D]`."""
        masks = self.masks
        n_inputs, n_masks, n_features = masks.shape
        pairs_that_fit = _BLOCK_ELEMENTS[masks.device.type] // (2 * n_inputs * n_features)
        step = 2 * max(_LEAST_PAIRS_PER_BLOCK, pairs_that_fit)
        for start in range(0, n_masks, step):
            rows = slice(start, start + step)
            yield rows, masks[:, rows].view(torch.uint8).double()

    def counts(self) -> tuple[Tensor, Tensor]:
        """Each input's own M and D, as `[G, 1]` float64."""
        return self.valid_rows.sum(1, keepdim=True).double(), self.valid_features.sum(1, keepdim=True).double()

    def unsampled_by_pair(self, rows: slice) -> Tensor:
        """The mean `unsampled` of each pair in a block, `[G, B / 2, 1]`."""
        return torch.unflatten(self.unsampled[:, rows], 1, (-1, 2)).mean(2, keepdim=True)


@dataclass(frozen=True)
class Fit:
    """The line `base + values · mask`, for each input and target."""

    values: Tensor  # [G, T, D]
    base: Tensor  # [G, T]
    uncertainty: Uncertainty  # [G, T, D]: of the values, from sampling the masks
    # [G, M, T]: each output less its prediction by the fit without its pair; or by the whole fit, if every possible
    # mask is in the sample.
    residuals: Tensor

    @property
    def variance(self) -> Tensor:
        return self.uncertainty.variance


class Regression:
    """One design, with its Gram matrix inverted, ready to fit any outputs `[G, M, T]`."""

    def __init__(self, design: Design) -> None:
        self.design = design
        self._valid_features = design.valid_features.double()[:, None]  # [G, 1, D]: 1, or 0 for padding
        self._n_features = self._valid_features.sum(2, keepdim=True)  # [G, 1, 1]
        total_weight = design.weights.sum(1, keepdim=True).clamp_min(TINY)
        self._weights = (design.weights / total_weight)[:, :, None]  # [G, M, 1]

        # What is subtracted from the masks to make the design matrix.
        if design.constrained:
            n_kept = torch.cat([masks.sum(2, keepdim=True) for _, masks in design.mask_blocks()], 1)
            self._share_kept = n_kept / self._n_features  # [G, M, 1]: k/D
        else:
            self._mean_mask = sum(
                self._weights[:, rows].mT @ masks for rows, masks in design.mask_blocks()
            )  # [G, 1, D]

        gram, jitter = self._gram()
        self._inverse_gram = _invert_gram(gram)  # [G, D, D]
        # Where the masks leave a direction empty, the inverse is 1 / jitter along it.
        self._undetermined_share = jitter * self._inverse_gram.diagonal(dim1=1, dim2=2)[:, None]  # [G, 1, D]

    def solve(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The values `[G, T, D]` and base `[G, T]` alone, which is quicker than `fit`."""
        slopes = self._slopes(self._responses(outputs))
        return self._values_and_base(outputs, slopes)

    def fit(self, outputs: Tensor) -> Fit:
        """The values and base, with held-out residuals and the values' uncertainty.

        The slopes are a sum over rows of influence times output, so their error is the same sum over the residuals.
        Pairs are drawn independently, but the two masks of a pair are not. The variance is therefore the sum over
        pairs of (influence₁·residual₁ + influence₂·residual₂)², with corrections for leverage and for finite strata.
        """
        responses = self._responses(outputs)  # [G, M, T]
        slopes = self._slopes(responses)  # [G, T, D]
        root_mean_square = (self._weights.mT @ responses.square()).sqrt()  # [G, 1, T]
        is_sampled = (self.design.unsampled > 0).any(1)[:, None, None]  # [G, 1, 1]: some masks were not drawn

        sandwich = Sandwich(slopes, responses, root_mean_square, self.design.has_opposite_pairs)
        residuals = torch.empty_like(responses)
        determinants = torch.empty_like(self._weights)
        for rows, x in self._design_blocks():
            weights = self._weights[:, rows]
            influence = x @ self._inverse_gram * weights  # [G, B, D]: how each row's output moves the slopes
            in_sample = responses[:, rows] - x @ slopes.mT  # [G, B, T]
            # An intercept is the weighted mean, so each row moves it by its weight.
            intercept_influence = torch.zeros_like(weights) if self.design.constrained else weights
            held_out, determinant = _leave_pair_out_by_leverage(in_sample, x, influence, intercept_influence)
            determinants[:, rows] = determinant

            # A pair that alone fixes a slope is fitted exactly, and the fit without it does not exist. As its error
            # cannot be seen, assume that the line explains none of it: each residual is as large as a typical response.
            indispensable = determinant < _INDISPENSABLE_DETERMINANT  # [G, B, 1]
            held_out = torch.where(indispensable, root_mean_square, held_out)
            residuals[:, rows] = torch.where(is_sampled, held_out, in_sample)

            # In-sample residuals understate the error, and held-out ones overstate it. The HC2 correction lies between
            # them: it is the held-out residual times √(1 - leverage).
            scaling = self._one_minus_leverage(determinant).sqrt()
            pair_difference, pair_sum = pair_parts(held_out * scaling)
            # That scaling takes an indispensable pair's residuals to about zero. For the variance they are put back
            # with opposite signs, since it is mainly a pair's difference that moves the slopes.
            pair_difference = torch.where(indispensable[:, ::2], 2 * root_mean_square, pair_difference)
            sandwich.add(influence, (pair_difference, pair_sum), self.design.unsampled_by_pair(rows))

        is_drawn = self.design.valid_rows[:, 2::2, None]  # [G, M / 2 - 1, 1]: the pairs beside the ends
        ends_are_indispensable = determinants[:, :2] < _INDISPENSABLE_DETERMINANT
        uncertainty = sandwich.uncertainty(
            n_pairs=is_drawn.sum(1, keepdim=True).double().clamp_min(1),
            n_spare=(self._one_minus_leverage(determinants[:, 2::2]) * is_drawn).sum(1, keepdim=True),
            end_residuals=torch.where(ends_are_indispensable, responses[:, :2], residuals[:, :2]),
            end_leverage=1 - self._one_minus_leverage(determinants[:, :1]),
        )
        floor = torch.maximum(uncertainty.floor, self._undetermined_variance(outputs) * is_sampled)
        values, base = self._values_and_base(outputs, slopes)
        return Fit(values, base, replace(uncertainty, floor=floor), residuals)

    def output_change(self, value_change: Tensor) -> Tensor:
        """How the fitted outputs `[G, M, T]` move when `value_change` `[G, T, D]` is added to the values."""
        return torch.cat([x @ value_change.mT for _, x in self._design_blocks()], 1)

    def fidelity(self, outputs: Tensor, residuals: Tensor) -> Tensor:
        """The weighted R² `[G, T]` of a fit that leaves these residuals `[G, M, T]`."""
        total = self._weights.mT @ self._centred(outputs).square()
        unexplained = self._weights.mT @ residuals.square()
        r_squared: Tensor = 1 - unexplained / total.clamp_min(TINY)
        return r_squared[:, 0]

    def _design_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """The same blocks of the design matrix x, `[G, B, D]`. Padded features stay zero."""
        for rows, masks in self.design.mask_blocks():
            if self.design.constrained:
                yield rows, masks.addcmul_(self._share_kept[:, rows], self._valid_features, value=-1)
            else:
                yield rows, masks.sub_(self._mean_mask)

    def _gram(self) -> tuple[Tensor, Tensor]:
        """Σ w·x·xᵀ, `[G, D, D]`, filled in along the directions in which x is always zero, so that it has an inverse.

        No x has a part in those directions, so filling them changes no slope. Also returns the jitter, `[G, 1, 1]`.
        """
        n_inputs, _, n_features = self.design.masks.shape
        gram = self._weights.new_zeros((n_inputs, n_features, n_features))
        for rows, x in self._design_blocks():
            gram.baddbmm_(x.mT, x * self._weights[:, rows])

        # What is added has the size of the mean diagonal entry, which keeps the matrix well conditioned.
        diagonal = gram.diagonal(dim1=1, dim2=2)  # a view
        scale = diagonal.sum(1)[:, None, None] / self._n_features
        scale = torch.where(scale > 0, scale, 1.0)
        if self.design.constrained:  # each x sums to zero, which leaves the direction (1, ..., 1) empty
            gram += scale * self._valid_features.mT * self._valid_features / self._n_features
        is_padding = 1 - self._valid_features
        diagonal.add_((scale * (is_padding + _JITTER))[:, 0])
        return gram, scale * _JITTER

    def _responses(self, outputs: Tensor) -> Tensor:
        """From outputs to the y that is regressed, `[G, M, T]`."""
        if not self.design.constrained:
            return self._centred(outputs)
        all_kept = outputs[:, :1]
        none_kept = outputs[:, 1:2]
        return outputs - none_kept - (all_kept - none_kept) * self._share_kept

    def _centred(self, outputs: Tensor) -> Tensor:
        shifted = outputs - outputs[:, :1]  # first, so that a constant game gives exact zeros
        return shifted - self._weights.mT @ shifted

    def _slopes(self, responses: Tensor) -> Tensor:
        """`[G, T, D]`."""
        weighted = responses * self._weights
        moments = cast(Tensor, sum(weighted[:, rows].mT @ x for rows, x in self._design_blocks()))  # Σ w·y·x
        slopes = moments @ self._inverse_gram
        if self.design.constrained:  # they sum to zero but for rounding, which this removes
            slopes = slopes - slopes.sum(2, keepdim=True) / self._n_features * self._valid_features
        return slopes

    def _values_and_base(self, outputs: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """Put back what was taken from the masks and the outputs to make x and y."""
        if self.design.constrained:
            difference = (outputs[:, :1] - outputs[:, 1:2]).mT  # [G, T, 1]: Δ
            return slopes + difference / self._n_features * self._valid_features, outputs[:, 1]
        mean_output = (self._weights.mT @ outputs)[:, 0]
        return slopes, mean_output - (slopes * self._mean_mask).sum(2)

    def _one_minus_leverage(self, determinant: Tensor) -> Tensor:
        """From the determinants of `_leave_pair_out_by_leverage`.

        Complements fix the slopes in one direction together. Independent masks have one each, and so two such factors.
        """
        determinant = determinant.clamp_min(0)
        return torch.where(self.design.complementary, determinant, determinant.sqrt())

    def _undetermined_variance(self, outputs: Tensor) -> Tensor:
        """`[G, T, D]`. A slope that the masks leave open, as for a feature never hidden, may span all the outputs."""
        shifted = (outputs - outputs[:, :1]) * self.design.valid_rows[:, :, None]
        span = shifted.amax(1) - shifted.amin(1)  # [G, T]
        share = self._undetermined_share
        return span[:, :, None].square() * torch.where(share > _UNDETERMINED_SHARE, share, 0)


def _invert_gram(gram: Tensor) -> Tensor:
    """By Cholesky: if gram = factor·factorᵀ, its inverse is factor⁻ᵀ·factor⁻¹.

    Unlike `cholesky`, `cholesky_ex` reads no error code back from the GPU.
    """
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    factor = torch.linalg.cholesky_ex(gram).L
    inverse_factor: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
    return inverse_factor.mT @ inverse_factor


def _partner(rows: Tensor) -> Tensor:
    """`[G, B, ...]`, with the two rows of each pair swapped."""
    return torch.unflatten(rows, 1, (-1, 2)).flip(2).flatten(1, 2)


def _leave_pair_out_by_leverage(
    residuals: Tensor, x: Tensor, influence: Tensor, intercept_influence: Tensor
) -> tuple[Tensor, Tensor]:
    """The residuals `[G, B, T]` that each pair would have if it were left out of the fit, without refitting.

    This is the leave-one-out shortcut, r / (1 - leverage), for two rows at once: (I - hat)⁻¹·r. Here hat is the pair's
    2 by 2 block of the hat matrix, whose entry (i, j) is how row j's output moves row i's fitted value. It is not
    symmetric, as the two rows may differ in weight.

    Also returns det(I - hat) for each row, `[G, B, 1]`. It is 1 for a pair with no leverage, and 0 for a pair that the
    fit always passes through.
    """
    one_minus_leverage = 1 - (x * influence).sum(2, keepdim=True) - intercept_influence  # 1 - hat[row, row]
    cross = (x * _partner(influence)).sum(2, keepdim=True) + _partner(intercept_influence)  # hat[row, partner]
    # Cramer's rule.
    determinant = one_minus_leverage * _partner(one_minus_leverage) - cross * _partner(cross)
    numerator = torch.addcmul(_partner(one_minus_leverage) * residuals, cross, _partner(residuals))
    return numerator / determinant.clamp_min(_LEAST_DETERMINANT), determinant
