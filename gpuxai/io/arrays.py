"""Users' arrays, tensors and data frames, in the forms that the maskers work on."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SCALARS_WITH_ITEM = (Tensor, np.number, np.bool_, np.str_)


def is_frame(value: Any) -> bool:
    """Whether this is a pandas DataFrame. pandas is optional, and if nobody has imported it, this cannot be one."""
    return isinstance(value, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def plain(value: Any) -> Any:
    """A cell as a Python object, with None for every way of being missing."""
    if isinstance(value, _SCALARS_WITH_ITEM):
        value = value.item()
    # pandas.NA cannot be compared, and NaN and NaT are the values that differ from themselves.
    if value is None or type(value).__name__ == "NAType" or value != value:
        return None
    return value


def records(frame: Any) -> Iterator[dict[Any, Any]]:
    """A DataFrame's rows as mappings, each value with its own column's type."""
    names = list(frame.columns)
    return (dict(zip(names, row, strict=True)) for row in frame.itertuples(index=False, name=None))


def as_array(values: Any) -> Any:
    """Any array-like as a NumPy array, which may share its memory."""
    if isinstance(values, Tensor):
        dtype = torch.float32 if values.dtype == torch.bfloat16 else values.dtype  # NumPy has no bfloat16
        return values.detach().to("cpu", dtype).numpy()
    if hasattr(values, "toarray"):
        raise TypeError("Sparse rows are not supported. Make them dense with .toarray().")
    array = np.asarray(values)
    if array.dtype.kind == "U" and not isinstance(values, np.ndarray):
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
