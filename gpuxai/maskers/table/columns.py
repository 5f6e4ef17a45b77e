"""A table's columns as one matrix of numbers, and back again with their own names and types.

Masking works on the matrix, so it is the same few tensor operations for every kind of table. pandas is optional: it
is taken from `sys.modules`, and only for values that came from it.
"""

import datetime
import functools
import math
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from gpuxai.io.arrays import as_array, is_frame, plain, records

Container = Literal["frame", "array", "tensor"]
Cell = float | int | bool | str | None  # a value that JSON can hold; None is missing
Kind = Literal["boolean", "integer", "float", "text", "date", "time", "duration", "other"]

# The narrowest kind comes first, since a bool is also an integer, and an integer a real number.
_TYPES_OF_KIND: dict[Kind, Any] = {
    "boolean": bool,
    "duration": (datetime.timedelta, np.timedelta64),
    "integer": Integral,
    "float": (Real, Decimal),
    "text": str,
    "date": (datetime.date, np.datetime64),
    "time": datetime.time,
}
_KIND_OF_NUMPY_KIND: dict[str, Kind] = {"b": "boolean", "i": "integer", "u": "integer"}

_EXACT_INTEGERS = 1 << 53  # float64 holds every integer below this


@dataclass(frozen=True, eq=False)
class Column:
    """One column's encoding. Numbers stand for themselves, and any other value has a code: its index in `levels`."""

    name: Hashable
    dtype: Any  # NumPy's, or one of pandas' own
    levels: Any = None  # the distinct values, as an array of `dtype`; None in a column of numbers
    codes: Mapping[Any, int] = field(default_factory=dict)  # of each level, as a plain Python value
    holds_int_objects: bool = False  # its dtype is object, and the objects are integers

    @staticmethod
    def of(name: Hashable, values: Any) -> tuple["Column", Any]:
        """The column for a NumPy or pandas array, and the array's encoding as float64."""
        if str(values.dtype).startswith("Sparse"):
            values = np.asarray(values)
        dtype = values.dtype
        is_numpy = isinstance(dtype, np.dtype)

        if is_numpy and dtype.kind == "O":  # objects may be numbers all the same
            cells = [plain(value) for value in values]
            if all(map(_is_number_or_missing, cells)):
                has_floats = any(type(cell) is float for cell in cells)
                return Column(name, dtype, holds_int_objects=not has_floats), np.array(cells, float)
        if dtype.kind in "fiub":
            numbers = values.astype(float) if is_numpy else values.to_numpy(float, na_value=np.nan)
            # Greater integers, such as ids, would be rounded, so they get codes.
            if dtype.kind == "f" or not (np.abs(numbers) >= _EXACT_INTEGERS).any():
                return Column(name, dtype), numbers
        return Column._with_levels(name, values)

    @staticmethod
    def _with_levels(name: Hashable, values: Any) -> tuple["Column", Any]:
        """Give codes to the distinct values, in the order in which they first appear."""
        codes: dict[Any, int] = {}
        try:
            encoded = np.array([codes.setdefault(plain(value), len(codes)) for value in values])
        except (TypeError, ValueError):
            raise TypeError(f"Column {name!r} holds lists or arrays. Give each value a column of its own.") from None
        _, first_rows = np.unique(encoded, return_index=True)
        return Column(name, values.dtype, values.take(first_rows), codes), encoded.astype(float)

    @functools.cached_property
    def kind(self) -> Kind:
        """What the values are, whichever library holds them. A categorical column has the kind of its categories."""
        if self.levels is None:
            return "integer" if self.holds_int_objects else _KIND_OF_NUMPY_KIND.get(self.dtype.kind, "float")
        values = self.known_values
        for kind, types in _TYPES_OF_KIND.items():
            if values and all(isinstance(value, types) for value in values):
                return kind
        return "other"

    @property
    def known_values(self) -> list[Any]:
        """The distinct values of a column of text, categories or dates, less any missing one. Numbers list none."""
        return [value for value in self.codes if value is not None]

    @property
    def holds_text(self) -> bool:
        return bool(self.codes) and all(isinstance(level, str | None) for level in self.codes)

    def encode(self, value: Any) -> tuple["Column", float]:
        """This column, widened if it cannot hold the value, and the value's encoding."""
        cell = plain(value)
        if self.levels is not None:
            return self._encode_level(value, cell)
        if not (cell is None or isinstance(cell, Real)):
            raise TypeError(f"Column {self.name!r} holds numbers, but this row has {cell!r}. Give a number, or NaN.")
        number = np.nan if cell is None else float(cell)
        if self.dtype.kind in "iub" and not _fits_integer_dtype(number, self.dtype):
            return replace(self, dtype=np.dtype(float)), number
        return self, number

    def _encode_level(self, value: Any, cell: Any) -> tuple["Column", float]:
        """`cell` is `value` as a plain Python object. A value that is new becomes a further level."""
        if cell in self.codes:
            return self, self.codes[cell]
        if isinstance(cell, Real) and self.holds_text:
            raise TypeError(f"Column {self.name!r} holds text, but this row has the number {cell}. Give it as text.")

        if isinstance(self.levels, np.ndarray):
            # Unless they are objects, NumPy chooses a dtype that holds both, such as that of a longer string.
            dtype = object if self.dtype.kind == "O" else None
            levels = np.append(self.levels, np.array([value], dtype))
        else:
            dtype = self.dtype
            if cell is not None and hasattr(dtype, "categories") and cell not in self.dtype.categories:
                dtype = self.levels.add_categories([cell]).dtype
            levels = sys.modules["pandas"].array([*self.levels, value], dtype=dtype)
        code = len(self.codes)
        return Column(self.name, levels.dtype, levels, {**self.codes, cell: code}), code

    def decode(self, numbers: Any) -> Any:
        """From a float64 array of encodings to an array of this column's own dtype."""
        if self.levels is not None:
            return self.levels.take(numbers.astype(np.intp))
        if self.holds_int_objects:
            integers = np.nan_to_num(numbers).astype(np.int64)
            return np.where(numbers % 1 == 0, integers, numbers.astype(object))
        if isinstance(self.dtype, np.dtype):
            return numbers.astype(self.dtype)
        return sys.modules["pandas"].array(numbers, dtype="Float64").astype(self.dtype)

    def show(self, number: float) -> Cell:
        """From one encoding to its value, as JSON can hold it."""
        if self.levels is not None:
            level = plain(self.levels[int(number)])
            return level if isinstance(level, bool | int | float | None) else str(level)
        if math.isnan(number):
            return None
        if self.dtype.kind == "b":
            return bool(number)
        if self.dtype.kind in "iu":
            return int(number)
        return float(number)


