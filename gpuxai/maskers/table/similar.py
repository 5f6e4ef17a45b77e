"""Hiding the columns of one row behind those of real rows that resemble it in the kept ones.

This approximates SHAP's conditional (observational) values. Each background row has a fixed pool of candidates: itself
first, and then rows drawn from the data. For each mask, the candidate that is nearest in the kept columns supplies the
hidden ones, and ties go to the earliest. So with nothing kept it is the background row itself, which leaves the base
value as it was. Where a pool holds an exact match, this is rejection sampling from the data's conditional distribution.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.device_cache import DeviceCache
from gpuxai.core.masker import Format, Rows
from gpuxai.maskers.table.background import Background
from gpuxai.maskers.table.rows import TableMasker, background_indices, overwrite

_MOST_CANDIDATES = 4096  # a larger table is sampled; it also limits the number of pools
_LEAST_POOL_SIZE = 16

# Ranks and weights are whole numbers. Distances are then exact in float64, so ties fall alike in every batch and on
# every device.
_TOP_RANK = 1024
_WEIGHT_PER_PHI_SQUARED = 200  # beside a weight of 1 for a kept column that says nothing of the hidden ones
# The squared distance between two categories, or a value and a missing one: that of a binary column's two ranks.
_MISMATCH = (_TOP_RANK // 2) ** 2

_N_BINS = 6  # of each column, for measuring dependence; one more holds missing values or rare categories

# These bound the memory of temporaries.
_DISTANCE_TERMS_PER_BLOCK = 1 << 20
_COLUMNS_PER_BLOCK = 32


class IndexTensors(NamedTuple):
    """A `NeighbourIndex` of N candidates and C columns, on one device."""

    candidates: Tensor  # [N, C], in the dtype to render
    candidate_ranks: Tensor  # [N, C]
    background_ranks: Tensor  # [backgrounds, C]
    pools: Tensor  # [pools, pool size]: indices of candidates
    dependence: Tensor  # [C, C]: what each column says of each other, as a weight
    is_categorical: Tensor  # [C]


class NeighbourIndex:
    """A sample of the data, the pools that are drawn from it, and what is needed to measure resemblance."""

    def __init__(self, background: Background, categorical: Collection[int]) -> None:
        self._background = background
        rng = np.random.default_rng(0)
        self._candidates = _sample_candidates(background, rng)

        # The nearest of √N rows is about one of the √N nearest of all N. More data makes it closer and more varied.
        pool_size = max(_LEAST_POOL_SIZE, math.isqrt(min(len(background.data), _MOST_CANDIDATES)))
        n_pools = min(len(background.rows), _MOST_CANDIDATES)
        self._pools = torch.from_numpy(rng.integers(len(self._candidates), size=(n_pools, pool_size)))

        columns = enumerate(background.schema.columns)
        self._is_categorical = torch.tensor(
            [column.levels is not None or index in categorical for index, column in columns]
        )
        missing_last = self._candidates.nan_to_num(math.inf, math.inf, -math.inf)
        self._sorted_columns = missing_last.T.sort().values.contiguous()  # [C, N]
        self._candidate_ranks = self.ranks(self._candidates)
        self._dependence = _dependence(self._candidate_ranks, self._is_categorical)
        self._on_device: DeviceCache[IndexTensors] = DeviceCache()

    def ranks(self, rows: Tensor) -> Tensor:
        """Rows with each number replaced by its rank in the data, which no outlier or choice of unit can stretch.

        Ranks run from 0 to `_TOP_RANK`, and ties get the middle one. Categories and missing values stay as they are.
        """
        by_column = rows.T.contiguous()
        n_less = torch.searchsorted(self._sorted_columns, by_column)
        n_less_or_equal = torch.searchsorted(self._sorted_columns, by_column, right=True)
        ranks = (n_less + n_less_or_equal).T * _TOP_RANK // (2 * len(self._candidates))
        return torch.where(self._is_categorical | rows.isnan(), rows, ranks)

    def on(self, device: torch.device, dtype: torch.dtype) -> IndexTensors:
        """The index, uploaded once for all the rows that are explained."""
        return self._on_device.get((device, dtype), lambda: self._upload(device, dtype))

    def _upload(self, device: torch.device, dtype: torch.dtype) -> IndexTensors:
        blocks = self._background.rows.split(_MOST_CANDIDATES)
        on_host = IndexTensors(
            candidates=self._candidates.to(dtype),
            candidate_ranks=self._candidate_ranks,
            background_ranks=torch.cat([self.ranks(block) for block in blocks]),
            pools=self._pools,
            dependence=self._dependence,
            is_categorical=self._is_categorical,
        )
        return IndexTensors(*(tensor.contiguous().to(device) for tensor in on_host))


def _sample_candidates(background: Background, rng: np.random.Generator) -> Tensor:
    """Rows of the data that all have equal weight."""
    data, weights = background.data, background.data_weights
    if weights is not None:
        return data[rng.choice(len(data), _MOST_CANDIDATES, replace=True, p=weights.numpy())]
    if len(data) > _MOST_CANDIDATES:
        return data[rng.choice(len(data), _MOST_CANDIDATES, replace=False)]
    return data


def _dependence(ranks: Tensor, is_categorical: Tensor) -> Tensor:
    """How much each column says of each other, as whole-number weights `[C, C]`.

    The measure is Pearson's φ² (χ² / N) of the two columns' bins, which unlike a correlation sees curves and text too.
    """
    bins = _dependence_bins(ranks, is_categorical)
    n_rows, n_columns = bins.shape
    n_bins = _N_BINS + 1
    one_hot = torch.zeros(n_rows, n_columns, n_bins).scatter_(2, bins[..., None], 1.0)
    counts = one_hot.sum(0).double()  # [C, bins]
    inverse_counts = 1 / counts.clamp_min(1)

    # φ² is the sum of joint² / (count * count) over the cells of the two columns' contingency table, less 1.
    blocks = zip(one_hot.split(_COLUMNS_PER_BLOCK, 1), inverse_counts.split(_COLUMNS_PER_BLOCK), strict=True)
    phi_squared = []
    for block, block_inverse_counts in blocks:
        joint = (block.flatten(1).T @ one_hot.flatten(1)).double().view(-1, n_bins, n_columns, n_bins)
        terms = joint.square() * block_inverse_counts[..., None, None] * inverse_counts
        phi_squared.append(terms.sum((1, 3)) - 1)

    # For independent columns, χ² with k degrees of freedom has mean k and variance 2k. Only what exceeds that mean by
    # two standard deviations counts.
    free_bins = (counts > 0).sum(1) - 1
    degrees_of_freedom = free_bins[:, None] * free_bins
    by_chance = (degrees_of_freedom + 2 * (2 * degrees_of_freedom).sqrt()) / n_rows
    beyond_chance = (torch.cat(phi_squared) - by_chance).clamp_min(0)
    return (beyond_chance * _WEIGHT_PER_PHI_SQUARED).round()


def _dependence_bins(ranks: Tensor, is_categorical: Tensor) -> Tensor:
    """Each cell's bin, from 0 to `_N_BINS`. Numbers are cut at their quantiles, and missing ones have the last bin."""
    bins = (ranks * _N_BINS / (_TOP_RANK + 1)).floor().nan_to_num(_N_BINS).long()
    for column in is_categorical.nonzero()[:, 0]:
        # The commonest categories have a bin each, and the others share the last.
        _, categories, counts = ranks[:, column].nan_to_num(math.inf).unique(return_inverse=True, return_counts=True)
        rank_by_count = counts.argsort(descending=True, stable=True).argsort()
        bins[:, column] = rank_by_count[categories].clamp_max(_N_BINS)
    return bins


