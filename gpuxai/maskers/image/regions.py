"""How an image's regions lie to each other."""

import heapq

import numpy as np
import torch
from torch import Tensor


def neighbours(segments: Tensor, n_features: int) -> Tensor:
    """The pairs of segments that share a border, `[E, 2]`, each once and with the lower index first."""
    codes = []
    for axis, length in enumerate(segments.shape):
        one, other = segments.narrow(axis, 1, length - 1), segments.narrow(axis, 0, length - 1)
        border = one != other
        one, other = one[border], other[border]
        codes.append(torch.minimum(one, other) * n_features + torch.maximum(one, other))
    code = torch.cat(codes).unique()
    return torch.stack([code // n_features, code % n_features], 1)


def hierarchy(planes: Tensor, segments: Tensor, n_features: int) -> list[tuple[int, int]]:
    """Merge neighbours by Ward's rule on colour and place. Features without pixels join last."""
    index = segments.flatten()
    places = torch.meshgrid([torch.arange(length) / max(segments.shape) for length in segments.shape], indexing="ij")
    # Scaled so that colour matters about as much as place, whose spread is 0.3 along each axis.
    colours = planes.float() * (0.3 / len(planes) ** 0.5 / (float(planes.float().std(correction=0)) or 1))
    sums = dict(enumerate(np.stack([np.bincount(index, plane.flatten()) for plane in (*colours, *places)], 1)))
    areas = dict(enumerate(np.bincount(index).tolist()))
    touching: dict[int, set[int]] = {node: set() for node in areas}
    queue: list[tuple[float, int, int]] = []

    def connect(one: int, other: int) -> None:
        touching[one].add(other)
        touching[other].add(one)
        gap = sums[one] / areas[one] - sums[other] / areas[other]
        heapq.heappush(queue, (float(gap @ gap) / (1 / areas[one] + 1 / areas[other]), one, other))

    n_regions = len(areas)
    merges: list[tuple[int, int]] = []
    for one, other in neighbours(segments, n_features).tolist():
        connect(one, other)
    while queue:
        _, one, other = heapq.heappop(queue)
        if one in touching and other in touching:
            node = n_features + len(merges)
            merges.append((one, other))
            sums[node], areas[node], touching[node] = sums[one] + sums[other], areas[one] + areas[other], set()
            for near in sorted((touching.pop(one) | touching.pop(other)) & touching.keys()):
                connect(near, node)
    (root,) = touching
    for extra in range(n_regions, n_features):
        merges.append((root, extra))
        root = n_features + len(merges) - 1
    return merges
