"""How much work a model does. It is counted and not timed, so that no answer depends on how busy the machine is."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# All of these are in multiply-adds.
# A row of this much work takes about as long as the surrogate spends on each mask. Below it the surrogate would more
# than double the time for a given number of masks, which is what the peers' front ends are judged by.
SURROGATE_WORK = 25_000_000
CHEAP = 2_500_000  # below this, plain regression on more masks reaches a given error sooner than the surrogate does
_RENDERING_WORK = 6  # takes as long as rendering one element of an image
RENDERING_BOUND = 32  # for each element of the input; below it, rendering is the greater part of the work

_LINEAR_LAYERS = (torch.nn.functional.linear, torch.conv1d, torch.conv2d, torch.conv3d)


def cheap_limit(row_shape: tuple[int, ...]) -> int:
    """The work for one row under which a model of such rows is too cheap to repay the surrogate."""
    if len(row_shape) < 2:  # the limit is for images and other arrays, and not for a row of token ids
        return 0
    return CHEAP - _RENDERING_WORK * math.prod(row_shape)


class WorkCounter(TorchFunctionMode):
    """Watches the linear layers and convolutions that run inside it, whether or not they belong to a module."""

    def __init__(self) -> None:
        super().__init__()
        self.multiply_adds = 0
        self._last_row: Tensor | None = None  # of the last layer's result, if that had one number for each unit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _LINEAR_LAYERS and len(args) > 1 and isinstance(args[1], Tensor):
            weight = args[1]  # [units, ...]
            self.multiply_adds += result.numel() * weight.shape[1:].numel()
            could_be_scores = not result.is_nested and result.numel() == len(result) * len(weight) > 0
            self._last_row = result[-1].flatten().clone() if could_be_scores else None
        return result

    def is_under(self, limit: int, n_rows: int) -> bool:
        """Whether a row took less work than `limit`. A model that showed none may be scripted, or not PyTorch's."""
        return 0 < self.multiply_adds < limit * n_rows

    def last_layer_gave(self, scores: Tensor) -> bool:
        """Whether the last linear layer's result is a row of these scores, so that no softmax came after it."""
        if self._last_row is None or self._last_row.shape != scores.shape[1:]:
            return False
        return bool((scores == self._last_row.to(scores)).all(1).any())


@contextmanager
def counting() -> Iterator[WorkCounter]:
    # Run a compiled model eagerly, or it would be compiled again for the count's sake.
    may_be_compiled = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext(), WorkCounter() as work:
        yield work
