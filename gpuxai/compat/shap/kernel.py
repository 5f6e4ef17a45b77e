"""KernelExplainer: from its arguments to an explainer of tables, and from explanations to its arrays."""

import gc
import re
import time
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpuxai.compat.shap.method import KernelShap, log_odds
from gpuxai.core.checks import one_of, whole_number
from gpuxai.core.explanation import Cells
from gpuxai.core.extras import import_extra
from gpuxai.engine.cost import SURROGATE_WORK, counting
from gpuxai.explainers.explainer import Explainer
from gpuxai.io.arrays import as_array, collected, column_names, is_frame, is_pandas_frame
from gpuxai.maskers.table.factory import Table
from gpuxai.maskers.table.rows import RowMasker

Array = NDArray[Any]

_CACHED_ROWS = 4096  # a network hidden in a function, like any other, is fastest while its activations fit the cache


class KernelExplainer:
    """Shapley values of a function of rows, with the arguments and results of `shap.KernelExplainer`.

    Args:
        model: a function from rows to `[N]` or `[N, outputs]`. It gets arrays; a method of an estimator that was
            fitted on a DataFrame gets DataFrames.
        data: the background: an array, DataFrame or Series, or what `shap.sample` or `shap.kmeans` returns.
        link: "identity", or "logit" to explain the log-odds of the mean probability over the background.
        precision: where rows stand for an image's segments, "auto" tries 16-bit arithmetic and "full" does not.
        seed: chooses the masks.
    """

    def __init__(
        self,
        model: Any,
        data: Any,
        feature_names: Sequence[str] | None = None,
        link: Any = "identity",
        *,
        keep_index: bool = False,
        keep_index_ordered: bool = False,
        precision: str = "auto",
        seed: int = 0,
    ) -> None:
        if keep_index or keep_index_ordered:
            raise ValueError(
                f"{'keep_index' if keep_index else 'keep_index_ordered'}=True is not supported. To give the model "
                "DataFrames, use gpuxai.TabularExplainer, with the index as a column if the model reads it."
            )
        self.link = getattr(link, "__name__", str(link))
        one_of("link", self.link, ("identity", "logit"))
        one_of("precision", precision, ("auto", "full"))
        self._precision = precision
        self._seed = whole_number("seed", seed, 0)
        self.model = model
        self.data = data

        rows, weights, groups = _background(data)
        self._columns = column_names(rows) if is_frame(rows) else None
        self.data_feature_names = self._columns if feature_names is None else list(feature_names)
        self._groups = groups
        fitted_on = getattr(getattr(model, "__self__", model), "feature_names_in_", None)
        self._names = []  # the columns' names in the background's order, by which X is aligned
        if groups is None:
            named = [names for names in (self._columns, fitted_on, feature_names) if names is not None]
            self._names = list(named[0]) if named else []
        if fitted_on is None or not is_frame(rows):
            rows = as_array(rows)

        axes = _NoteAxes()
        self._explainer = Explainer(model, _UndescribedTable(rows, weights=weights, groups=groups), output=axes)
        mean, is_small_network = _mean_scores(self._explainer)
        if is_small_network and self._explainer.adapter.module is None:
            self._explainer = self._explainer.with_options(batch_size=_CACHED_ROWS)
        is_row_of_zeros = len(rows) == 1 and bool((as_array(rows) == 0).all())
        self._may_take_masks = is_row_of_zeros and not is_small_network
        self._n_outputs = len(mean)
        self._vector_out = len(mean) > 1 or axes.n_axes > 1
        self._set_expected_value(log_odds(mean) if self.link == "logit" else mean)

    def _set_expected_value(self, base: Tensor) -> None:
        self.expected_value: Any = base.double().numpy() if self._vector_out else float(base)

    def shap_values(
        self,
        X: Any,
        *,
        nsamples: int | str = "auto",
        l1_reg: str | float | None = False,
        silent: bool = False,
        gc_collect: bool = False,
    ) -> Array:
        """`[rows, features]`, or `[rows, features, outputs]`. One row of one axis gives no axis of rows.

        Args:
            nsamples: masks for each background row, beside the two ends.
            l1_reg: "num_features(k)" keeps k features for each output, as shap does. By default all are kept.
        """
        table = _as_cells(X)
        if table.ndim not in (1, 2) or not len(table):
            raise ValueError(f"X must be one row or a table of at least one, not of shape {list(table.shape)}.")
        rows, order = self._arranged(table, _names_in(X))
        # Rows of ones over a row of zeros are how an image's segments are passed. Such a model is worth a surrogate.
        takes_masks = self._may_take_masks and bool((as_array(rows) == 1).all())
        method = KernelShap(
            estimator="surrogate" if takes_masks else "auto",
            nsamples=None if nsamples == "auto" else whole_number("nsamples", nsamples, 1),
            logit=self.link == "logit",
            top_k=_top_k(l1_reg),
        )
        targets = [list(range(self._n_outputs))] * len(rows)
        progress = False if silent else None
        explainer = self._explainer.with_options(precision=self._precision) if takes_masks else self._explainer
        by_row = []
        for explanation in explainer.explain_many(rows, method, targets=targets, seed=self._seed, progress=progress):
            by_row.append(explanation.values.T[order].double().numpy())
            self._set_expected_value(explanation.base)  # the model may have been trained since it was last asked
            if gc_collect:
                gc.collect()
        values = np.stack(by_row) if self._vector_out else np.stack(by_row)[:, :, 0]
        return values[0] if table.ndim == 1 else values

    def __call__(self, X: Any, l1_reg: str | float | None = False, silent: bool = False) -> Any:
        """The values as a `shap.Explanation`."""
        shap = import_extra("shap")
        start = time.perf_counter()
        values = self.shap_values(X, l1_reg=l1_reg, silent=silent)
        data = as_array(X)
        names = _names_in(X) or self.data_feature_names
        is_one_row = data.ndim == 1
        if is_one_row:
            values, data = values[None], data[None]
        explanation = shap.Explanation(
            values,
            base_values=np.stack([self.expected_value] * len(values)),
            data=data if self._groups is None else data[:, [group[0] for group in self._groups]],
            feature_names=names if self._groups is None else list(self.data.group_names),
            compute_time=time.perf_counter() - start,
        )
        return explanation[0] if is_one_row else explanation

    def _arranged(self, table: Array, given_names: list[Any] | None) -> tuple[Any, Any]:
        """The rows in the background's order, and the index that puts features back in the order of the caller."""
        order: Any = slice(None)
        if self._groups is not None:  # the engine sets groups in the order of their first columns
            order = np.argsort(np.argsort([min(group) for group in self._groups]))
        known = self._names
        names = given_names or known
        if names != known:
            unmatched = [name for name in (*names, *known) if name not in names or name not in known]
            is_numbered = list(range(len(known))) in (names, known)  # positions name nothing
            if not unmatched and len(names) == len(known) == len(set(known)):
                table = table[..., [names.index(name) for name in known]]
                order = [known.index(name) for name in names]
            elif self._columns is not None and not is_numbered:
                raise ValueError(
                    f"X and the background differ in the columns {unmatched[:5]}. Give both the same ones."
                )
        return np.atleast_2d(table), order


