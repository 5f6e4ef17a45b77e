"""A row's cells in lime's own words, such as "1.30 < width <= 1.80" or "colour=red"."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuxai.compat.lime.base import Array
from gpuxai.maskers.table.binning import Binning, bin_edges


class NamedCell(NamedTuple):
    name: str  # this and the value are what lime's table of the row shows
    value: str
    condition: str  # what the weight is for


class CellNamer:
    """Names each cell by its bin in the training data."""

    def __init__(
        self,
        data: Array,
        binning: Binning,
        n_bins: int,
        feature_names: Sequence[str],
        categorical_features: Collection[int],
        categorical_names: Mapping[int, Any],
    ) -> None:
        self._binning = binning
        self._feature_names = feature_names
        self._categorical_names = categorical_names

        # In a column of one or two values, gpuxai makes a bin of each. lime nonetheless names that by a range.
        self._edges = list(binning.edges)  # in the end, None only for a categorical column
        self._only_values: dict[int, Array] = {}
        for column, edges in enumerate(binning.edges):
            if edges is None and column not in categorical_features:
                values = data[np.isfinite(data[:, column]), column]
                distinct = np.unique(values)
                self._only_values[column] = distinct
                self._edges[column] = bin_edges(values, n_bins) if len(distinct) > 1 else distinct

    def name_cell(self, column: int, value: float) -> NamedCell:
        name = self._feature_names[column]
        edges = self._edges[column]
        shown = f"{value:.2f}"
        if math.isnan(value):
            return NamedCell(name, shown, f"{name} is missing")
        if edges is None:
            condition = f"{name}={self._category(column, value)}"
            return NamedCell(condition, "True", condition)
        if self._is_a_bin_by_itself(column, value):
            return NamedCell(name, shown, f"{name}={shown}")
        return NamedCell(name, shown, _range_condition(name, edges, value))

    def _category(self, column: int, value: float) -> Any:
        code = int(value) if value.is_integer() else value
        if column in self._categorical_names:
            return self._categorical_names[column][code]
        return code

    def _is_a_bin_by_itself(self, column: int, value: float) -> bool:
        """Nothing in the data can stand for such a value. The model is given the value itself, and not a range."""
        if column in self._only_values:
            return value not in self._only_values[column]
        return self._binning.is_outlier(column, value)


def _range_condition(name: str, edges: Array, value: float) -> str:
    n_edges_below = int(edges.searchsorted(value))
    if n_edges_below == len(edges):
        return f"{name} > {edges[-1]:.2f}"
    if n_edges_below == 0:
        return f"{name} <= {edges[0]:.2f}"
    return f"{edges[n_edges_below - 1]:.2f} < {name} <= {edges[n_edges_below]:.2f}"
