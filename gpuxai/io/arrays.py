"""Users' arrays, tensors and data frames, in the forms that the maskers work on."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_frame(thing: Any) -> bool:
    return isinstance(thing, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def plain(value: Any) -> Any:
    """A cell as a Python object, with None for every way of being missing."""
    value = value.item() if isinstance(value, Tensor | np.number | np.bool_ | np.str_) else value
    return None if value is None or type(value).__name__ == "NAType" or value != value else value


def as_array(values: Any) -> Any:
    if isinstance(values, Tensor):
        return values.detach().to("cpu", torch.float32 if values.dtype == torch.bfloat16 else values.dtype).numpy()
    if hasattr(values, "toarray"):
        raise TypeError("Sparse rows are not supported. Make them dense with .toarray().")
    array = np.asarray(values)
    # NumPy turns a list of words and numbers into words alone.
    return np.array(values, object) if array.dtype.kind == "U" and not isinstance(values, np.ndarray) else array


def records(frame: Any) -> Any:
    """A DataFrame's rows as mappings, each value with its own column's type."""
    names = list(frame.columns)
    return (dict(zip(names, row, strict=True)) for row in frame.itertuples(index=False, name=None))


def as_tensor(values: Any) -> Tensor:
    """Any array-like as a CPU tensor, whatever its strides, byte order or write flag."""
    if isinstance(values, Tensor):
        return values.detach().cpu().as_subclass(Tensor)
    array = np.asarray(values)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
