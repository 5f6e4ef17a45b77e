"""Learning a transform's normalisation, by passing a colour chart through it.

The chart has four quadrants, which survive resizing and centre crops: black, red, green and blue. What the transform
makes of those four colours fixes an affine map of three channels.
"""

import numpy as np
import torch
from torch import Tensor

from gpuxai.maskers.image.normalisation import Normalisation

_QUADRANT_SIDE = 128
_RANK_TOLERANCE = 1e-3  # red, green and blue that come out this near to dependent cannot be told apart again


def colour_chart(n_channels: int) -> Tensor:
    """The chart as displayed channels, `[C, 256, 256]`. Unless C is 3, one quadrant is black and the others white."""
    if n_channels == 3:
        quadrants = np.eye(4, dtype=np.float32)[1:]  # [C, 4]
    else:
        quadrants = np.tile(np.array([0, 1, 1, 1], np.float32), (n_channels, 1))
    block = np.ones((_QUADRANT_SIDE, _QUADRANT_SIDE), np.float32)
    return torch.from_numpy(np.kron(quadrants.reshape(-1, 2, 2), block))


def read_chart(chart: Tensor) -> Normalisation | None:
    """The normalisation that a transformed chart `[C, H, W]` shows, or None if a channel no longer varies."""
    height, width = chart.shape[1:]
    # One pixel of each quadrant, near the centre and so clear of any padding.
    rows = [3 * height // 8, 5 * height // 8]
    columns = [3 * width // 8, 5 * width // 8]
    quadrants = chart[:, rows][:, :, columns].flatten(1)  # [C, 4]
    black = quadrants[:, 0]
    above_black = quadrants[:, 1:] - quadrants[:, :1]  # [C, 3]

    if len(chart) == 3 and torch.linalg.matrix_rank(above_black, rtol=_RANK_TOLERANCE) == 3:
        return Normalisation(above_black, black)
    # The colours cannot be recovered, but each channel's range can.
    chart_was_grey = torch.allclose(above_black, above_black[:, :1].expand_as(above_black))
    span = above_black[:, 0] if chart_was_grey else above_black.sum(1)  # white is red plus green plus blue
    if not span.all():
        return None
    return Normalisation.between(black, black + span)
