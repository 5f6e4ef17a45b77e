"""Users' arrays, tensors and data frames, in the forms that the maskers work on."""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import narwhals as nw
import numpy as np
import torch
from narwhals import dependencies
from torch import Tensor

_SCALARS_WITH_ITEM = (Tensor, np.number, np.bool_, np.str_)
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")  # the column in which Arrow keeps a nameless index


class PandasRow(dict[Any, Any]):
    """A row from pandas, where NaN means a missing value. In polars and Arrow it is a number, and null is missing."""


def _is_instance(value: Any, module: str, class_name: str) -> bool:
    """These libraries are optional, and if nobody has imported one, no value can be of its classes."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def is_pandas_frame(value: Any) -> bool:
    return _is_instance(value, "pandas", "DataFrame")


def is_record_batch(value: Any) -> bool:
    return _is_instance(value, "pyarrow", "RecordBatch")


def is_structured(value: Any) -> bool:
    """Whether this is a NumPy array of rows that have named fields."""
    return isinstance(value, np.ndarray) and value.dtype.names is not None and value.ndim == 1


def is_sparse(value: Any) -> bool:
    """Whether this is a SciPy sparse matrix or array."""
    return _is_instance(value, "scipy.sparse", "spmatrix") or _is_instance(value, "scipy.sparse", "sparray")


def is_frame(value: Any) -> bool:
    """Whether this is a table with named columns: one of pandas, polars or Arrow, or a NumPy structured array."""
    return (
        isinstance(value, nw.DataFrame | nw.LazyFrame)
        or is_pandas_frame(value)
        or dependencies.is_polars_dataframe(value)
        or dependencies.is_polars_lazyframe(value)
        or dependencies.is_pyarrow_table(value)
        or is_record_batch(value)
        or is_structured(value)
    )


def collected(table: Any) -> Any:
    """A table that holds its rows, in its own library's class, and without an index that Arrow kept for pandas."""
    table = nw.to_native(table, pass_through=True)
    if dependencies.is_polars_lazyframe(table):
        return table.collect()
    if dependencies.is_pyarrow_table(table) or is_record_batch(table):
        names = table.column_names
        return table.select([index for index, name in enumerate(names) if not _PANDAS_INDEX.fullmatch(name)])
    return table


def _wrapped(frame: Any) -> nw.DataFrame[Any]:
    """A frame of polars or Arrow, behind narwhals' one interface."""
    if is_record_batch(frame):
        frame = sys.modules["pyarrow"].table(frame)
    wrapped: nw.DataFrame[Any] = nw.from_native(frame, eager_only=True)
    return wrapped


def column_names(frame: Any) -> list[Any]:
    """A frame's names, which must all differ."""
    frame = collected(frame)
    if is_structured(frame):
        return list(frame.dtype.names)
    is_arrow = dependencies.is_pyarrow_table(frame) or is_record_batch(frame)
    names = list(frame.column_names if is_arrow else frame.columns)
    check_distinct(names)
    return names


def check_distinct(names: Sequence[Any]) -> None:
    if len(set(names)) < len(names):
        ((repeated, _),) = Counter(names).most_common(1)
        raise ValueError(f"Two columns are named {repeated!r}. Give each its own name.")


def column_of(frame: Any, name: Any) -> list[Any]:
    """One column of a frame, as plain values."""
    frame = collected(frame)
    if name not in column_names(frame):
        raise ValueError(f"The table has no column {name!r}. Choose from {column_names(frame)[:30]}.")
    return [plain(value) for value in frame[name]]


def plain(value: Any) -> Any:
    """A cell as a Python object, with None for every way of being missing."""
    # NumPy counts a duration as a number, and would give one in nanoseconds as a bare integer.
    if isinstance(value, _SCALARS_WITH_ITEM) and not isinstance(value, np.timedelta64):
        value = value.item()
    elif type(value).__module__ == "pyarrow.lib":
        value = value.as_py()
    # pandas.NA cannot be compared, and NaN and NaT are the values that differ from themselves.
    if value is None or type(value).__name__ == "NAType" or value != value:
        return None
    return value


def records(frame: Any) -> Iterator[dict[Any, Any]]:
    """A frame's rows as mappings, each value with its own column's type."""
    frame = collected(frame)
    names = column_names(frame)
    if is_pandas_frame(frame):
        return (PandasRow(zip(names, row, strict=True)) for row in frame.itertuples(index=False, name=None))
    if is_structured(frame):
        return (dict(zip(names, row, strict=True)) for row in frame)
    return _wrapped(frame).iter_rows(named=True)


def as_array(values: Any) -> Any:
    """Any array-like as a NumPy array, which may share its memory."""
    if isinstance(values, Tensor):
        dtype = torch.float32 if values.dtype == torch.bfloat16 else values.dtype  # NumPy has no bfloat16
        return values.detach().to("cpu", dtype).numpy()
    if is_structured(values):
        return np.array(values.tolist(), object)
    if isinstance(values, np.ndarray):
        return np.asarray(values)
    if is_sparse(values):
        raise TypeError("A sparse matrix is not supported here. Make it dense with .toarray().")
    values = collected(values)
    if is_frame(values) and not is_pandas_frame(values):
        return _wrapped(values).to_numpy()
    array = np.asarray(values)
    if array.dtype.kind == "U":
        return np.array(values, object)  # NumPy would turn any numbers among the strings into strings too
    return array


def as_tensor(values: Any) -> Tensor:
    """Any array-like as a plain CPU tensor, whatever its strides, byte order or write flag."""
    if isinstance(values, Tensor):
        return values.detach().cpu().as_subclass(Tensor)
    array = np.asarray(values)
    native_dtype = array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, native_dtype, ["C_CONTIGUOUS", "WRITEABLE"]))


def copied(value: Any) -> Any:
    """A copy of a tensor, an array or a pandas object, or of a plain container of those. Anything else is shared."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray) or hasattr(value, "iloc"):
        return value.copy()
    if type(value) is dict:
        return {key: copied(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(copied(part) for part in value)
    return value
