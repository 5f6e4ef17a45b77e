"""What an explanation costs beside its masks. Work is counted, as no answer may depend on timing."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpuxai.engine.probe import probe_masks
from gpuxai.estimation.sampling import safe_budget

# Multiply-adds a row. The first takes about as long as the surrogate does for one mask. Below the second, the four
# calls that a call with the surrogate is worth take less.
LEAST_COSTLY, CHEAP = 25_000_000, 2_500_000
IDLE = 32  # multiply-adds for each element of the input; below it, rendering is the greater part of the work
_WEIGHTED = (torch.nn.functional.linear, torch.conv1d, torch.conv2d, torch.conv3d)


def budget_within(n_rows: int, n_features: int) -> int:
    """The budget whose masks and first probes make `n_rows` together, unless it can spare none or would enumerate."""
    if n_rows >= 1 << n_features:
        return n_rows
    return max(n_rows - len(probe_masks(n_features, n_rows)) - 1, min(n_rows, safe_budget(n_features)))


class Work(TorchFunctionMode):
    """The multiply-adds of linear layers and convolutions, which tell whether the surrogate is worth its time."""

    total = 0
    _last: Tensor | None = None  # the last row of the last such layer, if it is a row of scores

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _WEIGHTED and len(args) > 1 and isinstance(args[1], Tensor):
            self.total += result.numel() * args[1].shape[1:].numel()
            is_row = not result.is_nested and result.numel() == len(result) * len(args[1]) > 0
            self._last = result[-1].flatten().clone() if is_row else None
        return result

    def gave(self, scores: Tensor) -> bool:
        """Whether these rows of scores came straight from such a layer. They are then logits, unless they sum to 1."""
        last = self._last
        if scores.shape[1] > 1 and bool(((scores.double().sum(1) - 1).abs() < 1e-3).all()):
            return False
        return last is not None and last.shape == scores.shape[1:] and bool((scores == last.to(scores)).all(1).any())

    def is_slight(self, n_rows: int, limit: int = LEAST_COSTLY) -> bool:
        """A model that showed no work may be scripted, or not be PyTorch's at all."""
        return 0 < self.total < limit * n_rows


@contextmanager
def counting() -> Iterator[Work]:
    # A compiled model would be compiled again for the count's sake.
    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext(), Work() as work:
        yield work
