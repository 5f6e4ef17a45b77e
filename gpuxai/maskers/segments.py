"""Cutting a picture into the regions that are its features."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

Segmenter = str | Callable[[NDArray[Any]], Any]

WORKING_PIXELS = 256 * 256


def shrink(image: Tensor, pixels: int = WORKING_PIXELS) -> Tensor:
    """Average a `[C, H, W]` image down to at most about `pixels` pixels, as float32."""
    height, width = image.shape[1:]
    scale = math.sqrt(pixels / (height * width))
    if scale >= 1:
        return image.float()
    size = (max(1, round(height * scale)), max(1, round(width * scale)))
    return F.interpolate(image[None].float(), size, mode="bilinear", antialias=True)[0]


def _slic(picture: NDArray[Any], n_segments: int) -> Any:
    from skimage.segmentation import slic

    # Colour pictures are compared in Lab, whose range is a hundred times that of the others.
    compactness = 15.0 if picture.shape[2] == 3 else 0.2 * math.sqrt(picture.shape[2])
    side = math.sqrt(picture.shape[0] * picture.shape[1] / n_segments)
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


def _grid(height: int, width: int, n_segments: int) -> Tensor:
    rows = min(max(1, round(math.sqrt(n_segments * height / width))), height, n_segments)
    columns = min(max(1, round(n_segments / rows)), width)
    return (torch.arange(height) * rows // height * columns)[:, None] + torch.arange(width) * columns // width


_ALGORITHMS = {"slic": _slic, "quickshift": _quickshift, "felzenszwalb": _felzenszwalb}


def check_segmenter(segmenter: Segmenter) -> None:
    names = (*_ALGORITHMS, "grid")
    if not callable(segmenter) and not (isinstance(segmenter, str) and segmenter in names):
        raise ValueError(
            f"segments must be one of {', '.join(names)}, or a function from a picture to an integer map. "
            "To give one image its own map, pass it to explain(segments=...)."
        )


def segment(picture: Tensor, segmenter: Segmenter, n_segments: int) -> tuple[Tensor, list[int]]:
    """Segment a `[C, H, W]` picture with values from 0 to 1. Returns what `rank_segments` does."""
    height, width = picture.shape[1:]
    if callable(segmenter):
        return rank_segments(segmenter(picture.permute(1, 2, 0).contiguous().numpy()), (height, width))
    if segmenter == "grid":
        return rank_segments(_grid(height, width, n_segments), (height, width))
    # Borders to within two pixels are enough for large regions, and take a quarter of the time.
    pixels = min(height * width // 4 + 1, WORKING_PIXELS) if height * width > 160 * 160 else WORKING_PIXELS
    small = shrink(picture, max(pixels, 200 * n_segments))
    labels = _ALGORITHMS[segmenter](small.permute(1, 2, 0).contiguous().numpy(), n_segments)
    ranks, ids = rank_segments(labels, (small.shape[1], small.shape[2]))
    if ranks.shape != (height, width):
        ranks = ranks[torch.arange(height) * len(ranks) // height]
        ranks = ranks[:, torch.arange(width) * ranks.shape[1] // width]
    return ranks.long(), list(range(len(ids)))


def rank_segments(labels: Any, shape: tuple[int, int]) -> tuple[Tensor, list[int]]:
    """Turn a map of any integer ids into feature indices `[H, W]`, and the id of each index."""
    array = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if array.shape[-2:] != shape or array.size != shape[0] * shape[1]:
        raise ValueError(
            f"The segment map has shape {array.shape}, but the model's input is {shape[0]} by {shape[1]} pixels. "
            "Give one id per pixel of the image after preprocessing."
        )
    if array.dtype.kind not in "biu" and not (array.dtype.kind == "f" and np.all(np.mod(array, 1) == 0)):
        raise ValueError(f"The segment map holds {array.dtype} values that are not ids. Give whole numbers.")
    ids = np.unique(array)
    return torch.from_numpy(np.searchsorted(ids, array.reshape(shape))), [int(id_) for id_ in ids]


def neighbours(segments: Tensor, n_features: int) -> Tensor:
    """The pairs of segments that share a border, `[E, 2]`, each once and with the lower index first."""
    codes = []
    for one, other in ((segments[1:], segments[:-1]), (segments[:, 1:], segments[:, :-1])):
        border = one != other
        one, other = one[border], other[border]
        codes.append(torch.minimum(one, other) * n_features + torch.maximum(one, other))
    code = torch.cat(codes).unique()
    return torch.stack([code // n_features, code % n_features], 1)
