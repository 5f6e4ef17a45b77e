"""lime's explainer of tables."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from torch import Tensor

from gpuxai.compat.lime import markup
from gpuxai.compat.lime.base import (
    Array,
    LimeBase,
    Predict,
    Weights,
    choose_labels,
    class_scores,
    explain_all,
    name_classes,
    refuse,
)
from gpuxai.compat.lime.cell_names import CellNamer
from gpuxai.compat.lime.explanation import DomainMapper, Explanation
from gpuxai.core.checks import one_of
from gpuxai.core.explanation import Explanation as Native
from gpuxai.core.model import ModelAdapter
from gpuxai.explainers.explainer import Explainer
from gpuxai.io.arrays import as_array, column_names, is_frame, records
from gpuxai.maskers import Table
from gpuxai.methods import Lime
from gpuxai.models.scores import to_scores

_N_BINS = {"quartile": 4, "decile": 10}


@dataclass(frozen=True)
class TableDomainMapper(DomainMapper):
    """One row's cells, by column."""

    feature_names: Sequence[str]
    feature_values: Sequence[str]
    discretized_feature_names: Sequence[str]

    def map_exp_ids(self, exp: Weights) -> list[tuple[str, float]]:
        return [(self.discretized_feature_names[id_], weight) for id_, weight in exp]

    def html(self, native: Native, row: int, exp: Weights, show_table: bool = True, show_all: bool = False) -> str:
        if not show_table:
            return ""
        weights = dict(exp)
        ids = range(len(self.feature_names)) if show_all else weights
        return markup.row((self.feature_names[id_], self.feature_values[id_], weights.get(id_, 0.0)) for id_ in ids)


class _ArrayTable(Table):
    """lime gives every predict function arrays, even one that is a module."""

    def bind(self, model: ModelAdapter, *, compiled: bool) -> Self:
        return self


class _Regressor:
    """Calls a regressor, and notes the range of its outputs, which lime reports."""

    def __init__(self, predict: Predict) -> None:
        self._predict = predict
        self.low = math.inf
        self.high = -math.inf

    def __call__(self, rows: Array) -> Tensor:
        outputs = to_scores(self._predict(rows), len(rows))
        if outputs.shape[1] > 1:
            raise ValueError(
                f"With mode='regression' the model must return one number for each row, not {outputs.shape[1]}. "
                "Pass a function that picks one, or use mode='classification'."
            )
        self.low = min(self.low, float(outputs.min()))
        self.high = max(self.high, float(outputs.max()))
        return outputs


