"""LIME's way of hiding columns: a kept feature is drawn from the row's own bin, and a hidden one from the others."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.features import Bins, Features, usual_budget
from gpuxai.core.masker import Format, Rows
from gpuxai.maskers.table.binning import Binning
from gpuxai.maskers.table.rows import RowMasker, overwrite

_LEAST_DEFAULT_BUDGET = 5000  # the lime package's default number of samples
_RANDOM_BITS = 23  # in each draw: as many as the fraction of a float32 has


@dataclass(frozen=True, kw_only=True, eq=False)
class BinMasker(RowMasker):
    """Draws every value of every rendered row anew.

    `Rows.backgrounds` holds a random 64-bit key for each row, which alone decides its draws. So a row does not depend
    on the batch that it falls in, nor on the device.
    """

    binning: Binning
    real_rows: bool = False  # for anchors: the hidden features all come from one row of the data, whatever its bins

    @functools.cached_property
    def features(self) -> Features:
        n_features = len(self.active)
        counts = self._ranges[self.active, 1]
        neighbourhood = Bins(
            keep_probabilities=counts.double() / self.binning.pool_size,
            n_all_features=len(self._ranges),
            share_in_bins=functools.partial(self.binning.share_in_bins, self.row, self.active),
        )
        budget = usual_budget(n_features, _LEAST_DEFAULT_BUDGET)
        return Features(count=n_features, default_budget=budget, cheap=True, neighbourhood=neighbourhood)

    @functools.cached_property
    def _ranges(self) -> Tensor:
        return self.binning.ranges(self.row)

    def renderer(self, format: Format) -> Callable[[Rows], Tensor]:
        device, dtype = format.device, self._matrix_dtype(format)
        row = self.row.to(dtype).to(device)
        column_masks = self._column_masks(device)
        sampler = _BinSampler(self.binning, self._ranges, self.background.owners, device, dtype)
        real_row_sampler = self._real_row_sampler(device, dtype) if self.real_rows else None

        def render(rows: Rows) -> Tensor:
            masks = column_masks(rows.masks)
            keys = rows.backgrounds
            if keys is None:
                # This is a probe, in which the mask that keeps everything must give the row itself.
                drawn = sampler.draw(masks, masks.new_ones(len(masks), dtype=torch.int32))
                return overwrite(drawn, row, masks)

            drawn = sampler.draw(masks, keys)
            if sampler.bin_is_empty is not None:  # such a bin holds only the row's own value
                drawn = overwrite(drawn, row, masks & sampler.bin_is_empty)
            if real_row_sampler is None:
                return drawn
            return overwrite(real_row_sampler(keys), drawn, masks)

        return render

    def _real_row_sampler(self, device: torch.device, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """A function from keys `[B]` to rows of the data `[B, C]`, drawn by their weights."""
        data = self.background.data_on(device, dtype)
        pool_rows = self.binning.pool_rows.to(device)

        def draw(keys: Tensor) -> Tensor:
            high_bits = keys >> 32  # the low 32 decide the draws from the bins
            return data.index_select(0, pool_rows[high_bits % len(pool_rows)])

        return draw


class _BinSampler:
    """Draws each column from inside or outside one row's bin, on the device.

    It runs for every cell of every batch, so it works in place, on 32 bits, and with arithmetic in place of `where`.

    Attributes:
        bin_is_empty: `[C]`, true where the data has no value in the row's bin; or None if there is no such column.
    """

    def __init__(
        self, binning: Binning, ranges: Tensor, owners: Tensor, device: torch.device, dtype: torch.dtype
    ) -> None:
        """`ranges` is the row's `Binning.ranges`, and `owners` has each column's feature."""
        self._pool = binning.pool_on(device, dtype)
        self._pool_size = binning.pool_size
        # These have an entry for each column.
        starts, self._counts = ranges[owners].T.to(device, torch.int32)
        self._stops = starts + self._counts
        self._n_outside = (self._pool_size - self._counts).float()
        self._n_inside_less_outside = (2 * self._counts - self._pool_size).float()
        self._column_offsets = torch.arange(len(owners), dtype=torch.int32, device=device) * self._pool_size
        self._multipliers = _odd_multipliers(len(ranges))[owners].to(device)  # the columns of a group share a draw

        has_empty_bin = bool((ranges[:, 1] == 0).any())  # read on the host, so that nothing waits for the device
        self.bin_is_empty = self._counts == 0 if has_empty_bin else None

    def draw(self, masks: Tensor, keys: Tensor) -> Tensor:
        """Values `[B, C]`: from the row's bin where `masks` `[B, C]` are true, and from the other bins elsewhere."""
        # Multiply-shift hashing: the high bits of a random key times a fixed odd number are uniform.
        hashes = keys.int()[:, None] * self._multipliers
        hashes.bitwise_right_shift_(32 - _RANDOM_BITS).bitwise_and_((1 << _RANDOM_BITS) - 1)

        # Scale each hash to an index among the values to choose from: those in the bin if kept, and else the rest.
        kept = masks.view(torch.uint8).float()
        n_choices = torch.addcmul(self._n_outside, kept, self._n_inside_less_outside)
        indices = hashes.float().mul_(n_choices.mul_(2.0**-_RANDOM_BITS)).int()

        # Count from the bin's start if kept. Else count from its stop, and wrap round at the end of the pool.
        indices.add_(self._stops).addcmul_(kept.int(), self._counts, value=-1)
        past_the_end = (self._pool_size - 1 - indices).bitwise_right_shift_(31)  # all bits set if so, and else none
        indices.sub_(past_the_end.bitwise_and_(self._pool_size))

        indices.add_(self._column_offsets)
        return self._pool.index_select(0, indices.flatten()).view(len(masks), -1)


@functools.lru_cache(maxsize=8)
def _odd_multipliers(n_features: int) -> Tensor:
    """A large odd int32 for each feature, which is the same on every call."""
    multipliers = np.random.default_rng(0).integers(1 << 24, 1 << 31, n_features, np.int32)
    return torch.from_numpy(multipliers | 1)
