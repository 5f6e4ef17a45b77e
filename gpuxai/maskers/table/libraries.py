"""How each library holds a table: reading its columns, and building the model's batches from arrays.

Batches are built by the libraries' own constructors, since only those keep every dtype as it was, such as a pandas
column of objects or the dictionary of an Arrow column. A library is imported only for a table that came from it.
"""

import sys
from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np
from narwhals import dependencies

from gpuxai.io.arrays import is_pandas_frame, is_record_batch, is_structured, plain

# polars and Arrow tell a missing value from NaN. In an encoding, null is a NaN with bits of its own. Masking only
# copies bits, so they survive it, and whatever else reads an encoding takes both as missing.
_NULL_BITS = 0x7FF8_0000_0000_0001
NULL = float(np.array(_NULL_BITS).view(float))

_NUMPY_DTYPES = {
    getattr(nw, name): np.dtype(name.lower())
    for name in ("Int8", "Int16", "Int32", "Int64", "UInt8", "UInt16", "UInt32", "UInt64", "Float32", "Float64")
} | {nw.Boolean: np.dtype(bool)}
if hasattr(nw, "Float16"):  # older releases of narwhals lack it
    _NUMPY_DTYPES[nw.Float16] = np.dtype(np.float16)


def is_null(numbers: Any) -> Any:
    """Where a float64 array of encodings holds `NULL`."""
    return numbers.view(np.int64) == _NULL_BITS


class Library:
    """NumPy's two-dimensional arrays. The other libraries override what they do otherwise."""

    is_frame = False
    has_nulls = False  # any column may hold a null, which is not NaN
    nan_is_missing = False  # its NaN is what those others call null

    def arrays(self, table: Any) -> Sequence[Any]:
        """Each column, as an array of this library."""
        return list(table.T)

    def dtype(self, array: Any) -> Any:
        """A dtype with NumPy's `kind`."""
        return array.dtype

    def int64_like(self, dtype: Any) -> Any:
        """The dtype of 64-bit integers that holds missing values if this one does."""
        return np.dtype(np.int64)

    def numbers(self, array: Any) -> Any:
        """An array of numbers or booleans as float64."""
        return array.astype(float)

    def values(self, array: Any) -> list[Any]:
        """An array's cells as plain Python values."""
        return [plain(value) for value in array]

    def take(self, array: Any, indices: Any) -> Any:
        return array.take(indices)

    def extended(self, array: Any, values: Sequence[Any]) -> Any:
        """An array with further values at its end, and with its dtype if that holds them."""
        if array.dtype.kind in "OMm":
            return np.append(array, np.array(values, object if array.dtype.kind == "O" else array.dtype.kind))
        if array.dtype.kind in "iu":  # they are large, and floats would round them
            limits = np.iinfo(array.dtype)
            fit = all(type(cell) is int and limits.min <= cell <= limits.max for cell in map(plain, values))
            return np.append(array, np.array(values, array.dtype if fit else object))
        return np.append(array, values)  # NumPy chooses a dtype that holds both, such as that of a longer string

    def from_numbers(self, numbers: Any, dtype: Any) -> Any:
        """The reverse of `numbers`."""
        return numbers.astype(dtype)

    def header(self, names: Sequence[Any]) -> Any:
        """The columns' names as `table` takes them, which is worked out once for all batches."""
        return list(names)

    def table(self, arrays: Sequence[Any], header: Any) -> Any:
        return np.stack(list(map(np.asarray, arrays)), 1)

    def from_matrix(self, matrix: Any, header: Any) -> Any:
        """A table whose columns all have the dtype of a NumPy matrix `[B, C]`."""
        return matrix


class _ByColumn(Library):
    """A library that stores each column apart."""

    def from_matrix(self, matrix: Any, header: Any) -> Any:
        return self.table(list(np.ascontiguousarray(matrix.T)), header)


class _Structured(_ByColumn):
    """NumPy's structured arrays."""

    def arrays(self, table: Any) -> Sequence[Any]:
        return [np.asarray(table[name]) for name in table.dtype.names]

    def table(self, arrays: Sequence[Any], header: Any) -> Any:
        return np.rec.fromarrays(arrays, names=header)


