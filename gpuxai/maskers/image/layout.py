"""Which axis of an array holds the channels."""

import math
from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from gpuxai.io.images import check_pixels

# "second" is a clip of frames, [Z, C, H, W]. "none" is a grey image with no axis for its one channel.
ChannelPosition = Literal["first", "second", "last", "none"]

LAYOUTS: dict[str, ChannelPosition] = {"channels_first": "first", "channels_second": "second", "channels_last": "last"}
_CHANNEL_AXES = {"first": 0, "second": 1, "last": -1}  # of one image or volume

_MOST_COLOUR_CHANNELS = 4  # RGBA


def to_planes(array: Tensor, layout: str | None, volume: bool = False) -> tuple[Tensor, ChannelPosition]:
    """Check one image or volume, and give it as `[C, H, W]` or `[C, Z, H, W]`, with where its channels were.

    Args:
        array: with or without an axis for its channels. It may be a batch of one.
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
    else:
        position = _position_by_shape(array.shape) if layout is None else LAYOUTS[layout]
        planes = array.movedim(_CHANNEL_AXES[position], 0)
    _check_contents(planes)
    return planes, position


def from_planes(planes: Tensor, position: ChannelPosition, channel_axis: int = 0) -> Tensor:
    """The reverse of `to_planes`, as a view. For a batch of planes, `channel_axis` is 1."""
    if position == "first":
        return planes
    if position == "none":
        return planes.squeeze(channel_axis)
    return planes.movedim(channel_axis, channel_axis_at(position, channel_axis))


def channel_axis_at(position: ChannelPosition, first_axis: int) -> int:
    """The axis that holds the channels, in an array whose images begin at `first_axis`."""
    if position == "last":
        return -1
    return first_axis + _CHANNEL_AXES[position]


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


def _position_by_shape(shape: Sequence[int]) -> ChannelPosition:
    if len(shape) == 4 and _may_be_frames(shape):
        raise ValueError(
            f"The layout of shape {list(shape)} is ambiguous: it could be {shape[0]} frames of {shape[1]} channels, or "
            "the reverse. Pass layout='channels_second' for [Z, C, H, W], or layout='channels_first' for [C, Z, H, W]."
        )
    return "first" if _has_channels_first(shape) else "last"


def _may_be_frames(shape: Sequence[int]) -> bool:
    """Whether a volume's second axis looks as much like channels as its first, as in a clip `[Z, C, H, W]`."""
    first, second = shape[:2]
    if first == 1:  # one frame is no clip
        return False
    is_grey_or_rgb = second in (1, 3)
    return is_grey_or_rgb or second <= _MOST_COLOUR_CHANNELS < first


def _has_channels_first(shape: Sequence[int]) -> bool:
    first, middle, last = shape[0], shape[-2], shape[-1]
    # If only one end is short enough to be colours, it holds the channels.
    if (first <= _MOST_COLOUR_CHANNELS) != (last <= _MOST_COLOUR_CHANNELS):
        return first <= _MOST_COLOUR_CHANNELS
    # Two equal axes side by side are a square picture.
    if first != last and middle in (first, last):
        return middle == last
    # An end that is too long for colours, but at most half as long as the other axes, holds multispectral bands.
    if first > _MOST_COLOUR_CHANNELS and 2 * min(first, last) <= min(middle, max(first, last)):
        return first < last
    raise ValueError(
        f"The layout of shape {list(shape)} is ambiguous: the channels could be first or last. "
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
