"""From a model's last feature map to the few numbers of it that are kept for each mask."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.engine.pooling import Pooling

# Neighbouring positions see nearly the same regions, so a finer map would cost more to learn and tell little more.
_MOST_CELLS = 64


@dataclass(frozen=True)
class Cells:
    """A division of a map's L positions into at most 64 blocks of neighbours."""

    map_shape: tuple[int, ...]  # of one row, with the channels last
    of_positions: Tensor  # [L]: each position's cell
    count: int

    @staticmethod
    def of(pooling: Pooling) -> "Cells":
        map_shape = tuple(pooling.feature_map.shape[1:])
        sides = [side for side in map_shape[:-1] if side > 1]
        # A transformer's tokens lie on one axis, but are most often a square of patches. If they are not, the
        # cells are less compact, and no less correct.
        root = math.isqrt(sides[0])
        if len(sides) == 1 and root * root == sides[0]:
            sides = [root, root]

        counts = list(sides)
        while math.prod(counts) > _MOST_CELLS:
            counts[counts.index(max(counts))] -= 1
        cells = torch.zeros((), dtype=torch.long)
        for side, count in zip(sides, counts, strict=True):
            cells = cells[..., None] * count + torch.arange(side) * count // side
        return Cells(map_shape, cells.flatten().to(pooling.input.device), math.prod(counts))

    def shares(self, pooling: Pooling) -> Tensor:
        """Each cell's part of the pooled vector, `[B, cells, C]` float32. They sum to that vector."""
        by_position = pooling.feature_map.flatten(1, -2).float()
        n_rows, n_positions, n_channels = by_position.shape
        sums = by_position.new_zeros((n_rows, self.count, n_channels))
        return sums.index_add_(1, self.of_positions, by_position, alpha=1 / n_positions)


@dataclass(frozen=True)
class MapReader:
    """Gives the "map" output, which `core.evaluator` describes."""

    cells: Cells
    directions: Tensor  # [C, R] float32: what is kept of the C channels
    n_poolings: int  # in a forward pass

    def __call__(self, poolings: Sequence[Pooling], n_rows: int, rows: slice) -> Tensor:
        """The map `[B, cells, R]` of some `rows` of a batch that has `n_rows`, from the head's poolings in that call.

        A model may go another way than it did in the probe. Its rows then get a map of zeros, and the estimator does
        without the map.
        """
        is_as_probed = all(pooling.feature_map.shape[1:] == self.cells.map_shape for pooling in poolings)
        if not is_as_probed or sum(len(pooling.input) for pooling in poolings) != n_rows:
            return self.directions.new_zeros((rows.stop - rows.start, self.cells.count, self.directions.shape[1]))
        inputs = poolings[0].input if len(poolings) == 1 else torch.cat([pooling.input for pooling in poolings])
        shares = self.cells.shares(poolings[0]._replace(input=inputs[rows]))
        return shares.to(self.directions.device) @ self.directions
