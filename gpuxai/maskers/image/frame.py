"""Checking that a scorer's mask lies over the model's input, and not over a photo that is then cropped."""

import os
from collections.abc import Sequence
from typing import Any

import PIL.Image
import torch
from torch import Tensor

from gpuxai.io.arrays import as_tensor
from gpuxai.io.images import is_deep_grey, open_image, upright, usual_white
from gpuxai.maskers.image.layout import from_planes, to_planes
from gpuxai.maskers.image.reader import ImageReader
from gpuxai.maskers.image.resizing import is_scaled

_N_WAVES = 3.3  # along each axis of the test pattern; not a whole number, so that a flip shows
_STEEPEST = torch.pi * _N_WAVES / 3  # how far the waves rise in a third of a pixel at most, times the side
_WIDEST_EDGE = 0.25  # of the waves' height, so that some pixels are left to compare in a tiny input
_LEAST_AGREEMENT = 0.995  # of the pattern's pixels after preprocessing; a crop of 224 from 232 falls below this


def check_mask_fits(
    mask_size: tuple[int, ...], input_size: tuple[int, ...], reader: ImageReader, image: Any, preprocessed: bool
) -> None:
    """Raise unless stretching the mask to the size of the model's input puts it where the user meant it."""
    if len(mask_size) != len(input_size):  # the scorer itself reports a wrong rank
        return
    fits = is_scaled(mask_size, input_size)
    if reader.preprocesses:
        pattern, photo_size = _pattern_like(image, reader, mask_size, preprocessed)
        if photo_size is None:  # only a mask that is finer than the input suggests a photo
            may_be_over_photo = not fits or max(mask_size) > max(input_size)
        else:
            may_be_over_photo = is_scaled(mask_size, photo_size) and (
                mask_size != input_size or mask_size == photo_size
            )
        if may_be_over_photo:
            fits = _keeps_whole_frame(reader, pattern, photo_size or mask_size)
    if not fits:
        raise ValueError(
            f"Region's mask is {_in_words(mask_size)} pixels, and the model's input {_in_words(input_size)}. If the "
            "mask was drawn over the photo it would miss its region, since a crop or padding moves the picture: put "
            "it through the same resize and crop. If it is over the input already, pass Region(..., over_input=True)."
        )


def _pattern_like(
    image: Any, reader: ImageReader, mask_size: tuple[int, ...], preprocessed: bool
) -> tuple[Any, tuple[int, ...] | None]:
    """A test pattern of the same kind and size as the image before preprocessing, and that size if it is known."""
    size: tuple[int, ...]
    if isinstance(image, str | os.PathLike):
        image = open_image(image)
    if isinstance(image, PIL.Image.Image):
        size = upright(image).size[::-1]
        if is_deep_grey(image):
            return PIL.Image.fromarray((_blotches(size) * usual_white(image)).numpy()), size
        return _pattern_picture(size).convert(image.mode), size
    if preprocessed and not reader.volume:
        return _pattern_picture(mask_size), None

    planes, position = to_planes(as_tensor(image), reader.layout, reader.volume)
    size = tuple(planes.shape[1:])
    low, high = planes.float().aminmax()
    waves = (low + (high - low) * _blotches(size)).to(planes.dtype).expand_as(planes)
    pattern = from_planes(waves, position).contiguous()
    if isinstance(image, Tensor):
        return pattern, size
    return pattern.numpy(), size


def _keeps_whole_frame(reader: ImageReader, pattern: Any, size: tuple[int, ...]) -> bool:
    """Whether preprocessing only resizes: then the pattern comes out as if it had been drawn at the new size."""
    planes = reader.read(pattern, preprocessed=False)[0].planes
    result, waves = planes[0].float(), _waves(planes.shape[1:])
    # The pattern has only black and white, which any change of brightness keeps apart. Resizing blurs its edges.
    edge = _STEEPEST * max(1 / min(waves.shape), 2 / min(size))
    is_clear = (waves - 0.5).abs() > min(edge, _WIDEST_EDGE)
    is_white = result > (result.min() + result.max()) / 2
    agreement = float((is_white == (waves > 0.5))[is_clear].float().mean())
    return max(agreement, 1 - agreement) >= _LEAST_AGREEMENT  # a transform may invert the picture


def _blotches(size: Sequence[int]) -> Tensor:
    return (_waves(size) > 0.5).float()


def _waves(size: Sequence[int]) -> Tensor:
    """From 0 to 1, and the same picture at any size."""
    axes = [torch.sin(2 * torch.pi * _N_WAVES * (torch.arange(length) + 0.5) / length) for length in size]
    weights = torch.arange(1.0, len(size) + 1)  # unequal, so that a transposition shows
    waves = torch.stack(torch.meshgrid(axes, indexing="ij"), -1) @ (weights / weights.sum())
    return 0.5 + 0.5 * waves


def _pattern_picture(size: Sequence[int]) -> PIL.Image.Image:
    return PIL.Image.fromarray((_blotches(size) * 255).byte().numpy()).convert("RGB")


def _in_words(size: Sequence[int]) -> str:
    return " by ".join(map(str, size))
