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

LEAST_COSTLY = 25_000_000  # multiply-adds a row, which take about as long as the surrogate does for one mask
_WEIGHTED = (torch.nn.functional.linear, torch.conv1d, torch.conv2d, torch.conv3d)


def budget_within(n_rows: int, n_features: int) -> int:
    """The budget whose masks and first probes make `n_rows` together, unless it can spare none or would enumerate."""
    if n_rows >= 1 << n_features:
        return n_rows
    return max(n_rows - len(probe_masks(n_features, n_rows)) - 1, min(n_rows, safe_budget(n_features)))


class Work(TorchFunctionMode):
    """The multiply-adds of linear layers and convolutions, which tell whether the surrogate is worth its time."""

    total = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _WEIGHTED and len(args) > 1 and isinstance(args[1], Tensor):
            self.total += result.numel() * args[1].shape[1:].numel()
        return result

    def is_slight(self, n_rows: int) -> bool:
        """A model that showed no work may be scripted, or not be PyTorch's at all."""
        return 0 < self.total < LEAST_COSTLY * n_rows


@contextmanager
def counting() -> Iterator[Work]:
    # A compiled model would be compiled again for the count's sake.
    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext(), Work() as work:
        yield work
