"""The collections that a run may be given in memory, as entries that each have a name."""

import os
from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from gpuxai.io.arrays import column_names, column_of, is_frame, is_sparse, records


class Entries(NamedTuple):
    """`values` is read by index, and may be a Dataset that loads each one only then."""

    names: list[str]
    values: Any


def by_position(values: Any) -> Entries:
    return Entries([str(index) for index in range(len(values))], values)


def column_entries(given: Any, column: Any, unit: str) -> Entries:
    """Texts or images: a collection of them, or one column of a table."""
    if is_frame(given):
        return by_position(column_of(given, _chosen(column_names(given), column, unit)))
    if isinstance(given, Mapping):
        if column in given or (given and all(map(_is_column, given.values()))):
            return by_position(_listed(given[_chosen(list(given), column, unit)], unit))
        for key, value in given.items():
            if isinstance(value, tuple) and len(value) == 2 and type(value[0]) is type(value[1]):
                raise ValueError(
                    f"The tuple under {key!r} may be a column of two {unit}s, or one and its label. Name a column "
                    "with column=, or leave out the labels."
                )
    entries = _entries(given, unit)
    if column is None:
        return entries
    return Entries(entries.names, _Column(entries.values, column, unit))


def row_entries(given: Any, names: Sequence[Any] | None) -> Entries:
    """Rows, for a background whose columns have these names, or have none."""
    if is_frame(given):
        return by_position(list(records(given)))
    if is_sparse(given) and given.ndim == 2:
        return by_position(list(given.tocsr()))
    if isinstance(given, Mapping):
        if names is not None and any(name in given for name in names):
            return by_position(_rows_of_columns(given, names))
        if names is None and not all(isinstance(value, Mapping) for value in given.values()):
            raise ValueError(
                "The background's columns have no names, so it is not clear whether this mapping holds rows or "
                "columns. Give a list of rows, or name the columns with feature_names=."
            )
    entries = _entries(given, "row")
    if len(entries.values) and not _is_collection(entries.values[0]):
        raise ValueError("This is one row. Use explain, or give a table of rows.")
    return entries


def _entries(given: Any, unit: str) -> Entries:
    """A mapping's values are named by their keys, and any others by their places."""
    if not isinstance(given, Mapping):
        return by_position(_indexable(given, unit))
    names = [str(key) for key in given]
    if len(set(names)) < len(names):
        raise ValueError(f"Two keys are written alike, such as 1 and '1'. Give each {unit} a name of its own.")
    return Entries(names, list(given.values()))


def _indexable(given: Any, unit: str) -> Any:
    if isinstance(given, DataLoader):
        raise TypeError("A run makes its own batches, and needs a fixed order. Give the DataLoader's dataset.")
    if isinstance(given, Set):
        raise TypeError("A set has no fixed order, so a run of one could not resume. Give sorted(inputs), or a list.")
    if hasattr(given, "to_pylist"):  # Arrow's cells are objects of its own
        return given.to_pylist()
    if hasattr(given, "to_list"):  # a Series would be read by its labels, and not by position
        return given.to_list()
    if not _is_collection(given):
        raise TypeError(f"A run takes a path, or a collection of {unit}s; not a {type(given).__name__}.")
    is_indexed = isinstance(given, Sized) and hasattr(given, "__getitem__") and not isinstance(given, IterableDataset)
    return given if is_indexed else list(given)


def _listed(column: Any, unit: str) -> list[Any]:
    """A column's values. In a mapping, as from `DataFrame.to_dict`, they stand under the rows' labels."""
    if isinstance(column, Mapping):
        return list(column.values())
    if not _is_collection(column):
        raise ValueError(f"This is one {unit}. Use explain, or give a list of values under each column's name.")
    return list(_indexable(column, unit))


def _rows_of_columns(columns: Mapping[Any, Any], names: Sequence[Any]) -> list[dict[Any, Any]]:
    missing = [name for name in names if name not in columns]
    if missing:
        raise ValueError(f"The table lacks the columns {missing[:5]}. Give all those of the background.")
    values = [_listed(columns[name], "row") for name in names]
    row_labels = {tuple(columns[name]) for name in names if isinstance(columns[name], Mapping)}
    if len(set(map(len, values))) > 1 or len(row_labels) > 1:
        raise ValueError("The columns do not have the same rows. Give each a value for every row, in one order.")
    return [dict(zip(names, row, strict=True)) for row in zip(*values, strict=True)]


def _chosen(names: list[Any], column: Any, unit: str) -> Any:
    """A column needs no name if it is the only one."""
    if column is None and len(names) == 1:
        return names[0]
    if column not in names:
        raise ValueError(f"Name the column that holds the {unit}s with column=: one of {names[:30]}.")
    return column


def _is_column(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return isinstance(value, list) or len(value) != 2  # a pair may be an input and its label
    return getattr(value, "ndim", 0) == 1 or hasattr(value, "to_list") or hasattr(value, "to_pylist")


def _is_collection(value: Any) -> bool:
    if isinstance(value, str | bytes | os.PathLike) or getattr(value, "ndim", 1) == 0:
        return False
    return isinstance(value, Iterable) or (isinstance(value, Sized) and hasattr(value, "__getitem__"))


class _Column:
    """One key of each of a collection's mappings, such as those of a Hugging Face dataset."""

    def __init__(self, rows: Any, column: Any, unit: str) -> None:
        if len(rows):
            first = rows[0]
            if not isinstance(first, Mapping):
                raise ValueError(f"column chooses among a table's columns, and these {unit}s have none. Leave it out.")
            _chosen(list(first), column, unit)
        self._rows = rows
        self._column = column

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._rows[index][self._column]
