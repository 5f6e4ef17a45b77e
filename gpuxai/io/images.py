"""Image files, in their own mode and depth, or as a viewer shows them."""

import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

MAX_PIXELS = 500_000_000  # the largest pixel-shift cameras make 400 million

_MIN_IS_WHITE = 0  # a TIFF's photometric interpretation, as from X-ray machines and scanners
_WHITE_IS_UNSURE = "gpuxai.white_is_unsure"  # in the `info` of a min-is-white image that leaves its upper bits unused
_FOURTEEN_BITS = 1 << 14
_PILLOW_LIMIT_LOCK = threading.Lock()


def check_pixels(width: int, height: int, name: str) -> None:
    """Raise if an image, which the message calls `name`, is empty or too large."""
    if width * height == 0:
        remedy = "Give one with pixels."
    elif width * height > MAX_PIXELS:
        remedy = f"The limit is {MAX_PIXELS:,}: scale it down first."
    else:
        return
    raise ValueError(f"{name} has {width:,} by {height:,} pixels. {remedy}")


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    """The file's first picture, as a viewer shows it."""
    return as_viewed(open_image(path), repr(os.fspath(path)))


def open_image(path: str | os.PathLike[str]) -> Image.Image:
    """The file's first picture, as `upright` gives it."""
    name = repr(os.fspath(path))
    if os.path.isdir(path):
        os.listdir(path)  # if the folder may not even be opened, that error is the more useful one
        raise IsADirectoryError(f"{name} is a folder. Give the path of one image file.")
    if not os.path.isfile(path):
        raise FileNotFoundError(f"There is no file {name}. Give the path of an image on this machine.")
    with open(path, "rb") as file, _without_pillows_limit():
        with _decoding(name):
            image = Image.open(file)
        return upright(image, name)


def upright(image: Image.Image, name: str = "The image") -> Image.Image:
    """A decoded copy in the image's own mode and depth, turned by its EXIF tag, and with zero for black."""
    check_pixels(*image.size, name)
    with _decoding(name):
        turned = ImageOps.exif_transpose(image)  # Pillow is lazy, and decodes the pixels only here
    # Pillow inverts a min-is-white TIFF of up to eight bits, and leaves a deeper one as it is stored.
    if is_deep_grey(image) and _is_min_is_white(image):
        return _inverted(turned)
    return turned


def check_inversion(image: Image.Image) -> None:
    """Refuse to hand a transform the numbers of an image that may have been inverted about the wrong white."""
    if image.info.get(_WHITE_IS_UNSURE):
        raise ValueError(
            "This min-is-white TIFF uses only the lower of its bits, as one from a 12-bit scanner does, and does not "
            "say how many it has. Read and invert it as your pipeline does, and explain that array."
        )


def is_deep_grey(image: Image.Image) -> bool:
    """Whether it has one band, of 16 or 32 bits."""
    return image.mode.startswith(("I", "F"))


def usual_white(image: Image.Image) -> float:
    """The value that stands for white in the image's mode."""
    if image.mode == "F":
        return 1.0
    if image.mode == "I" and np.asarray(image).max() <= 255:  # what Image.fromarray makes of ordinary integers
        return 255.0
    if is_deep_grey(image):
        return 65535.0
    return 255.0


def as_viewed(image: Image.Image, name: str = "The image") -> Image.Image:
    """An upright image in 8-bit RGB, with transparency over white."""
    if is_deep_grey(image):
        image = _to_eight_bits(image)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _to_srgb(image, name)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image


class PictureTransform:
    """Marks a transform that is to get PIL images, whatever the user passes."""

    def __init__(self, transform: Callable[[Image.Image], Any]) -> None:
        self.transform = transform

    def __call__(self, image: Image.Image) -> Any:
        return self.transform(image)


@contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """Leave the limit on pixels to `check_pixels`.

    Pillow's refuses the 200-megapixel photos of today's phones. It can only be set globally, hence the lock.
    """
    with _PILLOW_LIMIT_LOCK:
        limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    """Turn the many errors of Pillow's decoders into one that names the file and a remedy."""
    try:
        yield
    except UnidentifiedImageError:
        raise ValueError(f"{name} is not an image in a format that Pillow reads. Save it as PNG or JPEG.") from None
    except (OSError, SyntaxError, EOFError, ValueError) as error:
        raise ValueError(f"{name} is damaged or cut short ({error}). Copy or save it again.") from error


def _to_srgb(image: Image.Image, name: str) -> Image.Image:
    """Convert a CMYK image through its embedded colour profile, which `convert` would ignore."""
    from PIL import ImageCms

    profile = io.BytesIO(image.info["icc_profile"])
    with _decoding(name):
        converted = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
    return converted or image


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a grey image of 16 or 32 bits. Pillow's own conversion clips it at 255, which turns the picture white."""
    grey = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    black, white = _grey_range(grey, usual_white(image))
    scaled = np.rint((grey - black) * (255 / (white - black))).astype(np.uint8)
    if "transparency" in image.info:
        scaled[grey == image.info["transparency"]] = 255
    return Image.fromarray(scaled)


def _is_min_is_white(image: Image.Image) -> bool:
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return False
    return bool(image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == _MIN_IS_WHITE)


def _inverted(image: Image.Image) -> Image.Image:
    """A grey image of 16 or 32 bits, with black and white exchanged."""
    grey = np.asarray(image)
    black, white = _grey_range(grey, usual_white(image))
    inverted = Image.fromarray((black + white - grey).astype(grey.dtype))
    inverted.info[_WHITE_IS_UNSURE] = image.mode != "F" and 0 < grey.max() < min(white / 4, _FOURTEEN_BITS)
    return inverted


def _grey_range(grey: NDArray[Any], white: float) -> tuple[float, float]:
    """The values to show as black and white: zero and the usual `white`, or the image's own if it goes beyond them."""
    least, most = float(grey.min()), float(grey.max())
    if least >= 0 and most <= white:
        return 0.0, white
    return min(0.0, least), max(1.0, most)
