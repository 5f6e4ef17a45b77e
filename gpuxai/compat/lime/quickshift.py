"""lime's default segments: those of scikit-image's `quickshift(kernel_size=4, max_dist=200, ratio=0.2)`, found sooner.

Each pixel links to the nearest pixel of greater density, by colour and place. A segment is one tree of links.
"""

import itertools
from typing import Any

import numpy as np
import torch

from gpuxai.compat.lime.base import Array

_KERNEL, _MAX_DISTANCE, _RATIO = 4, 200, 0.2
_REACH = 3 * _KERNEL
_BLOCK = 1 << 16


def quickshift(image: Array) -> Any:
    """From `[H, W, C]` to ids from 0, `[H, W]`."""
    from skimage import color, segmentation
    from skimage.util import img_as_float

    # Lab's range is a hundred times that of other channels.
    colours = color.rgb2lab(image) if image.shape[2] == 3 else 100 * img_as_float(image)
    if colours.dtype != np.float64:  # in float32, scikit-image's own rounding decides between equal densities
        return segmentation.quickshift(colours, _RATIO, _KERNEL, _MAX_DISTANCE, convert2lab=False)
    planes = np.ascontiguousarray(np.moveaxis(colours * _RATIO, 2, 0))
    links = _links(planes, _density(planes))
    while not np.array_equal(links, further := links[links]):
        links = further
    return np.unique(links, return_inverse=True)[1].reshape(image.shape[:2])


def _density(planes: Array) -> Array:
    """A Gaussian sum over each pixel's window. A pair of pixels is visited once, and counts for both."""
    height, width = planes.shape[1:]
    scaled = torch.from_numpy(planes) / _KERNEL
    halves = scaled.square().sum(0) / -2
    density = torch.from_numpy(np.random.default_rng(42).normal(1, 1e-5, (height, width)))  # the noise that breaks ties
    for down, right in itertools.product(range(_REACH + 1), range(-_REACH, _REACH + 1)):
        if (down, right) <= (0, 0) or down >= height or abs(right) >= width:
            continue
        one = slice(height - down), slice(max(0, -right), width - max(0, right))
        other = slice(down, height), slice(max(0, right), width - max(0, -right))
        share = halves[one] + halves[other]
        for plane in scaled:
            share.addcmul_(plane[one], plane[other])
        share.clamp_min_(-60).exp_()  # an underflow is slow
        by_place = np.exp((down**2 + right**2) / (-2 * _KERNEL**2))
        density[one].add_(share, alpha=by_place)
        density[other].add_(share, alpha=by_place)
    return density.numpy()


def _links(planes: Array, density: Array) -> Array:
    """Each pixel's link, as flat indices. Most find theirs next door, so the window grows only for the rest."""
    width, stride = density.shape[1], density.shape[1] + 2 * _REACH
    padded = [np.pad(plane, _REACH).ravel() for plane in planes]
    heights = np.pad(density, _REACH, constant_values=-np.inf).ravel()
    links, waiting = np.arange(density.size), np.arange(density.size)
    for reach in (1, 2, 5, _REACH):
        down, right = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1)
        for pixels in np.array_split(waiting, 1 + len(waiting) * len(down) // _BLOCK):
            centres = ((pixels // width + _REACH) * stride + pixels % width + _REACH)[:, None]
            window = centres + (down * stride + right)
            squares = sum((plane[centres] - plane[window]) ** 2 for plane in padded) + down**2 + right**2
            squares[heights[window] <= heights[centres]] = np.inf
            best, least = squares.argmin(1), squares.min(1)
            found = least <= _MAX_DISTANCE**2 if reach == _REACH else least < (reach + 1) ** 2
            links[pixels[found]] += (down * width + right)[best[found]]
        waiting = waiting[links[waiting] == waiting]
    return links
