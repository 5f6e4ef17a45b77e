"""Optional dependencies."""

import importlib
from typing import Any


def import_extra(name: str) -> Any:
    """Import an optional dependency, whose extra has the same name."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise ImportError(f"This needs {name}: install gpuxai's '{name}' extra, or run `pip install {name}`.") from None
