"""The model made ready for one format, and the call of it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpuxai.core.game import Format
from gpuxai.engine.batches import Runner
from gpuxai.engine.outputs import Output, to_scores


def _frozen(function: Callable[..., Any], mode: str | None) -> Callable[..., Any]:
    """Constant weights let the compiler pack them once, and fuse each convolution with what follows it."""
    import torch._inductor.config

    def call(batch: Any) -> Any:
        return function(batch)

    # Graphs are kept with the code that they came from, so one whole graph on new code never meets old weights.
    call.__code__ = call.__code__.replace()
    compiled = torch.compile(call, fullgraph=True, dynamic=False, mode=mode)
    return cast(Callable[..., Any], torch._inductor.config.patch(freezing=True)(compiled))


class _WidenForNumpy(TorchFunctionMode):
    """NumPy has no bfloat16, so under autocast a predict function that ends in `.numpy()` would fail."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.__array__) and args[0].dtype == torch.bfloat16:
            args = (args[0].float(), *args[1:])
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Variant:
    """The model, made ready for one format."""

    function: Callable[..., Any]
    format: Format
    autocast: torch.dtype | None
    output: Output

    def runner(self, compile: bool = False, freeze: bool = False) -> Runner:
        device, function = self.format.device, self.function
        if compile:
            mode = "reduce-overhead" if device.type == "cuda" else None
            function = _frozen(function, mode) if freeze else torch.compile(function, dynamic=False, mode=mode)

        def forward(batch: Tensor) -> Tensor:
            if compile and device.type == "cuda":
                torch.compiler.cudagraph_mark_step_begin()
            with (
                torch.autocast(device.type, self.autocast) if self.autocast else nullcontext(),
                _WidenForNumpy() if self.autocast == torch.bfloat16 and not compile else nullcontext(),
            ):
                returned = function(batch)
            return to_scores(self.output(returned) if callable(self.output) else returned, len(batch))

        return Runner(forward, self.format, fixed_shape=compile)
