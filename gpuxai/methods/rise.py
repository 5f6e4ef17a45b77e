"""RISE: the mean output over the random masks that keep each place."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.attribution import Attribution
from gpuxai.core.checks import number_above, whole_number
from gpuxai.core.evaluator import Evaluator, Game
from gpuxai.core.features import Features
from gpuxai.core.method import BatchedMethod, Budgets, Needs, SamplingOptions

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
        return Budgets(least=32, default=2000, most=1 << 62)

    def _masks(self, features: Features, count: int, seed: int) -> Tensor:
        rng, grid = np.random.default_rng(seed), features.geometry.grid or (features.count,)
        block = max(1, round(max(grid) / self.blocks)) if features.geometry.grid else 1
        masks = rng.random((count, *(length // block + 2 for length in grid)), np.float32) < self.keep
        for axis, length in enumerate(grid, 1):
            blocks = (np.arange(length) + rng.integers(block, size=(count, 1))) // block
            others = tuple(other for other in range(1, masks.ndim) if other != axis)
            masks = np.take_along_axis(masks, np.expand_dims(blocks, others), axis)
        return torch.from_numpy(masks.reshape(count, -1))

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        games = evaluator.games
        masks = [
            self._masks(g.features, budget - 2, options.seed) for g, budget in zip(games, options.budgets, strict=True)
        ]
        played = evaluator.values(dict(enumerate(masks)))
        return [_reduce(game, masks[index], played[index]) for index, game in enumerate(games)]


def _reduce(game: Game, masks: Tensor, outputs: Tensor) -> Attribution:
    """Dividing by how often a cell was in fact kept, not by its chance, removes most of RISE's noise."""
    shifted = outputs - outputs[:1]
    centred = shifted - shifted.mean(0)
    moments = torch.cat([centred, centred.square()], 1)
    sums = sum(m.T @ z.to(m) for m, z in zip(moments.split(_BLOCK_ROWS), masks.split(_BLOCK_ROWS), strict=True))
    first, second = torch.as_tensor(sums).cpu().chunk(2)
    kept, total = masks.sum(0).double().clamp_min(1), centred.square().sum(0).cpu()[:, None]
    hidden = (len(masks) - kept).clamp_min(1)
    # The value is (1 - share kept) times the gap between the means when kept and when hidden.
    within = (second - first**2 / kept) / kept**2 + (total - second - first**2 / hidden) / hidden**2
    values = first / kept
    variance = within.clamp_min(0) * (hidden / len(masks)) ** 2 + values**2 * kept / (hidden * len(masks))
    return Attribution(
        values=values,
        stderr=(variance + game.precision_variance(values)).sqrt(),
        base=outputs.mean(0).cpu(),
        constant=(~shifted.any(0) & (game.ends[0] == game.ends[1])).cpu(),
        estimator="sampling",
        stop="budget",
    )
