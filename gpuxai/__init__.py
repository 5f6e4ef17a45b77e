"""gpuxai says why a PyTorch model made a prediction, with LIME and SHAP, on CUDA or the CPU."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpuxai.explainers.game import explain_game
    from gpuxai.explainers.image import ImageExplainer
    from gpuxai.explanation import Explanation
    from gpuxai.methods import Lime, Shap
    from gpuxai.runs.reader import Run, open_run
    from gpuxai.runs.runner import run
    from gpuxai.storage import load

__version__ = "0.1.0"
__all__ = ["Explanation", "ImageExplainer", "Lime", "Run", "Shap", "explain_game", "load", "open_run", "run"]

# Names load on first use, so that `gpuxai --help` need not wait for torch.
_HOMES = {
    "Explanation": "explanation",
    "ImageExplainer": "explainers.image",
    "Lime": "methods",
    "Run": "runs.reader",
    "Shap": "methods",
    "explain_game": "explainers.game",
    "load": "storage",
    "open_run": "runs.reader",
    "run": "runs.runner",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gpuxai' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gpuxai.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
