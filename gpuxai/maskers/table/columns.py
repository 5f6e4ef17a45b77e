"""A table's columns as one matrix of numbers, and back again with their own names and types.

Masking works on the matrix, so it is the same few tensor operations for every kind of table.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuxai.io.arrays import as_array, check_distinct, collected, column_names, is_frame, is_sparse, plain
from gpuxai.maskers.table.column import Column
from gpuxai.maskers.table.kinds import Kind
from gpuxai.maskers.table.libraries import NUMPY, Library, library_of
from gpuxai.maskers.table.row_cells import row_cells

__all__ = ["Column", "Kind", "ModelColumns", "Schema", "check_table_shape", "named_columns"]


class ModelColumns(NamedTuple):
    """The table that a model was fitted on, where that is not like the background."""

    indices: tuple[int, ...]  # of the background's columns, in the model's order
    names: tuple[Any, ...]
    library: Library


@dataclass(frozen=True, eq=False)
class Schema:
    """A table's C columns, and the kind of table in which the model takes them."""

    columns: tuple[Column, ...]
    library: Library
    named: bool  # the columns' names are known, so a row that has names is aligned by them
    as_tensor: bool = False  # the model takes a tensor in place of the library's table
    is_for_module: bool = False
    model_columns: ModelColumns | None = None

    @staticmethod
    def of(table: Any, names: Sequence[Any] | None) -> tuple["Schema", Tensor]:
        """A table's schema, and its encoding `[N, C]`, which is a copy in float64."""
        library, own_names, arrays = _read(table)
        if own_names is not None and names is not None and list(names) != list(map(str, own_names)):
            raise ValueError("A DataFrame names its own columns. Rename them there, or use groups=.")
        names = own_names or names
        encoded = map(functools.partial(Column.of, library=library), named_columns(names, len(arrays)), arrays)
        columns, numbers = zip(*encoded, strict=True)
        schema = Schema(columns, library, named=names is not None, as_tensor=isinstance(table, Tensor))
        return schema, torch.from_numpy(np.stack(numbers, 1))

    @functools.cached_property
    def names(self) -> tuple[Any, ...]:
        return tuple(column.name for column in self.columns)

    @property
    def model_indices(self) -> list[int]:
        """The index of each column that the model is given, in its order."""
        return list(range(len(self.columns)) if self.model_columns is None else self.model_columns.indices)

    @property
    def model_names(self) -> tuple[Any, ...]:
        """The names of those columns."""
        return self.names if self.model_columns is None else self.model_columns.names

    def for_module(self) -> "Schema":
        """These columns for an `nn.Module`, which takes them as a tensor."""
        for column in self.columns:
            if column.levels is not None or column.large_integers:
                held = "integers from 2**53, or categories" if column.kind == "integer" else f"{column.kind} values"
                raise TypeError(
                    f"A module takes numbers, and column {column.name!r} holds {held}. Encode it first, or give "
                    "as the model a function that takes the table and does so."
                )
        return self if self.is_for_module else replace(self, as_tensor=True, is_for_module=True)

    @functools.cached_property
    def dtype(self) -> Any:
        """The one NumPy dtype in which the model gets every column, or None if each must be decoded on its own."""
        if not all(column.is_plain for column in self.columns):
            return np.dtype(float) if self.is_for_module else None
        dtypes = {column.dtype for column in self.columns}
        has_one_dtype = self.as_tensor or type(self.library) is type(NUMPY)
        if len(dtypes) > 1 and not has_one_dtype:
            return None
        return np.result_type(*dtypes)

    def cells(self, row: Any) -> Sequence[Any]:
        """One row's values, in the order of the columns."""
        if is_sparse(row) and not self.is_for_module:
            raise TypeError(
                "The row is sparse and the background is not, and a model such as XGBoost reads an absent entry as "
                "missing, but a zero as zero. Give a sparse background, or a dense row with .toarray()."
            )
        cells, from_pandas = row_cells(row, self.names, self.named)
        if from_pandas and self.library.has_nulls:
            return list(map(plain, cells))  # its NaN is a null here
        return cells

    def encode(self, row: Any) -> tuple["Schema", Tensor]:
        """This schema, widened if it cannot hold the row, and the row's encoding `[C]`."""
        columns, numbers = zip(*map(Column.encode, self.columns, self.cells(row)), strict=True)
        return self._with_columns(columns), torch.tensor(numbers, dtype=torch.float64)

    def encode_table(self, table: Any) -> tuple["Schema", Tensor]:
        """As `encode`, for a whole table of any library, whose encoding is `[N, C]`."""
        library, own_names, arrays = _read(table)
        if own_names is not None and self.named:
            arrays, _ = row_cells(dict(zip(own_names, arrays, strict=True)), self.names, named=True)
        if len(arrays) != len(self.columns):
            raise ValueError(f"The rows have {len(arrays)} columns. Give the background's {len(self.columns)}.")
        encoded = [column.encode_array(array, library) for column, array in zip(self.columns, arrays, strict=True)]
        columns, numbers = zip(*encoded, strict=True)
        return self._with_columns(columns), torch.from_numpy(np.stack(numbers, 1))

    def _with_columns(self, columns: tuple[Column, ...]) -> "Schema":
        if columns == self.columns:
            return self
        widened = replace(self, columns=columns)
        return widened.for_module() if self.is_for_module else widened

    def decode(self, matrix: Tensor) -> Any:
        """Rows as the model takes them, from a matrix `[B, C]` in `self.dtype`, or in float64 if that is None."""
        if self.as_tensor and self.dtype is not None:
            return matrix
        numbers = matrix.cpu().numpy()
        columns: Sequence[Column] = self.columns
        if self.model_columns is not None:
            numbers = numbers.take(self.model_columns.indices, 1)
            columns = [columns[index] for index in self.model_columns.indices]
        if self.dtype is not None:
            return self._model_library.from_matrix(numbers, self._header)

        arrays = list(map(Column.decode, columns, np.ascontiguousarray(numbers.T)))
        table = self._model_library.table(arrays, self._header)
        return torch.from_numpy(table).to(matrix.device) if self.as_tensor else table

    @property
    def _model_library(self) -> Library:
        return self.library if self.model_columns is None else self.model_columns.library

    @functools.cached_property
    def _header(self) -> Any:
        return self._model_library.header(list(self.model_names))