def _squared_differences(ranks: Tensor, row_ranks: Tensor, is_categorical: Tensor) -> Tensor:
    """Between rows `[N, C]` and one row `[1, C]`, column by column. Two missing values are equal."""
    squares = (ranks - row_ranks).square().nan_to_num(0)
    other_category = is_categorical & (squares > 0)
    only_one_missing = ranks.isnan() != row_ranks.isnan()
    return squares.masked_fill(other_category | only_one_missing, _MISMATCH)


@dataclass(frozen=True, kw_only=True, eq=False)
class SimilarMasker(TableMasker):
    """Takes the hidden columns from the nearest row in a background row's pool."""

    neighbours: NeighbourIndex

    def renderer(self, format: Format) -> Callable[[Rows], Tensor]:
        device, dtype = format.device, self._matrix_dtype(format)
        row = self.row.to(dtype).to(device)
        background_rows = self.background.rows_on(device, dtype)
        column_masks = self._column_masks(device)

        index = self.neighbours.on(device, dtype)
        row_ranks = self.neighbours.ranks(self.row[None]).to(device)
        candidate_differences = _squared_differences(index.candidate_ranks, row_ranks, index.is_categorical)
        n_pools, pool_size = index.pools.shape
        masks_per_block = max(1, _DISTANCE_TERMS_PER_BLOCK // (pool_size * len(row)))

        def nearest_rows(masks: Tensor, backgrounds: Tensor) -> Tensor:
            # A kept column counts by what it says of the hidden ones, so that unrelated columns do not dilute a match.
            weights = ((~masks).double() @ index.dependence + 1) * masks  # [B, C]

            pools = index.pools.index_select(0, backgrounds % n_pools)  # [B, pool size]
            differences = candidate_differences.index_select(0, pools.flatten()).view(*pools.shape, -1)
            distances = (differences @ weights[..., None])[..., 0]
            least_distance, nearest = distances.min(1, keepdim=True)
            candidates = index.candidates.index_select(0, pools.gather(1, nearest)[:, 0])

            background_ranks = index.background_ranks.index_select(0, backgrounds)
            differences = _squared_differences(background_ranks, row_ranks, index.is_categorical)
            background_is_nearest = (differences * weights).sum(1, keepdim=True) <= least_distance
            return torch.where(background_is_nearest, background_rows.index_select(0, backgrounds), candidates)

        def render(rows: Rows) -> Tensor:
            masks = column_masks(rows.masks)
            blocks = zip(masks.split(masks_per_block), background_indices(rows).split(masks_per_block), strict=True)
            hidden = torch.cat([nearest_rows(*block) for block in blocks])
            return overwrite(hidden, row, masks)

        return render
