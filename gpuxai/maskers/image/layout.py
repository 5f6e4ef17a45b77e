"""Which axis of an array holds the channels."""

import math
from typing import Literal

from torch import Tensor

from gpuxai.io.images import check_pixels

LAYOUTS = ("channels_first", "channels_last")

ChannelPosition = Literal["first", "last", "none"]  # "none" is a grey image with no axis for its one channel

_MOST_COLOUR_CHANNELS = 4  # RGBA


def to_planes(array: Tensor, layout: str | None, volume: bool = False) -> tuple[Tensor, ChannelPosition]:
    """Check one image or volume, and give it as `[C, H, W]` or `[C, Z, H, W]`, with where its channels were.

    Args:
        array: with channels first, last or not at all. It may be a batch of one.
        layout: one of `LAYOUTS`, or None to tell by the shape.
    """
    n_spatial_axes = 3 if volume else 2
    if array.ndim == n_spatial_axes + 2:
        array = _only_member(array, volume)
    if array.ndim not in (n_spatial_axes, n_spatial_axes + 1) or array.is_complex():
        expected = "A volume is real, and [Z, H, W]" if volume else "An image is real, and [H, W]"
        raise ValueError(
            f"{expected}, with or without channels first or last; not {array.dtype} of shape {list(array.shape)}."
        )

    position: ChannelPosition
    if array.ndim == n_spatial_axes:
        planes, position = array[None], "none"
    elif _has_channels_first(array, layout):
        planes, position = array, "first"
    else:
        planes, position = array.movedim(-1, 0), "last"
    _check_contents(planes)
    return planes, position


def from_planes(planes: Tensor, position: ChannelPosition, channel_axis: int = 0) -> Tensor:
    """The reverse of `to_planes`, as a view. For a batch of planes, `channel_axis` is 1."""
    if position == "first":
        return planes
    if position == "none":
        return planes.squeeze(channel_axis)
    return planes.movedim(channel_axis, -1)


def looks_like_one_image(shape: tuple[int, ...]) -> bool:
    """Whether an array of this shape is more likely to be one image than a stack of grey ones."""
    return len(shape) == 2 or (len(shape) == 3 and min(shape) <= _MOST_COLOUR_CHANNELS)


def _only_member(batch: Tensor, volume: bool) -> Tensor:
    if len(batch) == 1:
        return batch[0]
    remedy = "Use explain_many for several"
    if not volume:
        remedy += ", or volume=True for a 3-D model"
    raise ValueError(f"explain takes one input, but shape {list(batch.shape)} is a batch. {remedy}.")


def _has_channels_first(array: Tensor, layout: str | None) -> bool:
    if layout is not None:
        return layout == "channels_first"
    first, middle, last = array.shape[0], array.shape[-2], array.shape[-1]
    # If only one end is short enough to be colours, it holds the channels.
    if (first <= _MOST_COLOUR_CHANNELS) != (last <= _MOST_COLOUR_CHANNELS):
        return first <= _MOST_COLOUR_CHANNELS
    # Two equal axes side by side are a square picture.
    if first != last and middle in (first, last):
        return middle == last
    # An end that is at most half as long as the other axes holds the bands of a multispectral image.
    if 2 * min(first, last) <= min(middle, max(first, last)):
        return first < last
    raise ValueError(
        f"The layout of shape {[first, middle, last]} is ambiguous: the channels could be first or last. "
        "Pass layout='channels_first' or layout='channels_last' to the explainer."
    )


def _check_contents(planes: Tensor) -> None:
    height = math.prod(planes.shape[1:-1])  # a volume's slices count as one tall picture
    if len(planes) == 0:
        height = 0  # without a channel there are no pixels either
    check_pixels(planes.shape[-1], height, "The image")
    # The extremes show any NaN or infinity, without a temporary as large as the image.
    if planes.is_floating_point() and not (planes.amin().isfinite() and planes.amax().isfinite()):
        raise ValueError("The image holds NaN or infinity. Replace those pixels first, such as with nan_to_num.")
