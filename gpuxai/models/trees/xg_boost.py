"""Reading an XGBoost estimator or `Booster` from its JSON form."""

import functools
import itertools
import json
from typing import Any

import numpy as np

from gpuxai.core.trees import DecisionTree, Ensemble, Floats, Indices
from gpuxai.models.trees.numbers import as_numbers, category_pairs, in_float32


def read_xgboost(estimator: Any) -> Ensemble | None:
    import xgboost

    if isinstance(estimator, xgboost.Booster):  # which uses all of its trees, even after early stopping
        booster = estimator
        n_rounds = None
        missing = np.nan
        margins = functools.partial(booster.inplace_predict, predict_type="margin")
    else:
        booster = estimator.get_booster()
        best_round = booster.attr("best_iteration")
        n_rounds = None if best_round is None else int(best_round) + 1
        missing = estimator.missing
        margins = functools.partial(estimator.predict, output_margin=True)

    learner = json.loads(booster.save_raw("json"))["learner"]
    boosting = learner["gradient_booster"]
    if boosting["name"] == "gblinear":
        return None
    model = boosting.get("gbtree", boosting)["model"]  # DART wraps the usual model, and weighs its trees
    weights = boosting.get("weight_drop") or model.get("weight_drop") or [1.0] * len(model["trees"])
    n_trees = model["iteration_indptr"][-1 if n_rounds is None else n_rounds]

    def trees(output: int) -> list[DecisionTree]:
        read = []
        for tree, owner, weight in zip(model["trees"][:n_trees], model["tree_info"], weights, strict=False):
            if int(tree["tree_param"]["size_leaf_vector"]) > 1:
                read.append(_tree(tree, weight * _vector_leaves(tree)[:, output]))
            elif owner == output:
                read.append(_tree(tree, weight * _floats(tree["split_conditions"])))
        return read

    def numbers(batch: Any, columns: Indices) -> Floats:
        coder = functools.partial(_codes, model.get("cats", {}).get("enc"))
        read = in_float32(as_numbers(batch, columns, coder=coder, absent=np.nan))
        return np.where(read == np.float32(missing), np.nan, read)

    sizes = learner["learner_model_param"]
    n_outputs = max(int(sizes["num_class"]), int(sizes["num_target"]))
    return Ensemble(n_outputs=n_outputs, trees=trees, numbers=numbers, margins=margins)


def _floats(numbers: list[float]) -> Floats:
    """JSON holds the shortest decimal that rounds to each float32, and not its exact value."""
    return in_float32(np.array(numbers, np.float64))


def _vector_leaves(tree: dict[str, Any]) -> Floats:
    """`[nodes, C]`, for a tree that serves all outputs. A leaf's right child is its place among the leaves' values."""
    n_outputs = int(tree["tree_param"]["size_leaf_vector"])
    if "leaf_weights" not in tree:  # before XGBoost 3.2
        return _floats(tree["base_weights"]).reshape(-1, n_outputs)
    places = np.where(np.array(tree["left_children"]) < 0, tree["right_children"], 0)
    return _floats(tree["leaf_weights"]).reshape(-1, n_outputs)[places]


def _tree(tree: dict[str, Any], value: Floats) -> DecisionTree:
    left = np.array(tree["left_children"], np.intp)
    right = np.array(tree["right_children"], np.intp)
    # XGBoost goes left below the threshold, which is to say at or below the number before it.
    threshold = np.nextafter(_floats(tree["split_conditions"]), -np.inf)
    # It sends a node's categories right, so such a node's sides are swapped.
    on_categories = np.array(tree["split_type"], bool) & (left >= 0)
    segments = zip(tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True)
    return DecisionTree(
        left=np.where(on_categories, right, left),
        right=np.where(on_categories, left, right),
        column=np.array(tree["split_indices"], np.intp),
        threshold=np.where(on_categories, np.nan, threshold),
        missing_left=np.array(tree["default_left"], bool) ^ on_categories,
        value=value,
        cover=_floats(tree["sum_hessian"]),
        categories=category_pairs({node: tree["categories"][start : start + size] for node, start, size in segments}),
    )


def _codes(stored: list[dict[str, Any]] | None, frame: Any, column: int) -> list[float]:
    """A value's place among the training data's categories where the model stores it, and else among the frame's."""
    series = frame[:, column]
    code_of = {category: code for code, category in enumerate(series.cat.get_categories().to_list())}
    if stored:
        code_of |= {category: code for code, category in enumerate(_stored_categories(stored[column]))}
    return [code_of.get(value, np.nan) for value in series.to_list()]


def _stored_categories(stored: dict[str, Any]) -> list[Any]:
    """Numbers are stored as they are, and strings as their bytes end to end."""
    if "offsets" not in stored:
        return list(stored["values"])
    joined = bytes(byte % 256 for byte in stored["values"])
    return [joined[start:stop].decode(errors="replace") for start, stop in itertools.pairwise(stored["offsets"])]
