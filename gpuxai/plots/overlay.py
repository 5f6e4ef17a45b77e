"""An explanation painted over its picture."""

import math
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from gpuxai.core.explanation import Explanation

# Blue against red, through white: both hue and lightness tell them apart under every common colour blindness.
COLOURS = colormaps["RdBu_r"]

# Values of single pixels are mostly speckle, so they are blurred, and the few greatest do not set the scale.
_BLURS_PER_SIDE = 150  # the picture's longer side, in standard deviations of the blur
_PIXEL_QUANTILE = 0.995

# A pixel is its colour, dimmed by the picture's darkness, plus a little of the picture's grey.
_BRIGHTNESS_ON_BLACK = 0.45
_BRIGHTNESS_FROM_PICTURE = 0.45
_GREY_SHARE = 0.1


class View(NamedTuple):
    """One target of an explanation, flat and ready to draw."""

    picture: NDArray[np.uint8]  # [H, W, 3]
    segments: NDArray[np.int64]  # [H, W]
    overlay: NDArray[np.uint8]  # [H, W, 3]
    limit: float  # the value at the ends of the colours
    slice_index: int | None  # of a volume, the slice shown: the one that holds the most attribution


def view(explanation: Explanation, row: int, side: int) -> View:
    """One target's picture and overlay, reduced until neither side is longer than `side`."""
    if not isinstance(explanation.input, Tensor) or explanation.segments is None:
        raise ValueError("Only the explanation of an image has a picture.")
    values = explanation.heatmap(explanation.targets[row])
    tensors = [explanation.input, explanation.segments, values.float()]
    slice_index = None
    if values.ndim == 3:
        slice_index = int(values.abs().sum((1, 2)).argmax())
        tensors = [tensor[slice_index] for tensor in tensors]
    picture, segments, heatmap = (tensor.numpy() for tensor in tensors)

    step = math.ceil(max(segments.shape) / side)
    if explanation.pixel_values is None:
        heatmap = heatmap[::step, ::step]
        # A whole-image property counts, so that regions look pale beside it.
        limit = float(explanation.values[row].abs().max()) or 1.0
    else:
        from skimage.filters import gaussian

        heatmap = gaussian(heatmap, max(heatmap.shape) / _BLURS_PER_SIDE)[::step, ::step]
        sizes = np.abs(heatmap)
        limit = float(np.quantile(sizes, _PIXEL_QUANTILE) or sizes.max()) or 1.0

    picture = np.asarray(Image.fromarray(picture).reduce(step))
    return View(picture, segments[::step, ::step], _paint(picture, heatmap, limit), limit, slice_index)


def _paint(picture: NDArray[np.uint8], heatmap: NDArray[Any], limit: float) -> NDArray[np.uint8]:
    """The heatmap is shaded by the picture in grey, so that the picture's own colours cannot mislead."""
    colours = COLOURS(0.5 + 0.5 * heatmap / limit, bytes=True)[:, :, :3]
    grey = picture.mean(2, keepdims=True, dtype=np.float32)
    brightness = _BRIGHTNESS_ON_BLACK + _BRIGHTNESS_FROM_PICTURE / 255 * grey
    return np.asarray(colours * brightness + _GREY_SHARE * grey, np.uint8)
