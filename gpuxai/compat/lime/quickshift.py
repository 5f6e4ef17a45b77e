"""lime's default segments: exactly those of scikit-image's `quickshift(kernel_size=4, max_dist=200, ratio=0.2)`.

Quickshift sees each pixel as a point in colour and position. It estimates the density of points around each, and links
each pixel to the nearest one of greater density. A segment is one tree of links.

This version exists for its speed, about three times scikit-image's (`python -m benchmarks quickshift`). It visits each
pair of pixels once and not twice, and it searches for a link in a small window before a large one.
"""

import itertools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpuxai.maskers.image.superpixels import LAB_RANGE

# lime's settings.
_KERNEL_WIDTH = 4  # the standard deviation of the Gaussian that estimates density
_MAX_DISTANCE = 200  # the longest link
_COLOUR_RATIO = 0.2  # the weight of colour against position

# scikit-image's choices, which must be followed to get its segments.
_RADIUS = 3 * _KERNEL_WIDTH  # of the window in which both density and links are found
_NOISE_SEED = 42
_NOISE = 1e-5  # added to each density, to break ties

_SEARCH_RADII = (1, 2, 5, _RADIUS)
_PAIRS_PER_BLOCK = 1 << 16  # the pairs of pixels compared at once, which bounds the temporaries
_LEAST_EXPONENT = -60  # `exp` is slow where it underflows, and a term this small changes no density


def quickshift(image: NDArray[Any]) -> Any:
    """From an image `[H, W, C]` to segment ids from 0, `[H, W]`."""
    from skimage import color, segmentation
    from skimage.util import img_as_float

    colours = color.rgb2lab(image) if image.shape[2] == 3 else LAB_RANGE * img_as_float(image)
    if colours.dtype != np.float64:  # in float32, scikit-image's own rounding decides between equal densities
        return segmentation.quickshift(colours, _COLOUR_RATIO, _KERNEL_WIDTH, _MAX_DISTANCE, convert2lab=False)

    planes = np.ascontiguousarray(np.moveaxis(colours * _COLOUR_RATIO, 2, 0))
    roots = _roots(_parents(planes, _density(planes)))
    _, segments = np.unique(roots, return_inverse=True)
    return segments.reshape(image.shape[:2])


def _density(planes: NDArray[Any]) -> NDArray[Any]:
    """For each pixel of `[C, H, W]`, the sum over its window of a Gaussian in colour and position, `[H, W]`.

    The loop is over offsets, and each step takes all the pairs of pixels that lie so far apart.
    """
    height, width = planes.shape[1:]
    colours = torch.from_numpy(planes) / _KERNEL_WIDTH
    # The exponent -|a - b|² / 2 is found as -|a|² / 2 - |b|² / 2 + a · b, of which only the last term is new each time.
    half_squares = colours.square().sum(0) / -2
    rng = np.random.default_rng(_NOISE_SEED)
    density = torch.from_numpy(rng.normal(1, _NOISE, (height, width)))  # the 1 is each pixel's own term

    for down, right in itertools.product(range(_RADIUS + 1), range(-_RADIUS, _RADIUS + 1)):
        is_forward = (down, right) > (0, 0)  # the opposite offset has the same pairs, so a pair counts for both pixels
        if not is_forward or down >= height or abs(right) >= width:
            continue
        first = slice(height - down), slice(max(0, -right), width - max(0, right))
        second = slice(down, height), slice(max(0, right), width - max(0, -right))
        exponent = half_squares[first] + half_squares[second]
        for channel in colours:
            exponent.addcmul_(channel[first], channel[second])
        colour_weight = exponent.clamp_min_(_LEAST_EXPONENT).exp_()
        position_weight = np.exp((down**2 + right**2) / (-2 * _KERNEL_WIDTH**2))
        density[first].add_(colour_weight, alpha=position_weight)
        density[second].add_(colour_weight, alpha=position_weight)
    return density.numpy()


def _parents(planes: NDArray[Any], density: NDArray[Any]) -> NDArray[Any]:
    """The flat index of the pixel that each links to, `[H * W]`. One with no denser pixel in reach links to itself.

    Most pixels find their parent next door, so the window grows only for the rest.
    """
    width = density.shape[1]
    # With a margin that is never denser, no window needs clipping.
    padded_width = width + 2 * _RADIUS
    padded_planes = [np.pad(plane, _RADIUS).ravel() for plane in planes]
    padded_density = np.pad(density, _RADIUS, constant_values=-np.inf).ravel()

    parents = np.arange(density.size)
    unlinked = np.arange(density.size)
    for radius in _SEARCH_RADII:
        down, right = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1)
        n_blocks = 1 + len(unlinked) * len(down) // _PAIRS_PER_BLOCK
        for pixels in np.array_split(unlinked, n_blocks):
            rows, columns = np.divmod(pixels, width)
            centres = ((rows + _RADIUS) * padded_width + columns + _RADIUS)[:, None]
            windows = centres + (down * padded_width + right)  # [pixels, offsets]
            colour_squares = sum((plane[centres] - plane[windows]) ** 2 for plane in padded_planes)
            squared_distances = colour_squares + down**2 + right**2
            squared_distances[padded_density[windows] <= padded_density[centres]] = np.inf

            nearest = squared_distances.argmin(1)
            is_settled = _is_settled(squared_distances.min(1), radius)
            parents[pixels[is_settled]] += (down * width + right)[nearest[is_settled]]
        unlinked = unlinked[parents[unlinked] == unlinked]
    return parents


def _is_settled(squared_distances: NDArray[Any], radius: int) -> NDArray[np.bool_]:
    """Whether the nearest denser pixel in a window of this radius is the parent."""
    if radius == _RADIUS:
        return squared_distances <= _MAX_DISTANCE**2
    # Any pixel outside the window is at least radius + 1 away, by its position alone.
    return squared_distances < (radius + 1) ** 2


def _roots(parents: NDArray[Any]) -> NDArray[Any]:
    """The root of each pixel's tree, by pointer jumping."""
    while True:
        grandparents = parents[parents]
        if np.array_equal(grandparents, parents):
            return parents
        parents = grandparents
