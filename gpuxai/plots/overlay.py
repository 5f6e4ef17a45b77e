"""An explanation painted over its picture."""

import math
from typing import Any

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image

from gpuxai.explanation import Explanation

# Blue against red, through white: both hue and lightness tell them apart under every common colour blindness.
COLOURS = colormaps["RdBu_r"]


def shown_slice(explanation: Explanation, row: int) -> int | None:
    """Of a volume, the slice that holds the most attribution."""
    heatmap = explanation.heatmap(explanation.targets[row])
    return int(heatmap.abs().sum((1, 2)).argmax()) if heatmap.ndim == 3 else None


def at_most(explanation: Explanation, row: int, side: int) -> tuple[NDArray[np.uint8], NDArray[np.int64], NDArray[Any]]:
    """The picture, its segments and one target's heatmap, flat and no longer than `side`."""
    if explanation.input is None or explanation.segments is None:
        raise ValueError("Only the explanation of an image has a picture.")
    place = shown_slice(explanation, row)
    whole = explanation.input, explanation.segments, explanation.heatmap(explanation.targets[row]).float()
    picture, segments, heatmap = (tensor.numpy() if place is None else tensor[place].numpy() for tensor in whole)
    if explanation.pixel_values is not None:
        from skimage.filters import gaussian

        heatmap = gaussian(heatmap, max(heatmap.shape) / 150)  # single pixels' gradients are mostly speckle
    step = math.ceil(max(segments.shape) / side)
    return np.asarray(Image.fromarray(picture).reduce(step)), segments[::step, ::step], heatmap[::step, ::step]


def colour_limit(explanation: Explanation, row: int, heatmap: NDArray[Any]) -> float:
    """The value at the ends of the colours. A whole-image property counts, so that regions look pale beside it."""
    if explanation.pixel_values is not None:
        return float(np.quantile(np.abs(heatmap), 0.995) or np.abs(heatmap).max()) or 1.0
    return float(explanation.values[row].abs().max()) or 1.0


def overlay(explanation: Explanation, row: int, side: int) -> NDArray[np.uint8]:
    """The values as colours `[H, W, 3]`, shaded by the picture in grey so that its own colours cannot mislead."""
    picture, _, heatmap = at_most(explanation, row, side)
    colours = COLOURS(0.5 + 0.5 * heatmap / colour_limit(explanation, row, heatmap), bytes=True)[:, :, :3]
    grey = picture.mean(2, keepdims=True, dtype=np.float32)
    return np.asarray(colours * (0.45 + 0.45 / 255 * grey) + 0.1 * grey, np.uint8)
