"""What a module's linear and convolutional layers show during the probe."""

import math
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

# Multiply-adds for each input. Below this, the four calls that one call with the surrogate is worth cost less than its
# share of the fit. An input element counts as six, for rendering it.
_CHEAP = 2_500_000
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Watcher(ExitStack):
    """Hooks the module while it is entered."""

    def __init__(self, module: nn.Module | None) -> None:
        super().__init__()
        self._module, self._work = module, 0
        self._last: Tensor | None = None

    def __enter__(self) -> "Watcher":
        for layer in () if self._module is None else self._module.modules():
            if isinstance(layer, _LAYERS):
                self.enter_context(layer.register_forward_hook(self._note))
        return self

    def _note(self, layer: Any, inputs: Any, output: Tensor) -> None:
        if not output.is_nested:
            self._work += output.numel() * math.prod(layer.weight.shape[1:])
            self._last = (
                output[-1].flatten().clone() if len(output) and output[-1].numel() == len(layer.weight) else None
            )

    def saw_logits(self, scores: Tensor) -> bool:
        """Whether the last layer's output is among these rows of scores, which are then logits whatever their range."""
        last = self._last
        return last is not None and last.shape == scores.shape[1:] and bool((scores == last.to(scores)).all(1).any())

    def is_cheap(self, n_rows: int, shape: tuple[int, ...]) -> bool:
        """Whether so many images of this shape took little work. Weights used outside such layers count too."""
        if self._module is None or not self._work or len(shape) < 2:
            return False
        work = self._work / n_rows + 6 * math.prod(shape)
        return work < _CHEAP and sum(weights.numel() for weights in self._module.parameters()) < _CHEAP
