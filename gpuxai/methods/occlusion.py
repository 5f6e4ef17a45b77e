"""Occlusion: how much the output falls when a sliding window is hidden."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.core.attribution import Attribution
from gpuxai.core.checks import whole_number
from gpuxai.core.evaluator import Evaluator, Game
from gpuxai.core.features import Features
from gpuxai.core.method import BatchedMethod, Budgets, Needs, SamplingOptions


@dataclass(frozen=True, kw_only=True)
class Occlusion(BatchedMethod):
    """Each cell gets the mean fall of the output over the windows that cover it.

    Features that form no grid, such as your own segments, are hidden one at a time.

    Args:
        cells: the grid's cells along the longer side. The window moves by one cell.
        window: the window's side, in cells.
    """

    cells: int = 14
    window: int = 3

    name = "occlusion"

    def __post_init__(self) -> None:
        object.__setattr__(self, "cells", whole_number("cells", self.cells, 1))
        object.__setattr__(self, "window", whole_number("window", self.window, 1))

    def requirements(self) -> Needs:
        return Needs(grid_cells=self.cells)

    def budgets(self, features: Features) -> Budgets:
        n_windows = math.prod(length - window + 1 for length, window in self._axes(features))
        n_masks = n_windows + 3  # the two ends, and the whole input once more
        return Budgets(least=n_masks, default=n_masks, most=n_masks)

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        windows = [self._windows(game.features) for game in evaluator.games]
        # 16-bit arithmetic shifts every output alike. The whole input runs again beside the windows, so that cancels.
        masks = {index: torch.cat([torch.ones_like(hidden[:1]), ~hidden]) for index, hidden in enumerate(windows)}
        outputs = evaluator.values(masks)
        return [_attribution(game, windows[index], outputs[index]) for index, game in enumerate(evaluator.games)]

    def _axes(self, features: Features) -> list[tuple[int, int]]:
        """The length of each axis, and the window's along it."""
        grid = features.geometry.grid
        if not grid:
            return [(features.count, 1)]
        return [(length, min(self.window, length)) for length in grid]

    def _windows(self, features: Features) -> Tensor:
        """Every position of the window, `[W, D]`, true where hidden: the Kronecker product of those on each axis."""
        hidden = torch.ones(1, 1, dtype=torch.bool)
        for length, window in self._axes(features):
            starts = torch.arange(length - window + 1)
            offsets = torch.arange(length) - starts[:, None]
            hidden = torch.kron(hidden, (offsets >= 0) & (offsets < window))
        return hidden


def _attribution(game: Game, windows: Tensor, outputs: Tensor) -> Attribution:
    """From the windows `[W, D]`, and the outputs `[1 + W, T]` of the whole input and then with each window hidden."""
    falls = outputs[:1] - outputs[1:]  # [W, T]
    n_covering = windows.sum(0)  # [D]
    # The only error is rounding: that of the whole input's output, and of the mean of the windows' outputs.
    output_error = game.precision_error * game.spread.cpu()[:, None]  # [T, 1]
    return Attribution(
        values=(falls.T @ windows.to(falls)).cpu() / n_covering,
        stderr=output_error * (1 + 1 / n_covering).sqrt(),
        base=game.ends[1].cpu(),
        constant=(~falls.any(0) & (game.ends[0] == game.ends[1])).cpu(),
        estimator="exact",
        stop="enumerated",
    )
