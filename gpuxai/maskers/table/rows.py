"""Hiding the columns of one row behind those of background rows."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.explanation import Cells
from gpuxai.core.features import Features, one_fit_budget, usual_budget
from gpuxai.core.masker import Description, DeviceMasker, Format, Rows
from gpuxai.core.model import ModelAdapter
from gpuxai.maskers.table.background import Background, has_ids
from gpuxai.maskers.table.columns import Schema

# The cells in a default batch. On a CPU, a module's activations should stay in the cache, whereas other libraries
# spend milliseconds on every call.
_CELLS_PER_GPU_BATCH = 1 << 24
_CELLS_PER_MODULE_BATCH = 1 << 17
_CELLS_PER_OTHER_BATCH = 1 << 20
_LEAST_BATCH_SIZE = 256
_LEAST_ROW_WIDTH = 32  # a narrower row counts as this wide, which bounds the rows in a batch

# By default every mask is run against every background row, if there are no more features and rows than these.
_MOST_ENUMERATED_FEATURES = 12
_MOST_ENUMERATED_ROWS = 1 << 18
# Otherwise the background rows share about this many masks, and a small background gets the usual budget for each.
_SAMPLED_ROWS = 24_000
_LEAST_USUAL_BUDGET = 4096

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, kw_only=True, eq=False)
class RowMasker(DeviceMasker):
    """What the ways of hiding columns have in common.

    A rendered part is an encoded matrix `[B, C]`, and `join` decodes the batch into the model's kind of table.
    """

    background: Background
    schema: Schema  # the background's, widened to hold this row
    row: Tensor  # [C] float64
    active: Tensor  # [D]: the indices of the background's features that have a place in a mask, in order
    input_device: torch.device
    keeps_dtype: bool = False  # a module gets the table's own dtype, such as integers, and not that of its weights

    # These two are only for the description.
    masking: dict[str, Any] = field(default_factory=dict)
    cells: Cells | None = None

    @functools.cached_property
    def features(self) -> Features:
        return Features(count=len(self.active), default_budget=usual_budget(len(self.active)), cheap=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.row),)

    @property
    def device(self) -> torch.device:
        return self.input_device

    @functools.cached_property
    def batch_key(self) -> object:
        """One schema decodes a whole batch, so rows share one only if they widened the same columns alike."""
        pairs = zip(self.schema.columns, self.background.schema.columns, strict=True)
        widened = [column for column, original in pairs if column is not original]
        widenings = [
            (one.name, str(one.dtype), one.holds_nulls, *one.codes, *one.large_integers.items()) for one in widened
        ]
        return self.input_device, self._has_ids, tuple(widenings)

    @property
    def _has_ids(self) -> bool:
        """Whether a module's row or background has a whole number that float32 would round."""
        return self.schema.is_for_module and (self.background.has_ids or has_ids(self.row))

    def describe(self) -> Description:
        names = self.background.names
        active = self.active if len(self.active) < len(names) else None
        return Description(feature_names=names, masking=self.masking, input=self.cells, active=active)

    def batch_size(self, device: torch.device) -> int:
        if device.type == "cuda":
            n_cells = _CELLS_PER_GPU_BATCH
        elif self.schema.as_tensor:
            n_cells = _CELLS_PER_MODULE_BATCH
        else:
            n_cells = _CELLS_PER_OTHER_BATCH
        return max(n_cells // max(len(self.row), _LEAST_ROW_WIDTH), _LEAST_BATCH_SIZE)

    def forms(self, model: ModelAdapter) -> Sequence["RowMasker"]:
        """A module is offered the table's own dtype before that of its weights, where the cast would lose something.

        An embedding needs integers, and a large id needs all its digits.
        """
        dtype = self.schema.dtype
        needs_integers = dtype is not None and dtype.kind in "iu" and model.has_embeddings
        if needs_integers or self._has_ids:
            return [replace(self, keeps_dtype=True), self]
        return [self]

    def join(self, parts: Sequence[Tensor]) -> Any:
        return self.schema.decode(super().join(parts))

    def _matrix_dtype(self, format: Format) -> torch.dtype:
        """The dtype to render in: that of a module's weights, or else the table's own."""
        if self.schema.dtype is None:
            return torch.float64
        if format.dtype is not None and self.schema.as_tensor and not self.keeps_dtype:
            return format.dtype
        return torch.from_numpy(np.empty(0, self.schema.dtype)).dtype

    def _column_masks(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """A function from masks of the active features `[B, D]` to masks of the columns `[B, C]`."""
        if len(self.active) == len(self.row):
            return lambda masks: masks
        # A column of an inactive feature is the same whether it is kept or hidden, so it may follow any feature.
        mask_index = torch.searchsorted(self.active, self.background.owners)
        mask_index = mask_index.clamp_max(len(self.active) - 1).to(device)
        return lambda masks: masks.gather(1, mask_index.expand(len(masks), -1))


@dataclass(frozen=True, kw_only=True, eq=False)
class TableMasker(RowMasker):
    """Takes the hidden columns from a background row, which gives SHAP's interventional values."""

    for_trees: bool = False  # the method reads the model's batches itself, and must know each column's feature

    @functools.cached_property
    def features(self) -> Features:
        background = self.background
        n_features = len(self.active)
        return Features(
            count=n_features,
            default_budget=default_budget(n_features, len(background.rows)),
            cheap=True,
            backgrounds=background.as_backgrounds,
            column_features=background.model_owners if self.for_trees else None,
        )

    def renderer(self, format: Format) -> Callable[[Rows], Tensor]:
        dtype = self._matrix_dtype(format)
        row = self.row.to(dtype).to(format.device)
        background_rows = self.background.rows_on(format.device, dtype)
        column_masks = self._column_masks(format.device)

        def render(rows: Rows) -> Tensor:
            if rows.backgrounds is None:
                hidden = background_rows[:1].repeat(len(rows.masks), 1)
            else:
                hidden = background_rows.index_select(0, rows.backgrounds)
            return overwrite(hidden, row, column_masks(rows.masks))

        return render


def default_budget(n_features: int, n_backgrounds: int) -> int:
    """The masks for each background row. Each row gets different ones, so a large background needs few for each."""
    if n_features <= _MOST_ENUMERATED_FEATURES and n_backgrounds * 2**n_features <= _MOST_ENUMERATED_ROWS:
        return 1 << n_features
    wanted = min(_SAMPLED_ROWS // n_backgrounds, usual_budget(n_features, _LEAST_USUAL_BUDGET))
    return max(wanted, one_fit_budget(n_features))


@dataclass(frozen=True, kw_only=True, eq=False)
class ShuffleMasker(RowMasker):
    """Shuffles the hidden columns among all N rows of a table, for permutation importance.

    Background i has the kept columns of row `i % N`, and the hidden columns of row `permutations[i]`.
    """

    permutations: Tensor  # [repeats * N]: permutations of the rows' indices, end to end

    def renderer(self, format: Format) -> Callable[[Rows], Tensor]:
        table = self.background.rows_on(format.device, self._matrix_dtype(format))
        permutations = self.permutations.to(format.device)
        column_masks = self._column_masks(format.device)

        def render(rows: Rows) -> Tensor:
            indices = background_indices(rows)
            hidden = table.index_select(0, permutations[indices])
            kept = table.index_select(0, indices % len(table))
            return overwrite(hidden, kept, column_masks(rows.masks))

        return render


def background_indices(rows: Rows) -> Tensor:
    """Which background each row shows, `[B]`: the first, unless the rows say."""
    if rows.backgrounds is None:
        return rows.masks.new_zeros(len(rows.masks), dtype=torch.long)
    return rows.backgrounds


def overwrite(hidden: Tensor, kept: Tensor, masks: Tensor) -> Tensor:
    """Write `kept` into `hidden` `[B, C]` where `masks` are true, and return `hidden`.

    It selects on the values' bits, as `h ^ ((h ^ k) * mask)`, which is several times faster than `torch.where`.
    """
    integer = _INTEGER_OF_SIZE[hidden.itemsize]
    bits = hidden.view(integer)
    differing = bits ^ kept.view(integer)
    bits ^= differing.mul_(masks.view(torch.uint8).to(integer))
    return hidden
