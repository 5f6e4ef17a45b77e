"""lime's explainer of tables."""

import copy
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
    ByColumn,
    LimeBase,
    Predict,
    Weights,
    choose_labels,
    class_scores,
    explain_all,
    name_classes,
    refuse,
)
from gpuxai.compat.lime.explanation import DomainMapper, Explanation
from gpuxai.core.checks import one_of
from gpuxai.core.explanation import Explanation as Native
from gpuxai.engine.model import Model
from gpuxai.engine.outputs import to_scores
from gpuxai.explainers.base import Explainer
from gpuxai.explainers.table import TabularExplainer
from gpuxai.io.arrays import as_array, is_frame
from gpuxai.maskers.table.bins import bin_edges

_BINS = {"quartile": 4, "decile": 10}


@dataclass(frozen=True)
class TableDomainMapper(DomainMapper):
    feature_names: Sequence[str]
    feature_values: Sequence[str]
    discretized_feature_names: Sequence[str]

    def map_exp_ids(self, exp: Weights) -> list[tuple[str, float]]:
        return [(self.discretized_feature_names[id_], weight) for id_, weight in exp]

    def html(self, native: Native, row: int, exp: Weights, show_table: bool = True, show_all: bool = False) -> str:
        weights = (dict.fromkeys(range(len(self.feature_names)), 0.0) if show_all else {}) | dict(exp)
        cells = [(self.feature_names[id_], self.feature_values[id_], weight) for id_, weight in weights.items()]
        return markup.row(cells) if show_table else ""


class _Binned(ByColumn, TabularExplainer):
    """lime is given the data once and a model with each row, so one binning serves many models."""

    def of(self, predict: Predict) -> Self:
        explainer = copy.copy(self)
        explainer._binning = self._binning
        Explainer.__init__(explainer, predict, Model(predict, precision="full"), None)
        return explainer


class _Regressor:
    """Notes the range of a regressor's outputs, which lime reports."""

    def __init__(self, predict: Predict) -> None:
        self._predict, self.low, self.high = predict, math.inf, -math.inf

    def __call__(self, rows: Array) -> Tensor:
        outputs = to_scores(self._predict(rows), len(rows))
        if outputs.shape[1] > 1:
            raise ValueError(
                f"With mode='regression' the model must return one number for each row, not {outputs.shape[1]}. "
                "Pass a function that picks one, or use mode='classification'."
            )
        self.low, self.high = min(self.low, float(outputs.min())), max(self.high, float(outputs.max()))
        return outputs


