"""Images, volumes and their segment maps at other sizes."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

WORKING_PIXELS = 256 * 256  # slow steps, such as segmenting and blurring, work on a copy of about this size
_VOXELS_PER_PIXEL = 4  # a volume's working copy is so much larger, as its voxels are spread over three axes


def resize(batch: Tensor, size: Sequence[int]) -> Tensor:
    """Images `[B, C, H, W]` or volumes `[B, C, Z, H, W]` at another size, by linear interpolation."""
    mode = "bilinear" if len(size) == 2 else "trilinear"
    return F.interpolate(batch, tuple(size), mode=mode)


def enlarge(labels: Tensor, size: Sequence[int]) -> Tensor:
    """An integer map at a greater size, by nearest-neighbour interpolation."""
    for axis, length in enumerate(size):
        if length != labels.shape[axis]:
            nearest = torch.arange(length) * labels.shape[axis] // length
            labels = labels.index_select(axis, nearest)
    return labels


def is_scaled(size: Sequence[int], other: Sequence[int]) -> bool:
    """Whether two sizes have the same proportions, to within a pixel of the smaller."""
    small, large = sorted([size, other], key=max)
    scale = max(small) / max(large)
    return all(abs(length - scale * full) < 1 for length, full in zip(small, large, strict=True))


def shrink(planes: Tensor, n_pixels: int = WORKING_PIXELS) -> Tensor:
    """Average an image `[C, H, W]` or a volume down to about `n_pixels`, as float32. A smaller one keeps its size."""
    shape = planes.shape[1:]
    is_volume = len(shape) == 3
    if is_volume:
        n_pixels *= _VOXELS_PER_PIXEL
    scale = (n_pixels / math.prod(shape)) ** (1 / len(shape))
    if scale >= 1:
        return planes.float()

    size = [max(1, round(length * scale)) for length in shape]
    batch = planes[None].float()
    if is_volume:  # torch has no antialiasing in three dimensions
        return F.interpolate(batch, size, mode="area")[0]
    return F.interpolate(batch, size, mode="bilinear", antialias=True)[0]
