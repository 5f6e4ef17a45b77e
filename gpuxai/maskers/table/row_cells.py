"""A user's row, of any kind, as a list of values in the order of the background's columns."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from narwhals import dependencies

from gpuxai.io.arrays import PandasRow, as_array, check_distinct, collected, is_frame, is_sparse, records


def row_cells(row: Any, names: Sequence[Any], named: bool) -> tuple[Sequence[Any], bool]:
    """The row's values, and whether it came from pandas. If `named`, a row that has names is aligned by them."""
    if is_frame(row):
        row = collected(row)
        if len(row) != 1:
            raise ValueError(f"explain takes one row, and this table has {len(row):,}. Use explain_many.")
        row = next(records(row))
    from_pandas = isinstance(row, PandasRow) or dependencies.is_pandas_series(row)
    by_name = _by_name(row, names) if named else None
    if by_name is None:
        return _cells_by_position(row, len(names)), from_pandas
    return _cells_by_name(by_name, names), from_pandas


def _by_name(row: Any, names: Sequence[Any]) -> Mapping[Any, Any] | None:
    """A row's values by its own names, or None if it has none."""
    if isinstance(row, Mapping):
        return row
    if dependencies.is_pandas_series(row):
        check_distinct([name for name in row.index.tolist() if name in names] if row.index.has_duplicates else [])
        return dict(row.items())
    if hasattr(row, "keys"):  # such as a row from a database
        return {name: row[name] for name in row.keys()}  # noqa: SIM118
    if isinstance(row, tuple) and hasattr(row, "_fields"):
        return _named_tuple_by_name(row._fields, row, names)
    if isinstance(row, np.void) and row.dtype.names is not None:
        return {name: row[name] for name in row.dtype.names}
    if dataclasses.is_dataclass(row):
        return {field.name: getattr(row, field.name) for field in dataclasses.fields(row)}
    return None


def _named_tuple_by_name(fields: Sequence[str], values: Sequence[Any], names: Sequence[Any]) -> dict[Any, Any]:
    """`itertuples` numbers a field whose name is no identifier. That is known only if all others are in their place."""
    in_place = len(fields) == len(names) and all(
        field in (name, f"_{index}") for index, (field, name) in enumerate(zip(fields, names, strict=True))
    )
    return dict(zip(names if in_place else fields, values, strict=True))


def _cells_by_name(row: Mapping[Any, Any], names: Sequence[Any]) -> list[Any]:
    """Columns that the background lacks are passed over."""
    if all(name in row for name in names):
        return [row[name] for name in names]
    # pandas may name a column 0, where polars, Arrow and files have only "0".
    by_text = {str(name): value for name, value in row.items()}
    missing = [name for name in names if str(name) not in by_text]
    if missing and list(row.keys()) == list(range(len(names))) and all(isinstance(name, str) for name in names):
        return [row[place] for place in range(len(names))]  # pandas' default index names nothing
    if missing:
        raise ValueError(f"The row lacks the columns {missing[:5]}. Give all those of the background or the model.")
    return [by_text[str(name)] for name in names]


def _cells_by_position(row: Any, n_columns: int) -> Sequence[Any]:
    if isinstance(row, Mapping):
        row = list(row.values())
    elif isinstance(row, np.void) or dataclasses.is_dataclass(row):
        row = list((_by_name(row, ()) or {}).values())
    elif dependencies.is_polars_series(row):
        row = row.to_list()
    elif is_sparse(row) and row.shape in ((n_columns,), (1, n_columns)):
        row = row.toarray()

    # In an array of one dtype, a float beside an integer would round it.
    cells = np.array(row, object) if _is_list_of_scalars(row) else as_array(row)
    check_one_row(cells.shape, n_columns)
    if cells.dtype.kind in "mM":  # tolist() would turn dates in nanoseconds into integers
        return list(cells.ravel())
    values: list[Any] = cells.ravel().tolist()
    return values


def _is_list_of_scalars(row: Any) -> bool:
    return isinstance(row, list | tuple) and all(isinstance(cell, int | float | np.generic) for cell in row)


def check_one_row(shape: Sequence[int], n_columns: int) -> None:
    if tuple(shape) not in ((n_columns,), (1, n_columns)):
        is_several = len(shape) > 1 and shape[0] > 1
        remedy = "Use explain_many for several." if is_several else "Give the background's columns, in order."
        raise ValueError(f"A row has {n_columns} values, and this has shape {list(shape)}. {remedy}")
