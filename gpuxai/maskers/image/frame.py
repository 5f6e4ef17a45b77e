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
# Between the pattern after preprocessing and as it should be. A crop of 224 from 232 pixels falls below this.
_LEAST_CORRELATION = 0.99


def check_mask_fits(
    mask_size: tuple[int, ...], input_size: tuple[int, ...], reader: ImageReader, image: Any, preprocessed: bool
) -> None:
    """Raise unless stretching the mask to the size of the model's input puts it where the user meant it."""
    if mask_size == input_size or len(mask_size) != len(input_size):  # the scorer itself reports a wrong rank
        return
    if not reader.preprocesses:
        fits = is_scaled(mask_size, input_size)
    else:
        pattern, photo_size = _pattern_like(image, reader, mask_size, preprocessed)
        is_coarse_input = mask_size != photo_size and max(mask_size) < max(input_size)
        is_coarse_input = is_coarse_input and is_scaled(mask_size, input_size)
        is_of_photo = photo_size is None or is_scaled(mask_size, photo_size)
        could_be_either = is_of_photo or is_scaled(mask_size, input_size)
        fits = is_coarse_input or (could_be_either and _keeps_whole_frame(reader, pattern))
    if not fits:
        raise ValueError(
            f"Region's mask is {_in_words(mask_size)} pixels, and the model's input {_in_words(input_size)}. Stretched "
            "to that, the mask may miss its region, since a crop or padding moves the picture. Put the mask through "
            f"the same resize and crop as the picture, and give it at {_in_words(input_size)}."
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
            return PIL.Image.fromarray((_waves(size) * usual_white(image)).numpy()), size
        return _wave_picture(size).convert(image.mode), size
    if preprocessed and not reader.volume:
        return _wave_picture(mask_size), None

    planes, position = to_planes(as_tensor(image), reader.layout, reader.volume)
    size = tuple(planes.shape[1:])
    low, high = planes.float().aminmax()
    waves = (low + (high - low) * _waves(size)).to(planes.dtype).expand_as(planes)
    pattern = from_planes(waves, position).contiguous()
    if isinstance(image, Tensor):
        return pattern, size
    return pattern.numpy(), size


def _keeps_whole_frame(reader: ImageReader, pattern: Any) -> bool:
    """Whether preprocessing only resizes: then the pattern comes out as if it had been drawn at the new size."""
    planes = reader.read(pattern, preprocessed=False)[0].planes
    both = torch.stack([planes[0].float().flatten(), _waves(planes.shape[1:]).flatten()])
    return bool(torch.corrcoef(both)[0, 1].abs() > _LEAST_CORRELATION)


def _waves(size: Sequence[int]) -> Tensor:
    """From 0 to 1, and the same picture at any size."""
    axes = [torch.sin(2 * torch.pi * _N_WAVES * (torch.arange(length) + 0.5) / length) for length in size]
    weights = torch.arange(1.0, len(size) + 1)  # unequal, so that a transposition shows
    waves = torch.stack(torch.meshgrid(axes, indexing="ij"), -1) @ (weights / weights.sum())
    return 0.5 + 0.5 * waves


def _wave_picture(size: Sequence[int]) -> PIL.Image.Image:
    return PIL.Image.fromarray((_waves(size) * 255).byte().numpy()).convert("RGB")


def _in_words(size: Sequence[int]) -> str:
    return " by ".join(map(str, size))
