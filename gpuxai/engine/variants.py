"""Variants of the model: as the user gave it, or tuned to run faster in 16 bits or in another memory layout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gpuxai.core.masker import Format
from gpuxai.core.model import ModelAdapter
from gpuxai.engine.batches import Runner
from gpuxai.engine.folding import Folds
from gpuxai.engine.replica import Replica, can_replicate


@dataclass(frozen=True)
class Tuning:
    """A faster way to run the model. It is used for an input only if it agrees with that input's probe."""

    half: torch.dtype | None  # float16 or bfloat16; None is the model's own precision
    channels_last: bool


@dataclass(frozen=True)
class Variant:
    """The model, made ready for batches of one format."""

    model: ModelAdapter
    function: Callable[..., Any]  # the model's own, or a copy of its module
    format: Format
    autocast_dtype: torch.dtype | None = None  # how a model that cannot be copied is run in 16 bits

    def runner(self, *, compile: bool = False, freeze: bool = False) -> Runner:
        """With `freeze`, compiling takes the weights as constants."""
        uses_cuda_graphs = compile and self.format.device.type == "cuda"
        mode = "reduce-overhead" if uses_cuda_graphs else None
        function = self.function
        if compile and freeze:
            function = _compile_frozen(function, mode)
        elif compile:
            function = torch.compile(function, dynamic=False, mode=mode)

        @contextmanager
        def autocast() -> Iterator[None]:
            may_need_widening = self.autocast_dtype == torch.bfloat16 and not compile
            with (
                torch.autocast(self.format.device.type, self.autocast_dtype),
                _WidenForNumpy() if may_need_widening else nullcontext(),
            ):
                yield

        def forward(batch: Any, n_rows: int) -> Tensor:
            if uses_cuda_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            return self.model.scores(function, batch, n_rows, autocast if self.autocast_dtype else nullcontext)

        return Runner(forward, self.format, fixed_shape=compile)


def make_variant(
    model: ModelAdapter,
    device: torch.device,
    replica: Replica,
    tuning: Tuning | None = None,
    folds: Folds | None = None,
) -> Variant:
    """The model on a device, as given or tuned. If that takes a copy of the module, the copy lives in `replica`."""
    half = tuning.half if tuning else None
    channels_last = tuning is not None and tuning.channels_last
    function, dtype = model.function, model.dtype
    is_elsewhere = model.device not in (None, device)

    wants_copy = (tuning is not None or is_elsewhere) and dtype is not None
    if wants_copy and isinstance(function, nn.Module) and can_replicate(function):
        copy = replica.build(function, Format(device, half, channels_last), folds or {})
        return Variant(model, copy, Format(device, half or dtype, channels_last))
    if is_elsewhere:
        raise ValueError(f"This model cannot be copied to {device}. Move it there yourself, or leave device unset.")
    return Variant(model, function, Format(device, dtype, channels_last), autocast_dtype=half)


class TunedVariants:
    """Gives the variant for any tuning, in any order.

    The engine holds only one tuned copy of the weights. So only the latest variant is kept, and asking for another
    builds that one in its place.
    """

    def __init__(self, model: ModelAdapter, device: torch.device, replica: Replica, folds: Folds) -> None:
        self.model = model
        self.device = device
        self._replica = replica
        self._folds = folds
        self._latest: dict[Tuning, Variant] = {}  # one entry at most

    def is_built(self, tuning: Tuning) -> bool:
        return tuning in self._latest

    def get(self, tuning: Tuning) -> Variant:
        if not self.is_built(tuning):
            self._latest.clear()  # first, so that its weights are freed before the new ones are made
            self._latest[tuning] = make_variant(self.model, self.device, self._replica, tuning, self._folds)
        return self._latest[tuning]


def _compile_frozen(function: Callable[..., Any], mode: str | None) -> Callable[..., Any]:
    """Constant weights let the compiler pack them once, and fuse each convolution with what follows it."""
    from torch._dynamo.exc import FailOnRecompileLimitHit  # neither of these has a public name
    from torch._inductor import config

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # torch.compile caches graphs on a function's code object. With a new code object, and the whole model in one
    # graph, a later call cannot be handed the graph that holds these weights.
    call.__code__ = call.__code__.replace()
    compiled = torch.compile(call, fullgraph=True, dynamic=False, mode=mode)
    current: Callable[..., Any] = config.patch(freezing=True)(compiled)

    def frozen(*args: Any, **kwargs: Any) -> Any:
        nonlocal current
        try:
            return current(*args, **kwargs)
        except FailOnRecompileLimitHit:  # too many shapes, as from texts of many lengths, so go on uncompiled
            current = function
            return current(*args, **kwargs)

    return frozen


class _WidenForNumpy(TorchFunctionMode):
    """NumPy has no bfloat16, so under autocast a predict function that ends in `.numpy()` would fail."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.__array__) and args[0].dtype == torch.bfloat16:
            args = (args[0].float(), *args[1:])
        return func(*args, **(kwargs or {}))
