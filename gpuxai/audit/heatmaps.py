"""Any heatmap, ours or another library's, as one number per pixel."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpuxai.core.explanation import Explanation
from gpuxai.io.arrays import as_tensor
from gpuxai.maskers.image.resizing import is_scaled, resize


def per_pixel(heatmap: Any, planes: Tensor, target: int | None = None) -> Tensor:
    """A heatmap as `[H, W]` float64, at the size of the model's input `planes`, which is `[C, H, W]`.

    Channels are summed, and a coarser map is enlarged. `target` chooses among those of an `Explanation`.
    """
    shape = tuple(planes.shape[1:])
    if isinstance(heatmap, Explanation):
        heatmap = explanation_per_pixel(heatmap, target)
    original = as_tensor(heatmap).double()
    values = _spatial_axes_only(original, len(planes), len(shape))
    if not _is_scaled_down(values.shape, shape):
        raise ValueError(
            f"The heatmap has shape {list(original.shape)}, which does not fit the model's input of "
            f"{' by '.join(map(str, shape))} pixels. Give one map, of one target, over the image after preprocessing."
        )
    if not values.isfinite().all():
        raise ValueError("The heatmap holds NaN or infinity. Replace those first, such as with nan_to_num.")
    if values.shape == shape:
        return values
    return resize(values[None, None], shape)[0, 0]


def explanation_per_pixel(explanation: Explanation, target: int | None = None) -> Tensor:
    """An explanation's heatmap, `[H, W]` float64, in which pixels of different regions can be ranked together."""
    heatmap = explanation.heatmap(target).double()
    segments = explanation.segments
    # On their own grid, occlusion and RISE give a cell the effect of a window or block around it, whatever its size.
    is_by_window = explanation.record.masking.get("segments") == "cells"
    if segments is None or explanation.pixel_values is not None or is_by_window:
        return heatmap
    # A large region has more effect only by being large, so its value is shared among its pixels.
    areas = torch.bincount(segments.flatten())
    return heatmap / areas[segments]


def agreement(heatmaps: Sequence[Tensor]) -> float:
    """The mean Pearson correlation over all pairs of heatmaps."""
    return statistics.fmean(itertools.starmap(_correlation, itertools.combinations(heatmaps, 2)))


def _correlation(first: Tensor, second: Tensor) -> float:
    correlation = torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1]
    if correlation.isfinite():
        return float(correlation)
    return float(torch.equal(first, second))  # a flat heatmap has no correlation, and agrees only with its like


def _spatial_axes_only(values: Tensor, n_channels: int, n_spatial_axes: int) -> Tensor:
    """Drop outer axes of length one, and sum over a channel axis, whether first or last."""
    while values.ndim > n_spatial_axes:
        if values.shape[0] == 1:
            values = values[0]
        elif values.shape[-1] == 1:
            values = values[..., 0]
        else:
            break
    if values.ndim == n_spatial_axes + 1:
        if values.shape[0] == n_channels:
            return values.sum(0)
        if values.shape[-1] == n_channels:
            return values.sum(-1)
    return values


def _is_scaled_down(shape: Sequence[int], full_shape: Sequence[int]) -> bool:
    """Whether `shape` is `full_shape`, or smaller with the same proportions to within a pixel."""
    if len(shape) != len(full_shape) or 0 in shape:
        return False
    return max(shape) <= max(full_shape) and is_scaled(shape, full_shape)
