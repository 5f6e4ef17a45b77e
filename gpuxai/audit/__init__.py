"""Checks on explanations: how faithful, stable and robust, which method is best, and whether a model fools them."""

from gpuxai.audit.comparison import Comparison, compare
from gpuxai.audit.evidence import Evidence, Scaffolding
from gpuxai.audit.faithfulness import Curves, curves
from gpuxai.audit.scaffolding import scaffolding
from gpuxai.audit.steadiness import Robustness, robustness, stability

__all__ = [
    "Comparison",
    "Curves",
    "Evidence",
    "Robustness",
    "Scaffolding",
    "compare",
    "curves",
    "robustness",
    "scaffolding",
    "stability",
]
