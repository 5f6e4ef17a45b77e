"""Weighted least squares over masks, in closed form, for G inputs and T targets at once.

Nothing here waits for the device. Rows are visited in blocks, so memory beyond the masks and outputs is bounded.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.estimation.sampling import Sample

TINY = 1e-300
_BLOCK_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 24}


def pad(tensors: Sequence[Tensor]) -> Tensor:
    """Stack tensors of different shapes, with zeros after each along every axis."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    if all(list(tensor.shape) == shape for tensor in tensors):
        return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))
    stacked = tensors[0].new_zeros((len(tensors), *shape))
    for slot, tensor in zip(stacked, tensors, strict=True):
        slot[tuple(map(slice, tensor.shape))] = tensor
    return stacked


@dataclass(frozen=True)
class Design:
    """The samples of G inputs, padded to one shape. Padding has no weight."""

    masks: Tensor  # [G, M, D] bool
    weights: Tensor  # [G, M]
    unseen: Tensor  # [G, M / 2]
    real_rows: Tensor  # [G, M] bool: not padding
    real_features: Tensor  # [G, D] bool: not padding
    constrained: bool

    @staticmethod
    def of(samples: Sequence[Sample], constrained: bool, device: torch.device) -> "Design":
        return Design(
            masks=pad([sample.masks for sample in samples]).to(device),
            weights=pad([sample.weights for sample in samples]).to(device),
            unseen=pad([sample.unseen for sample in samples]).to(device),
            real_rows=pad([torch.ones(len(sample.masks), dtype=torch.bool) for sample in samples]).to(device),
            real_features=pad([sample.masks[0] for sample in samples]).to(device),
            constrained=constrained,
        )


@dataclass(frozen=True)
class Fit:
    values: Tensor  # [G, T, D]
    base: Tensor  # [G, T]
    variance: Tensor  # [G, T, D], from sampling
    residuals: Tensor  # [G, M, T], each from the fit without its pair; in a complete sample, from the whole fit


