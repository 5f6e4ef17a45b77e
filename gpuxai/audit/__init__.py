"""Checks on explanations: how faithful, how stable, how robust, and which method is best."""

from gpuxai.audit.comparison import Comparison, compare
from gpuxai.audit.faithfulness import Curves, curves
from gpuxai.audit.steadiness import Robustness, robustness, stability

__all__ = ["Comparison", "Curves", "Robustness", "compare", "curves", "robustness", "stability"]
