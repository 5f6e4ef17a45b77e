"""TreeSHAP, through the shap package."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuxai.core.extras import import_extra
from gpuxai.core.game import Budgets, Features, TreeMethod

_MOST_NODES = 32_767  # shap numbers them in 16 bits, and crashes past that


@dataclass(frozen=True, kw_only=True)
class Tree(TreeMethod):
    """The exact Shapley values of a tree ensemble's own output: a forest's probability, or a booster's margin.

    Args:
        background: hide columns behind the background, as "shap" does. Otherwise a hidden column follows the
            training rows down the trees, which is faster and answers another question.
    """

    background: bool = True

    name = "tree"

    def budgets(self, features: Features) -> Budgets:
        return Budgets(2, 2, 2)

    def values(self, ensemble: Any, rows: Any, backgrounds: list[tuple[float, Any]]) -> tuple[Any, Any]:
        """`[N, C, D]` and the base `[C]`. `backgrounds` are tables of equal rows, each with its weight."""
        shap = import_extra("shap")
        if np.any(getattr(ensemble, "is_categorical_", None)):
            raise ValueError("method='tree' would misread this model's splits on categories. Use 'shap'.")
        values = base = np.zeros(())
        for weight, table in backgrounds if self.background else [(1.0, None)]:
            # Given a bare table, shap would keep 100 of its rows.
            masker = None if table is None else shap.maskers.Independent(table, max_samples=len(table))
            perturbation = "interventional" if self.background else "tree_path_dependent"
            with warnings.catch_warnings(action="ignore"):
                try:
                    explainer = shap.TreeExplainer(ensemble, masker, feature_perturbation=perturbation)
                except ValueError as error:
                    raise TypeError(
                        f"method='tree' cannot read a {type(ensemble).__name__} ({error}). Give the explainer the "
                        "tree ensemble itself and its numeric columns, not a Pipeline or function; or use 'shap'."
                    ) from None
                if table is not None and explainer.model.thresholds.shape[1] > _MOST_NODES:
                    raise ValueError(
                        f"With a background, method='tree' reads trees of up to {_MOST_NODES:,} nodes, and one has "
                        f"{explainer.model.thresholds.shape[1]:,}. Use 'shap', or gpuxai.Tree(background=False)."
                    )
                if explainer.model.input_dtype == np.float32:
                    _round_down(explainer.model.thresholds)
                    if table is not None:  # shap converts the rows to explain, but not these
                        explainer.data = table.astype(np.float32).astype(float)
                values = values + weight * explainer.shap_values(rows, check_additivity=False)
            base = base + weight * np.ravel(explainer.expected_value)
        return np.atleast_3d(values).transpose(0, 2, 1), base


def _round_down(thresholds: Any) -> None:
    """shap rounds thresholds to the nearest float32, which sends a value that lies just above one the wrong way."""
    nearest = thresholds.astype(np.float32)
    thresholds[:] = np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)