class LimeTabularExplainer(LimeBase):
    """`lime.lime_tabular.LimeTabularExplainer`, on `gpuxai.TabularExplainer`.

    The data are numbers. `categorical_features` are the places of columns that hold codes, and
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
        if not isinstance(discretizer, str) or discretizer not in _BINS:
            raise refuse(f"discretizer={discretizer!r}", "Use 'quartile' or 'decile'.")
        if sample_around_instance:
            raise refuse("sample_around_instance", "Leave it out: it has no effect on columns that are cut into bins.")
        if training_data_stats is not None:
            raise refuse("training_data_stats", "Give a sample of the rows as training_data.")
        if training_labels is not None:
            warnings.warn("training_labels has no effect on quartiles or deciles. Leave it out.", stacklevel=2)
        self.mode, self.class_names = mode, class_names
        self.categorical_features = [] if categorical_features is None else list(categorical_features)
        self.categorical_names = {} if categorical_names is None else categorical_names
        if not hasattr(self.categorical_names, "keys"):
            raise TypeError("categorical_names must map a column's place to its names, as in {2: ['red', 'green']}.")
        self._columns = list(training_data.columns) if is_frame(training_data) else None
        data = _as_numbers(training_data, "training_data")
        if data.ndim != 2:
            raise ValueError(f"training_data must be a table, [rows, columns], not of shape {list(data.shape)}.")
        places = range(data.shape[1])
        self.feature_names = list(map(str, (self._columns or places) if feature_names is None else feature_names))
        if len(self.feature_names) != len(places):
            raise ValueError(
                f"There are {len(self.feature_names)} feature_names for {len(places)} columns. Give one each."
            )
        if unknown := [column for column in self.categorical_features if column not in places]:
            raise ValueError(
                f"categorical_features has {unknown[0]!r}. Give places of columns, from 0 to {places[-1]}."
            )
        if unused := [column for column in self.categorical_names if column not in self.categorical_features]:
            warnings.warn(
                f"categorical_names has no effect on column {unused[0]!r}. Add its place to categorical_features.",
                stacklevel=2,
            )
        if not discretize_continuous and len(set(self.categorical_features)) < len(places):
            raise refuse("discretize_continuous=False", "Leave it out, or use discretizer='decile' for finer bins.")
        self._binned = _Binned(
            len,
            data,
            feature_names=self.feature_names if len(set(self.feature_names)) == len(places) else None,
            categorical=self.categorical_features,
            n_bins=_BINS[discretizer],
        )
        # Each value of a column with one or two is a bin, which lime nonetheless names by its range.
        self._edges, self._values = list(self._binned._binning.edges), {}
        for place in places:
            if self._edges[place] is None and place not in self.categorical_features:
                values = data[np.isfinite(data[:, place]), place]
                self._values[place] = distinct = np.unique(values)
                self._edges[place] = bin_edges(values, _BINS[discretizer]) if len(distinct) > 1 else distinct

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
        return self._explain_all([data_row], predict_fn, *options)[0]

    def _explain_all(
        self,
        data_rows: Sequence[Any],
        predict: Predict,
        labels: Iterable[int] = (1,),
        top_labels: int | None = None,
        num_features: int = 10,
        num_samples: int = 5000,
        distance_metric: str = "euclidean",
        model_regressor: Any = None,
        sampling_method: str = "gaussian",
    ) -> list[Explanation]:
        method = self._method(num_features, distance_metric, model_regressor)
        if sampling_method != "gaussian":
            raise refuse(f"sampling_method={sampling_method!r}", "Leave it out: it has no effect on bins.")
        rows = [self._as_row(row) for row in data_rows]
        regressor = _Regressor(predict) if self.mode == "regression" else None
        explainer = self._binned.of(regressor or predict)
        if regressor:
            names, targets = ["negative", "positive"], [[0]] * len(rows)
        else:
            scores = class_scores(predict, np.stack(rows))
            names = name_classes(explainer, self.class_names, scores.shape[1])
            targets = [choose_labels(own, labels, top_labels) for own in scores]
        results = []
        for place, native in enumerate(explain_all(explainer, rows, targets, method, num_samples, self.seed)):
            results.append(result := Explanation(self._mapper(rows[place]), self.mode, names))
            self._fill(result, native, bool(top_labels) and not regressor)
            if regressor:
                result.predicted_value = np.float64(native.prediction.item())
                result.min_value, result.max_value = np.float64(regressor.low), np.float64(regressor.high)
                result.intercept[1], result.local_exp[1] = result.intercept[0], result.local_exp[0]
                result.local_exp[0] = [(id_, -weight) for id_, weight in result.local_exp[1]]
            else:
                result.predict_proba = scores[place]
        return results

    def _as_row(self, row: Any) -> Array:
        columns = self._columns or self.feature_names
        if hasattr(row, "iloc") and set(columns) <= set(row.keys()) and len(set(columns)) == len(columns):
            row = row[columns]
        numbers, width = _as_numbers(row, "data_row"), len(self.feature_names)
        if numbers.shape not in ((width,), (1, width)):
            raise ValueError(f"data_row has shape {list(numbers.shape)}. Give one row of {width} numbers.")
        return numbers.ravel()

    def _mapper(self, row: Array) -> TableDomainMapper:
        described = [self._describe(place, value) for place, value in enumerate(row.tolist())]
        return TableDomainMapper(*map(list, zip(*described, strict=True)))

    def _describe(self, place: int, value: float) -> tuple[str, str, str]:
        """A cell's name and value in lime's table, and the condition that its weight is for."""
        name, edges, shown = self.feature_names[place], self._edges[place], f"{value:.2f}"
        if math.isnan(value):
            return name, shown, f"{name} is missing"
        if edges is None:
            code: Any = int(value) if value.is_integer() else value
            condition = f"{name}={self.categorical_names[place][code] if place in self.categorical_names else code}"
            return condition, "True", condition
        # The model is given such a value itself, so its weight is not that of a range.
        if self._binned._binning._is_far(place, value) or value not in self._values.get(place, [value]):
            return name, shown, f"{name}={shown}"
        above = int(edges.searchsorted(value))
        if above == len(edges):
            return name, shown, f"{name} > {edges[-1]:.2f}"
        return name, shown, f"{edges[above - 1]:.2f} < " * (above > 0) + f"{name} <= {edges[above]:.2f}"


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
