"""How much work a model does. It is counted and not timed, so that no answer depends on how busy the machine is."""

import math
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpuxai.engine import training_mode

# All of these are in multiply-adds.
# A row of this much work takes about as long as the surrogate spends on each mask. Below it the surrogate would more
# than double the time for a given number of masks, which is what the peers' front ends are judged by.
SURROGATE_WORK = 25_000_000
CHEAP = 2_500_000  # below this, plain regression on more masks reaches a given error sooner than the surrogate does
MAP_WORK = 100_000_000  # about where a feature map's fit repays its time; reckoned from that time, not measured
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
        self.half: torch.dtype | None = None  # the 16-bit type that a layer computed in, if any did

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        training_mode.check_function(func, args, kwargs)
        result = func(*args, **kwargs)
        if func in _LINEAR_LAYERS and len(args) > 1 and isinstance(args[1], Tensor):
            weight = args[1]  # [units, ...]
            self.multiply_adds += result.numel() * weight.shape[1:].numel()
            if result.itemsize == 2:
                self.half = result.dtype
        return result

    def is_under(self, limit: int, n_rows: int) -> bool:
        """Whether a row took less work than `limit`. A model that showed none may be scripted, or not PyTorch's."""
        return 0 < self.multiply_adds < limit * n_rows


class _Uncompiled:
    """Runs compiled models eagerly. torch has one such switch for all threads, so the last to leave turns it off."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0
        self._stance = ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if self._depth == 0 and "torch._dynamo" in sys.modules:  # nothing is compiled without that module
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._depth += 1
        try:
            yield
        finally:
            with self._lock:
                self._depth -= 1
                if self._depth == 0:
                    self._stance.close()


uncompiled = _Uncompiled()  # for watching a model, which would otherwise be compiled again for the watcher's sake


@contextmanager
def counting() -> Iterator[WorkCounter]:
    with uncompiled(), WorkCounter() as work:
        yield work
