"""Lining up a fill, a baseline or a feature map with the input that it belongs to."""

from collections.abc import Sequence

from torch import Tensor


def with_leading_axes(tensor: Tensor, ndim: int) -> Tensor:
    """A view with axes of length one put in front, as broadcasting would, until it has at least `ndim`."""
    return tensor[(None,) * (ndim - tensor.ndim)]


def broadcasts_to(shape: Sequence[int], full_shape: Sequence[int]) -> bool:
    """Whether `shape` has the axes of `full_shape`, each at its full length or at a length of one."""
    if len(shape) != len(full_shape):
        return False
    return all(length in (1, full) for length, full in zip(shape, full_shape, strict=True))
