"""What a hidden region is painted with."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpuxai.io.arrays import as_tensor
from gpuxai.maskers.image.segments import resize, shrink

Fill = str | float | Sequence[Any] | Tensor | NDArray[Any]


def _mean(image: Tensor, segments: Tensor) -> Tensor:
    # In float64, so that a flat image's mean is exactly its colour.
    return image.mean(tuple(range(1, image.ndim)), keepdim=True, dtype=torch.float64).to(image.dtype)


def _segment_mean(image: Tensor, segments: Tensor) -> Tensor:
    index = segments.flatten()
    sums = torch.stack([torch.bincount(index, channel.flatten().double()) for channel in image])
    return (sums / torch.bincount(index)).to(image.dtype)[:, segments]


def blur(image: Tensor, share: float) -> Tensor:
    """A Gaussian blur whose width is a share of the image's."""
    from skimage.filters import gaussian

    small = shrink(image)
    blurred = gaussian(small.numpy(), sigma=max(small.shape[1:]) * share, channel_axis=0, mode="reflect")
    return resize(torch.from_numpy(blurred)[None], image.shape[1:])[0]


COMPUTED_FILLS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": _mean,
    "segment_mean": _segment_mean,
    "blur": lambda image, segments: blur(image, 1 / 20),
}
NAMED_FILLS = (*COMPUTED_FILLS, "inpaint", "drop")


def is_image_set(fill: Any) -> bool:
    return isinstance(fill, list | tuple) and len(fill) > 0 and not isinstance(fill[0], Real)


def named_colour(name: str) -> Tensor:
    """A CSS colour as red, green and blue from 0 to 1."""
    from PIL import ImageColor

    try:
        return torch.tensor(ImageColor.getrgb(name)[:3]) / 255
    except ValueError:
        raise ValueError(
            f"Unknown fill {name!r}. Use {', '.join(NAMED_FILLS)}, a colour such as 'black' or (128, 128, 128), "
            "or a tensor like the model's input."
        ) from None


def check_fill(fill: Fill) -> None:
    if is_image_set(fill):
        return  # each is checked when it is read
    if isinstance(fill, str):
        if fill not in NAMED_FILLS:
            named_colour(fill)
    elif not (isinstance(fill, Tensor) or np.asarray(fill).dtype.kind in "biuf") or not as_tensor(fill).numel():
        raise TypeError(
            f"fill must be one of {', '.join(NAMED_FILLS)}, a colour, a tensor or a list of images, not {fill!r}."
        )
    elif not as_tensor(fill).isfinite().all():
        raise ValueError("The fill holds NaN or infinity. Give finite values.")
