"""LIME's view of a row: each feature lies in the row's own bin, or in another, at a value drawn from the data."""

import bisect
import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.game import Bins, Format, Rows
from gpuxai.maskers.table.background import Background
from gpuxai.maskers.table.columns import Column
from gpuxai.maskers.table.rows import RowMasker, keep
from gpuxai.plots.text import number, stated

_LEAST_POOL = 2048
_MOST_DISCRETE = 20  # a column with no more values than this is taken to allow no others


class Binning:
    """The data's values, sorted by bin for each feature, so that drawing from a bin is drawing a place in a range."""

    def __init__(self, background: Background, categorical: Collection[int], n_bins: int) -> None:
        self._background = background
        data, weights = background.data.numpy(), background.data_weights
        if weights is None:
            chosen = np.arange(len(data)).repeat(math.ceil(_LEAST_POOL / len(data)))
        else:
            size = max(len(data), 8 * _LEAST_POOL)
            chosen = weights.cumsum(0).numpy().searchsorted((np.arange(size) + 0.5) / size).clip(max=len(data) - 1)
        self.size, self.chosen = len(chosen), torch.from_numpy(chosen)  # each row as often as its weight says
        self._pool = np.empty((data.shape[1], self.size))
        self._near: dict[int, tuple[float, float]] = {}  # past these, no value in the data could stand for the row's
        self.edges: list[Any] = []  # by column; None where each value is a bin
        for place, column in enumerate(background.schema.columns):
            values = data[:, place] if weights is None else data[chosen, place]
            values = values[np.isfinite(values)]
            binned = column.levels is None and place not in categorical and len(np.unique(values)) > 2
            self.edges.append(bin_edges(values, n_bins) if binned else None)
            if binned:
                self._near[place] = values.min() - np.ptp(values) / 2, values.max() + np.ptp(values) / 2
        self._ranges: list[dict[tuple[Any, ...], tuple[int, int]]] = []  # by feature: each bin's start and count
        for columns in background.members:
            values = data[:, columns][chosen]
            codes = np.stack([self._codes(place, own) for place, own in zip(columns, values.T, strict=True)], 1)
            order = np.lexsort((values[:, 0], *codes.T))
            codes, self._pool[columns] = codes[order], values[order].T
            starts = np.flatnonzero(np.append(True, (codes[1:] != codes[:-1]).any(1))).tolist()
            ranges = zip(starts, np.diff([*starts, self.size]).tolist(), strict=True)
            self._ranges.append(dict(zip(map(tuple, codes[starts].tolist()), ranges, strict=True)))
            if len(columns) == 1 and self.edges[columns[0]] is not None:
                _smooth(self._pool[columns[0]], self.edges[columns[0]])
        self._placed: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_placed": {}}

    def _codes(self, column: int, values: Any) -> Any:
        """Each value's bin. Missing values have the last."""
        edges = self.edges[column]
        return np.where(np.isnan(values), np.finfo(float).max, values if edges is None else edges.searchsorted(values))

    def _is_far(self, column: int, value: float) -> bool:
        low, high = self._near.get(column, (-math.inf, math.inf))
        return value < low or value > high

    def _code(self, column: int, value: float) -> float:
        edges = self.edges[column]
        if math.isnan(value):
            return float(np.finfo(float).max)
        return -1 if self._is_far(column, value) else value if edges is None else bisect.bisect_left(edges, value)

    def ranges(self, row: Tensor) -> Tensor:
        """The start and count, in the pool, of each feature's bin, `[D, 2]`."""
        values, features = row.tolist(), zip(self._ranges, self._background.members, strict=True)
        found = [known.get(tuple(self._code(c, values[c]) for c in columns), (0, 0)) for known, columns in features]
        return torch.tensor(found)

    def share(self, columns: Collection[int], row: Tensor) -> float:
        """Of the data, that which lies in the row's bin in all these columns."""
        data, weights = self._background.data.numpy(), self._background.data_weights
        inside = np.ones(len(data), bool)
        for column in columns:
            inside &= self._codes(column, data[:, column]) == self._code(column, float(row[column]))
        return float(np.average(inside, weights=weights))

    def condition(self, place: int, column: Column, value: float) -> str:
        """What it means for a column to lie in this value's bin."""
        edges = self.edges[place]
        if edges is None or math.isnan(value) or self._is_far(place, value):
            return stated(str(column.name), column.show(value))
        above = bisect.bisect_left(edges, value)
        low, high = edges[max(above - 1, 0)], edges[min(above, len(edges) - 1)]
        if column.dtype.kind in "iu":
            low, high = math.floor(low), math.floor(high)
        # Enough digits that the condition, as printed, is true of the value.
        digits = next(
            (n for n in range(4, 17) if all((value > e) == (value > float(number(e, n))) for e in (low, high))), 17
        )
        if above == len(edges):
            return f"{column.name} > {number(low, digits)}"
        return f"{number(low, digits)} < " * (above > 0) + f"{column.name} <= {number(high, digits)}"

    def placed(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        if (device, dtype) not in self._placed:
            self._placed[device, dtype] = torch.from_numpy(self._pool).to(dtype).to(device).flatten()
        return self._placed[device, dtype]


def bin_edges(values: Any, n_bins: int) -> Any:
    edges = np.unique(np.quantile(values, np.arange(1, n_bins) / n_bins))
    # Where most values are the greatest, every quantile is too, and one bin would hold them all.
    return edges if edges[0] < values.max() else values[values < values.max()].max(keepdims=True)


def _smooth(values: Any, edges: Any) -> None:
    """Replace a continuous column's sorted values by each bin's truncated normal, which lime draws from."""
    values = values[slice(*values.searchsorted([np.finfo(float).min, np.inf]))]
    if (values == values.round()).all() or len(np.unique(values)) <= _MOST_DISCRETE:
        return
    limits = [values[0], *edges, values[-1]]
    for part, low, high in zip(np.split(values, values.searchsorted(edges, "right")), limits, limits[1:], strict=False):
        if len(part) and part[0] < part[-1]:
            mean, spread = part.mean(), part.std()
            first, last = ((1 + math.erf((limit - mean) / spread / math.sqrt(2))) / 2 for limit in (low, high))
            shares = torch.from_numpy(first + (last - first) * (np.arange(len(part)) + 0.5) / len(part))
            part[:] = mean + spread * torch.special.ndtri(shares).numpy()


@dataclass(frozen=True)
class BinMasker(RowMasker):
    binning: Binning = field(kw_only=True)
    real_rows: bool = False  # the hidden features all come from one row of the data, whatever its bins

    @functools.cached_property
    def _ranges(self) -> Tensor:
        return self.binning.ranges(self.row)

    @functools.cached_property
    def law(self) -> Bins:
        return Bins(self._ranges[self.played, 1].double() / self.binning.size, len(self._ranges))

    @property
    def default_budget(self) -> int:
        return max(5000, 20 * self.n_features)

    def coverage(self, kept: Sequence[int]) -> float:
        members = self.background.members
        return self.binning.share([column for one in kept for column in members[self.played[one]]], self.row)

    def renderer(self, format: Format) -> Callable[[Rows], Tensor]:
        device, dtype, size, owners = format.device, self._dtype(format), self.binning.size, self.background.owners
        row, pool, spread = self.row.to(dtype).to(device), self.binning.placed(device, dtype), self._spread(device)
        start, count = self._ranges[owners].T.to(device, torch.int32)
        offsets = torch.arange(len(owners), dtype=torch.int32, device=device) * size
        multipliers = _multipliers(len(self._ranges))[owners].to(device)  # the columns of a group share a draw
        unseen = (count == 0) if bool((self._ranges[:, 1] == 0).any()) else None  # there the row itself is the bin
        others, fewer = (size - count).float(), (2 * count - size).float()
        real = self.background.placed(device, dtype, summarised=False) if self.real_rows else None
        chosen = self.binning.chosen.to(device) if self.real_rows else offsets

        def render(rows: Rows) -> Tensor:
            masks = spread(rows.masks)
            keys = rows.masks.new_ones(len(masks), dtype=torch.int32) if rows.backgrounds is None else rows.backgrounds
            # A random key times a fixed odd number is uniform in its high bits, whatever the batch it falls in.
            uniform = (keys.int()[:, None] * multipliers).bitwise_right_shift_(9).bitwise_and_(0x7FFFFF).float()
            kept = masks.view(torch.uint8).float()
            places = uniform.mul_(torch.addcmul(others, kept, fewer).mul_(2.0**-23)).int()
            places.add_(start + count).addcmul_(kept.int(), count, value=-1)  # the other bins follow, and wrap round
            places.sub_((size - 1 - places).bitwise_right_shift_(31).bitwise_and_(size)).add_(offsets)
            drawn = pool.index_select(0, places.flatten()).view(len(masks), -1)
            if rows.backgrounds is None:  # a probe, whose first row must be the input itself
                return keep(drawn, row, masks)
            drawn = drawn if unseen is None else keep(drawn, row, masks & unseen)
            if real is None:
                return drawn
            return keep(real.index_select(0, chosen[(keys >> 32) % size]), drawn, masks)

        return render


@functools.lru_cache(maxsize=8)
def _multipliers(count: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(1 << 24, 1 << 31, count, np.int32) | 1)