class _Pandas(Library):
    is_frame = True
    nan_is_missing = True

    def arrays(self, table: Any) -> Sequence[Any]:
        """NumPy's arrays, but pandas' own for dates, durations and the dtypes that only it has."""
        arrays = []
        for _, series in table.items():
            is_numpy = isinstance(series.dtype, np.dtype) or str(series.dtype).startswith("Sparse")
            array = series.to_numpy() if is_numpy else series.array
            if array.dtype.kind in "mM":
                array = sys.modules["pandas"].array(array)
            arrays.append(array)
        return arrays

    def int64_like(self, dtype: Any) -> Any:
        if isinstance(dtype, np.dtype):
            return super().int64_like(dtype)
        return sys.modules["pandas"].Int64Dtype()

    def numbers(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return super().numbers(array)
        return array.to_numpy(float, na_value=np.nan)

    def extended(self, array: Any, values: Sequence[Any]) -> Any:
        if isinstance(array, np.ndarray):
            return super().extended(array, values)
        pandas = sys.modules["pandas"]
        dtype = array.dtype
        if isinstance(dtype, pandas.CategoricalDtype):
            dtype = array.add_categories(_absent(values, dtype.categories)).dtype
        extended = pandas.array([*array, *values], dtype=dtype)
        if dtype.kind in "mM" and self.values(extended[len(array) :]) != list(map(plain, values)):
            return pandas.array([*array, *values])  # in a unit that is fine enough
        return extended

    def from_numbers(self, numbers: Any, dtype: Any) -> Any:
        if isinstance(dtype, np.dtype):
            return numbers.astype(dtype)
        return sys.modules["pandas"].array(numbers, dtype="Float64").astype(dtype)

    def header(self, names: Sequence[Any]) -> Any:
        return sys.modules["pandas"].Index(names)

    def table(self, arrays: Sequence[Any], header: Any) -> Any:
        by_position = dict(enumerate(arrays))
        for index, array in by_position.items():
            if array.dtype == object:  # given a bare array of objects, pandas would guess another dtype for it
                by_position[index] = sys.modules["pandas"].Series(array, dtype=object)
        return self.from_matrix(by_position, header)

    def from_matrix(self, matrix: Any, header: Any) -> Any:
        frame = sys.modules["pandas"].DataFrame(matrix, copy=False)
        frame.columns = header
        return frame


class _WithNulls(_ByColumn):
    """polars and Arrow, whose columns are read alike through narwhals."""

    is_frame = True
    has_nulls = True

    def _series(self, array: Any) -> nw.Series[Any]:
        series: nw.Series[Any] = nw.from_native(array, series_only=True)
        return series

    def dtype(self, array: Any) -> Any:
        return _NUMPY_DTYPES.get(type(self._series(array).dtype), np.dtype("V"))

    def numbers(self, array: Any) -> Any:
        series = self._series(array)
        missing = series.is_null().to_numpy()
        numbers = np.full(len(series), NULL)
        numbers[~missing] = series.drop_nulls().to_numpy()
        return numbers

    def values(self, array: Any) -> list[Any]:
        return self._series(array).to_list()

    def from_numbers(self, numbers: Any, dtype: Any) -> Any:
        missing = is_null(numbers) if dtype.kind == "f" else np.isnan(numbers)
        return self._with_nulls(np.where(missing, 0, numbers).astype(dtype), missing)

    def _with_nulls(self, values: Any, missing: Any) -> Any:
        """This library's array of NumPy's `values`, with null where `missing` is true."""
        raise NotImplementedError


class _Polars(_WithNulls):
    def arrays(self, table: Any) -> Sequence[Any]:
        return list(table.get_columns())

    def take(self, array: Any, indices: Any) -> Any:
        return array.gather(indices.astype(np.uint32))

    def extended(self, array: Any, values: Sequence[Any]) -> Any:
        polars = sys.modules["polars"]
        values = list(map(plain, values))
        dtype = array.dtype
        if dtype == polars.Null:
            dtype = polars.Series(values).dtype
        elif dtype == polars.Enum:
            categories = dtype.categories.to_list()
            dtype = polars.Enum([*categories, *_absent(values, set(categories))])
            array = array.cast(polars.String)
        return polars.concat([array.cast(dtype), polars.Series(array.name, values).cast(dtype)], rechunk=True)

    def _with_nulls(self, values: Any, missing: Any) -> Any:
        polars = sys.modules["polars"]
        return polars.Series(values).set(polars.Series(missing), None)

    def table(self, arrays: Sequence[Any], header: Any) -> Any:
        return sys.modules["polars"].DataFrame(dict(zip(header, arrays, strict=True)))


class _Arrow(_WithNulls):
    """A Table or a RecordBatch."""

    def __init__(self, table: Any) -> None:
        self._class = type(table)
        self._schema = table.schema

    def _series(self, array: Any) -> nw.Series[Any]:
        return super()._series(sys.modules["pyarrow"].chunked_array([array]))

    def arrays(self, table: Any) -> Sequence[Any]:
        return [column.combine_chunks() for column in sys.modules["pyarrow"].table(table).columns]

    def extended(self, array: Any, values: Sequence[Any]) -> Any:
        arrow = sys.modules["pyarrow"]
        new = arrow.array(list(map(plain, values)))
        if arrow.types.is_null(array.type):
            array = array.cast(new.type)
        elif arrow.types.is_dictionary(array.type):
            new = new.cast(array.type.value_type).dictionary_encode()
        return arrow.concat_arrays([array, new.cast(array.type)])

    def _with_nulls(self, values: Any, missing: Any) -> Any:
        return sys.modules["pyarrow"].array(values, mask=missing)

    def table(self, arrays: Sequence[Any], header: Any) -> Any:
        table = self._class.from_arrays(arrays, names=header)
        if (header, table.schema.types) != (self._schema.names, self._schema.types):
            return table
        # The schema's metadata says what the columns become in pandas or polars.
        return self._class.from_arrays(table.columns, schema=self._schema)


NUMPY = Library()
PANDAS = _Pandas()
POLARS = _Polars()


def library_of(table: Any) -> Library:
    """The library of a table that `collected` gave. Anything that is no frame is read through NumPy."""
    if is_pandas_frame(table):
        return PANDAS
    if dependencies.is_polars_dataframe(table):
        return POLARS
    if dependencies.is_pyarrow_table(table) or is_record_batch(table):
        return _Arrow(table)
    if is_structured(table):
        return _Structured()
    if isinstance(nw.from_native(table, pass_through=True), nw.DataFrame | nw.LazyFrame):
        raise TypeError(
            f"A table of {type(table).__module__.partition('.')[0]} would lose its names and types. "
            "Convert it to pandas, polars or Arrow."
        )
    return NUMPY


def _absent(values: Sequence[Any], categories: Any) -> list[Any]:
    """The values that are not yet categories. A missing value is none."""
    return [cell for cell in map(plain, values) if cell is not None and cell not in categories]
