"""Which axis of an array holds the channels."""

from torch import Tensor

from gpuxai.maskers.files import check_pixels

LAYOUTS = ("channels_first", "channels_last")


def to_planes(array: Tensor, layout: str | None) -> tuple[Tensor, str]:
    """One image as `[C, H, W]`, and the order of the axes it came with: "CHW", "HWC" or "HW"."""
    shape = list(array.shape)
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 4:
        raise ValueError(f"explain takes one image, but shape {shape} is a batch. Use explain_many for several.")
    if array.ndim not in (2, 3) or array.is_complex():
        raise ValueError(f"An image is real, and [H, W], [C, H, W] or [H, W, C], not {array.dtype} of shape {shape}.")
    if array.ndim == 2:
        planes, axes = array[None], "HW"
    elif layout == "channels_first" or (layout is None and _channels_first(*array.shape)):
        planes, axes = array, "CHW"
    else:
        planes, axes = array.permute(2, 0, 1), "HWC"
    check_pixels(planes.shape[2], planes.shape[1] if len(planes) else 0, "The image")
    if planes.is_floating_point() and not (planes.amin().isfinite() and planes.amax().isfinite()):
        raise ValueError("The image holds NaN or infinity. Replace those pixels first, such as with nan_to_num.")
    return planes, axes


def from_planes(planes: Tensor, axes: str) -> Tensor:
    return planes if axes == "CHW" else planes[0] if axes == "HW" else planes.permute(1, 2, 0)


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
