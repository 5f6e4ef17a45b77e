"""gpuxai says why a PyTorch model made a prediction, with LIME and SHAP, on CUDA or the CPU."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpuxai import audit, maskers, scorers
    from gpuxai.core.explanation import Explanation
    from gpuxai.core.masker import Masker
    from gpuxai.core.method import Method
    from gpuxai.explainers.explainer import Explainer
    from gpuxai.explainers.game import explain_game
    from gpuxai.explainers.image import ImageExplainer
    from gpuxai.explainers.permutation import permutation_importance
    from gpuxai.explainers.table import TabularExplainer
    from gpuxai.explainers.text import TextExplainer
    from gpuxai.io.exports import to_shap
    from gpuxai.io.storage import load
    from gpuxai.methods import (
        Anchors,
        Banzhaf,
        GradCam,
        IntegratedGradients,
        Lime,
        Lrp,
        Occlusion,
        Partition,
        Rise,
        Shap,
        Tree,
    )
    from gpuxai.runs.reader import Run, open_run
    from gpuxai.runs.runner import run
    from gpuxai.summary import Summary, summarise

__version__ = "0.1.0"
__all__ = [
    "Anchors",
    "Banzhaf",
    "Explainer",
    "Explanation",
    "GradCam",
    "ImageExplainer",
    "IntegratedGradients",
    "Lime",
    "Lrp",
    "Masker",
    "Method",
    "Occlusion",
    "Partition",
    "Rise",
    "Run",
    "Shap",
    "Summary",
    "TabularExplainer",
    "TextExplainer",
    "Tree",
    "audit",
    "explain_game",
    "load",
    "maskers",
    "open_run",
    "permutation_importance",
    "run",
    "scorers",
    "summarise",
    "to_shap",
]

# Names load on first use, so that `gpuxai --help` need not wait for torch. Those not listed here are methods.
_MODULES = {
    "Explainer": "explainers.explainer",
    "Explanation": "core.explanation",
    "ImageExplainer": "explainers.image",
    "Masker": "core.masker",
    "Method": "core.method",
    "Run": "runs.reader",
    "Summary": "summary",
    "TabularExplainer": "explainers.table",
    "TextExplainer": "explainers.text",
    "explain_game": "explainers.game",
    "load": "io.storage",
    "open_run": "runs.reader",
    "permutation_importance": "explainers.permutation",
    "run": "runs.runner",
    "summarise": "summary",
    "to_shap": "io.exports",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'gpuxai' has no attribute {name!r}")
    if name in ("audit", "maskers", "scorers"):
        return importlib.import_module(f"gpuxai.{name}")
    return getattr(importlib.import_module(f"gpuxai.{_MODULES.get(name, 'methods')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