def _read(table: Any) -> tuple[Library, list[Any] | None, Sequence[Any]]:
    """A table's library, its columns' names if it has any, and its columns."""
    table = collected(table)
    library = library_of(table)
    if is_frame(table):
        names = column_names(table)
        check_table_shape((len(table), len(names)))
        return library, names, library.arrays(table)

    is_list_of_mappings = isinstance(table, list | tuple) and any(isinstance(row, Mapping) for row in table[:1])
    if isinstance(table, Mapping) or is_list_of_mappings:
        raise ValueError(
            "A dict, or a list of them, does not say which kind of table the model takes. Make it one, "
            "such as pandas.DataFrame(table) or polars.DataFrame(table)."
        )
    array = as_array(table)
    check_table_shape(array.shape)
    if isinstance(table, list | tuple) and hasattr(table[0], "_fields"):  # named tuples
        return library, list(table[0]._fields), library.arrays(array)
    return library, None, library.arrays(array)


def check_table_shape(shape: Sequence[int]) -> None:
    if len(shape) != 2 or 0 in shape:
        raise ValueError(
            f"The background must be a table with at least one row and column, not of shape {list(shape)}. "
            "Give typical rows, such as those of the training data; one row is [1, columns]."
        )


def named_columns(names: Sequence[Any] | None, n_columns: int) -> list[Any]:
    """The names, once checked, or else made-up ones."""
    if names is None:
        return [f"feature {index}" for index in range(n_columns)]
    names = list(names)
    if len(names) != n_columns:
        raise ValueError(f"There are {len(names)} feature_names for {n_columns} columns. Give one for each.")
    check_distinct(list(map(str, names)))  # as features, 1 and "1" would have one name
    return names
