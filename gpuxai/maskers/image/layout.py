"""Which axis of an array holds the channels."""

import math

from torch import Tensor

from gpuxai.io.images import check_pixels

LAYOUTS = ("channels_first", "channels_last")


def to_planes(array: Tensor, layout: str | None, volume: bool = False) -> tuple[Tensor, str]:
    """One image as `[C, H, W]` or volume as `[C, Z, H, W]`, and where its channels were: "first", "last" or "none"."""
    shape, spatial = list(array.shape), 3 if volume else 2
    if array.ndim == spatial + 2 and len(array) == 1:
        array = array[0]
    if array.ndim == spatial + 2:
        remedy = "Use explain_many for several" + ("." if volume else ", or volume=True for a 3-D model.")
        raise ValueError(f"explain takes one input, but shape {shape} is a batch. {remedy}")
    if array.ndim not in (spatial, spatial + 1) or array.is_complex():
        forms = "A volume is real, and [Z, H, W]" if volume else "An image is real, and [H, W]"
        raise ValueError(f"{forms}, with or without channels first or last; not {array.dtype} of shape {shape}.")
    if array.ndim == spatial:
        planes, axes = array[None], "none"
    elif layout == "channels_first" or (layout is None and _channels_first(*array.shape[:1], *array.shape[-2:])):
        planes, axes = array, "first"
    else:
        planes, axes = array.movedim(-1, 0), "last"
    check_pixels(planes.shape[-1], math.prod(planes.shape[1:-1]) if len(planes) else 0, "The image")
    if planes.is_floating_point() and not (planes.amin().isfinite() and planes.amax().isfinite()):
        raise ValueError("The image holds NaN or infinity. Replace those pixels first, such as with nan_to_num.")
    return planes, axes


def from_planes(planes: Tensor, axes: str, channel: int = 0) -> Tensor:
    """The reverse of `to_planes`; with `channel` 1, for a batch."""
    return planes if axes == "first" else planes.squeeze(channel) if axes == "none" else planes.movedim(channel, -1)


def _channels_first(first: int, middle: int, last: int) -> bool:
    if (first <= 4) != (last <= 4):
        return first <= 4
    if first != last and middle in (first, last):  # the two equal axes are a square picture
        return middle == last
    if 2 * min(first, last) <= min(middle, max(first, last)):
        return first < last
    raise ValueError(
        f"The layout of shape {[first, middle, last]} is ambiguous: the channels could be first or last. "
        "Pass layout='channels_first' or layout='channels_last' to the explainer."
    )
