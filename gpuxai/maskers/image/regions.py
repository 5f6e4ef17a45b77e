"""How an image's regions lie to each other."""

import functools
import heapq

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpuxai.core.features import Geometry

# The standard deviation of a pixel's position along an axis that runs from 0 to 1. Colours are scaled to the same
# spread, so that they matter about as much as position.
_POSITION_SPREAD = 0.3


class RegionGeometry(Geometry):
    """The arrangement of an image's features. Each part is worked out when a method first asks for it.

    Args:
        n_features: the regions, and after them any features that have no pixels.
    """

    def __init__(self, planes: Tensor, segments: Tensor, n_features: int, grid: tuple[int, ...] | None) -> None:
        self._planes = planes
        self._segments = segments
        self._n_features = n_features
        self._grid = grid

    @property
    def grid(self) -> tuple[int, ...] | None:
        return self._grid

    @property
    def segments(self) -> Tensor:
        return self._segments

    @functools.cached_property
    def neighbour_pairs(self) -> Tensor:
        return neighbours(self._segments, self._n_features)

    @functools.cached_property
    def hierarchy(self) -> list[tuple[int, int]]:
        return hierarchy(self._planes, self._segments, self._n_features)


def neighbours(segments: Tensor, n_features: int) -> Tensor:
    """The pairs of regions that share a border, `[E, 2]`, each once and with the lower index first."""
    # Each pair is coded as one integer, so that `unique` can remove the repeats.
    codes = []
    for axis, length in enumerate(segments.shape):
        before = segments.narrow(axis, 0, length - 1)
        after = segments.narrow(axis, 1, length - 1)
        on_border = before != after
        before, after = before[on_border], after[on_border]
        codes.append(torch.minimum(before, after) * n_features + torch.maximum(before, after))
    pairs = torch.cat(codes).unique()
    return torch.stack([pairs // n_features, pairs % n_features], 1)


def hierarchy(planes: Tensor, segments: Tensor, n_features: int) -> list[tuple[int, int]]:
    """The D - 1 merges of Ward's agglomerative clustering, on colour and position. Merge i makes node D + i.

    Only clusters that touch may merge. Features without pixels join last.
    """
    areas = np.bincount(segments.flatten()).tolist()
    clusters = _WardClusters(_colour_and_position_sums(planes, segments), areas)
    for first, second in neighbours(segments, n_features).tolist():
        clusters.connect(first, second)

    merges: list[tuple[int, int]] = []
    root = 0
    for _ in range(len(areas) - 1):
        root = n_features + len(merges)
        merges.append(clusters.merge_cheapest(root))
    for feature in range(len(areas), n_features):
        merges.append((root, feature))
        root = n_features + len(merges) - 1
    return merges


def _colour_and_position_sums(planes: Tensor, segments: Tensor) -> NDArray[np.floating]:
    """For each region, the sums over its pixels of each channel and coordinate, `[R, C + 2]`."""
    coordinates = [torch.arange(length) / max(segments.shape) for length in segments.shape]
    positions = torch.meshgrid(coordinates, indexing="ij")
    colour_spread = float(planes.float().std(correction=0)) or 1
    colours = planes.float() * (_POSITION_SPREAD / len(planes) ** 0.5 / colour_spread)
    region_of_pixel = segments.flatten()
    return np.stack([np.bincount(region_of_pixel, plane.flatten()) for plane in (*colours, *positions)], 1)


class _WardClusters:
    """Clusters of pixels, with a heap of the merges that are open to them.

    Ward's cost of a merge is the rise in the pixels' squared distances from their cluster's mean. scikit-learn's
    `ward_tree` cannot serve here: it gives every sample one weight, and regions differ in area.
    """

    def __init__(self, sums: NDArray[np.floating], areas: list[int]) -> None:
        self._sums = dict(enumerate(sums))
        self._areas = dict(enumerate(areas))
        self._touching: dict[int, set[int]] = {node: set() for node in self._areas}  # of the unmerged clusters
        self._heap: list[tuple[float, int, int]] = []

    def connect(self, first: int, second: int) -> None:
        """Note that two clusters touch, and so may merge."""
        self._touching[first].add(second)
        self._touching[second].add(first)
        first_area, second_area = self._areas[first], self._areas[second]
        gap = self._sums[first] / first_area - self._sums[second] / second_area
        cost = float(gap @ gap) / (1 / first_area + 1 / second_area)
        heapq.heappush(self._heap, (cost, first, second))

    def merge_cheapest(self, node: int) -> tuple[int, int]:
        """Replace the two clusters that cost least to merge with one numbered `node`, and return the two."""
        while True:
            _, first, second = heapq.heappop(self._heap)
            if first in self._touching and second in self._touching:  # or one has been merged since
                break
        self._sums[node] = self._sums[first] + self._sums[second]
        self._areas[node] = self._areas[first] + self._areas[second]
        around = self._touching.pop(first) | self._touching.pop(second)
        self._touching[node] = set()
        for neighbour in sorted(around & self._touching.keys()):
            self.connect(neighbour, node)
        return first, second
