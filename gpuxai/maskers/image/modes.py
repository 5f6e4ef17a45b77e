"""Pictures in Pillow's modes, for finding out what a user's transform makes of each."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from gpuxai.maskers.image.chart import colour_chart
from gpuxai.maskers.image.normalisation import to_rgb

PALETTE_MODES = ("P", "PA")
OTHER_COLOUR_SPACES = ("LAB", "HSV", "YCbCr")
# These have a last band that is no colour: opacity, or black ink.
MODES_WITH_EXTRA_BAND = ("LA", "RGBA", "CMYK")


class AnyMode(NamedTuple):
    """An RGB picture that stands for files of any mode, and so may be given to a transform in whichever suits it."""

    picture: Image.Image

    def in_other_modes(self) -> list[Image.Image]:
        grey = np.asarray(self.picture.convert("L"))
        deep_grey = Image.fromarray(grey.astype(np.uint16) * 257)
        float_grey = Image.fromarray(grey.astype(np.float32) / 255)
        return [*map(self.picture.convert, ("L", *MODES_WITH_EXTRA_BAND, "P")), deep_grey, float_grey]


def reference_picture() -> AnyMode:
    """Coloured waves with a fine grain, so that a change of crop, resampling or channel order shows.

    Saved runs hold numbers that were made from this picture, so it must never change.
    """
    y, x = np.mgrid[:256, :320]
    red = np.sin(x / 9 + y / 31)
    green = np.sin(y / 5) * np.cos(x / 43)
    blue = np.sin(np.hypot(x - 90, y - 70) / 13)
    grain = np.sin(x * y + x**2)[:, :, None]
    pixels = 127.5 + 90 * np.stack([red, green, blue], 2) + 37 * grain
    return AnyMode(Image.fromarray(np.rint(pixels).astype(np.uint8)))


def with_other_palette(image: Image.Image) -> Image.Image:
    """The same indices, for the opposite colours."""
    changed = image.copy()
    changed.putpalette([255 - value for value in image.getpalette() or []])
    return changed


def chart_picture(mode: str, white: float) -> Image.Image:
    """The colour chart in a mode. `white` is the value of that in a grey of over eight bits."""
    if mode.startswith("I;16"):
        return Image.fromarray((colour_chart(1)[0].numpy() * white).astype(np.uint16))
    if mode in ("I", "F"):
        return Image.fromarray(colour_chart(1)[0].numpy() * np.float32(white)).convert(mode)
    n_colours = 1 if Image.getmodebase(mode) == "L" else 3
    return Image.fromarray(to_rgb(colour_chart(n_colours)).numpy()).convert(mode)


def band_chart_picture(mode: str) -> Image.Image:
    """A chart in which every band of the mode runs over its whole range, the extra one included."""
    bands = colour_chart(Image.getmodebands(mode))
    if mode == "CMYK":  # more ink is darker
        bands = 1 - bands
    return Image.merge(mode, [Image.fromarray((band * 255).byte().numpy()) for band in bands])
