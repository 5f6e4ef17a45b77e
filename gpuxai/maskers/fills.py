"""What a hidden region is painted with."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gpuxai.maskers.segments import shrink

Fill = str | float | Sequence[float] | Tensor | NDArray[Any]


def _mean(image: Tensor, segments: Tensor) -> Tensor:
    return image.mean((1, 2), keepdim=True)


def _segment_mean(image: Tensor, segments: Tensor) -> Tensor:
    index = segments.flatten()
    sums = torch.stack([torch.bincount(index, channel.flatten().double()) for channel in image])
    return (sums / torch.bincount(index)).to(image.dtype)[:, segments]


def _blur(image: Tensor, segments: Tensor) -> Tensor:
    """A Gaussian blur whose width is a twentieth of the image's."""
    from skimage.filters import gaussian

    small = shrink(image)
    blurred = gaussian(small.numpy(), sigma=max(small.shape[1:]) / 20, channel_axis=0, mode="reflect")
    return F.interpolate(torch.from_numpy(blurred)[None], image.shape[1:], mode="bilinear")[0]


COMPUTED_FILLS = {"mean": _mean, "segment_mean": _segment_mean, "blur": _blur}


def named_colour(name: str) -> Tensor:
    """A CSS colour as red, green and blue from 0 to 1."""
    from PIL import ImageColor

    try:
        return torch.tensor(ImageColor.getrgb(name)[:3]) / 255
    except ValueError:
        raise ValueError(
            f"Unknown fill {name!r}. Use {', '.join(COMPUTED_FILLS)}, a colour such as 'black' or (128, 128, 128), "
            "or a tensor like the model's input."
        ) from None


def as_tensor(values: Any) -> Tensor:
    """Any array-like as a CPU tensor, whatever its strides, byte order or write flag."""
    if isinstance(values, Tensor):
        return values.detach().cpu().as_subclass(Tensor)
    array = np.asarray(values)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def check_fill(fill: Fill) -> None:
    if isinstance(fill, str):
        if fill not in COMPUTED_FILLS:
            named_colour(fill)
    elif not (isinstance(fill, Tensor) or np.asarray(fill).dtype.kind in "biuf") or not as_tensor(fill).numel():
        raise TypeError(f"fill must be one of {', '.join(COMPUTED_FILLS)}, a colour or a tensor, not {fill!r}.")
    elif not as_tensor(fill).isfinite().all():
        raise ValueError("The fill holds NaN or infinity. Give finite values.")


def describe_fill(fill: Fill) -> Any:
    """The fill as JSON. A large one is a digest, which is enough to tell whether two are the same."""
    if isinstance(fill, str):
        return fill
    values = as_tensor(fill).double().numpy()
    if isinstance(fill, Tensor | np.ndarray):
        return f"tensor {list(values.shape)} {hashlib.sha256(values.tobytes()).hexdigest()[:16]}"
    return values.tolist()
