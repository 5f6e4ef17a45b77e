"""Watching a forward pass for its global average pooling, whose input is the model's last feature map.

It watches torch's functions and not modules, so it does not matter how the model is built or what it is wrapped in.
"""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_POOLS = (
    functional.adaptive_avg_pool1d,
    functional.adaptive_avg_pool2d,
    functional.adaptive_avg_pool3d,
    functional.avg_pool1d,
    functional.avg_pool2d,
    functional.avg_pool3d,
)
_MEANS = (torch.mean, Tensor.mean)
_LEAST_POSITIONS = 4


class Pooling(NamedTuple):
    """One call that averages each channel of each row over all positions."""

    input: Tensor
    channel_axis: int  # every other axis but the batch's holds positions

    @property
    def feature_map(self) -> Tensor:
        """`[B, ..., C]`, with the axes of the positions in the middle."""
        return self.input.movedim(self.channel_axis, -1)


def as_pooling(func: Any, args: Any, kwargs: Any, result: Any) -> Pooling | None:
    """None unless this call took a mean over positions, and left one number for each row and channel."""
    if func not in _POOLS and func not in _MEANS:
        return None
    input = args[0] if args else kwargs["input"]
    if input.ndim < 3 or result.ndim < 2 or not input.is_floating_point() or input.is_nested or not input.numel():
        return None

    channel_axis = 1
    if func in _MEANS:
        axes = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
        if axes is None:
            return None
        averaged = [int(axis) % input.ndim for axis in (axes if isinstance(axes, tuple | list) else [axes])]
        kept = [axis for axis in range(1, input.ndim) if axis not in averaged and input.shape[axis] > 1]
        if 0 in averaged or len(kept) != 1:
            return None
        (channel_axis,) = kept

    n_channels = input.shape[channel_axis]
    is_global = math.prod(result.shape[1:]) == n_channels
    n_positions = math.prod(input.shape[1:]) // n_channels
    return Pooling(input, channel_axis) if is_global and n_positions >= _LEAST_POSITIONS else None


class PoolingWatcher(TorchFunctionMode):
    """Counts the poolings that run inside it. Each use watches one call of the model, and forgets the one before.

    Args:
        per_pass: the poolings of one forward pass, if that is known. The last is the head's, and the earlier ones
            belong to inner blocks, as in squeeze-and-excitation.

    Attributes:
        of_head: the head's pooling in each forward pass. A predict function may split its batch over several.
    """

    def __init__(self, per_pass: int | None = None) -> None:
        super().__init__()
        self.count = 0
        self.of_head: list[Pooling] = []
        self._per_pass = per_pass

    def __enter__(self) -> Self:
        self.count = 0
        self.of_head = []
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        pooling = as_pooling(func, args, kwargs, result)
        if pooling is not None:
            self.count += 1
            if self._per_pass is not None and self.count % self._per_pass == 0:
                self.of_head.append(pooling)
        return result
