"""Hiding the regions of a vision transformer's input by leaving their patch tokens out.

The masker only says which patches each row keeps. The model's adapter removes the others.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from gpuxai.core.batches import PatchBatch
from gpuxai.core.masker import Format, Rows
from gpuxai.maskers.image.paint import ImageMasker
from gpuxai.maskers.image.segments import Regions


def snap_to_patches(regions: Regions, patch_size: tuple[int, int]) -> tuple[Regions, Tensor]:
    """Make each region the patches that it mostly covers. One that is left with no patch vanishes.

    Returns:
        The new regions, and the region of each patch, `[patches]` in row-major order.
    """
    surviving, patch_regions = _commonest_per_patch(regions.segments, patch_size).unique(return_inverse=True)
    segments = _per_pixel(patch_regions, patch_size, regions.segments.shape)
    ids = [regions.ids[index] for index in surviving.tolist()]
    grid = regions.grid if len(ids) == len(regions.ids) else None
    return Regions(segments, ids, grid), patch_regions.flatten()


def _commonest_per_patch(segments: Tensor, patch_size: tuple[int, int]) -> Tensor:
    """Each whole patch's most common region, `[rows, columns]`."""
    height, width = patch_size
    patches = segments.unfold(0, height, height).unfold(1, width, width)  # [rows, columns, height, width]
    return patches.flatten(2).mode(2).values


def _per_pixel(patch_regions: Tensor, patch_size: tuple[int, int], shape: Sequence[int]) -> Tensor:
    """The map by pixel. A margin too narrow for a patch, which the model never reads, goes with the patch beside it."""
    n_rows, n_columns = patch_regions.shape
    rows = (torch.arange(shape[0]) // patch_size[0]).clamp_max(n_rows - 1)
    columns = (torch.arange(shape[1]) // patch_size[1]).clamp_max(n_columns - 1)
    return patch_regions[rows][:, columns]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TokenMasker(ImageMasker):
    """An image whose regions are sets of patches. Nothing is painted, so its `fill` is never read."""

    patch_size: tuple[int, int]
    patch_regions: Tensor  # [patches]: each one's region

    def regrouped(self, segments: Tensor, n_regions: int) -> Self:
        patch_regions = _commonest_per_patch(segments, self.patch_size).flatten()
        return replace(super().regrouped(segments, n_regions), patch_regions=patch_regions)

    def order(self, masks: Tensor) -> Tensor:
        """Longest first, so that a batch needs little padding, and memory runs out at the start if at all."""
        return self._n_kept_patches(masks).argsort(descending=True, stable=True)

    def renderer(self, format: Format) -> Callable[[Rows], PatchBatch]:
        image = self._convert(self.planes, format)
        patch_regions = self.patch_regions.to(format.device)

        def render(rows: Rows) -> PatchBatch:
            return PatchBatch(
                images=image.repeat(len(rows.masks), 1, 1, 1),
                keep=rows.masks[:, patch_regions],
                most_kept=int(self._n_kept_patches(rows.host_masks).max()),
            )

        return render

    def join(self, parts: Sequence[PatchBatch]) -> PatchBatch:
        if len(parts) == 1:
            return parts[0]
        return PatchBatch(
            images=torch.cat([part.images for part in parts]),
            keep=torch.cat([part.keep for part in parts]),
            most_kept=max(part.most_kept for part in parts),
        )

    def _n_kept_patches(self, masks: Tensor) -> Tensor:
        patches_per_region = torch.bincount(self.patch_regions, minlength=self.n_regions)
        return (masks * patches_per_region).sum(1)