class Regression:
    """One factorised design, ready to fit any outputs `[G, M, T]` (float64).

    An constrained fit passes through the first two rows: it regresses v(z) - v(none) - Δk/D on z - k/D, and adds Δ/D.
    Otherwise the fit has an intercept, which centring removes.
    """

    def __init__(self, design: Design) -> None:
        self.design = design
        self._active = design.real_features.double()[:, None]  # [G, 1, D]
        self._count = self._active.sum(2, keepdim=True)
        self._weights = (design.weights / design.weights.sum(1, keepdim=True).clamp_min(1e-300))[:, :, None]
        if design.constrained:
            self._share = torch.cat([masks.sum(2, keepdim=True) for _, masks in self._blocks()], 1) / self._count
        else:
            self._centre = sum(self._weights[:, rows].mT @ masks for rows, masks in self._blocks())

        gram = torch.diag_embed(torch.zeros_like(self._active[:, 0]))
        for rows, x in self._columns():
            gram.baddbmm_(x.mT, x * self._weights[:, rows])
        scale = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] / self._count
        scale = torch.where(scale > 0, scale, 1.0)
        if design.constrained:  # these columns sum to zero, and so must the coefficients
            gram += scale * self._active.mT * self._active / self._count
        gram.diagonal(dim1=1, dim2=2).add_((scale * (1 - self._active + 1e-13))[:, 0])
        identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
        root = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, identity, upper=False)
        self._inverse = root.mT @ root

    def _blocks(self) -> Iterator[tuple[slice, Tensor]]:
        masks = self.design.masks
        step = 2 * max(128, _BLOCK_ELEMENTS[masks.device.type] // (2 * masks.shape[0] * masks.shape[2]))
        for start in range(0, masks.shape[1], step):
            rows = slice(start, start + step)
            yield rows, masks[:, rows].view(torch.uint8).double()

    def _columns(self) -> Iterator[tuple[slice, Tensor]]:
        for rows, masks in self._blocks():
            if self.design.constrained:
                yield rows, masks.addcmul_(self._share[:, rows], self._active, value=-1)
            else:
                yield rows, masks.sub_(self._centre)

    def _centred(self, outputs: Tensor) -> Tensor:
        if self.design.constrained:
            return outputs - outputs[:, 1:2] - (outputs[:, :1] - outputs[:, 1:2]) * self._share
        return self._spread(outputs)

    def _spread(self, outputs: Tensor) -> Tensor:
        shifted = outputs - outputs[:, :1]  # first, so that a constant game gives exact zeros
        return shifted - self._weights.mT @ shifted

    def _slopes(self, centred: Tensor) -> Tensor:
        weighted = centred * self._weights
        slopes: Tensor = sum(weighted[:, rows].mT @ x for rows, x in self._columns()) @ self._inverse
        if self.design.constrained:
            slopes = slopes - slopes.sum(2, keepdim=True) / self._count * self._active
        return slopes

    def _complete(self, outputs: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
        if self.design.constrained:
            return slopes + (outputs[:, :1] - outputs[:, 1:2]).mT / self._count * self._active, outputs[:, 1]
        return slopes, (self._weights.mT @ outputs)[:, 0] - (slopes * self._centre).sum(2)

    def solve(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The values `[G, T, D]` and base `[G, T]` alone."""
        return self._complete(outputs, self._slopes(self._centred(outputs)))

    def fit(self, outputs: Tensor) -> Fit:
        """The values with their sandwich variance over pairs, corrected for leverage and for finite strata."""
        centred = self._centred(outputs)
        slopes = self._slopes(centred)
        spread = (self._weights.mT @ centred.square()).sqrt()
        sampled = (self.design.unseen > 0).any(1)[:, None, None]
        variance = torch.zeros_like(slopes)
        residuals = torch.empty_like(centred)
        for rows, x in self._columns():
            weights = self._weights[:, rows]
            pull = x @ self._inverse * weights  # how each row's output moves the slopes
            inside = centred[:, rows] - x @ slopes.mT
            outside, slack = _leave_pair_out(inside, x, pull, 0 * weights if self.design.constrained else weights)
            # A pair that alone fixes a slope is fitted exactly and shows no error: assume the outputs' whole spread.
            alone = slack < 1e-6
            outside = torch.where(alone, spread * torch.ones_like(inside[:, :, :1]), outside)
            residuals[:, rows] = torch.where(sampled, outside, inside)

            unseen = self.design.unseen[:, rows.start // 2 : rows.stop // 2, None]
            even, odd = _even_odd(outside * slack.clamp_min(0).sqrt())
            odd = torch.where(alone[:, ::2], 2 * spread, odd)
            pull_even, pull_odd = _even_odd(pull)
            variance.baddbmm_((unseen * odd * odd).mT, pull_odd * pull_odd, alpha=0.25)
            if not self.design.constrained:  # an constrained pair pulls in exactly opposite directions
                variance.baddbmm_((unseen * even * even).mT, pull_even * pull_even, alpha=0.25)
                variance.baddbmm_((unseen * even * odd).mT, pull_even * pull_odd, alpha=0.5)
        return Fit(*self._complete(outputs, slopes), variance.clamp_min(0), residuals)

    def output_change(self, slopes: Tensor) -> Tensor:
        """How the fitted outputs `[G, M, T]` move when `slopes` `[G, T, D]` are added to the values."""
        return torch.cat([x @ slopes.mT for _, x in self._columns()], 1)

    def fidelity(self, outputs: Tensor, residuals: Tensor) -> Tensor:
        """Weighted R², `[G, T]`."""
        total = self._weights.mT @ self._spread(outputs).square()
        return torch.rsub(self._weights.mT @ residuals.square() / total.clamp_min(1e-300), 1)[:, 0]


def _even_odd(rows: Tensor) -> tuple[Tensor, Tensor]:
    return rows[:, ::2] + rows[:, 1::2], rows[:, ::2] - rows[:, 1::2]


def _leave_pair_out(residuals: Tensor, x: Tensor, pull: Tensor, intercept: Tensor) -> tuple[Tensor, Tensor]:
    """Solve (I - H) r' = r with each pair's 2 by 2 block H of the hat matrix. Also gives det(I - H), by row."""

    def partner(rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 1, (-1, 2)).flip(2).flatten(1, 2)

    free = 1 - (x * pull).sum(2, keepdim=True) - intercept
    cross = (x * partner(pull)).sum(2, keepdim=True) + partner(intercept)
    slack = free * partner(free) - cross * partner(cross)
    return torch.addcmul(partner(free) * residuals, cross, partner(residuals)) / slack.clamp_min(1e-12), slack