def _is_number_or_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, Real) and not isinstance(cell, bool))


def _fits_integer_dtype(number: float, dtype: Any) -> bool:
    """Whether a dtype of integers or booleans holds this number. Only pandas' nullable ones hold NaN."""
    is_nullable = hasattr(dtype, "numpy_dtype")
    if math.isnan(number):
        return is_nullable
    if dtype.kind == "b":
        return number in (0, 1)
    limits = np.iinfo(dtype.numpy_dtype if is_nullable else dtype)
    return number.is_integer() and limits.min <= number <= limits.max


@dataclass(frozen=True, eq=False)
class Schema:
    """A table's C columns, and the container in which the model takes them."""

    columns: tuple[Column, ...]
    container: Container
    named: bool  # the user gave the columns' names, so a row that has names is aligned by them

    @staticmethod
    def of(table: Any, names: Sequence[Any] | None) -> tuple["Schema", Tensor]:
        """A table's schema, and its encoding `[N, C]`, which is a copy in float64."""
        container: Container = "frame"
        if not is_frame(table):
            container = "tensor" if isinstance(table, Tensor) else "array"
            table = as_array(table)
        if table.ndim != 2 or not table.size:
            raise ValueError(
                f"The background must be a table with at least one row and column, not of shape {list(table.shape)}. "
                "Give typical rows, such as those of the training data; one row is [1, columns]."
            )
        arrays = _frame_arrays(table) if container == "frame" else table.T
        columns, numbers = zip(*map(Column.of, _column_names(table, names), arrays), strict=True)
        named = container == "frame" or names is not None
        return Schema(columns, container, named), torch.from_numpy(np.stack(numbers, 1))

    def for_module(self) -> "Schema":
        """These columns for an `nn.Module`, which takes them as a tensor."""
        for column in self.columns:
            if column.levels is not None:
                raise TypeError(
                    f"A module takes numbers, and column {column.name!r} is {column.dtype}. Encode it first, or give "
                    "as the model a function that takes the table and does so."
                )
        return replace(self, container="tensor")

    @functools.cached_property
    def dtype(self) -> Any:
        """The one NumPy dtype in which the model gets every column, or None if each must be decoded on its own."""
        if not all(map(_holds_numpy_numbers, self.columns)):
            return np.dtype(float) if self.container == "tensor" else None
        dtypes = {column.dtype for column in self.columns}
        if self.container == "frame" and len(dtypes) > 1:
            return None
        return np.result_type(*dtypes)

    def cells(self, row: Any) -> Sequence[Any]:
        """One row's values, in the order of the columns. Columns that the background lacks are passed over."""
        if is_frame(row):
            if len(row) != 1:
                raise ValueError(f"explain takes one row, and this table has {len(row):,}. Use explain_many.")
            row = next(records(row))
        if self.named:
            names = [column.name for column in self.columns]
            if set(names) <= set(getattr(row, "_fields", ())):  # a named tuple, as from itertuples
                row = row._asdict()
            if hasattr(row, "keys"):
                return _cells_by_name(row, names)
        return _cells_by_position(row, len(self.columns))

    def encode(self, row: Any) -> tuple["Schema", Tensor]:
        """This schema, widened if it cannot hold the row, and the row's encoding `[C]`."""
        columns, numbers = zip(*map(Column.encode, self.columns, self.cells(row)), strict=True)
        encoded = torch.tensor(numbers, dtype=torch.float64)
        if columns == self.columns:
            return self, encoded
        return replace(self, columns=columns), encoded

    def decode(self, matrix: Tensor) -> Any:
        """Rows as the model takes them, from a matrix `[B, C]` in `self.dtype`, or in float64 if that is None."""
        if self.container == "tensor":
            return matrix
        numbers = matrix.cpu().numpy()
        if self.dtype is not None:
            return numbers if self.container == "array" else self._as_frame(numbers)

        arrays = list(map(Column.decode, self.columns, np.ascontiguousarray(numbers.T)))
        if self.container == "array":
            return np.stack(arrays, 1)
        for index, array in enumerate(arrays):
            if array.dtype == object:  # given a bare array of objects, pandas would guess another dtype for it
                arrays[index] = sys.modules["pandas"].Series(array, dtype=object)
        return self._as_frame(dict(enumerate(arrays)))

    def _as_frame(self, data: Any) -> Any:
        frame = sys.modules["pandas"].DataFrame(data, copy=False)
        frame.columns = self._header
        return frame

    @functools.cached_property
    def _header(self) -> Any:
        return sys.modules["pandas"].Index([column.name for column in self.columns])


