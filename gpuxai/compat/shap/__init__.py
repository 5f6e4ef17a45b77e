"""shap's KernelExplainer on this engine: `from gpuxai.compat import shap`. Every other name is shap's own."""

from typing import Any

from gpuxai.compat.shap.kernel import KernelExplainer
from gpuxai.core.extras import import_extra

__all__ = ["KernelExplainer"]


def __getattr__(name: str) -> Any:
    if name.startswith("__") and name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_extra("shap"), name)
