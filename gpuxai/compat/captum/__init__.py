"""captum's Lime and KernelShap on this engine. Every other name is that of `captum.attr`."""

from typing import Any

from captum import attr
from captum.attr._core.lime import get_exp_kernel_similarity_function

from gpuxai.compat.captum.attribution import KernelShap, Lime

__all__ = ["KernelShap", "Lime", "get_exp_kernel_similarity_function"]


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(attr, name)
