"""Occlusion: how much the output falls when a sliding window is hidden."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.core.attribution import Attribution
from gpuxai.core.checks import whole_number
from gpuxai.core.evaluator import Evaluator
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

    def _axes(self, features: Features) -> list[tuple[int, int]]:
        """Each axis's length and window."""
        return (
            [(n, min(self.window, n)) for n in features.geometry.grid]
            if features.geometry.grid
            else [(features.count, 1)]
        )

    def requirements(self) -> Needs:
        return Needs(grid_cells=self.cells)

    def budgets(self, features: Features) -> Budgets:
        count = 3 + math.prod(length - window + 1 for length, window in self._axes(features))
        return Budgets(count, count, count)

    def _windows(self, features: Features) -> Tensor:
        """`[W, D]`, true where hidden."""
        hidden = torch.ones(1, 1, dtype=torch.bool)
        for length, window in self._axes(features):
            offsets = torch.arange(length) - torch.arange(length - window + 1)[:, None]
            hidden = torch.kron(hidden, (offsets >= 0) & (offsets < window))
        return hidden

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        windows = [self._windows(game.features) for game in evaluator.games]
        # The whole input runs again beside them, so that the shift that fast arithmetic gives every output cancels.
        played = evaluator.values({i: torch.cat([torch.ones_like(w[:1]), ~w]) for i, w in enumerate(windows)})
        results = []
        for index, (game, hidden) in enumerate(zip(evaluator.games, windows, strict=True)):
            falls = played[index][:1] - played[index][1:]
            cover = hidden.sum(0)
            results.append(
                Attribution(
                    values=(falls.T @ hidden.to(falls)).cpu() / cover,
                    stderr=game.precision_error * game.spread.cpu()[:, None] * (1 + 1 / cover).sqrt(),
                    base=game.ends[1].cpu(),
                    constant=(~falls.any(0) & (game.ends[0] == game.ends[1])).cpu(),
                    estimator="exact",
                    stop="enumerated",
                )
            )
        return results
