"""A table's columns as one matrix of numbers, and back again with their own names and types."""

import functools
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from gpuxai.io.arrays import as_array, is_frame, plain, records

_EXACT_INTEGERS = 1 << 53


@dataclass(frozen=True, eq=False)
class Column:
    """A column of numbers is held as it is. Any other is held as places in its `levels`."""

    name: Hashable
    dtype: Any
    levels: Any = None  # an array of `dtype`
    places: Mapping[Any, int] = field(default_factory=dict)
    whole: bool = False  # its objects are integers

    @staticmethod
    def of(name: Hashable, values: Any) -> tuple["Column", Any]:
        """The column of a NumPy or pandas array, and its numbers."""
        values = np.asarray(values) if str(values.dtype).startswith("Sparse") else values
        dtype = values.dtype
        if dtype.kind == "O" and isinstance(dtype, np.dtype):  # objects may be numbers all the same
            cells = [plain(value) for value in values]
            if all(cell is None or (isinstance(cell, Real) and not isinstance(cell, bool)) for cell in cells):
                return Column(name, dtype, whole=not any(type(cell) is float for cell in cells)), np.array(cells, float)
        if dtype.kind in "fiub":
            native = isinstance(dtype, np.dtype)
            numbers = values.astype(float) if native else values.to_numpy(float, na_value=np.nan)
            if dtype.kind == "f" or not (np.abs(numbers) >= _EXACT_INTEGERS).any():
                return Column(name, dtype), numbers
        places: dict[Any, int] = {}
        try:
            codes = np.array([places.setdefault(plain(value), len(places)) for value in values])
        except (TypeError, ValueError):
            raise TypeError(f"Column {name!r} holds lists or arrays. Give each value a column of its own.") from None
        return Column(name, dtype, values.take(np.unique(codes, return_index=True)[1]), places), codes.astype(float)

    @property
    def holds_text(self) -> bool:
        return bool(self.places) and all(isinstance(level, str | None) for level in self.places)

    def encode(self, value: Any) -> tuple["Column", float]:
        """A value's number, and this column made wide enough to hold it."""
        cell = plain(value)
        if self.levels is not None:
            if cell in self.places:
                return self, self.places[cell]
            if isinstance(cell, Real) and self.holds_text:
                raise TypeError(
                    f"Column {self.name!r} holds text, but this row has the number {cell}. Give it as text."
                )
            return self._extended(value, cell), len(self.places)
        if not (cell is None or isinstance(cell, Real)):
            raise TypeError(f"Column {self.name!r} holds numbers, but this row has {cell!r}. Give a number, or NaN.")
        number = np.nan if cell is None else float(cell)
        native = getattr(self.dtype, "numpy_dtype", self.dtype)
        if self.dtype.kind not in "iub" or (cell is None and native is not self.dtype):
            return self, number
        least, most = (0, 1) if native.kind == "b" else (np.iinfo(native).min, np.iinfo(native).max)
        fits = number.is_integer() and least <= number <= most
        return self if fits else replace(self, dtype=np.dtype(float)), number

    def _extended(self, value: Any, cell: Any) -> "Column":
        if isinstance(self.levels, np.ndarray):
            levels = np.append(self.levels, np.array([value], object if self.dtype.kind == "O" else None))
        else:
            dtype = self.dtype
            if cell is not None and hasattr(dtype, "categories") and cell not in dtype.categories:
                dtype = self.levels.add_categories([cell]).dtype
            levels = sys.modules["pandas"].array([*self.levels, value], dtype=dtype)
        return Column(self.name, levels.dtype, levels, {**self.places, cell: len(self.places)})

    def decode(self, numbers: Any) -> Any:
        if self.levels is not None:
            return self.levels.take(numbers.astype(np.intp))
        if self.whole:
            return np.where(numbers % 1 == 0, np.nan_to_num(numbers).astype(np.int64), numbers.astype(object))
        if isinstance(self.dtype, np.dtype):
            return numbers.astype(self.dtype)
        return sys.modules["pandas"].array(numbers, dtype="Float64").astype(self.dtype)

    def show(self, number: float) -> float | int | bool | str | None:
        """One value, as JSON can hold it."""
        cell = plain(number if self.levels is None else self.levels[int(number)])
        if cell is None or self.levels is not None:
            return cell if isinstance(cell, bool | int | float | None) else str(cell)
        return bool(cell) if self.dtype.kind == "b" else int(cell) if self.dtype.kind in "iu" else float(cell)


