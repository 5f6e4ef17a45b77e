"""RISE: the mean output over the random masks that keep each cell."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.attribution import Attribution
from gpuxai.core.checks import number_above, whole_number
from gpuxai.core.evaluator import Evaluator, Game
from gpuxai.core.features import Features
from gpuxai.core.method import UNLIMITED, BatchedMethod, Budgets, Needs, SamplingOptions
from gpuxai.estimation.uncertainty import TINY, Uncertainty

_BLOCK_ROWS = 4096


@dataclass(frozen=True, kw_only=True)
class Rise(BatchedMethod):
    """Each cell gets the mean output when it is kept, less the mean output, which is `base`.

    Masks are coarse blocks of cells, shifted at random. Features that form no grid are kept independently.

    Args:
        cells: the fine grid's cells along the longer side.
        blocks: the blocks along it.
        keep: the chance that a block is kept.
    """

    cells: int = 28
    blocks: int = 7
    keep: float = 0.5

    name = "rise"
    seeded = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "cells", whole_number("cells", self.cells, 1))
        object.__setattr__(self, "blocks", whole_number("blocks", self.blocks, 1))
        object.__setattr__(self, "keep", number_above("keep", self.keep, 0))
        if self.keep >= 1:
            raise ValueError(f"keep must be a chance below 1, not {self.keep}.")

    def requirements(self) -> Needs:
        return Needs(grid_cells=self.cells)

    def budgets(self, features: Features) -> Budgets:
        return Budgets(least=32, default=2000, most=UNLIMITED)

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        masks = {}
        for index, (game, budget) in enumerate(zip(evaluator.games, options.budgets, strict=True)):
            masks[index] = self._draw_masks(game.features, budget - 2, options.seed)  # the ends count in the budget
        outputs = evaluator.values(masks)
        return [_attribution(game, masks[index], outputs[index]) for index, game in enumerate(evaluator.games)]

    def _draw_masks(self, features: Features, n_masks: int, seed: int) -> Tensor:
        """`[n_masks, D]`."""
        rng = np.random.default_rng(seed)
        grid = features.geometry.grid
        if grid:
            block_side = max(1, round(max(grid) / self.blocks))  # in cells
        else:
            grid = (features.count,)
            block_side = 1

        # Toss a coin for each block. Two spare blocks along each axis cover the remainder and the shift.
        n_blocks = [length // block_side + 2 for length in grid]
        masks = rng.random((n_masks, *n_blocks), np.float32) < self.keep
        # Enlarge blocks to cells, one axis at a time, shifting each mask by up to a block.
        for axis, length in enumerate(grid, 1):
            shifts = rng.integers(block_side, size=(n_masks, 1))
            block_of_cell = (np.arange(length) + shifts) // block_side  # [n_masks, length]
            other_axes = tuple(other for other in range(1, masks.ndim) if other != axis)
            masks = np.take_along_axis(masks, np.expand_dims(block_of_cell, other_axes), axis)
        return torch.from_numpy(masks.reshape(n_masks, -1))


def _attribution(game: Game, masks: Tensor, outputs: Tensor) -> Attribution:
    """From masks `[M, D]` and their outputs `[M, T]`."""
    n_masks = len(masks)
    shifted = outputs - outputs[:1]  # first, so that a constant game gives exact zeros
    centred = shifted - shifted.mean(0)
    n_kept = masks.sum(0).double().clamp_min(1)  # [D]
    n_hidden = (n_masks - n_kept).clamp_min(1)
    kept_sum, kept_squares = _sums_where_kept(masks, torch.cat([centred, centred.square()], 1)).chunk(2)  # [T, D]
    # Dividing by how often a cell was in fact kept, and not by its chance, removes most of RISE's noise.
    values = kept_sum / n_kept

    # A value equals the share of masks that hide the cell, times the gap between the mean outputs with it kept and
    # with it hidden. Both factors vary from sample to sample. As the outputs are centred, the hidden sum is -kept_sum.
    hidden_squares = centred.square().sum(0).cpu()[:, None] - kept_squares
    kept_mean_variance = (kept_squares - kept_sum**2 / n_kept) / n_kept**2
    hidden_mean_variance = (hidden_squares - kept_sum**2 / n_hidden) / n_hidden**2
    from_gap = (kept_mean_variance + hidden_mean_variance).clamp_min(0) * (n_hidden / n_masks) ** 2
    from_share = values**2 * n_kept / (n_hidden * n_masks)
    end_gaps = game.ends - outputs.mean(0)
    uncertainty = _uncertainty(from_gap + from_share, centred.cpu(), end_gaps.cpu(), n_kept, n_hidden)
    return Attribution(
        values=values,
        stderr=(uncertainty.squared_stderr() + game.precision_variance(values)).sqrt(),
        base=outputs.mean(0).cpu(),
        constant=(~shifted.any(0) & (game.ends[0] == game.ends[1])).cpu(),
        estimator="sampling",
        stop="budget",
    )


def _uncertainty(variance: Tensor, centred: Tensor, end_gaps: Tensor, n_kept: Tensor, n_hidden: Tensor) -> Uncertainty:
    """That of values `[T, D]` with this variance. Their outputs `[M, T]` and the ends' `[2, T]` are less the mean."""
    squares = centred.square()
    shares = squares / squares.sum(0).clamp_min(TINY)
    # What a value's variance gains from one mask whose centred output is 1.
    from_one_mask = n_hidden / (n_kept * len(centred) ** 2)  # [D]
    return Uncertainty(
        variance=variance,
        # A cell's variance is known no better than that of all the outputs, nor than its rarer side allows.
        inverse_degrees=shares.square().sum(0)[:, None] + 1 / torch.minimum(n_kept, n_hidden),
        missed_draw=squares.amax(0)[:, None] * from_one_mask,
        floor=end_gaps.square().amax(0)[:, None] * from_one_mask,  # masks like the ends may be too rare to be drawn
    )


def _sums_where_kept(masks: Tensor, columns: Tensor) -> Tensor:
    """The sum of each of the columns `[M, C]` over the masks that keep each feature: `[C, D]`, on the CPU."""
    sums = columns.new_zeros((columns.shape[1], masks.shape[1]))
    for block, block_masks in zip(columns.split(_BLOCK_ROWS), masks.split(_BLOCK_ROWS), strict=True):
        sums += block.T @ block_masks.to(block)
    return sums.cpu()