def _holds_numpy_numbers(column: Column) -> bool:
    return column.levels is None and isinstance(column.dtype, np.dtype) and column.dtype.kind != "O"


def _frame_arrays(frame: Any) -> list[Any]:
    """Each column as a NumPy array, or as a pandas array if it holds dates, durations or a dtype of pandas' own."""
    arrays = []
    for _, series in frame.items():
        array = series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array
        if array.dtype.kind in "mM":
            array = sys.modules["pandas"].array(array)
        arrays.append(array)
    return arrays


def _column_names(table: Any, names: Sequence[Any] | None) -> list[Any]:
    """A DataFrame's own names, or else the user's, or else made-up ones."""
    n_columns = table.shape[1]
    if is_frame(table):
        if names is not None and list(names) != list(map(str, table.columns)):
            raise ValueError("A DataFrame names its own columns. Rename them there, or use groups=.")
        names = table.columns
    elif names is None:
        names = [f"feature {index}" for index in range(n_columns)]
    names = list(names)
    if len(names) != n_columns:
        raise ValueError(f"There are {len(names)} feature_names for {n_columns} columns. Give one for each.")
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"Two columns are named {repeated!r}. Give each its own name.")
    return names


def _cells_by_name(row: Any, names: Sequence[Any]) -> list[Any]:
    missing = [name for name in names if name not in row]
    if missing:
        raise ValueError(f"The row lacks the columns {missing[:5]}. Give all those of the background.")
    return [row[name] for name in names]


def _cells_by_position(row: Any, n_columns: int) -> Sequence[Any]:
    if isinstance(row, Mapping):
        row = list(row.values())
    cells = as_array(row)
    if cells.shape not in ((n_columns,), (1, n_columns)):
        remedy = "Use explain_many for several." if cells.ndim > 1 else "Give the background's columns, in order."
        raise ValueError(f"A row has {n_columns} values, and this has shape {list(cells.shape)}. {remedy}")
    if cells.dtype.kind in "mM":  # tolist() would turn dates in nanoseconds into integers
        return list(cells.ravel())
    values: list[Any] = cells.ravel().tolist()
    return values
