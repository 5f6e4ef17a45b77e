"""Hiding the columns of one row behind those of background rows."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.game import Format, Masker, Rows
from gpuxai.maskers.table.background import Background
from gpuxai.maskers.table.columns import Schema

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_EXACT_ROWS = 1 << 18  # by default every mask is played, against every background, if that takes no more rows
_SAMPLED_ROWS = 24_000


@dataclass(frozen=True)
class RowMasker(Masker):
    """What the ways of hiding columns have in common. Only the features in `played` have a place in a mask."""

    background: Background
    schema: Schema  # the background's, widened for this row
    row: Tensor  # [C] float64
    played: Tensor
    home: torch.device
    as_given: bool = False  # a module gets the table's own type, as an embedding needs, and not that of its weights

    @property
    def n_features(self) -> int:
        return len(self.played)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.row),)

    @property
    def device(self) -> torch.device:
        return self.home

    @functools.cached_property
    def _own_dtype(self) -> Any:
        return self.schema.dtype

    @functools.cached_property
    def kind(self) -> Hashable:
        pairs = zip(self.schema.columns, self.background.schema.columns, strict=True)
        return self.home, tuple((c.name, str(c.dtype), *c.places) for c, before in pairs if c is not before)

    @property
    def cheap(self) -> bool:
        return True

    def batch_size(self, device: torch.device) -> int:
        """A module's activations should stay in the cache; other libraries spend milliseconds on every call."""
        entries = 1 << (24 if device.type == "cuda" else 17 if self.schema.container == "tensor" else 20)
        return min(max(entries // len(self.row), 256), entries // 32)

    def _dtype(self, format: Format) -> torch.dtype:
        if format.dtype is not None and self.schema.container == "tensor" and not self.as_given:
            return format.dtype
        return torch.from_numpy(np.empty(0, self._own_dtype)).dtype

    def _spread(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """From `[B, D]` to `[B, C]`. A column that is not played is the same either way, so it follows any feature."""
        if len(self.played) == len(self.row):
            return lambda by_feature: by_feature
        places = torch.searchsorted(self.played, self.background.owners).clamp_max(len(self.played) - 1).to(device)
        return lambda by_feature: by_feature.gather(1, places.expand(len(by_feature), -1))

    def join(self, parts: Sequence[Tensor]) -> Any:
        return self.schema.decode(super().join(parts), self._own_dtype)


@dataclass(frozen=True)
class TableMasker(RowMasker):
    @property
    def n_backgrounds(self) -> int:
        return len(self.background.rows)

    @property
    def weights(self) -> Tensor | None:
        return self.background.weights

    def offsets(self, backgrounds: Tensor) -> Tensor:
        return self.background.points(self.background.rows[backgrounds]) - self.background.centre

    @property
    def default_budget(self) -> int:
        """Each background has masks of its own, so many backgrounds need few masks each."""
        n_features, n_backgrounds = self.n_features, self.n_backgrounds
        if n_backgrounds << n_features <= _EXACT_ROWS and n_features <= 12:
            return 1 << n_features
        return max(4 * n_features + 32, min(_SAMPLED_ROWS // n_backgrounds, max(4096, 20 * n_features)))

    def renderer(self, format: Format) -> Callable[[Rows], Tensor]:
        dtype = self._dtype(format)
        row, backgrounds = self.row.to(dtype).to(format.device), self.background.placed(format.device, dtype)
        spread = self._spread(format.device)

        def render(rows: Rows) -> Tensor:
            shown = rows.backgrounds
            hidden = backgrounds[:1].repeat(len(rows.masks), 1) if shown is None else backgrounds.index_select(0, shown)
            return keep(hidden, row, spread(rows.masks))

        return render


@dataclass(frozen=True)
class ShuffleMasker(RowMasker):
    """Every row of a table at once: background i is row i mod N, whose hidden columns come from row `donors[i]`."""

    donors: Tensor = field(kw_only=True)

    def renderer(self, format: Format) -> Callable[[Rows], Tensor]:
        table, donors = self.background.placed(format.device, self._dtype(format)), self.donors.to(format.device)
        spread = self._spread(format.device)

        def render(rows: Rows) -> Tensor:
            places = donors.new_zeros(len(rows.masks)) if rows.backgrounds is None else rows.backgrounds
            hidden, kept = table.index_select(0, donors[places]), table.index_select(0, places % len(table))
            return keep(hidden, kept, spread(rows.masks))

        return render


def keep(hidden: Tensor, kept: Tensor, masks: Tensor) -> Tensor:
    """Write `kept` into `hidden` where masks are true. On the bits, which is several times faster than `where`."""
    bits = hidden.view(integer := _INTEGERS[hidden.itemsize])
    bits ^= (bits ^ kept.view(integer)).mul_(masks.view(torch.uint8).to(integer))
    return hidden
