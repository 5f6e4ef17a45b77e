"""A faster stand-in for the user's module, which is itself never converted."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gpuxai.core.game import Format
from gpuxai.engine.folding import fold, remainder


def tensors_of(model: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def is_sharded(model: nn.Module) -> bool:
    return len({tensor.device for tensor in tensors_of(model)}) > 1 or len(getattr(model, "hf_device_map", ())) > 1


def can_replicate(model: nn.Module) -> bool:
    """Scripted, compiled, wrapped and sharded modules are tied to their own tensors."""
    return not is_sharded(model) and not any(
        isinstance(module, torch.jit.ScriptModule) or "forward" in vars(module) or module._compiled_call_impl
        for module in model.modules()
    )


class Replica:
    """Builds stand-ins. Each reads the module anew, so that no change to it is ever missed.

    Only the storage lasts from one to the next: CUDA graphs need the weights at fixed addresses.
    """

    def __init__(self) -> None:
        self._format: Format | None = None
        self._storage: dict[str, Tensor] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Replica, ()

    def build(self, model: nn.Module, format: Format, folds: Mapping[nn.Conv2d, nn.Module]) -> nn.Module:
        """`model` in `format`, where a dtype of None keeps each tensor's own."""
        spare = self._storage if format == self._format else {}
        self._format, self._storage = format, {}
        copied = _worth_copying(model, format)
        folds = {conv: norm for conv, norm in folds.items() if conv in copied}
        folded = set(folds.values())
        done: dict[int, Any] = {}  # by the original's id, so that ties stay ties

        def hold(key: str, value: Tensor, like: Tensor) -> Tensor:
            dtype = format.dtype if format.dtype and like.is_floating_point() else like.dtype
            slot = spare.pop(key, None)
            if slot is None or (slot.shape, slot.dtype) != (value.shape, dtype):
                layout = torch.channels_last if format.channels_last and value.ndim == 4 else torch.contiguous_format
                slot = torch.empty(value.shape, dtype=dtype, device=format.device, memory_format=layout)
                slot = nn.Parameter(slot, requires_grad=False) if isinstance(like, nn.Parameter) else slot
            self._storage[key] = slot
            return slot.copy_(value)

        def clone(module: nn.Module, path: str) -> nn.Module:
            if id(module) in done:
                return done[id(module)]  # type: ignore[no-any-return]
            if module in folded:
                rest = (clone(module.get_submodule(name), f"{path}.{name}") for name in remainder(module) or ())
                return done.setdefault(id(module), nn.Sequential(*rest).eval())  # type: ignore[no-any-return]
            twin = done[id(module)] = object.__new__(type(module))
            vars(twin).update(
                vars(module), _parameters=dict(module._parameters), _buffers=dict(module._buffers), _modules={}
            )
            if isinstance(module, nn.Conv2d) and module in folds:
                for name, value in zip(("weight", "bias"), fold(module, folds[module]), strict=True):
                    twin._parameters[name] = hold(f"{path}.{name}", value, module.weight)  # type: ignore[assignment]
            elif module in copied:
                tables: tuple[Any, Any] = (twin._parameters, twin._buffers)
                for table in tables:
                    for name, tensor in table.items():
                        if tensor is not None:
                            if id(tensor) not in done:
                                done[id(tensor)] = hold(f"{path}.{name}", tensor, tensor)
                            table[name] = done[id(tensor)]
            for name, child in module._modules.items():
                twin._modules[name] = None if child is None else clone(child, f"{path}.{name}")
            return twin

        return clone(model, "") if copied else model


def _worth_copying(model: nn.Module, format: Format) -> set[nn.Module]:
    """The modules whose tensors a stand-in holds for itself. It shares those of the others."""
    if format.dtype is not None or any(tensor.device != format.device for tensor in tensors_of(model)):
        return set(model.modules())
    # At the model's own precision, spend the memory of a 16-bit copy on the smallest convolutions. They have the
    # largest activations, so that is where folding and the layout pay.
    allowance = 2 * sum(tensor.numel() for tensor in model.parameters())
    convs = sorted((m for m in model.modules() if isinstance(m, nn.Conv2d)), key=lambda conv: conv.weight.nbytes)
    spent = itertools.accumulate(conv.weight.nbytes for conv in convs)
    return {conv for conv, total in zip(convs, spent, strict=True) if total <= allowance}
