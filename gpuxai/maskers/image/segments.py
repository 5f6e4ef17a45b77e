"""Cutting a picture into the regions that are its features."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

Segmenter = str | Callable[[NDArray[Any]], Any]

WORKING_PIXELS = 256 * 256


def resize(batch: Tensor, size: Sequence[int]) -> Tensor:
    """Images `[B, C, H, W]` or volumes at another size, by linear interpolation."""
    return F.interpolate(batch, tuple(size), mode="bilinear" if len(size) == 2 else "trilinear")


def enlarge(labels: Tensor, size: Sequence[int]) -> Tensor:
    """An integer map at a greater size, by repeating its entries."""
    for axis, length in enumerate(size):
        if length != labels.shape[axis]:
            labels = labels.index_select(axis, torch.arange(length) * labels.shape[axis] // length)
    return labels


def shrink(image: Tensor, pixels: int = WORKING_PIXELS) -> Tensor:
    """Average an image `[C, H, W]` down to about `pixels` pixels, or a volume to four times that, as float32."""
    shape, volume = image.shape[1:], image.ndim == 4
    scale = (pixels * (4 if volume else 1) / math.prod(shape)) ** (1 / len(shape))
    if scale >= 1:
        return image.float()
    size = [max(1, round(length * scale)) for length in shape]
    return F.interpolate(image[None].float(), size, mode="area" if volume else "bilinear", antialias=not volume)[0]


def _slic(picture: NDArray[Any], n_segments: int) -> Any:
    from skimage.segmentation import slic

    # Colour pictures are compared in Lab, whose range is a hundred times that of the others.
    compactness = 15.0 if picture.shape[-1] == 3 else 0.2 * math.sqrt(picture.shape[-1])
    side = (math.prod(picture.shape[:-1]) / n_segments) ** (1 / (picture.ndim - 1))
    # Regions only a few pixels wide leave no room to blur, so their shape is held more firmly instead.
    sigma, compactness = (min(1.0, side / 16), compactness) if side > 6 else (0.0, 2 * compactness)
    for factor in (1, 4, 100):  # on fine texture loose clusters shatter, and are then merged into a few
        labels = slic(picture, n_segments, compactness * factor, max_num_iter=5, sigma=sigma, start_label=0)
        if labels.max() + 1 >= 0.6 * n_segments:
            break
    return labels


def _quickshift(picture: NDArray[Any], n_segments: int) -> Any:
    from skimage.segmentation import quickshift

    colour = picture.shape[2] == 3
    kernel = max(1.0, math.sqrt(picture.shape[0] * picture.shape[1] / n_segments) / 8)
    return quickshift(
        picture if colour else picture * 100,
        ratio=0.2,
        kernel_size=kernel,
        max_dist=200 if colour else 4 * kernel,
        convert2lab=colour,
    )


def _felzenszwalb(picture: NDArray[Any], n_segments: int) -> Any:
    from skimage.segmentation import felzenszwalb

    area = picture.shape[0] * picture.shape[1] / n_segments
    if picture.shape[2] > 3:  # scikit-image warns that it is made for colour
        picture = picture.mean(2, keepdims=True)
    return felzenszwalb(picture, scale=area / 25, sigma=0.6, min_size=max(1, round(area / 4)))


def _even_grid(shape: Sequence[int], n_segments: int) -> tuple[int, ...]:
    """About `n_segments` cells, as near to square as whole numbers allow."""
    counts: list[int] = []
    for axis, length in enumerate(shape):
        wanted = n_segments / math.prod(counts)
        side = (math.prod(shape[axis:]) / wanted) ** (1 / len(shape[axis:]))
        counts.append(max(1, min(round(length / side), length, round(wanted))))
    return tuple(counts)


def square_grid(shape: Sequence[int], cells: int) -> tuple[int, ...]:
    """Square cells, so many along the longest side."""
    return tuple(max(1, min(round(cells * length / max(shape)), length)) for length in shape)


def grid_segments(grid: Sequence[int], shape: Sequence[int]) -> Tensor:
    return enlarge(torch.arange(math.prod(grid)).view(tuple(grid)), shape)


_ALGORITHMS = {"slic": _slic, "quickshift": _quickshift, "felzenszwalb": _felzenszwalb}


def check_segmenter(segmenter: Segmenter) -> None:
    names = (*_ALGORITHMS, "grid")
    if not callable(segmenter) and not (isinstance(segmenter, str) and segmenter in names):
        raise ValueError(
            f"segments must be one of {', '.join(names)}, or a function from a picture to an integer map. "
            "To give one image its own map, pass it to explain(segments=...)."
        )


def segment(picture: Tensor, segmenter: Segmenter, n_segments: int) -> tuple[Tensor, list[int]]:
    """Segment a picture `[C, H, W]` or volume with values from 0 to 1. Returns what `rank_segments` does."""
    shape = tuple(picture.shape[1:])
    if callable(segmenter):
        return rank_segments(segmenter(picture.movedim(0, -1).contiguous().numpy()), shape)
    if segmenter == "grid":
        return rank_segments(grid_segments(_even_grid(shape, n_segments), shape), shape)
    if len(shape) == 3 and segmenter != "slic":
        raise ValueError(f"{segmenter} cannot cut a volume. Use segments='slic' or 'grid', or give your own map.")
    # Borders to within two pixels are enough for large regions, and take a quarter of the time.
    pixels = min(math.prod(shape) // 4 + 1, WORKING_PIXELS) if math.prod(shape) > 160 * 160 else WORKING_PIXELS
    small = shrink(picture, max(pixels, 200 * n_segments))
    labels = _ALGORITHMS[segmenter](small.movedim(0, -1).contiguous().numpy(), n_segments)
    ranks, ids = rank_segments(labels, tuple(small.shape[1:]))
    return enlarge(ranks, shape), list(range(len(ids)))


def rank_segments(labels: Any, shape: tuple[int, ...]) -> tuple[Tensor, list[int]]:
    """Turn a map of any integer ids into feature indices `[H, W]`, and the id of each index."""
    array = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if array.shape[-len(shape) :] != shape or array.size != math.prod(shape):
        raise ValueError(
            f"The segment map has shape {array.shape}, but the model's input is {' by '.join(map(str, shape))} pixels. "
            "Give one id per pixel of the image after preprocessing."
        )
    if array.dtype.kind not in "biu" and not (array.dtype.kind == "f" and np.all(np.mod(array, 1) == 0)):
        raise ValueError(f"The segment map holds {array.dtype} values that are not ids. Give whole numbers.")
    ids = np.unique(array)
    return torch.from_numpy(np.searchsorted(ids, array.reshape(shape))), [int(id_) for id_ in ids]
