"""Copies of the user's module on another device, in 16 bits or in another layout. The original is never converted."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from gpuxai.core.masker import Format
from gpuxai.core.model import tensors_of
from gpuxai.engine.folding import Folds, folded_parameters, layers_after_norm


def is_sharded(model: nn.Module) -> bool:
    """Whether the model is spread over several devices."""
    devices = {tensor.device for tensor in tensors_of(model)}
    return len(devices) > 1 or len(getattr(model, "hf_device_map", ())) > 1


def can_replicate(model: nn.Module) -> bool:
    return not is_sharded(model) and not any(map(_is_tied_to_its_tensors, model.modules()))


def _is_tied_to_its_tensors(layer: nn.Module) -> bool:
    """A copy of a scripted, compiled or patched layer would still run the original."""
    is_compiled = layer._compiled_call_impl is not None  # noqa: SLF001  # Module.compile() leaves no other trace
    return isinstance(layer, torch.jit.ScriptModule) or "forward" in vars(layer) or is_compiled


class Replica:
    """The memory for one copy of a model.

    Each `build` reads the model anew, so that no change to it is ever missed, and overwrites the copy before it. The
    tensors are reused because CUDA graphs need the weights at fixed addresses.
    """

    def __init__(self) -> None:
        self._format: Format | None = None
        self._tensors: dict[str, Tensor] = {}  # by their path in the model

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """It pickles as empty, since a worker process has no use for the weights."""
        return Replica, ()

    def build(self, model: nn.Module, format: Format, folds: Folds) -> nn.Module:
        """`model` in `format`, where a dtype of None keeps each tensor's own."""
        reusable = self._tensors if format == self._format else {}
        self._format, self._tensors = format, {}
        converted = _layers_to_convert(model, format)
        if not converted:
            return model
        copier = _Copier(format, converted, folds, reusable)
        copy = copier.copy_layer(model, "")
        self._tensors = copier.tensors
        return copy


class _Copier:
    """Makes one copy. Layers are copied shallowly, so hooks and other attributes are shared with the original."""

    def __init__(self, format: Format, converted: set[nn.Module], folds: Folds, reusable: dict[str, Tensor]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._format = format
        self._converted = converted
        self._folds = {conv: norm for conv, norm in folds.items() if conv in converted}
        self._folded_norms = set(self._folds.values())
        self._reusable = reusable
        # By the original, so that a layer or weight that is used twice is still one in the copy.
        self._layer_copies: dict[nn.Module, nn.Module] = {}
        self._tensor_copies: dict[Tensor, Tensor] = {}

    def copy_layer(self, layer: nn.Module, path: str) -> nn.Module:
        if layer in self._layer_copies:
            return self._layer_copies[layer]
        if layer in self._folded_norms:
            names = layers_after_norm(layer) or []
            rest = [self.copy_layer(layer.get_submodule(name), f"{path}.{name}") for name in names]
            self._layer_copies[layer] = nn.Sequential(*rest).eval()
            return self._layer_copies[layer]

        # A module keeps its tensors and children in these three dicts, which the copy must not share.
        state = dict(vars(layer))
        parameters = state["_parameters"] = dict(state["_parameters"])
        buffers = state["_buffers"] = dict(state["_buffers"])
        children = state["_modules"] = dict(state["_modules"])
        copy = self._layer_copies[layer] = object.__new__(type(layer))
        vars(copy).update(state)

        if isinstance(layer, nn.Conv2d) and layer in self._folds:
            weight, bias = folded_parameters(layer, self._folds[layer])
            parameters["weight"] = self._store(f"{path}.weight", weight, like=layer.weight)
            parameters["bias"] = self._store(f"{path}.bias", bias, like=layer.weight)
        elif layer in self._converted:
            self._convert(parameters, path)
            self._convert(buffers, path)
        for name, child in children.items():
            if child is not None:
                children[name] = self.copy_layer(child, f"{path}.{name}")
        return copy

    def _convert(self, tensors: dict[str, Any], path: str) -> None:
        """Replace each of a layer's parameters or buffers by its copy."""
        for name, tensor in tensors.items():
            if tensor is not None:
                if tensor not in self._tensor_copies:
                    self._tensor_copies[tensor] = self._store(f"{path}.{name}", tensor, like=tensor)
                tensors[name] = self._tensor_copies[tensor]

    def _store(self, path: str, values: Tensor, like: Tensor) -> Tensor:
        """`values` in the format, in the memory that the last copy had for them if that still fits."""
        dtype = like.dtype
        if self._format.dtype is not None and like.is_floating_point():
            dtype = self._format.dtype
        stored = self._reusable.pop(path, None)
        if stored is None or stored.shape != values.shape or stored.dtype != dtype:
            is_channels_last = self._format.channels_last and values.ndim == 4
            layout = torch.channels_last if is_channels_last else torch.contiguous_format
            stored = torch.empty(values.shape, dtype=dtype, device=self._format.device, memory_format=layout)
            if isinstance(like, nn.Parameter):
                stored = nn.Parameter(stored, requires_grad=False)
        self.tensors[path] = stored
        return stored.copy_(values)


def _layers_to_convert(model: nn.Module, format: Format) -> set[nn.Module]:
    """The layers that get tensors of their own in a copy. The others share the original's."""
    if format.dtype is not None or any(tensor.device != format.device for tensor in tensors_of(model)):
        return set(model.modules())
    # Only the layout changes. Spend no more memory than a 16-bit copy would take, and spend it on the smallest
    # convolutions: they have the largest activations, so that is where folding and the layout pay.
    allowed_bytes = 2 * sum(tensor.numel() for tensor in model.parameters())
    convs = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    convs.sort(key=lambda conv: conv.weight.nbytes)
    total_bytes = itertools.accumulate(conv.weight.nbytes for conv in convs)
    return {conv for conv, total in zip(convs, total_bytes, strict=True) if total <= allowed_bytes}
