"""The rows that stand in for hidden columns, and the features that the columns form."""

import copy
import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from gpuxai.core.device_cache import DeviceCache
from gpuxai.core.features import Backgrounds
from gpuxai.io.arrays import as_array
from gpuxai.maskers.table.clustering import representatives
from gpuxai.maskers.table.columns import Schema
from gpuxai.maskers.table.kinds import EXACT_INTEGERS
from gpuxai.maskers.table.libraries import is_null

Groups = Mapping[str, Sequence[Any]] | Sequence[Sequence[Any]]

_MOST_ONE_HOT_LEVELS = 20  # in `points`, so that a column of ids does not add a dimension for each row
_EXACT_IN_FLOAT32 = 1 << 24  # it holds every integer up to this
_ROWS_PER_BLOCK = 1024  # a pass over all rows takes so many at a time, which bounds the memory of its temporaries


class Background:
    """An encoded table of C columns, which form D features.

    Args:
        rows: `[N, C]` float64, as `schema` encodes them.
        weights: one for each row, or None if they are equal.
        size: summarise the table as at most this many of its rows, or None to keep them all.
        groups: columns that form one feature.

    Attributes:
        data, data_weights: the whole table, less any rows of weight zero.
        rows, weights: those that stand in for hidden columns: the summary if there is one, and else the whole table.
            Both kinds of weights sum to 1, or are None.
        names: each feature's name.
        members: each feature's columns, by index.
        owners: each column's feature, `[C]`.
    """

    def __init__(self, schema: Schema, rows: Tensor, weights: Any, size: int | None, groups: Groups | None) -> None:
        self.schema = schema
        self._given_schema = schema
        self.data = rows
        self.data_weights: Tensor | None = None
        if weights is not None:
            weights = checked_weights(weights, len(rows))
            self.data = rows[weights > 0]
            self.data_weights = weights[weights > 0] / weights.sum()

        self.rows = self.data
        self.weights = self.data_weights
        if size is not None and size < len(self.data):
            chosen, self.weights = representatives(self.points(self.data), self.data_weights, size)
            self.rows = self.data[chosen]

        self.names, self.members = self._features(groups or {})
        self.owners = torch.empty(len(schema.columns), dtype=torch.long)
        for feature, columns in enumerate(self.members):
            self.owners[columns] = feature
        self._on_device: DeviceCache[Tensor] = DeviceCache()

    def like(self, table: Any) -> "Background":
        """Another of the user's tables, of any library, with this one's features and types."""
        schema, rows = self.schema.encode_table(table)
        other = Background(schema, rows, None, None, None)
        other.names = self.names
        other.members = self.members
        other.owners = self.owners
        return other

    def with_schema(self, schema: Schema) -> "Background":
        """The same rows, which are not copied, under a schema that encodes them alike."""
        other = copy.copy(self)
        other.schema = schema
        if schema.names != self.schema.names:
            names = zip(self.names, self.members, strict=True)
            other.names = tuple(self._renamed(name, columns, schema) for name, columns in names)
        return other

    def _renamed(self, name: str, columns: list[int], schema: Schema) -> str:
        """A feature's name under another schema, unless it is the user's own name for a group."""
        if name != _joined_names(self.schema, columns):
            return name
        return _joined_names(schema, columns)

    @property
    def model_owners(self) -> Tensor:
        """The feature of each column that the model is given, in its order."""
        return self.owners[self.schema.model_indices]

    def column_indices(self, columns: Iterable[Any], option: str) -> list[int]:
        """The indices of columns that the user's `option` gives by name or by index."""
        if isinstance(columns, str):
            columns = [columns]
        index_of: dict[Any, Any] = {column.name: index for index, column in enumerate(self.schema.columns)}
        indices = []
        for column in columns:
            is_index = isinstance(column, Integral) and 0 <= int(column) < len(index_of)
            if column not in index_of and not is_index:
                raise ValueError(f"{option} names {column!r}, which is no column. Choose from {list(index_of)[:30]}.")
            indices.append(index_of.get(column, column))
        return indices

    def _features(self, groups: Groups) -> tuple[tuple[str, ...], list[list[int]]]:
        """The features' names and columns. A column in no group is a feature, and a group stands at its first."""
        named_groups = groups.items() if isinstance(groups, Mapping) else [(None, group) for group in groups]

        features = []  # each feature's columns and name
        ungrouped = set(range(len(self.schema.columns)))
        for name, group in named_groups:
            columns = sorted(self.column_indices(group, "groups"))
            if not columns or len(ungrouped.intersection(columns)) < len(columns):
                raise ValueError(f"The group {name or list(group)!r} is empty, or shares a column with another.")
            ungrouped.difference_update(columns)
            if name is None:
                name = _joined_names(self.schema, columns)
            features.append((columns, str(name)))
        features += [([column], str(self.schema.names[column])) for column in ungrouped]
        features.sort()
        return tuple(name for _, name in features), [columns for columns, _ in features]

    def varying(self, row: Tensor) -> Tensor:
        """The indices of the features whose hiding can change this row. A mask needs one, so there always is one."""
        unchanged = self._is_constant & _are_alike(row, self.data[0])
        if self.schema.model_columns is not None:
            unchanged |= self._is_unread()
        features: Tensor = self.owners[~unchanged].unique()
        if len(features) == 0:
            return torch.zeros(1, dtype=torch.long)
        return features

    def _is_unread(self) -> Tensor:
        """Whether each column is one that the model is not given, `[C]`."""
        is_unread = torch.ones(len(self.owners), dtype=torch.bool)
        is_unread[self.schema.model_indices] = False
        return is_unread

    @functools.cached_property
    def _is_constant(self) -> Tensor:
        """Whether each column has a single value in all the data, `[C]`."""
        blocks = self.data.split(_ROWS_PER_BLOCK)
        return torch.stack([_are_alike(block, self.data[0]).all(0) for block in blocks]).all(0)

    @functools.cached_property
    def has_ids(self) -> bool:
        return any(map(has_ids, self.data.split(_ROWS_PER_BLOCK)))

    def points(self, rows: Tensor) -> Tensor:
        """Rows `[N, C]` as points `[N, P]`, among which distances and means make sense.

        Numbers are standardised, with the mean in place of any that is not finite. Other columns are one-hot.
        """
        mean, deviation = self._mean_and_deviation
        standardised = ((rows - mean) / deviation).nan_to_num(0, 0, 0)
        one_hot = []
        for index, column in enumerate(self.schema.columns):
            if column.levels is not None:
                standardised[:, index] = 0
                n_levels = min(len(column.codes), _MOST_ONE_HOT_LEVELS)
                one_hot.append(rows[:, index, None] == torch.arange(n_levels))
        return torch.cat([standardised, *one_hot], 1)

    @functools.cached_property
    def _mean_and_deviation(self) -> tuple[Tensor, Tensor]:
        """Of each column's finite values. A constant column is given a standard deviation of 1."""
        finite = self.data.nan_to_num(torch.nan, torch.nan, torch.nan)
        mean = finite.nanmean(0).nan_to_num()
        deviation = (finite - mean).square().nanmean(0).sqrt()
        return mean, torch.where(deviation > 0, deviation, 1.0)

    @functools.cached_property
    def as_backgrounds(self) -> Backgrounds:
        """What methods may know of `rows`. It is one object for all inputs, so that they can keep what they learn."""
        return Backgrounds(len(self.rows), self.weights, self.covariates, self._contrasting_rows())

    def _contrasting_rows(self) -> tuple[int, int]:
        """The row that differs from the first in most columns, and the one with most missing values."""
        n_differing = (self.rows != self.rows[0]).sum(1)
        n_missing = self.rows.isnan().sum(1)
        for index, column in enumerate(self.schema.columns):
            if column.levels is not None and column.has_missing:
                n_missing += self.rows[:, index] == column.codes[None]
        most_missing = int((n_missing * (self.rows.shape[1] + 1) + n_differing).argmax())
        n_differing[most_missing] = 0
        return int(n_differing.argmax()), most_missing

    def covariates(self, indices: Tensor) -> Tensor:
        """The `points` of these K of the `rows`, less the weighted mean of all of them: `[K, P]`."""
        return self.points(self.rows[indices]) - self._mean_point

    @functools.cached_property
    def _mean_point(self) -> Tensor:
        weights = self.weights
        if weights is None:
            weights = self.rows.new_full((len(self.rows),), 1 / len(self.rows))
        blocks = zip(weights.split(_ROWS_PER_BLOCK), self.rows.split(_ROWS_PER_BLOCK), strict=True)
        return torch.stack([shares @ self.points(rows) for shares, rows in blocks]).sum(0)

    def rows_on(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """`rows`, uploaded once for all the inputs that are explained."""
        if self.rows is self.data:
            return self.data_on(device, dtype)
        return self._on_device.get(("rows", device, dtype), lambda: self.rows.to(dtype).to(device))

    def data_on(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """`data`, uploaded once for all the inputs that are explained."""
        return self._on_device.get(("data", device, dtype), lambda: self.data.to(dtype).to(device))

    @functools.cached_property
    def digest(self) -> str:
        """A fingerprint of the data, weights, groups and columns. A saved run resumes only if it is unchanged."""
        weights = None if self.weights is None else self.weights.tolist()
        columns = [(column.name, list(column.codes)) for column in self._given_schema.columns]
        digest = hashlib.sha256(self.data.numpy().data)
        digest.update(repr([weights, self.members, columns]).encode())
        return digest.hexdigest()[:16]


def has_ids(numbers: Tensor) -> bool:
    """Whether any of these is a whole number that float32 would round."""
    array = numbers.numpy()
    large = array[(abs(array) > _EXACT_IN_FLOAT32) & (abs(array) < EXACT_INTEGERS)]
    return bool(((large % 1 == 0) & (large.astype("float32") != large)).any())


def checked_weights(weights: Any, n_rows: int) -> Tensor:
    checked = torch.tensor(as_array(weights).astype(float))
    is_valid = checked.shape == (n_rows,) and checked.isfinite().all() and checked.min() >= 0 and checked.sum() > 0
    if not is_valid:
        raise ValueError(f"weights must be {n_rows:,} numbers, one per row, none negative and not all zero.")
    return checked


def _joined_names(schema: Schema, columns: Sequence[int]) -> str:
    return " + ".join(str(schema.names[column]) for column in columns)


def _are_alike(first: Tensor, second: Tensor) -> Tensor:
    """Where two encodings are equal, or are missing in the same way."""
    one, other = first.numpy(), second.numpy()
    return torch.from_numpy((one == other) | ((one != one) & (other != other) & (is_null(one) == is_null(other))))
