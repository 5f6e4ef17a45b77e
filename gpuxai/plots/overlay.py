"""An explanation painted over its picture."""

import math

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image

from gpuxai.explanation import Explanation

# Blue against red, through white: both hue and lightness tell them apart under every common colour blindness.
COLOURS = colormaps["RdBu_r"]


def at_most(explanation: Explanation, side: int) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The picture and its segments, no longer than `side`."""
    if explanation.input is None or explanation.segments is None:
        raise ValueError("Only the explanation of an image has a picture.")
    picture, segments = explanation.input.numpy(), explanation.segments.numpy()
    step = math.ceil(max(segments.shape) / side)
    return np.asarray(Image.fromarray(picture).reduce(step)), segments[::step, ::step]


def colour_limit(explanation: Explanation, row: int) -> float:
    return float(explanation.values[row].abs().max()) or 1.0


def overlay(explanation: Explanation, row: int, side: int) -> NDArray[np.uint8]:
    """The values as colours `[H, W, 3]`, shaded by the picture in grey so that its own colours cannot mislead."""
    picture, segments = at_most(explanation, side)
    colours = COLOURS(0.5 + 0.5 * explanation.values[row].numpy() / colour_limit(explanation, row))[:, :3]
    grey = picture.mean(2, keepdims=True) / 255
    return np.asarray(255 * (colours[segments] * (0.45 + 0.45 * grey) + 0.1 * grey), np.uint8)
