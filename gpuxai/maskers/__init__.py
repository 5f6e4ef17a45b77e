"""The built-in kinds of input. Each can be the second argument of `gpuxai.Explainer`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpuxai.maskers.image.factory import Image
    from gpuxai.maskers.table.factory import Table
    from gpuxai.maskers.text.factory import Text

__all__ = ["Image", "Table", "Text"]


def __getattr__(name: str) -> Any:
    """Each kind loads on first use, so that a program that explains one need not wait for the others."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{name.lower()}.factory"), name)


def __dir__() -> list[str]:
    return __all__
