"""Reading scikit-learn's single trees, forests and gradient boosting."""

from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from gpuxai.core.trees import DecisionTree, Ensemble, Floats, Indices
from gpuxai.models.trees.numbers import as_numbers, category_pairs, codes_in_bitset, in_float32


def read_scikit_learn(estimator: Any) -> Ensemble | None:
    from sklearn import ensemble, tree  # on use, as the import is slow

    forests = (
        ensemble.RandomForestClassifier,
        ensemble.RandomForestRegressor,
        ensemble.ExtraTreesClassifier,
        ensemble.ExtraTreesRegressor,
    )
    if isinstance(estimator, tree.BaseDecisionTree):
        return _mean_of([estimator.tree_])
    if isinstance(estimator, forests):
        return _mean_of([member.tree_ for member in estimator.estimators_])
    if isinstance(estimator, ensemble.GradientBoostingClassifier):
        return _gradient_boosting(estimator, estimator.decision_function)
    if isinstance(estimator, ensemble.GradientBoostingRegressor):
        return _gradient_boosting(estimator, estimator.predict)
    if isinstance(estimator, ensemble.HistGradientBoostingClassifier | ensemble.HistGradientBoostingRegressor):
        return _histogram_boosting(estimator)
    return None


def _mean_of(structures: Sequence[Any]) -> Ensemble:
    def trees(output: int) -> list[DecisionTree]:
        return [_tree(structure, _node_values(structure)[:, output] / len(structures)) for structure in structures]

    return Ensemble(n_outputs=_node_values(structures[0]).shape[1], trees=trees, numbers=_float32_numbers)


def _node_values(structure: Any) -> Floats:
    """`[nodes, C]`: each class's share, or with several outputs, each one's amount or its share of the label 1."""
    values: Floats = structure.value  # [nodes, outputs, classes]
    if structure.n_outputs == 1:
        return values[:, 0]
    return values[:, :, -1]


def _gradient_boosting(estimator: Any, margins: Any) -> Ensemble:
    def trees(output: int) -> list[DecisionTree]:
        structures = [member.tree_ for member in estimator.estimators_[:, output]]
        return [_tree(structure, estimator.learning_rate * structure.value[:, 0, 0]) for structure in structures]

    return Ensemble(n_outputs=estimator.estimators_.shape[1], trees=trees, numbers=_float32_numbers, margins=margins)


def _tree(structure: Any, value: Floats) -> DecisionTree:
    return DecisionTree(
        left=structure.children_left,
        right=structure.children_right,
        column=structure.feature,
        threshold=structure.threshold,
        missing_left=structure.missing_go_to_left.astype(bool),
        value=value,
        cover=structure.weighted_n_node_samples,
    )


def _float32_numbers(batch: Any, columns: Indices) -> Floats:
    return in_float32(as_numbers(batch, columns))


def _histogram_boosting(estimator: Any) -> Ensemble:
    """This model has no public view of its trees. They compare in float64, often with a value of the training data."""
    # Its trees number the columns of categories first.
    column_of = np.arange(estimator.n_features_in_)
    if estimator.is_categorical_ is not None:
        column_of = np.argsort(~estimator.is_categorical_, kind="stable")
    iterations = estimator._predictors  # noqa: SLF001

    def trees(output: int) -> list[DecisionTree]:
        return [_histogram_tree(predictors[output], column_of) for predictors in iterations]

    def numbers(batch: Any, columns: Indices) -> Floats:
        # With categories the model finds columns by their names, and would take them in any order.
        frame = nw.from_native(batch, eager_only=True, pass_through=True)
        if isinstance(frame, nw.DataFrame) and hasattr(estimator, "feature_names_in_"):
            _check_order(frame.columns, list(estimator.feature_names_in_))
        encoded: Floats = estimator._preprocess_X(batch, reset=False)  # noqa: SLF001
        return encoded[:, column_of.argsort()[columns]]

    margins = estimator._raw_predict  # noqa: SLF001
    return Ensemble(n_outputs=estimator.n_trees_per_iteration_, trees=trees, numbers=numbers, margins=margins)


def _check_order(names: list[Any], fitted_names: list[Any]) -> None:
    if names != fitted_names:
        raise ValueError(
            "method='tree' needs the columns that the model was fitted to, in their order. "
            "Give background[model.feature_names_in_] as the background."
        )


def _histogram_tree(predictor: Any, column_of: Indices) -> DecisionTree:
    nodes = predictor.nodes
    is_leaf = nodes["is_leaf"].astype(bool)
    on_categories = nodes["is_categorical"].astype(bool) & ~is_leaf
    bitsets = predictor.raw_left_cat_bitsets
    codes = {
        node: codes_in_bitset(bitsets[nodes["bitset_idx"][node]]) for node in np.flatnonzero(on_categories).tolist()
    }
    return DecisionTree(
        left=np.where(is_leaf, -1, nodes["left"].astype(np.intp)),
        right=nodes["right"].astype(np.intp),
        column=column_of[nodes["feature_idx"]],
        threshold=np.where(on_categories, np.nan, nodes["num_threshold"]),
        missing_left=nodes["missing_go_to_left"].astype(bool),
        value=nodes["value"],
        cover=nodes["count"].astype(np.float64),
        categories=category_pairs(codes),
    )
