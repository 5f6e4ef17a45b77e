"""Checks on the options that users pass and on the errors that they meet, with one wording."""

import math
import re
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

# What PyTorch's errors say when memory runs out: on the CPU, on a GPU, in cuBLAS, and in cuDNN.
_OUT_OF_MEMORY_SIGNS = ("DefaultCPUAllocator", "out of memory", "STATUS_ALLOC_FAILED", "a valid cuDNN algorithm")


def whole_number(name: str, value: object, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be a whole number {limits}, not {value!r}.")
    return int(value)


def number_above(name: str, value: object, bound: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not bound < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above {bound}, not {value!r}.")
    return float(value)


def one_of(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def one_line(error: BaseException) -> str:
    """An error for a person. The kinds that gpuxai raises explain themselves; others need their name."""
    kind = "" if isinstance(error, ValueError | TypeError | OSError | ImportError) else f"{type(error).__name__}: "
    return kind + " ".join(" ".join([str(error), *getattr(error, "__notes__", ())]).split())


def as_json(option: Any) -> Any:
    """An option as JSON can hold it. Numbers, lists and arrays keep their values, and anything else becomes text."""
    if hasattr(option, "tolist"):
        option = option.tolist()
    if isinstance(option, bool | int | float | str | None):
        return option
    if isinstance(option, list | tuple):
        return [as_json(part) for part in option]
    if isinstance(option, Mapping):
        return {str(key): as_json(part) for key, part in option.items()}
    if hasattr(option, "__qualname__"):  # a function or a class
        return option.__qualname__
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(option))  # an address differs from one process to the next


def is_out_of_memory(error: BaseException) -> bool:
    import torch  # not at the top, as `gpuxai --help` imports this module

    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS)
