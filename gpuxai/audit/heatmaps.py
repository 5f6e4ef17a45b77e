"""Any heatmap, ours or another library's, as one number per pixel."""

import math
from typing import Any

import torch
from torch import Tensor

from gpuxai.core.explanation import Explanation
from gpuxai.io.arrays import as_tensor
from gpuxai.maskers.image.segments import resize


def per_pixel(heatmap: Any, planes: Tensor, target: int | None = None) -> Tensor:
    """Float64, at the size of the model's input `[C, H, W]`. Channels are summed, and a coarser map is enlarged."""
    channels, shape = len(planes), tuple(planes.shape[1:])
    if isinstance(heatmap, Explanation):
        whole = heatmap.heatmap(target).double()
        # On their own grid, occlusion and RISE give a cell the effect of a window or block around it.
        of_windows = heatmap.record.masking.get("segments") == "cells"
        if heatmap.pixel_values is None and heatmap.segments is not None and not of_windows:
            # A large region has more effect only by being large, so its value is shared among its pixels.
            whole = whole / torch.bincount(heatmap.segments.flatten())[heatmap.segments]
        heatmap = whole
    values = as_tensor(heatmap).double()
    given = list(values.shape)
    while values.ndim > len(shape) and 1 in (values.shape[0], values.shape[-1]):
        values = values[0] if values.shape[0] == 1 else values[..., 0]
    if values.ndim == len(shape) + 1 and channels in (len(values), values.shape[-1]):
        values = values.sum(0 if len(values) == channels else -1)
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
