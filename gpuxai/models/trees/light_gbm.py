"""Reading a LightGBM estimator or `Booster` from its text form."""

import functools
from typing import Any

import numpy as np

from gpuxai.core.trees import DecisionTree, Ensemble, Floats, Indices
from gpuxai.models.trees.numbers import as_numbers, category_pairs, codes_in_bitset, holds_categories, in_float32

# The parts of a node's `decision_type`.
_ON_CATEGORIES = 0b0001
_DEFAULT_LEFT = 0b0010
_ZERO_IS_MISSING = 0b0100
_NAN_IS_MISSING = 0b1000

_ZERO = float(np.float32(1e-35))  # LightGBM reads a number up to this size as zero

Fields = dict[str, str]


def read_lightgbm(estimator: Any) -> Ensemble:
    import lightgbm

    booster = estimator if isinstance(estimator, lightgbm.Booster) else estimator.booster_
    # As `predict` does, this ends at the best iteration if training stopped early.
    text = booster.model_to_string().partition("\nend of trees")[0]
    header, *described = map(_fields, text.split("\nTree="))
    if any(fields.get("is_linear") == "1" for fields in described):
        raise ValueError("method='tree' needs a constant in each leaf, and linear_tree=True fits lines. Use 'shap'.")

    n_outputs = int(header["num_tree_per_iteration"])
    # A random forest predicts the mean of its trees, though its raw score is their sum.
    scale = n_outputs / len(described) if "average_output" in header else 1.0
    missing_zeros = _columns_with_missing_zeros(described)

    def trees(output: int) -> list[DecisionTree]:
        return [_tree(fields, scale) for fields in described[output::n_outputs]]

    def numbers(batch: Any, columns: Indices) -> Floats:
        read = as_numbers(batch, columns, coder=functools.partial(_codes, booster.pandas_categorical))
        if isinstance(batch, np.ndarray) and batch.dtype != np.float64:
            read = in_float32(read)
        zeros = np.where(np.isin(columns, missing_zeros), np.nan, 0)
        return np.where(np.abs(read) <= _ZERO, zeros, read)

    def margins(batch: Any) -> Any:
        return scale * booster.predict(batch, raw_score=True)

    return Ensemble(n_outputs=n_outputs, trees=trees, numbers=numbers, margins=margins)


def _fields(block: str) -> Fields:
    lines = (line.partition("=") for line in block.split("\n"))
    return {key: value for key, _, value in lines}


def _array(fields: Fields, key: str, dtype: type) -> Any:
    return np.array(fields.get(key, "").split(), dtype)


def _columns_with_missing_zeros(described: list[Fields]) -> Indices:
    every_split = {key: " ".join(fields[key] for fields in described) for key in ("split_feature", "decision_type")}
    kinds = _array(every_split, "decision_type", np.intp) & (_ON_CATEGORIES | _ZERO_IS_MISSING)
    return np.unique(_array(every_split, "split_feature", np.intp)[kinds == _ZERO_IS_MISSING])


def _tree(fields: Fields, scale: float) -> DecisionTree:
    """LightGBM numbers its splits and its leaves apart. Here the leaves follow the splits."""
    kinds = _array(fields, "decision_type", np.intp)
    threshold = _array(fields, "threshold", np.float64)
    leaf_values = _array(fields, "leaf_value", np.float64)
    n_splits = len(kinds)

    def with_leaves(by_split: Any, at_leaves: Any) -> Any:
        return np.concatenate([by_split, np.full(len(leaf_values), at_leaves)])

    def children(key: str) -> Any:
        numbered = _array(fields, key, np.intp)
        return with_leaves(np.where(numbered < 0, n_splits + ~numbered, numbered), -1)

    # A split that met no missing value in training reads one as zero. A split on categories sends it right.
    on_categories = kinds & _ON_CATEGORIES > 0
    knows_missing = kinds & (_ZERO_IS_MISSING | _NAN_IS_MISSING) > 0
    missing_left = np.where(knows_missing, kinds & _DEFAULT_LEFT > 0, threshold >= 0) & ~on_categories

    # At a split on categories, the threshold is the number of its bitset.
    bitsets = np.split(_array(fields, "cat_threshold", np.uint32), _array(fields, "cat_boundaries", np.intp)[1:])
    codes = {node: codes_in_bitset(bitsets[int(threshold[node])]) for node in np.flatnonzero(on_categories).tolist()}
    counts = [_array(fields, key, np.float64) for key in ("internal_count", "leaf_count")]
    return DecisionTree(
        left=children("left_child"),
        right=children("right_child"),
        column=with_leaves(_array(fields, "split_feature", np.intp), 0),
        threshold=with_leaves(np.where(on_categories, np.nan, threshold), 0.0),
        missing_left=with_leaves(missing_left, False),
        value=np.concatenate([np.zeros(n_splits), scale * leaf_values]),
        cover=np.concatenate(counts) if n_splits else np.ones(1),
        categories=category_pairs(codes),
    )


def _codes(stored: list[list[Any]] | None, frame: Any, column: int) -> list[float]:
    """The model stores the categories of each such column of its training frame, in the order of those columns."""
    series = frame[:, column]
    if stored:
        categories = stored[sum(map(holds_categories, frame.schema.dtypes()[:column]))]
    else:
        categories = series.cat.get_categories().to_list()
    code_of = {category: code for code, category in enumerate(categories)}
    return [code_of.get(value, np.nan) for value in series.to_list()]
