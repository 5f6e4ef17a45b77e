"""scikit-image's superpixel algorithms, with their options set to give about `n_segments` regions.

Each takes a picture `[H, W, C]` with values from 0 to 1, and gives a map of integer ids `[H, W]`.
"""

import math
from typing import Any

from numpy.typing import NDArray

# Colour pictures are compared in Lab, whose range is a hundred times that of other channels.
LAB_RANGE = 100

# SLIC's compactness is the weight of position against colour: the higher, the squarer the regions.
_SLIC_LAB_COMPACTNESS = 15.0
_SLIC_CHANNEL_COMPACTNESS = 0.2  # for one channel from 0 to 1; distances grow with the root of the channels
_SLIC_ITERATIONS = 5
_SLIC_BLUR_SHARE = 1 / 16  # the smoothing's width as a share of a region's, up to one pixel
_SLIC_NARROW_SIDE = 6  # regions no wider than this many pixels leave no room to smooth
# On fine texture, loose clusters shatter and are then merged into a few. If under this share of the regions asked
# for is left, SLIC runs again with its compactness raised by the next factor.
_SLIC_LEAST_YIELD = 0.6
_SLIC_COMPACTNESS_FACTORS = (1, 4, 100)

_QUICKSHIFT_COLOUR_RATIO = 0.2  # the weight of colour against position, as in lime
_QUICKSHIFT_LAB_MAX_DISTANCE = 200  # the longest link between two pixels of one region, as in lime
_QUICKSHIFT_KERNELS_PER_SIDE = 8  # a region is about this many kernel widths across
_QUICKSHIFT_KERNELS_PER_LINK = 4  # the longest link, in a picture that is not in colour

# Felzenszwalb's `scale` and `min_size` are a region's mean area divided by these.
_FELZENSZWALB_AREA_PER_SCALE = 25
_FELZENSZWALB_AREA_PER_MIN_SIZE = 4
_FELZENSZWALB_BLUR = 0.6  # in pixels


def _slic(picture: NDArray[Any], n_segments: int) -> Any:
    """It alone can also cut a volume `[Z, H, W, C]`."""
    from skimage.segmentation import slic

    *shape, n_channels = picture.shape
    compactness = _SLIC_LAB_COMPACTNESS
    if n_channels != 3:
        compactness = _SLIC_CHANNEL_COMPACTNESS * math.sqrt(n_channels)

    region_side = (math.prod(shape) / n_segments) ** (1 / len(shape))
    if region_side > _SLIC_NARROW_SIDE:
        sigma = min(1.0, region_side * _SLIC_BLUR_SHARE)
    else:
        sigma = 0.0
        compactness *= 2  # without smoothing, the regions' shape is held more firmly instead

    for factor in _SLIC_COMPACTNESS_FACTORS:
        labels = slic(
            picture, n_segments, compactness * factor, max_num_iter=_SLIC_ITERATIONS, sigma=sigma, start_label=0
        )
        if labels.max() + 1 >= _SLIC_LEAST_YIELD * n_segments:
            break
    return labels


def _quickshift(picture: NDArray[Any], n_segments: int) -> Any:
    from skimage.segmentation import quickshift

    height, width, n_channels = picture.shape
    region_side = math.sqrt(height * width / n_segments)
    kernel_size = max(1.0, region_side / _QUICKSHIFT_KERNELS_PER_SIDE)
    is_colour = n_channels == 3
    max_distance: float = _QUICKSHIFT_LAB_MAX_DISTANCE
    if not is_colour:
        picture = picture * LAB_RANGE
        max_distance = _QUICKSHIFT_KERNELS_PER_LINK * kernel_size
    return quickshift(
        picture,
        ratio=_QUICKSHIFT_COLOUR_RATIO,
        kernel_size=kernel_size,
        max_dist=max_distance,
        convert2lab=is_colour,
    )


def _felzenszwalb(picture: NDArray[Any], n_segments: int) -> Any:
    from skimage.segmentation import felzenszwalb

    height, width, n_channels = picture.shape
    if n_channels > 3:  # scikit-image would warn that the algorithm is made for colour
        picture = picture.mean(2, keepdims=True)
    region_area = height * width / n_segments
    return felzenszwalb(
        picture,
        scale=region_area / _FELZENSZWALB_AREA_PER_SCALE,
        sigma=_FELZENSZWALB_BLUR,
        min_size=max(1, round(region_area / _FELZENSZWALB_AREA_PER_MIN_SIZE)),
    )


ALGORITHMS = {"slic": _slic, "quickshift": _quickshift, "felzenszwalb": _felzenszwalb}
