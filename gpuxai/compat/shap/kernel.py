"""KernelExplainer: from its arguments to a TabularExplainer, and from explanations to its arrays."""

import copy
import gc
import re
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpuxai.compat.shap.method import KernelShap, log_odds
from gpuxai.core.checks import one_of, whole_number
from gpuxai.core.explanation import Cells
from gpuxai.core.extras import import_extra
from gpuxai.engine.core import Engine
from gpuxai.engine.cost import LEAST_COSTLY, counting
from gpuxai.explainers.table import TabularExplainer
from gpuxai.io.arrays import as_array, is_frame
from gpuxai.maskers.table.rows import RowMasker, TableMasker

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
        self.model, self.data, self._seed = model, data, whole_number("seed", seed, 0)

        rows, weights, groups = _background(data)
        self._columns = list(rows.columns) if is_frame(rows) else None
        self.data_feature_names = self._columns if feature_names is None else list(feature_names)
        self._groups = groups
        fitted_on = getattr(getattr(model, "__self__", model), "feature_names_in_", None)
        known = (self._columns, fitted_on, feature_names)
        self._names = next((list(names) for names in known if names is not None and groups is None), [])
        if fitted_on is None:
            rows = as_array(rows)
        elif not is_frame(rows):
            rows = import_extra("pandas").DataFrame(rows, columns=fitted_on)
        self._table = _Table(model, rows, weights, groups)
        mean, slight = self._table.first_look()
        self._may_take_masks = not slight and len(rows) == 1 and bool((as_array(rows) == 0).all())
        self._n_outputs = len(mean)
        self._vector_out = len(mean) > 1 or self._table.note_axes.n_axes > 1
        self._expect(log_odds(mean) if self.link == "logit" else mean)

    def _expect(self, base: Tensor) -> None:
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
        table = X if is_frame(X) or hasattr(X, "to_frame") else as_array(X)
        if table.ndim not in (1, 2) or not len(table):
            raise ValueError(f"X must be one row or a table of at least one, not of shape {list(table.shape)}.")
        rows, order = self._arranged(table)
        # Rows of ones over a row of zeros are how an image's segments are passed. Such a model is worth a surrogate.
        masks = self._may_take_masks and bool((as_array(rows) == 1).all())
        method = KernelShap(
            estimator="surrogate" if masks else "auto",
            nsamples=None if nsamples == "auto" else whole_number("nsamples", nsamples, 1),
            logit=self.link == "logit",
            top_k=_top_k(l1_reg),
        )
        targets = [list(range(self._n_outputs))] * len(rows)
        progress, found = False if silent else None, []
        explainer = self._table.at(self._precision) if masks else self._table
        for one in explainer.explain_many(rows, method, targets=targets, seed=self._seed, progress=progress):
            found.append(one.values.T[order].double().numpy())
            self._expect(one.base)  # the model may have been trained since it was last asked
            if gc_collect:
                gc.collect()
        values = np.stack(found) if self._vector_out else np.stack(found)[:, :, 0]
        return values[0] if table.ndim == 1 else values

    def __call__(self, X: Any, l1_reg: str | float | None = False, silent: bool = False) -> Any:
        """The values as a `shap.Explanation`."""
        shap, start = import_extra("shap"), time.perf_counter()
        values, data = self.shap_values(X, l1_reg=l1_reg, silent=silent), as_array(X)
        names = list(X.keys()) if hasattr(X, "keys") else self.data_feature_names
        if data.ndim == 1:
            values, data = values[None], data[None]
        explanation = shap.Explanation(
            values,
            base_values=np.stack([self.expected_value] * len(values)),
            data=data if self._groups is None else data[:, [group[0] for group in self._groups]],
            feature_names=names if self._groups is None else list(self.data.group_names),
            compute_time=time.perf_counter() - start,
        )
        return explanation[0] if np.ndim(X) == 1 else explanation

    def _arranged(self, table: Any) -> tuple[Any, Any]:
        """The rows in the background's order, and the index that puts features back in the order of the caller."""
        order: Any = slice(None)
        if self._groups is not None:  # the engine sets groups in the order of their first columns
            order = np.argsort(np.argsort([min(group) for group in self._groups]))
        if hasattr(table, "keys") and (names := list(table.keys())) != (known := self._names):
            odd = [name for name in (*names, *known) if name not in names or name not in known]
            if not odd and len(names) == len(known) == len(set(known)):
                table, order = table[known], [known.index(name) for name in names]
            elif self._columns is not None and list(range(len(known))) not in (names, known):  # places name nothing
                raise ValueError(f"X and the background differ in the columns {odd[:5]}. Give both the same ones.")
        if is_frame(table) and table.dtypes.nunique() > 1:
            table = table.astype(object)  # so that no column takes another's type
        return np.atleast_2d(as_array(table)), order


def _background(data: Any) -> tuple[Any, Any, list[list[int]] | None]:
    """The rows, their weights, and the groups of columns, if any."""
    if not hasattr(data, "group_names"):
        return data.to_frame().T.infer_objects() if hasattr(data, "to_frame") and data.ndim == 1 else data, None, None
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


class _Table(TabularExplainer):
    def __init__(self, model: Any, rows: Any, weights: Any, groups: list[list[int]] | None) -> None:
        self.note_axes = _NoteAxes()
        super().__init__(model, rows, weights=weights, groups=groups, output=self.note_axes)

    def at(self, precision: str) -> "_Table":
        twin = copy.copy(self)
        twin._model = copy.copy(self._model)
        twin._model.precision = precision
        return twin

    def _cells(self, masker: RowMasker) -> Cells:
        """shap's results have no use for a row in words, which would take longer than a small model does."""
        return Cells((), ())

    def first_look(self) -> tuple[Tensor, bool]:
        """Each output's mean over the background, `[C]`, and whether the model is a small one of PyTorch's."""
        background = self._background
        played = torch.arange(len(background.names))
        masker = TableMasker(background, background.schema, background.data[0], played, self._home)
        hidden = torch.zeros((masker.n_backgrounds, masker.n_features), dtype=torch.bool)
        with self._model.evaluating(self._model.device(masker.device)), counting() as work:
            (scores,) = Engine(self._model, masker).scores(masker, [hidden], [torch.arange(len(hidden))])
        scores = scores.cpu().double()
        if (slight := work.is_slight(len(scores), LEAST_COSTLY)) and self._model.module is None:
            self._model.batch_size = _CACHED_ROWS
        return scores.mean(0) if masker.weights is None else masker.weights @ scores, slight