class LimeTabularExplainer(LimeBase):
    """`lime.lime_tabular.LimeTabularExplainer`, on `gpuxai.maskers.Table`.

    The data are numbers. `categorical_features` are the indices of columns that hold codes, and
    `categorical_names[column][code]` names each. Other columns are cut at their quartiles or deciles.
    """

    _metric = "euclidean"

    def __init__(
        self,
        training_data: Any,
        mode: str = "classification",
        training_labels: Any = None,
        feature_names: Iterable[Any] | None = None,
        categorical_features: Iterable[int] | None = None,
        categorical_names: Mapping[int, Any] | None = None,
        kernel_width: float | None = None,
        kernel: Any = None,
        verbose: bool = False,
        class_names: Sequence[Any] | None = None,
        feature_selection: str = "auto",
        discretize_continuous: bool = True,
        discretizer: Any = "quartile",
        sample_around_instance: bool = False,
        random_state: Any = None,
        training_data_stats: Any = None,
    ) -> None:
        super().__init__(kernel_width, kernel, verbose, feature_selection, random_state)
        one_of("mode", mode, ("classification", "regression"))
        if not isinstance(discretizer, str) or discretizer not in _N_BINS:
            raise refuse(f"discretizer={discretizer!r}", "Use 'quartile' or 'decile'.")
        if sample_around_instance:
            raise refuse("sample_around_instance", "Leave it out: it has no effect on columns that are cut into bins.")
        if training_data_stats is not None:
            raise refuse("training_data_stats", "Give a sample of the rows as training_data.")
        if training_labels is not None:
            warnings.warn("training_labels has no effect on quartiles or deciles. Leave it out.", stacklevel=2)
        self.mode = mode
        self.class_names = class_names

        data = _as_numbers(training_data, "training_data")
        if data.ndim != 2:
            raise ValueError(f"training_data must be a table, [rows, columns], not of shape {list(data.shape)}.")
        n_columns = data.shape[1]
        self._frame_columns = column_names(training_data) if is_frame(training_data) else None
        self.feature_names = _feature_names(feature_names, self._frame_columns, n_columns)
        self.categorical_features = [] if categorical_features is None else list(categorical_features)
        self.categorical_names = {} if categorical_names is None else categorical_names
        _check_categorical(self.categorical_features, self.categorical_names, n_columns)
        if not discretize_continuous and len(set(self.categorical_features)) < n_columns:
            raise refuse("discretize_continuous=False", "Leave it out, or use discretizer='decile' for finer bins.")

        # lime is given the data once and a model with each row, so this one table and its bins serve every model.
        n_bins = _N_BINS[discretizer]
        self._table = _ArrayTable(
            data,
            feature_names=self.feature_names if _are_distinct(self.feature_names) else None,  # lime allows repeats
            categorical=self.categorical_features,
            n_bins=n_bins,
        )
        self._namer = CellNamer(
            data, self._table.binning, n_bins, self.feature_names, self.categorical_features, self.categorical_names
        )

    def explain_instance(
        self,
        data_row: Any,
        predict_fn: Predict,
        labels: Iterable[int] = (1,),
        top_labels: int | None = None,
        num_features: int = 10,
        num_samples: int = 5000,
        distance_metric: str = "euclidean",
        model_regressor: Any = None,
        sampling_method: str = "gaussian",
    ) -> Explanation:
        """Explain a row. `predict_fn` gets float64 arrays `[N, columns]`. `top_labels` overrides `labels`."""
        options = labels, top_labels, num_features, num_samples, distance_metric, model_regressor, sampling_method
        return self.explain_instances([data_row], predict_fn, *options)[0]

    def explain_instances(
        self,
        data_rows: Sequence[Any],
        predict_fn: Predict,
        labels: Iterable[int] = (1,),
        top_labels: int | None = None,
        num_features: int = 10,
        num_samples: int = 5000,
        distance_metric: str = "euclidean",
        model_regressor: Any = None,
        sampling_method: str = "gaussian",
    ) -> list[Explanation]:
        """`explain_instance` for several rows, which share the model's batches. lime has no such method."""
        method = self._method(num_features, distance_metric, model_regressor)
        if sampling_method != "gaussian":
            raise refuse(f"sampling_method={sampling_method!r}", "Leave it out: it has no effect on bins.")
        rows = [self._as_row(row) for row in data_rows]
        if self.mode == "regression":
            return self._explain_regression(rows, predict_fn, method, num_samples)

        explainer = Explainer(predict_fn, self._table)
        scores = class_scores(predict_fn, np.stack(rows))
        class_names = name_classes(explainer, self.class_names, scores.shape[1])
        targets = [choose_labels(row_scores, labels, top_labels) for row_scores in scores]
        natives = explain_all(explainer, rows, targets, method, num_samples, self.seed)

        results = []
        for row, row_scores, native in zip(rows, scores, natives, strict=True):
            result = Explanation(self._domain_mapper(row), self.mode, class_names)
            self._fill(result, native, ranked=bool(top_labels))
            result.predict_proba = row_scores
            results.append(result)
        return results

    def _explain_regression(
        self, rows: Sequence[Array], predict_fn: Predict, method: Lime, num_samples: int
    ) -> list[Explanation]:
        regressor = _Regressor(predict_fn)
        targets = [[0]] * len(rows)
        natives = explain_all(Explainer(regressor, self._table), rows, targets, method, num_samples, self.seed)

        results = []
        for row, native in zip(rows, natives, strict=True):
            result = Explanation(self._domain_mapper(row), self.mode, ["negative", "positive"])
            self._fill(result, native, ranked=False)
            result.predicted_value = np.float64(native.prediction.item())
            result.min_value = np.float64(regressor.low)
            result.max_value = np.float64(regressor.high)
            # lime holds a regression's weights under label 1, and their negatives under label 0.
            result.intercept[1] = result.intercept[0]
            result.local_exp[1] = result.local_exp[0]
            result.local_exp[0] = [(id_, -weight) for id_, weight in result.local_exp[1]]
            results.append(result)
        return results

    def _as_row(self, row: Any) -> Array:
        """A row as `[columns]` float64. One that has the columns' names is aligned by them."""
        names = self._frame_columns or self.feature_names
        if is_frame(row) and len(row) == 1:
            (row,) = records(row)
        if hasattr(row, "keys") and set(names) <= set(row.keys()) and _are_distinct(names):
            row = [row[name] for name in names]
        elif isinstance(row, Mapping):
            row = list(row.values())
        numbers = _as_numbers(row, "data_row")
        n_columns = len(self.feature_names)
        if numbers.shape not in ((n_columns,), (1, n_columns)):
            raise ValueError(f"data_row has shape {list(numbers.shape)}. Give one row of {n_columns} numbers.")
        return numbers.ravel()

    def _domain_mapper(self, row: Array) -> TableDomainMapper:
        cells = [self._namer.name_cell(column, value) for column, value in enumerate(row.tolist())]
        return TableDomainMapper(
            feature_names=[cell.name for cell in cells],
            feature_values=[cell.value for cell in cells],
            discretized_feature_names=[cell.condition for cell in cells],
        )


def _are_distinct(names: Sequence[Any]) -> bool:
    return len(set(names)) == len(names)


def _feature_names(names: Iterable[Any] | None, frame_columns: list[Any] | None, n_columns: int) -> list[str]:
    """The user's names, or else a DataFrame's, or else the columns' indices."""
    if names is None:
        names = frame_columns or range(n_columns)
    strings = [str(name) for name in names]
    if len(strings) != n_columns:
        raise ValueError(f"There are {len(strings)} feature_names for {n_columns} columns. Give one each.")
    return strings


def _check_categorical(features: Sequence[int], names: Mapping[int, Any], n_columns: int) -> None:
    if not hasattr(names, "keys"):
        raise TypeError("categorical_names must map a column's index to its names, as in {2: ['red', 'green']}.")
    unknown = [column for column in features if column not in range(n_columns)]
    if unknown:
        raise ValueError(
            f"categorical_features has {unknown[0]!r}. Give indices of columns, from 0 to {n_columns - 1}."
        )
    unused = [column for column in names if column not in features]
    if unused:
        warnings.warn(
            f"categorical_names has no effect on column {unused[0]!r}. Add its index to categorical_features.",
            stacklevel=3,
        )


def _as_numbers(table: Any, option: str) -> Array:
    if hasattr(table, "toarray"):
        raise refuse(f"sparse {option}", "Make it dense with .toarray().")
    try:
        numbers: Array = as_array(table).astype(float)
    except (TypeError, ValueError):
        raise TypeError(
            f"{option} must hold numbers. Encode each category as a code, or use gpuxai.TabularExplainer, "
            "which takes a DataFrame as it is."
        ) from None
    return numbers