def _names_in(table: Any) -> list[Any] | None:
    """The columns of a frame, or the index of a pandas Series."""
    if is_frame(table):
        return column_names(table)
    return list(table.keys()) if hasattr(table, "keys") else None


def _as_cells(table: Any) -> Array:
    if is_pandas_frame(table) and table.dtypes.nunique() > 1:
        table = table.astype(object)  # so that no column takes another's type
    cells: Array = as_array(table)
    return cells


def _background(data: Any) -> tuple[Any, Any, list[list[int]] | None]:
    """The rows, their weights, and the groups of columns, if any."""
    if not hasattr(data, "group_names"):
        is_series = hasattr(data, "iloc") and data.ndim == 1
        rows = data.to_frame().T.infer_objects() if is_series else collected(data)
        return rows, None, None
    if data.transposed:
        raise ValueError("A transposed DenseData is not supported. Give it a row for each sample.")
    groups = [list(map(int, group)) for group in data.groups or ()]
    plain = groups == [[column] for column in range(len(groups))]
    rows = data.data
    if plain and hasattr(data.group_names, "to_frame"):  # shap.kmeans keeps the columns of a DataFrame
        rows = import_extra("pandas").DataFrame(rows, columns=data.group_names)
    return rows, data.weights, None if plain else groups


def _top_k(l1_reg: str | float | None) -> int | None:
    if not l1_reg:
        return None
    if match := re.fullmatch(r"num_features\((\d+)\)", str(l1_reg)):
        return whole_number("The k of l1_reg", int(match[1]), 1)
    raise ValueError(f"l1_reg={l1_reg!r} is not supported. Use 'num_features(k)', or False to keep every feature.")


class _NoteAxes:
    """Passes on the model's output. The engine treats `[N]` and `[N, 1]` alike, and shap's results do not."""

    n_axes = 1

    def __call__(self, returned: Any) -> Any:
        self.n_axes = getattr(returned, "ndim", 1)
        return returned


class _UndescribedTable(Table):
    def cells(self, masker: RowMasker) -> Cells:
        """shap's results have no use for a row in words, which would take longer than a small model does."""
        return Cells((), ())


def _mean_scores(explainer: Explainer) -> tuple[Tensor, bool]:
    """Each output's mean over the background, `[C]`, and whether the model is a small one of PyTorch's."""
    table = cast(Table, explainer.masker)
    background = table.background
    n_rows = len(background.rows)
    hidden = torch.zeros((n_rows, len(background.names)), dtype=torch.bool)
    with counting() as work:
        scores = explainer.scores(table.whole_rows(background), hidden, torch.arange(n_rows))
    scores = scores.cpu().double()
    mean = scores.mean(0) if background.weights is None else background.weights @ scores
    return mean, work.is_under(SURROGATE_WORK, n_rows)
