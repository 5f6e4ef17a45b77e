"""Hiding the columns of a sparse row behind those of sparse background rows, with no dense copy of either.

An entry that is stored as zero is kept apart from one that is absent, since XGBoost reads an absent one as missing.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.explanation import Cells
from gpuxai.core.features import MAX_FEATURES, Backgrounds, Differences, Features
from gpuxai.core.masker import Description, DeviceMasker, Format, Rows
from gpuxai.core.method import Needs
from gpuxai.maskers.table.rows import background_indices, default_budget
from gpuxai.maskers.table.sparse_background import SparseBackground
from gpuxai.plots.text import stated

# A default batch has about so many stored entries, or for a module so many cells, within these limits on its rows.
_ENTRIES_PER_BATCH = 1 << 18
_CELLS_PER_MODULE_BATCH = 1 << 22
_MOST_ROWS_PER_BATCH = 4096

# Anchors take a multiple of the default budget. Each of their masks is run with one background row, and not with all.
_DECISION_BUDGET = 10_000


class _Pairs(NamedTuple):
    """For each background row in turn, an entry for each column that it or the explained row stores.

    The last axis of `values` and `stored` is a mask's entry: the background's at 0, and the explained row's at 1.
    """

    starts: Any  # [N + 1]: where each background's entries start
    columns: Any  # [E]
    values: Any  # [E, 2]
    stored: Any  # [E, 2] bool
    differs: Any  # [E] bool

    @staticmethod
    def of(row: Any, background: Any) -> "_Pairs":
        """SciPy finds the union, as a sum of two patterns in which 1 marks one side's entries and 2 the other's."""
        n_rows = background.shape[0]
        repeated = row[np.zeros(n_rows, np.intp)]
        sides = _pattern(background, 1) + _pattern(repeated, 2)
        stored = np.stack([sides.data != 2, sides.data != 1], 1)
        values = np.zeros(stored.shape, row.dtype)
        values[stored[:, 0], 0] = background.data
        values[stored[:, 1], 1] = repeated.data

        is_nan = values != values
        same_value = (values[:, 0] == values[:, 1]) | is_nan.all(1)
        return _Pairs(sides.indptr.astype(np.int64), sides.indices, values, stored, ~(same_value & stored.all(1)))

    @property
    def differing_starts(self) -> Any:
        """As `starts`, among the entries that differ."""
        return np.append(0, self.differs.cumsum())[self.starts]


def _pattern(rows: Any, mark: int) -> Any:
    marks = np.full(len(rows.data), mark, np.int8)
    return sys.modules["scipy.sparse"].csr_array((marks, rows.indices, rows.indptr), rows.shape)


def sparse_masker(background: SparseBackground, row: Any, needs: Needs) -> "SparseMasker":
    """The features are the columns in which the row differs from some background row."""
    if needs.decision and background.weights is not None:
        raise ValueError("Anchors draw a sparse background's rows with equal chances. Leave out weights.")
    row = background.as_row(row)
    pairs = _Pairs.of(row, background.rows)
    n_backgrounds, n_columns = background.rows.shape
    differing_columns = pairs.columns[pairs.differs]
    # Trees may give credit to any column, if they follow their training rows.
    for_trees = needs.reads == "trees"
    active = np.arange(n_columns) if for_trees else np.unique(differing_columns)
    features = active.searchsorted(differing_columns)
    if len(active) == 0:  # a mask needs a feature
        active = np.zeros(1, np.intp)

    places = np.zeros(len(pairs.columns), np.int32)  # an entry that does not differ may follow any place in the mask
    differences = None
    if needs.backgrounds_apart and n_backgrounds > 1:
        starts = pairs.differing_starts
        sizes = np.diff(starts)
        places[pairs.differs] = np.arange(len(features)) - starts[:-1].repeat(sizes)
        differences = Differences(torch.from_numpy(features).split(sizes.tolist()), len(active))
        n_places = max(1, int(sizes.max()))
    else:
        places[pairs.differs] = features
        n_places = len(active)
    if not for_trees:
        _check_size(n_places, is_for_all_rows=differences is None and n_backgrounds > 1)

    return SparseMasker(
        background=background,
        row=row,
        pairs=pairs,
        places=places,
        active=torch.from_numpy(active).long(),
        mask_features=Features(
            count=n_places,
            default_budget=_DECISION_BUDGET if needs.decision else default_budget(n_places, n_backgrounds),
            cheap=True,
            backgrounds=Backgrounds(n_backgrounds, background.weights),
            differences=differences,
            column_features=torch.arange(n_columns) if for_trees else None,
        ),
    )


def _check_size(n_features: int, is_for_all_rows: bool) -> None:
    if n_features <= MAX_FEATURES:
        return
    if is_for_all_rows:
        raise ValueError(
            f"This row differs from the background in {n_features:,} columns, and the limit is {MAX_FEATURES:,}. "
            "Use method='shap', which takes each background row apart; or fewer rows, as with n_background=10; or "
            "one row of zeros as the background, which explains the row's own entries."
        )
    raise ValueError(
        f"This row differs from one background row in {n_features:,} columns, and the limit is {MAX_FEATURES:,}. "
        "Explain a model of fewer columns, or use method='tree' for a tree ensemble."
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class SparseMasker(DeviceMasker):
    """Takes the hidden columns from a background row. A rendered part is a CSR matrix, or a module's dense tensor."""

    background: SparseBackground
    row: Any  # CSR [1, C]
    pairs: _Pairs
    places: Any  # [E]: the place in a mask that each entry of `pairs` follows
    active: Tensor  # the columns that get values, in order
    mask_features: Features = field(repr=False)

    @property
    def features(self) -> Features:
        return self.mask_features

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.row.shape[1],)

    @property
    def batch_key(self) -> object:
        """Each masker is as large as the background, and has rows enough for its batches unless that is one row."""
        return self.row.dtype if self.features.backgrounds.count == 1 else id(self)

    def describe(self) -> Description:
        background = self.background
        values = list(background.cells_of_zeros.values)
        conditions = list(background.cells_of_zeros.conditions)
        for column, value in zip(self.row.indices.tolist(), self.row.data.tolist(), strict=True):
            values[column] = None if value != value else value
            conditions[column] = stated(background.names[column], values[column])
        masking = {
            "data_rows": background.n_data_rows,
            "fill": "background",
            "background_rows": background.rows.shape[0],
            "weighted": background.weights is not None,
        }
        cells = Cells(tuple(values), tuple(conditions))
        return Description(feature_names=background.names, masking=masking, input=cells, active=self.active)

    def batch_size(self, device: torch.device) -> int:
        if self.background.is_for_module:
            n_rows = _CELLS_PER_MODULE_BATCH // self.shape[0]
        else:
            n_rows = _ENTRIES_PER_BATCH * self.features.backgrounds.count // max(1, len(self.places))
        return min(max(1, n_rows), _MOST_ROWS_PER_BATCH)

    def renderer(self, format: Format) -> Callable[[Rows], Any]:
        def render(rows: Rows) -> Any:
            batch = self._render(rows.host_masks.numpy(), background_indices(rows).cpu().numpy())
            if not self.background.is_for_module:
                return batch
            return torch.from_numpy(batch.toarray()).to(format.device, format.dtype)

        return render

    def _render(self, masks: Any, backgrounds: Any) -> Any:
        pairs = self.pairs
        starts = pairs.starts[backgrounds]
        counts = pairs.starts[backgrounds + 1] - starts
        bounds = np.append(0, counts.cumsum())  # of each mask's entries in the batch
        entries = np.arange(bounds[-1]) + (starts - bounds[:-1]).repeat(counts)
        mask_starts = (np.arange(len(masks)) * masks.shape[1]).repeat(counts)
        chosen = 2 * entries + masks.ravel().take(mask_starts + self.places.take(entries))

        stored = np.flatnonzero(pairs.stored.ravel().take(chosen))
        values = pairs.values.ravel().take(chosen.take(stored))
        # scikit-learn's trees take only 32-bit indices.
        columns = pairs.columns.take(entries.take(stored)).astype(np.int32, copy=False)
        row_starts = stored.searchsorted(bounds).astype(np.int32)
        return type(self.background.rows)((values, columns, row_starts), (len(masks), self.shape[0]))

    def join(self, parts: Sequence[Any]) -> Any:
        if len(parts) == 1 or self.background.is_for_module:
            return super().join(parts)
        return sys.modules["scipy.sparse"].vstack(parts, "csr")
