"""Cutting a picture into the regions that are its features."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpuxai.maskers.image.resizing import WORKING_PIXELS, enlarge, shrink
from gpuxai.maskers.image.superpixels import ALGORITHMS

Segmenter = str | Callable[[NDArray[Any]], Any]

# A picture with more pixels is segmented at half its width, or less. Borders to within two pixels are enough for
# large regions, and take a quarter of the time.
_MOST_PIXELS_AT_FULL_SIZE = 160 * 160
_LEAST_PIXELS_PER_REGION = 200  # the smaller copy leaves each region this many, so that it can still have a shape


class Regions(NamedTuple):
    """An image's R regions."""

    segments: Tensor  # [H, W]: each pixel's region, from 0 to R - 1
    ids: Sequence[int]  # what each region is called: its number in the user's own map, or else its index
    grid: tuple[int, ...] | None = None  # the shape of the grid, if the method asked for the cells of one


def check_segmenter(segmenter: Segmenter) -> None:
    names = (*ALGORITHMS, "grid")
    is_name = isinstance(segmenter, str) and segmenter in names
    if not is_name and not callable(segmenter):
        raise ValueError(
            f"segments must be one of {', '.join(names)}, or a function from a picture to an integer map. "
            "To give one image its own map, pass it to explain(segments=...)."
        )


def segment(displayed: Tensor, segmenter: Segmenter, n_segments: int) -> Regions:
    """Cut a picture `[C, H, W]` or a volume, with values from 0 to 1, into about `n_segments` regions."""
    shape = tuple(displayed.shape[1:])
    if callable(segmenter):
        return regions_from_map(segmenter(_channels_last_array(displayed)), shape)
    if segmenter == "grid":
        grid = _even_grid(shape, n_segments)
        return Regions(_grid_segments(grid, shape), range(math.prod(grid)))
    if len(shape) == 3 and segmenter != "slic":
        raise ValueError(f"{segmenter} cannot cut a volume. Use segments='slic' or 'grid', or give your own map.")

    small = shrink(displayed, _working_pixels(math.prod(shape), n_segments))
    labels = ALGORITHMS[segmenter](_channels_last_array(small), n_segments)
    regions = regions_from_map(labels, tuple(small.shape[1:]))
    return Regions(enlarge(regions.segments, shape), range(len(regions.ids)))


def regions_from_map(labels: Any, shape: tuple[int, ...]) -> Regions:
    """Check a map of any integer ids, and number its regions in the order of those ids."""
    if isinstance(labels, Tensor):
        labels = labels.cpu()
    array = np.asarray(labels)
    if array.shape[-len(shape) :] != shape or array.size != math.prod(shape):
        raise ValueError(
            f"The segment map has shape {array.shape}, but the model's input is {' by '.join(map(str, shape))} pixels. "
            "Give one id per pixel of the image after preprocessing."
        )
    holds_whole_floats = array.dtype.kind == "f" and np.all(np.mod(array, 1) == 0)
    if array.dtype.kind not in "biu" and not holds_whole_floats:
        raise ValueError(f"The segment map holds {array.dtype} values that are not ids. Give whole numbers.")
    ids = np.unique(array)
    segments = torch.from_numpy(np.searchsorted(ids, array.reshape(shape)))
    return Regions(segments, [int(id_) for id_ in ids])


def square_cells(shape: Sequence[int], cells: int, patch_size: Sequence[int] | None = None) -> Regions:
    """A grid of square cells, with `cells` along the longest side. No cell is smaller than a pixel, or than a patch."""
    lengths = shape
    if patch_size is not None:
        lengths = [length // side for length, side in zip(shape, patch_size, strict=True)]
    grid = tuple(max(1, min(round(cells * length / max(lengths)), length)) for length in lengths)
    return Regions(_grid_segments(grid, shape), range(math.prod(grid)), grid)


def _even_grid(shape: Sequence[int], n_segments: int) -> tuple[int, ...]:
    """The cells along each axis, for about `n_segments` in all, as near to square as whole numbers allow."""
    counts: list[int] = []
    for axis, length in enumerate(shape):
        remaining_cells = n_segments / math.prod(counts)  # for this axis and those after it
        remaining_shape = shape[axis:]
        side = (math.prod(remaining_shape) / remaining_cells) ** (1 / len(remaining_shape))
        count = min(round(length / side), length, round(remaining_cells))
        counts.append(max(1, count))
    return tuple(counts)


def _grid_segments(grid: tuple[int, ...], shape: Sequence[int]) -> Tensor:
    return enlarge(torch.arange(math.prod(grid)).view(grid), shape)


def _working_pixels(n_pixels: int, n_segments: int) -> int:
    """The size of the copy on which a picture of `n_pixels` is segmented."""
    working_pixels = WORKING_PIXELS
    if n_pixels > _MOST_PIXELS_AT_FULL_SIZE:
        working_pixels = min(n_pixels // 4 + 1, WORKING_PIXELS)
    return max(working_pixels, _LEAST_PIXELS_PER_REGION * n_segments)


def _channels_last_array(planes: Tensor) -> NDArray[Any]:
    return planes.movedim(0, -1).contiguous().numpy()
