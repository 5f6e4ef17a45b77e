"""Image files, read as a viewer shows them."""

import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 500_000_000  # the largest pixel-shift cameras make 400 million

_PILLOW_LIMIT = threading.Lock()


def check_pixels(width: int, height: int, name: str) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        remedy = f"The limit is {MAX_PIXELS:,}: scale it down first." if width * height else "Give one with pixels."
        raise ValueError(f"{name} has {width:,} by {height:,} pixels. {remedy}")


@contextmanager
def _own_pixel_limit() -> Iterator[None]:
    """Pillow refuses the 200-megapixel photos of today's phones, and its limit can only be set globally."""
    with _PILLOW_LIMIT:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    """The file's first picture, upright and in RGB."""
    name = repr(os.fspath(path))
    if not os.path.isfile(path):
        if os.path.isdir(path):
            os.listdir(path)  # if it may not even be opened, that is the greater news
            raise IsADirectoryError(f"{name} is a folder. Give the path of one image file.")
        raise FileNotFoundError(f"There is no file {name}. Give the path of an image on this machine.")
    with open(path, "rb") as file, _own_pixel_limit():
        with _decoding(name):
            image = Image.open(file)
        return as_viewed(image, name)


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ValueError(f"{name} is not an image in a format that Pillow reads. Save it as PNG or JPEG.") from None
    except (OSError, SyntaxError, EOFError, ValueError) as error:
        raise ValueError(f"{name} is damaged or cut short ({error}). Copy or save it again.") from error


def as_viewed(image: Image.Image, name: str = "The image") -> Image.Image:
    """Upright, in 8-bit RGB, with transparency over white."""
    check_pixels(*image.size, name)
    with _decoding(name):
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        from PIL import ImageCms

        inks = io.BytesIO(image.info["icc_profile"])
        with _decoding(name):
            image = ImageCms.profileToProfile(image, inks, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys at 255, which turns the picture white."""
    grey = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    low, high = 0.0, 1.0 if image.mode == "F" else 65535.0
    if image.mode == "I" and grey.max() <= 255:  # what Image.fromarray makes of ordinary integers
        high = 255.0
    if grey.min() < low or grey.max() > high:
        low, high = min(low, float(grey.min())), max(1.0, float(grey.max()))
    scaled = np.rint((grey - low) * (255 / (high - low))).astype(np.uint8)
    if "transparency" in image.info:
        scaled[grey == image.info["transparency"]] = 255
    return Image.fromarray(scaled)


class PictureTransform:
    """A transform that is to get RGB PIL images, whatever the user passes."""

    def __init__(self, transform: Callable[[Image.Image], Any]) -> None:
        self.transform = transform

    def __call__(self, image: Image.Image) -> Any:
        return self.transform(image)
