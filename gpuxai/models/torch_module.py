"""A PyTorch module, or a method of one."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from gpuxai.core.batches import PatchBatch
from gpuxai.core.model import Output, tensors_of
from gpuxai.models.function import FunctionModel
from gpuxai.models.locking import exclusive_use
from gpuxai.models.vision_transformer import call_on_kept_patches


def owner_of(function: Callable[..., Any]) -> Any:
    """The object that a method is bound to, or else the callable itself."""
    owner = getattr(function, "__self__", None)
    return function if owner is None else owner


class TorchModel(FunctionModel):
    """Weights, dtype and device are read anew each time, since the user may change them between explanations."""

    module: nn.Module

    def __init__(self, given: Any, function: Callable[..., Any], output: Output) -> None:
        super().__init__(given, function, output)
        self.module = owner_of(function)
        self.takes_tensors = function is self.module or self.function_name == "forward"

    @property
    def dtype(self) -> torch.dtype | None:
        return next((tensor.dtype for tensor in tensors_of(self.module) if tensor.is_floating_point()), None)

    @property
    def device(self) -> torch.device | None:
        return next((tensor.device for tensor in tensors_of(self.module) if not tensor.is_meta), None)

    @property
    def in_channels(self) -> int | None:
        return next((layer.in_channels for layer in self.module.modules() if isinstance(layer, nn.Conv2d)), None)

    @property
    def may_prefer_channels_last(self) -> bool:
        # The layout gains nothing in a vision transformer, whose one convolution only cuts patches.
        return sum(map(_is_convolution, self.module.modules())) > 1

    @property
    def has_embeddings(self) -> bool:
        return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in self.module.modules())

    def digest(self, dtype: torch.dtype | None = None) -> str:
        digest = hashlib.sha256()
        for tensor in self.module.state_dict().values():
            if isinstance(tensor, Tensor) and not (tensor.is_meta or tensor.is_quantized or tensor.is_sparse):
                if dtype is not None and tensor.is_floating_point():
                    tensor = tensor.to(dtype)
                digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]

    @contextmanager
    def eval_no_grad(self, device: torch.device) -> Iterator[None]:
        with exclusive_use(self.module), _eval_mode(self.module), super().eval_no_grad(device):
            yield

    def call(self, function: Callable[..., Any], batch: Any) -> Any:
        if isinstance(batch, PatchBatch):
            return call_on_kept_patches(function, batch)
        return super().call(function, batch)


def _is_convolution(layer: nn.Module) -> bool:
    """A layer of a TorchScript module keeps only the name of its class."""
    return isinstance(layer, nn.Conv2d) or getattr(layer, "original_name", "") == "Conv2d"


@contextmanager
def _eval_mode(module: nn.Module) -> Iterator[None]:
    """Put the module in eval mode, and afterwards give each layer the mode that it had."""
    modes = [(layer, layer.training) for layer in module.modules() if hasattr(layer, "training")]
    if not any(training for _, training in modes):
        yield
        return
    try:
        with suppress(NotImplementedError):  # an exported program's mode is fixed
            module.eval()
        yield
    finally:
        # Through train(), which some modules override. Parents come first, so that children have the last word.
        for layer, training in modes:
            if layer.training != training:
                layer.train(training)
