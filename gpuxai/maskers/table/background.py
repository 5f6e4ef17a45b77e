"""The rows that stand in for hidden columns, and the features that the columns form."""

import functools
import hashlib
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.io.arrays import as_array, is_frame
from gpuxai.maskers.table.columns import Schema

Groups = Mapping[str, Sequence[Any]] | Sequence[Sequence[Any]]


class Background:
    """`rows` `[B, C]` float64 with `weights` `[B]` or None; `data` and `data_weights` are those before any summary."""

    def __init__(self, schema: Schema, rows: Tensor, weights: Any, size: int | None, groups: Groups | None) -> None:
        self.schema = schema
        if weights is not None:
            weights = torch.tensor(as_array(weights).astype(float))
            if weights.shape != rows.shape[:1] or not (weights.isfinite().all() and weights.min() >= 0 < weights.sum()):
                raise ValueError(f"weights must be {len(rows):,} numbers, one per row, none negative and not all zero.")
            rows, weights = rows[weights > 0], weights[weights > 0] / weights.sum()
        self.data, self.data_weights = rows, weights
        self.weights: Tensor | None
        self.rows, self.weights = (rows, weights) if size is None or size >= len(rows) else self._summary(size)
        self.names, self.members = self._features(groups or {})
        self.owners = torch.empty(len(schema.columns), dtype=torch.long)  # each column's feature
        for feature, columns in enumerate(self.members):
            self.owners[columns] = feature
        self._placed: dict[tuple[torch.device, torch.dtype, bool], Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_placed": {}}

    def like(self, table: Any) -> "Background":
        """Other rows, with these columns and features."""
        schema, names = self.schema, [column.name for column in self.schema.columns]
        if is_frame(table) and schema.named:
            schema.cells(table.iloc[:1])  # names any missing column
            table = table[names]
        if schema.container == "frame" and not is_frame(table):
            table = sys.modules["pandas"].DataFrame(as_array(table), columns=names).infer_objects()
        elif schema.container != "frame":
            table = as_array(table)
        own, rows = Schema.of(table, None if is_frame(table) else names, schema.container == "tensor")
        other = Background(own, rows, None, None, None)
        other.names, other.members, other.owners = self.names, self.members, self.owners
        return other

    def find(self, columns: Iterable[Any], option: str) -> list[int]:
        """The places of columns that are given by name or by place."""
        places: dict[Any, Any] = {column.name: place for place, column in enumerate(self.schema.columns)}
        found = []
        for one in [columns] if isinstance(columns, str) else columns:
            if one not in places and not (isinstance(one, Integral) and 0 <= int(one) < len(places)):
                raise ValueError(f"{option} names {one!r}, which is no column. Choose from {list(places)[:30]}.")
            found.append(places.get(one, one))
        return found

    def _features(self, groups: Groups) -> tuple[tuple[str, ...], list[list[int]]]:
        """Each group stands where its first column does. A column in no group is a feature of its own."""
        columns = self.schema.columns
        named = groups.items() if isinstance(groups, Mapping) else ((None, group) for group in groups)
        features = {place: (str(column.name), [place]) for place, column in enumerate(columns)}
        grouped = {}
        for name, group in named:
            places = sorted(self.find(group, "groups"))
            if not places or None in [features.pop(place, None) for place in places]:
                raise ValueError(f"The group {name or list(group)!r} is empty, or shares a column with another.")
            grouped[places[0]] = " + ".join(str(columns[p].name) for p in places) if name is None else str(name), places
        ordered = [feature for _, feature in sorted((features | grouped).items())]
        return tuple(name for name, _ in ordered), [places for _, places in ordered]

    def _summary(self, size: int) -> tuple[Tensor, Tensor]:
        """The real row nearest to each centre that k-means finds, weighted by its cluster."""
        from scipy.cluster.vq import kmeans2, vq

        points = self.points(self.data).numpy()
        start = points[np.random.default_rng(0).choice(len(points), size, replace=False)]
        with warnings.catch_warnings(action="ignore"):  # an empty cluster merely gets no weight
            centres, clusters = kmeans2(points, start, minit="matrix")
        nearest = torch.from_numpy(vq(centres, points)[0][clusters]).long()
        weights = nearest.bincount(self.data_weights).double()
        chosen = weights.nonzero()[:, 0]
        return self.data[chosen], weights[chosen] / weights.sum()

    @functools.cached_property
    def _scale(self) -> tuple[Tensor, Tensor]:
        finite = self.data.nan_to_num(torch.nan, torch.nan, torch.nan)
        mean = finite.nanmean(0).nan_to_num()
        spread = (finite - mean).square().nanmean(0).sqrt()
        return mean, torch.where(spread > 0, spread, 1.0)

    def points(self, rows: Tensor) -> Tensor:
        """Rows where distances and means make sense: numbers standardised, and the first levels of others one-hot."""
        coded = [place for place, column in enumerate(self.schema.columns) if column.levels is not None]
        standard = ((rows - self._scale[0]) / self._scale[1]).nan_to_num(0, 0, 0)
        standard[:, coded] = 0
        levels = [rows[:, p, None] == torch.arange(min(len(self.schema.columns[p].places), 20)) for p in coded]
        return torch.cat([standard, *levels], 1)

    @functools.cached_property
    def centre(self) -> Tensor:
        """The weighted mean of `points` of the rows."""
        weights = self.rows.new_full((len(self.rows),), 1 / len(self.rows)) if self.weights is None else self.weights
        blocks = zip(weights.split(1024), self.rows.split(1024), strict=True)
        return torch.stack([share @ self.points(rows) for share, rows in blocks]).sum(0)

    @functools.cached_property
    def _constant(self) -> Tensor:
        return torch.stack([same(block, self.data[0]).all(0) for block in self.data.split(1024)]).all(0)

    def varying(self, row: Tensor) -> Tensor:
        """The features whose hiding changes this row at all; at least one."""
        varies = self.owners[~(self._constant & same(row, self.data[0]))].unique()
        return varies if len(varies) else torch.zeros(1, dtype=torch.long)

    def placed(self, device: torch.device, dtype: torch.dtype, summarised: bool = True) -> Tensor:
        rows = self.rows if summarised else self.data
        if (key := (device, dtype, rows is self.data)) not in self._placed:
            self._placed[key] = rows.to(dtype).to(device)
        return self._placed[key]

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(self.data.numpy().data)
        weights = self.weights if self.weights is None else self.weights.tolist()
        digest.update(repr([weights, self.members, [(c.name, list(c.places)) for c in self.schema.columns]]).encode())
        return digest.hexdigest()[:16]


def same(one: Tensor, other: Tensor) -> Tensor:
    return (one == other) | (one.isnan() & other.isnan())
