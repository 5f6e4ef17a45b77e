"""What a hidden region is painted with."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpuxai.io.arrays import as_tensor
from gpuxai.maskers.broadcasting import broadcasts_to, with_leading_axes
from gpuxai.maskers.image.layout import channel_axis_at
from gpuxai.maskers.image.normalisation import Normalisation, as_channels
from gpuxai.maskers.image.preprocess import ModelInput
from gpuxai.maskers.image.reader import ImageReader
from gpuxai.maskers.image.resizing import resize, shrink

Fill = str | float | Sequence[Any] | Tensor | NDArray[Any]

_BLUR_SHARE = 1 / 20  # the standard deviation of fill="blur", as a share of the image's longer side
# An array that would be displayed at over this many times white is likely to be a colour from 0 to 255.
_MOST_DISPLAYED_VALUE = 5


def blur(planes: Tensor, share: float) -> Tensor:
    """A Gaussian blur of `[C, H, W]`, whose standard deviation is a share of the longer side."""
    from skimage.filters import gaussian

    small = shrink(planes)
    sigma = max(small.shape[1:]) * share
    blurred = gaussian(small.numpy(), sigma=sigma, channel_axis=0, mode="reflect")
    return resize(torch.from_numpy(blurred)[None], planes.shape[1:])[0]


def _image_mean(planes: Tensor, segments: Tensor) -> Tensor:
    spatial_axes = tuple(range(1, planes.ndim))
    # In float64, so that a flat image's mean is exactly its colour.
    return planes.mean(spatial_axes, keepdim=True, dtype=torch.float64).to(planes.dtype)


def _segment_means(planes: Tensor, segments: Tensor) -> Tensor:
    region_of_pixel = segments.flatten()
    sums = torch.stack([torch.bincount(region_of_pixel, channel.flatten().double()) for channel in planes])
    means = (sums / torch.bincount(region_of_pixel)).to(planes.dtype)  # [C, R]
    return means[:, segments]


# The fills that are made from an image's planes and segments.
_COMPUTED_FILLS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "auto": _image_mean,  # until the model shows that this hides too little
    "mean": _image_mean,
    "segment_mean": _segment_means,
    "blur": lambda planes, segments: blur(planes, _BLUR_SHARE),
    "inpaint": _image_mean,  # only for a mask that keeps nothing to inpaint from
}
_NAMED_FILLS = (*_COMPUTED_FILLS, "drop")
_NEUTRAL_COLOURS = ("grey", "black", "white")  # of two that hide equally well, the earlier is taken


def neutral_fills(planes: Tensor, normalisation: Normalisation) -> list[tuple[Any, Tensor]]:
    """What `fill="auto"` tries where the mean colour hides too little: each fill's name in the record, and its colour.

    Where the normalisation is only a guess, so are the colours, and the record gives their numbers in place of a name.
    """
    guessed = replace(normalisation, certain=True)
    fills = []
    for name in _NEUTRAL_COLOURS:
        colour = guessed.apply(as_channels(_css_colour(name), planes))
        fills.append((name if normalisation.certain else colour.flatten().tolist(), colour))
    return fills


def check_fill(fill: Fill) -> None:
    """Raise if the `fill` option could suit no image."""
    if _is_image_list(fill):
        return  # each is checked when it is read
    if isinstance(fill, str):
        if fill not in _NAMED_FILLS:
            _css_colour(fill)
        return
    is_numeric = isinstance(fill, Tensor) or np.asarray(fill).dtype.kind in "biuf"
    if not is_numeric or as_tensor(fill).numel() == 0:
        raise TypeError(
            f"fill must be one of {', '.join(_NAMED_FILLS)}, a colour, a tensor or a list of images, not {fill!r}."
        )
    if not as_tensor(fill).isfinite().all():
        raise ValueError("The fill holds NaN or infinity. Give finite values.")


class Filler:
    """Turns the `fill` option into pixels in the model's units, for each image.

    Args:
        reader: reads the images of a list, as it does those that are explained.
        name: what records call the fill, if it stands for one that `fill="auto"` chose.
    """

    def __init__(self, fill: Fill, reader: ImageReader, name: Any = None) -> None:
        self._name = name
        self._fill = fill
        self._reader = reader

    def pixels(self, image: ModelInput, segments: Tensor) -> Tensor:
        """The fill in the dtype of the image's float planes: `[backgrounds, C, H, W]`, or what broadcasts to that."""
        planes = image.planes
        if isinstance(self._fill, str):
            return _named_fill(self._fill, image, segments)[None].to(planes.dtype)
        values = self._values(planes).to(planes.dtype)
        if values.ndim > 1:
            return self._as_backgrounds(values, image)
        colour = as_channels(values.reshape(-1), planes)
        return self._in_model_units(colour, image.normalisation)[None].to(planes.dtype)

    def is_named(self, name: str) -> bool:
        return isinstance(self._fill, str) and self._fill == name

    def describe(self) -> Any:
        """The fill as JSON. An array is given by its digest, which is enough to tell whether two are the same."""
        return self._name or self._description

    @functools.cached_property
    def _description(self) -> Any:
        if isinstance(self._fill, str):
            return self._fill
        values = self._values().double().numpy()
        if values.ndim > 1 or _is_array(self._fill):
            return f"tensor {list(values.shape)} {hashlib.sha256(values.tobytes()).hexdigest()[:16]}"
        return values.tolist()

    def _values(self, planes: Tensor | None = None) -> Tensor:
        """The fill's numbers. Those of a list are `[N, C, H, W]`, with the channels of `planes` where possible."""
        if not _is_image_list(self._fill):
            return as_tensor(self._fill)
        backgrounds = []
        for forms in self._listed_images:
            fitting = [form for form in forms if planes is not None and len(form) == len(planes)] or forms
            backgrounds.append(fitting[self._reader.likeliest(fitting)])
        if len({background.shape for background in backgrounds}) > 1:
            raise ValueError("The background images differ in shape. Give each the shape of the model's input.")
        return torch.stack(backgrounds)

    @functools.cached_property
    def _listed_images(self) -> list[list[Tensor]]:
        """The forms of each image in a list. Float tensors and arrays are in the model's units, like any such fill."""
        assert isinstance(self._fill, list | tuple)
        images = []
        for image in self._fill:
            preprocessed = _is_array(image) and as_tensor(image).is_floating_point()
            images.append([form.planes for form in self._reader.read(image, preprocessed)])
        return images

    def _as_backgrounds(self, values: Tensor, image: ModelInput) -> Tensor:
        """One or more whole images, with the axes `[backgrounds, C, H, W]`."""
        planes = image.planes
        original_shape = list(values.shape)
        if not _is_image_list(self._fill):  # an array is laid out like the input, while a list was read as planes
            if image.channel_position == "none" and values.ndim == planes.ndim:
                values = values[:, None]
            elif image.channel_position != "none" and values.ndim >= planes.ndim:
                first_axis = values.ndim - planes.ndim
                values = values.movedim(channel_axis_at(image.channel_position, first_axis), first_axis)
        values = with_leading_axes(values, planes.ndim + 1)
        if not broadcasts_to(values.shape[1:], planes.shape):
            raise ValueError(
                f"The fill has shape {original_shape}, but the model's input has {len(planes)} channels of "
                f"{' by '.join(map(str, planes.shape[1:]))} pixels. Give a tensor of that shape, or a colour."
            )
        return values

    def _in_model_units(self, colour: Tensor, normalisation: Normalisation) -> Tensor:
        """With `preprocess`, a number or tuple is a colour as displayed. Anything else is in the model's units."""
        if not self._reader.preprocesses:
            return colour
        if _is_array(self._fill):
            if normalisation.undo(colour).abs().max() > _MOST_DISPLAYED_VALUE:
                raise ValueError(
                    "An array fill is in the model's units, and this is far outside them. Give a colour as a tuple."
                )
            return colour
        if colour.min() < 0 or colour.max() > 255:
            raise ValueError(
                f"The fill {self._fill!r} is not a colour. Use 0 to 1 or 0 to 255, or a tensor in the model's units."
            )
        white = 255 if colour.max() > 1 else 1
        return normalisation.apply(colour.float() / white)


def _named_fill(name: str, image: ModelInput, segments: Tensor) -> Tensor:
    if name in _COMPUTED_FILLS:
        return _COMPUTED_FILLS[name](image.planes, segments)
    return image.normalisation.apply(as_channels(_css_colour(name), image.planes))


def _css_colour(name: str) -> Tensor:
    """Red, green and blue, from 0 to 1."""
    from PIL import ImageColor

    try:
        return torch.tensor(ImageColor.getrgb(name)[:3]) / 255
    except ValueError:
        raise ValueError(
            f"Unknown fill {name!r}. Use {', '.join(_NAMED_FILLS)}, a colour such as 'black' or (128, 128, 128), "
            "or a tensor like the model's input."
        ) from None


def _is_image_list(fill: Fill) -> bool:
    return isinstance(fill, list | tuple) and len(fill) > 0 and not isinstance(fill[0], Real)


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)
