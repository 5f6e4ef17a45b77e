"""Reading the ensembles of other libraries, such as CatBoost, with the shap package's parsers."""

import functools
import warnings
from typing import Any

import numpy as np

from gpuxai.core.extras import import_extra
from gpuxai.core.trees import DecisionTree, Ensemble, Floats, Indices
from gpuxai.models.origins import package_of
from gpuxai.models.trees.numbers import as_numbers

# The argument with which each package's `predict` leaves out its link.
_MARGIN_OPTIONS: dict[str, dict[str, Any]] = {
    "catboost": {"prediction_type": "RawFormulaVal"},
    "gpboost": {"raw_score": True},
}


def read_through_shap(estimator: Any) -> Ensemble | None:
    shap = import_extra("shap")
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = shap.TreeExplainer(estimator).model
    except ValueError:
        return None
    if not parsed.trees:  # shap could not parse them
        return None

    def trees(output: int) -> list[DecisionTree]:
        return [_tree(tree, output) for tree in parsed.trees]

    def numbers(batch: Any, columns: Indices) -> Floats:
        return as_numbers(batch, columns).astype(parsed.input_dtype).astype(np.float64)

    options = _MARGIN_OPTIONS.get(package_of(type(estimator)))
    margins = None if options is None else functools.partial(estimator.predict, **options)
    return Ensemble(n_outputs=parsed.trees[0].values.shape[1], trees=trees, numbers=numbers, margins=margins)


def _tree(tree: Any, output: int) -> DecisionTree:
    return DecisionTree(
        left=tree.children_left,
        right=tree.children_right,
        column=tree.features,
        threshold=tree.thresholds,
        missing_left=tree.children_default == tree.children_left,
        value=tree.values[:, output],
        cover=tree.node_sample_weight,
    )
