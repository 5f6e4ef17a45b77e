"""Hiding the columns of one row behind those of real rows that resemble it in the kept ones.

Each background row heads a fixed pool of rows drawn from the data, and for each mask the pool's nearest stands in for
it. Ties go to the earliest. So with nothing kept it is the background row itself, which leaves the base as it was, and
where the pool holds an exact match this is rejection sampling from the data's conditional law.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.game import Format, Rows
from gpuxai.maskers.table.background import Background
from gpuxai.maskers.table.rows import TableMasker, keep

_MOST_DONORS = 4096
_LEAST_POOL = 16
_BLOCK_ENTRIES = 1 << 20
# Ranks and weights are whole numbers, so distances are exact in float64 and no batch or device can break a tie anew.
_RANKS = 1024
_WEIGHT_UNIT = 200  # a column that says nothing of the hidden ones has a weight of 1
_N_BINS = 6


class Donors:
    """A sample of the data, the pools drawn from it, and a measure of resemblance."""

    def __init__(self, background: Background, categorical: Collection[int]) -> None:
        rng, data, weights = np.random.default_rng(0), background.data, background.data_weights
        if weights is not None or len(data) > _MOST_DONORS:
            chances = None if weights is None else weights.numpy()
            data = data[rng.choice(len(data), _MOST_DONORS, replace=weights is not None, p=chances)]
        # The nearest of √N is about one of the √N nearest: with more data, both closer and more varied.
        size = max(_LEAST_POOL, math.isqrt(min(len(background.data), _MOST_DONORS)))
        self.pools = torch.from_numpy(rng.integers(len(data), size=(min(len(background.rows), _MOST_DONORS), size)))
        columns = background.schema.columns
        self.coded = torch.tensor([c.levels is not None or place in categorical for place, c in enumerate(columns)])
        self._sorted = data.nan_to_num(math.inf, math.inf, -math.inf).T.sort().values.contiguous()
        self.rows, self.ranks = data, self.rank(data)
        self.dependence = _dependence(self.ranks, self.coded)
        self._background = background
        self._placed: dict[tuple[torch.device, torch.dtype], tuple[Tensor, ...]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_placed": {}}

    def rank(self, rows: Tensor) -> Tensor:
        """Numbers as their place in the data, which no outlier or unit can stretch. Codes and gaps stay as they are."""
        values = rows.T.contiguous()
        twice = torch.searchsorted(self._sorted, values) + torch.searchsorted(self._sorted, values, right=True)
        return torch.where(self.coded | rows.isnan(), rows, twice.T * _RANKS // (2 * self._sorted.shape[1]))

    def placed(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """The donors' rows and ranks, the background's ranks, the pools, the dependence, and `coded`."""
        if (device, dtype) not in self._placed:
            heads = torch.cat([self.rank(block) for block in self._background.rows.split(_MOST_DONORS)])
            parts = self.rows.to(dtype), self.ranks, heads, self.pools, self.dependence, self.coded
            self._placed[device, dtype] = tuple(part.contiguous().to(device) for part in parts)
        return self._placed[device, dtype]


def _dependence(ranks: Tensor, coded: Tensor) -> Tensor:
    """How much each column says of each other, `[C, C]`: Pearson's φ² of their bins, which sees curves and text too."""
    bins = (ranks * _N_BINS / (_RANKS + 1)).floor().nan_to_num(_N_BINS).long()
    for place in coded.nonzero()[:, 0]:  # the commonest levels have a bin each, and the others share the last
        _, levels, counts = ranks[:, place].nan_to_num(math.inf).unique(return_inverse=True, return_counts=True)
        bins[:, place] = counts.argsort(descending=True, stable=True).argsort()[levels].clamp_max(_N_BINS)
    (n_rows, n_columns), width = bins.shape, _N_BINS + 1
    members = torch.zeros(n_rows, n_columns, width).scatter_(2, bins[..., None], 1.0)
    counts = members.sum(0).double()
    freedom, shares = (counts > 0).sum(1) - 1, 1 / counts.clamp_min(1)
    phi = []
    for block, own in zip(members.split(32, 1), shares.split(32), strict=True):
        joint = (block.flatten(1).T @ members.flatten(1)).double().view(-1, width, n_columns, width)
        phi.append((joint.square() * own[..., None, None] * shares).sum((1, 3)) - 1)
    by_chance = freedom[:, None] * freedom
    beyond = torch.cat(phi) - (by_chance + 2 * (2 * by_chance).sqrt()) / n_rows
    return (beyond.clamp_min(0) * _WEIGHT_UNIT).round()


def _gaps(ranks: Tensor, row: Tensor, coded: Tensor) -> Tensor:
    """Squared differences. Two codes, or a value and a gap, are as far apart as the two values of a binary column."""
    apart, missing = (_RANKS // 2) ** 2, ranks.isnan() != row.isnan()
    squares = (ranks - row).square().nan_to_num(0)
    return squares.masked_fill((coded & (squares > 0)) | missing, apart)


@dataclass(frozen=True)
class SimilarMasker(TableMasker):
    donors: Donors = field(kw_only=True)

    def renderer(self, format: Format) -> Callable[[Rows], Tensor]:
        device, dtype, spread = format.device, self._dtype(format), self._spread(format.device)
        row, backgrounds = self.row.to(dtype).to(device), self.background.placed(device, dtype)
        donors, ranks, heads, pools, dependence, coded = self.donors.placed(device, dtype)
        own = self.donors.rank(self.row[None]).to(device)
        gaps = _gaps(ranks, own, coded)
        step = max(1, _BLOCK_ENTRIES // (pools.shape[1] * len(row)))

        def nearest(masks: Tensor, shown: Tensor) -> Tensor:
            # A kept column counts by what it says of the hidden ones, so that unrelated columns do not dilute it.
            weights = ((~masks).double() @ dependence + 1) * masks
            pool = pools.index_select(0, shown % len(pools))
            distances = gaps.index_select(0, pool.flatten()).view(*pool.shape, -1) @ weights[..., None]
            least, place = distances[..., 0].min(1, keepdim=True)
            stays = (_gaps(heads.index_select(0, shown), own, coded) * weights).sum(1, keepdim=True) <= least
            drawn = donors.index_select(0, pool.gather(1, place)[:, 0])
            return torch.where(stays, backgrounds.index_select(0, shown), drawn)

        def render(rows: Rows) -> Tensor:
            masks = spread(rows.masks)
            shown = masks.new_zeros(len(masks), dtype=torch.long) if rows.backgrounds is None else rows.backgrounds
            return keep(torch.cat(list(map(nearest, masks.split(step), shown.split(step)))), row, masks)

        return render
