"""The sparse rows that stand in for hidden columns."""

import copy
import functools
import hashlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.explanation import Cells
from gpuxai.core.model import ModelAdapter
from gpuxai.io.arrays import is_sparse
from gpuxai.maskers.table.background import checked_weights
from gpuxai.maskers.table.columns import check_table_shape, named_columns
from gpuxai.maskers.table.fitted import fitted_indices
from gpuxai.maskers.table.row_cells import check_one_row, row_cells
from gpuxai.plots.text import stated


class SparseBackground:
    """The rows that stand in for hidden columns.

    Attributes:
        rows: `[N, C]`, in CSR format with sorted indices. It is a matrix if the user's was, and else an array.
        weights: one for each of them, summing to 1; or None if they are equal.
        n_data_rows: the rows that they were drawn from.
        is_for_module: the model is an `nn.Module`, which takes each batch as a dense tensor.
    """

    def __init__(self, table: Any, weights: Any, size: int | None, names: Sequence[Any] | None) -> None:
        check_table_shape(table.shape)
        self._given_names = None if names is None else list(names)
        self.names = tuple(map(str, named_columns(self._given_names, table.shape[1])))
        self.is_for_module = False
        self.rows = _as_csr(table)
        self.weights: Tensor | None = None
        if weights is not None:
            weights = checked_weights(weights, table.shape[0])
            self.rows = self.rows[(weights > 0).numpy()]
            self.weights = weights[weights > 0] / weights.sum()
        self.n_data_rows = self.rows.shape[0]
        if size is not None and size < self.n_data_rows:
            self._keep_sample(size)

    def _keep_sample(self, size: int) -> None:
        """Rows are drawn at random, since k-means would need dense centres, and sparse rows are all far apart."""
        rng = np.random.default_rng(0)
        if self.weights is None:
            self.rows = self.rows[np.sort(rng.choice(self.n_data_rows, size, replace=False))]
            return
        chosen, counts = np.unique(rng.choice(self.n_data_rows, size, p=self.weights.numpy()), return_counts=True)
        self.rows = self.rows[chosen]
        self.weights = torch.from_numpy(counts / size)

    def for_model(self, model: ModelAdapter) -> "SparseBackground":
        if model.fitted_columns is not None:
            indices = fitted_indices(self._given_names, len(self.names), model.fitted_columns)
            if indices not in (None, tuple(range(len(self.names)))):
                raise ValueError(
                    "The model was fitted on other columns or another order than feature_names. Use its own."
                )
        bound = copy.copy(self)
        bound.is_for_module = model.takes_tensors
        return bound

    def as_row(self, row: Any) -> Any:
        """A user's row, sparse or not, as CSR `[1, C]`: in the background's dtype if that is a float or holds it."""
        if not is_sparse(row):
            cells, _ = row_cells(row, self._given_names or self.names, named=self._given_names is not None)
            try:
                row = sys.modules["scipy.sparse"].csr_array(np.array([cells], float))
            except (TypeError, ValueError):
                raise TypeError(
                    "A row of a sparse background must hold numbers. Encode it as those rows are."
                ) from None
        check_one_row(row.shape, len(self.names))
        row = _as_csr(row.reshape((1, -1)))
        dtype = self.rows.dtype
        with np.errstate(invalid="ignore"):  # NaN has no integer
            fits = dtype.kind == "f" or (row.data.astype(dtype) == row.data).all()
        return row.astype(dtype if fits else np.result_type(dtype, row.dtype))

    @functools.cached_property
    def cells_of_zeros(self) -> Cells:
        """A row with no entries, in words. Those of all other rows share its strings."""
        return Cells((0,) * len(self.names), tuple(stated(name, 0) for name in self.names))

    @functools.cached_property
    def digest(self) -> str:
        """A fingerprint of the rows, weights and names. A saved run resumes only if it is unchanged."""
        digest = hashlib.sha256(repr(self.names).encode())
        for part in (self.rows.indptr, self.rows.indices, self.rows.data, self.weights):
            if part is not None:
                digest.update(np.asarray(part).astype(float).data)
        return digest.hexdigest()[:16]


def _as_csr(table: Any) -> Any:
    """A copy with sorted indices, and with one entry for each cell that has any."""
    if table.dtype.kind not in "fiub":
        raise TypeError(f"A sparse table must hold real numbers, not {table.dtype}.")
    rows = table.tocsr(copy=True)
    rows.sum_duplicates()
    return rows
