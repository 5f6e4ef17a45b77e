"""An explanation painted over its picture."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from gpuxai.core.explanation import Explanation

# Blue against red, through white: both hue and lightness tell them apart under every common colour blindness.
COLOURS = colormaps["RdBu_r"]


class View(NamedTuple):
    """One target of an explanation, flat and ready to draw."""

    picture: NDArray[np.uint8]  # [H, W, 3]
    segments: NDArray[np.int64]  # [H, W]
    overlay: NDArray[np.uint8]  # [H, W, 3]
    limit: float  # the value at the ends of the colours
    place: int | None  # of a volume, the slice shown: the one that holds the most attribution


def view(explanation: Explanation, row: int, side: int) -> View:
    """No longer than `side`. The overlay is shaded by the picture in grey, so that its colours cannot mislead."""
    if not isinstance(explanation.input, Tensor) or explanation.segments is None:
        raise ValueError("Only the explanation of an image has a picture.")
    values = explanation.heatmap(explanation.targets[row])
    place = int(values.abs().sum((1, 2)).argmax()) if values.ndim == 3 else None
    whole = explanation.input, explanation.segments, values.float()
    picture, segments, heatmap = (tensor.numpy() if place is None else tensor[place].numpy() for tensor in whole)
    step = math.ceil(max(segments.shape) / side)
    if explanation.pixel_values is None:
        heatmap = heatmap[::step, ::step]
        # A whole-image property counts, so that regions look pale beside it.
        limit = float(explanation.values[row].abs().max()) or 1.0
    else:
        from skimage.filters import gaussian

        heatmap = gaussian(heatmap, max(heatmap.shape) / 150)[::step, ::step]  # single pixels are mostly speckle
        limit = float(np.quantile(np.abs(heatmap), 0.995) or np.abs(heatmap).max()) or 1.0

    picture = np.asarray(Image.fromarray(picture).reduce(step))
    colours = COLOURS(0.5 + 0.5 * heatmap / limit, bytes=True)[:, :, :3]
    grey = picture.mean(2, keepdims=True, dtype=np.float32)
    overlay = np.asarray(colours * (0.45 + 0.45 / 255 * grey) + 0.1 * grey, np.uint8)
    return View(picture, segments[::step, ::step], overlay, limit, place)