@dataclass(frozen=True, eq=False)
class Schema:
    """The columns, and what the model takes them as."""

    columns: tuple[Column, ...]
    container: Literal["frame", "array", "tensor"]
    named: bool  # rows that have names are aligned by them

    @staticmethod
    def of(table: Any, names: Sequence[Any] | None, for_module: bool) -> tuple["Schema", Tensor]:
        """A table's schema, and its numbers `[N, C]`: a copy, in float64."""
        container: Any = "frame" if is_frame(table) else "tensor" if isinstance(table, Tensor) else "array"
        if container != "frame":
            table = as_array(table)
        if table.ndim != 2 or not table.size:
            raise ValueError(
                f"The background must be a table with at least one row and column, not of shape {list(table.shape)}. "
                "Give typical rows, such as those of the training data; one row is [1, columns]."
            )
        if container == "frame":
            if names is not None and list(names) != list(map(str, table.columns)):
                raise ValueError("A DataFrame names its own columns. Rename them there, or use groups=.")
            labels = list(table.columns)
            arrays = [one.to_numpy() if isinstance(one.dtype, np.dtype) else one.array for _, one in table.items()]
            arrays = [sys.modules["pandas"].array(one) if one.dtype.kind in "mM" else one for one in arrays]
        else:
            labels, arrays = [f"feature {i}" for i in range(table.shape[1])] if names is None else list(names), table.T
        if len(labels) != len(arrays):
            raise ValueError(f"There are {len(labels)} feature_names for {len(arrays)} columns. Give one for each.")
        if len(set(labels)) < len(labels):
            twice = next(label for label in labels if labels.count(label) > 1)
            raise ValueError(f"Two columns are named {twice!r}. Give each its own name.")
        columns, numbers = zip(*map(Column.of, labels, arrays), strict=True)
        if for_module and (coded := next((column for column in columns if column.levels is not None), None)):
            raise TypeError(
                f"A module takes numbers, and column {coded.name!r} is {coded.dtype}. Encode it first, or give as "
                "the model a function that takes the table and does so."
            )
        schema = Schema(columns, "tensor" if for_module else container, container == "frame" or names is not None)
        return schema, torch.from_numpy(np.stack(numbers, 1))

    def cells(self, row: Any) -> Sequence[Any]:
        """One row's values, in the order of the columns. Columns that the background lacks are passed over."""
        if is_frame(row):
            if len(row) != 1:
                raise ValueError(f"explain takes one row, and this table has {len(row):,}. Use explain_many.")
            row = next(records(row))
        if self.named and {column.name for column in self.columns} <= set(getattr(row, "_fields", ())):
            row = row._asdict()
        if hasattr(row, "keys") and self.named:
            if missing := [column.name for column in self.columns if column.name not in row]:
                raise ValueError(f"The row lacks the columns {missing[:5]}. Give all those of the background.")
            return [row[column.name] for column in self.columns]
        if isinstance(row, Mapping):
            row = list(row.values())
        cells = as_array(row)
        if cells.shape not in ((len(self.columns),), (1, len(self.columns))):
            remedy = "Use explain_many for several." if cells.ndim > 1 else "Give the background's columns, in order."
            raise ValueError(f"A row has {len(self.columns)} values, and this has shape {list(cells.shape)}. {remedy}")
        return list(cells.ravel()) if cells.dtype.kind in "mM" else cells.ravel().tolist()

    def encode(self, row: Any) -> tuple["Schema", Tensor]:
        """A row's numbers `[C]`, and this schema made wide enough to hold them."""
        columns, numbers = zip(*map(Column.encode, self.columns, self.cells(row)), strict=True)
        return self if columns == self.columns else replace(self, columns=columns), torch.tensor(
            numbers, dtype=torch.float64
        )

    @property
    def dtype(self) -> Any:
        """The one NumPy type of an array that holds every column, if they are all plain numbers."""
        dtypes = {column.dtype if column.levels is None else None for column in self.columns}
        if not all(isinstance(one, np.dtype) and one.kind != "O" for one in dtypes):
            return np.dtype(float) if self.container == "tensor" else None
        return None if self.container == "frame" and len(dtypes) > 1 else np.result_type(*dtypes)

    def decode(self, matrix: Tensor, dtype: Any) -> Any:
        """Rows as the model takes them. `dtype` is this schema's, which `matrix` has unless it is None."""
        if self.container == "tensor":
            return matrix
        numbers: Any = matrix.cpu().numpy()
        if dtype is None:
            parts = list(map(Column.decode, self.columns, np.ascontiguousarray(numbers.T)))
            if self.container == "array":
                return np.stack(parts, 1)
        if self.container == "array":
            return numbers
        pandas = sys.modules["pandas"]
        if dtype is None:  # given a bare array of objects, pandas would guess another type for it
            numbers = {
                i: pandas.Series(part, dtype=object) if part.dtype == object else part for i, part in enumerate(parts)
            }
        frame = pandas.DataFrame(numbers, copy=False)
        frame.columns = self._header
        return frame

    @functools.cached_property
    def _header(self) -> Any:
        return sys.modules["pandas"].Index([column.name for column in self.columns])
