"""Cutting each column into bins, as LIME does, and laying out the data so that a bin is quick to draw from."""

import bisect
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpuxai.core.device_cache import DeviceCache
from gpuxai.maskers.table.background import Background

Array = NDArray[Any]
_BinKey = tuple[float, ...]  # the bin of each of a feature's columns
_Range = tuple[int, int]  # a start and a count, in the pool

# A small table is repeated to fill a pool of this size, so that smoothing has many values to spread over each bin.
_LEAST_POOL_SIZE = 2048
_LEAST_WEIGHTED_POOL_SIZE = 8 * _LEAST_POOL_SIZE  # larger, as each weight is rounded to a whole number of copies
_MOST_DISCRETE_VALUES = 20  # a column with no more values than this is taken to allow no others

_MISSING_BIN = float(np.finfo(float).max)  # it sorts last, and unlike NaN it equals itself
_OUTLIER_BIN = -1  # no value of the data is in it


class Binning:
    """The bins of a table's columns, and a pool of values to draw from.

    The pool holds each row of the data as often as its weight says. Each feature's values are sorted by bin, apart
    from the other features'. So a bin is a range of the pool, and a draw from it is a random index in that range.

    Attributes:
        edges: for each column, the upper edges of all its bins but the last; or None if each value is a bin.
        pool_rows: the row of the data for each entry of the pool before sorting, `[pool_size]`.
    """

    def __init__(self, background: Background, categorical: Collection[int], n_bins: int) -> None:
        self._background = background
        data = background.data.numpy()
        pool_rows = _rows_by_weight(len(data), background.data_weights)
        self.pool_rows = torch.from_numpy(pool_rows)
        self.pool_size = len(pool_rows)

        self.edges: list[Array | None] = [None] * data.shape[1]
        self._outlier_limits: dict[int, tuple[float, float]] = {}
        for index, column in enumerate(background.schema.columns):
            if column.levels is None and index not in categorical:
                values = data[:, index] if background.data_weights is None else data[pool_rows, index]
                self._cut_into_ranges(index, values[np.isfinite(values)], n_bins)

        self._pool = np.empty((data.shape[1], self.pool_size))
        self._ranges_by_feature: list[dict[_BinKey, _Range]] = []
        for columns in background.members:
            self._add_to_pool(columns, data[:, columns][pool_rows])
        self._on_device: DeviceCache[Tensor] = DeviceCache()

    def _cut_into_ranges(self, column: int, values: Array, n_bins: int) -> None:
        if len(np.unique(values)) <= 2:  # each value is a bin
            return
        self.edges[column] = bin_edges(values, n_bins)
        margin = np.ptp(values) / 2
        self._outlier_limits[column] = values.min() - margin, values.max() + margin

    def _add_to_pool(self, columns: list[int], values: Array) -> None:
        """Sort one feature's values `[pool_size, its columns]` by bin, and note each bin's range."""
        bins = np.stack([self._bins(column, values[:, index]) for index, column in enumerate(columns)], 1)
        order = np.lexsort((values[:, 0], *bins.T))  # by bin, and within a bin by value
        bins = bins[order]
        self._pool[columns] = values[order].T

        starts_a_bin = np.append(True, (bins[1:] != bins[:-1]).any(1))
        starts = np.flatnonzero(starts_a_bin).tolist()
        counts = np.diff([*starts, self.pool_size]).tolist()
        keys = map(tuple, bins[starts].tolist())
        ranges = zip(starts, counts, strict=True)
        self._ranges_by_feature.append(dict(zip(keys, ranges, strict=True)))

        # The columns of a group are left as they are, since they must come from one real row.
        edges = self.edges[columns[0]]
        if len(columns) == 1 and edges is not None:
            _smooth(self._pool[columns[0]], edges)

    def _bins(self, column: int, values: Array) -> Array:
        """The bins of values of the data."""
        edges = self.edges[column]
        bins = values if edges is None else edges.searchsorted(values)
        return np.where(np.isnan(values), _MISSING_BIN, bins)

    def _bin(self, column: int, value: float) -> float:
        """The bin of one value of a row that is explained."""
        if math.isnan(value):
            return _MISSING_BIN
        edges = self.edges[column]
        if edges is None:
            return value
        if self.is_outlier(column, value):
            return _OUTLIER_BIN
        return bisect.bisect_left(edges, value)

    def is_outlier(self, column: int, value: float) -> bool:
        """Whether a value lies outside the data by over half its range, so that no value there can stand for it."""
        low, high = self._outlier_limits.get(column, (-math.inf, math.inf))
        return value < low or value > high

    def ranges(self, row: Tensor) -> Tensor:
        """For each feature, the start and count of the row's bin in the pool, `[features, 2]`. The count may be 0."""
        values = row.tolist()
        ranges = []
        for columns, range_of_bin in zip(self._background.members, self._ranges_by_feature, strict=True):
            key = tuple(self._bin(column, values[column]) for column in columns)
            ranges.append(range_of_bin.get(key, (0, 0)))
        return torch.tensor(ranges)

    def share_in_bins(self, row: Tensor, active: Tensor, kept: Sequence[int]) -> float:
        """The share of the data that lies in the row's bin in every kept feature. `kept` are indices in `active`."""
        data = self._background.data.numpy()
        inside = np.ones(len(data), bool)
        for index in kept:
            for column in self._background.members[active[index]]:
                inside &= self._bins(column, data[:, column]) == self._bin(column, float(row[column]))
        return float(np.average(inside, weights=self._background.data_weights))

    def pool_on(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The pool, one column after another, `[C * pool_size]`. It is uploaded once for all the rows explained."""
        return self._on_device.get((device, dtype), lambda: torch.from_numpy(self._pool).to(dtype).to(device).flatten())


def bin_edges(values: Array, n_bins: int) -> Array:
    """The distinct quantiles that cut values, of which at least two differ, into at most `n_bins` bins."""
    edges: Array = np.unique(np.quantile(values, np.arange(1, n_bins) / n_bins))
    greatest = values.max()
    if edges[0] >= greatest:
        # Most values are the greatest, so every quantile is too, and one bin would hold everything. Cut just below.
        edges = values[values < greatest].max(keepdims=True)
    return edges


def _rows_by_weight(n_rows: int, weights: Tensor | None) -> Array:
    """The indices of rows, each repeated in proportion to its weight."""
    if weights is None:
        return np.arange(n_rows).repeat(math.ceil(_LEAST_POOL_SIZE / n_rows))
    # Systematic resampling: read the cumulative weights at evenly spaced points.
    size = max(n_rows, _LEAST_WEIGHTED_POOL_SIZE)
    points = (np.arange(size) + 0.5) / size
    rows: Array = weights.cumsum(0).numpy().searchsorted(points).clip(max=n_rows - 1)
    return rows


def _smooth(values: Array, edges: Array) -> None:
    """In a continuous column, replace each bin's sorted values by the truncated normal that lime draws from."""
    first_finite, past_finite = values.searchsorted([np.finfo(float).min, np.inf])
    values = values[first_finite:past_finite]
    if (values == values.round()).all() or len(np.unique(values)) <= _MOST_DISCRETE_VALUES:
        return
    bins = np.split(values, values.searchsorted(edges, "right"))
    lows = [values[0], *edges]
    highs = [*edges, values[-1]]
    for in_bin, low, high in zip(bins, lows, highs, strict=True):
        if len(in_bin) and in_bin[0] < in_bin[-1]:
            in_bin[:] = _truncated_normal_quantiles(in_bin.mean(), in_bin.std(), low, high, len(in_bin))


def _truncated_normal_quantiles(mean: float, deviation: float, low: float, high: float, count: int) -> Array:
    """So many evenly spaced quantiles of a normal distribution that is cut off at `low` and `high`."""

    def normal_cdf(value: float) -> float:
        return (1 + math.erf((value - mean) / deviation / math.sqrt(2))) / 2

    first, last = normal_cdf(low), normal_cdf(high)
    probabilities = first + (last - first) * (np.arange(count) + 0.5) / count
    standard: Array = torch.special.ndtri(torch.from_numpy(probabilities)).numpy()
    return mean + deviation * standard
