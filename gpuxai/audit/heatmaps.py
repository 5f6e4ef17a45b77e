"""Any heatmap, ours or another library's, as one number per pixel."""

import math
from typing import Any

import torch
from torch import Tensor

from gpuxai.explanation import Explanation
from gpuxai.maskers.fills import as_tensor
from gpuxai.maskers.segments import resize


def per_pixel(heatmap: Any, shape: tuple[int, ...], target: int | None = None) -> Tensor:
    """Float64 of `shape`. Channels are summed, and a coarser map is enlarged."""
    if isinstance(heatmap, Explanation):
        whole = heatmap.heatmap(target).double()
        if heatmap.pixel_values is None and heatmap.segments is not None:
            # A large region has more effect only by being large, so its value is shared among its pixels.
            whole = whole / torch.bincount(heatmap.segments.flatten())[heatmap.segments]
        heatmap = whole
    values = as_tensor(heatmap).double()
    given = list(values.shape)
    while values.ndim > len(shape) and 1 in (values.shape[0], values.shape[-1]):
        values = values[0] if values.shape[0] == 1 else values[..., 0]
    if values.ndim == len(shape) + 1:
        values = (
            values.sum(0) if values.shape[1:] == shape else values.sum(-1) if values.shape[:-1] == shape else values
        )
    scale = max(values.shape, default=0) / max(shape)
    fits = values.ndim == len(shape) and all(abs(n - scale * m) < 1 for n, m in zip(values.shape, shape, strict=True))
    if not fits or scale > 1 or not math.prod(values.shape):
        raise ValueError(
            f"The heatmap has shape {given}, which does not fit the model's input of {' by '.join(map(str, shape))} "
            "pixels. Give one map, of one target, over the image after preprocessing."
        )
    if not values.isfinite().all():
        raise ValueError("The heatmap holds NaN or infinity. Replace those first, such as with nan_to_num.")
    return values if values.shape == shape else resize(values[None, None], shape)[0, 0]
