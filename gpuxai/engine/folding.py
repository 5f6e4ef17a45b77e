"""Finding the batch norms that can be folded into the convolution before them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def remainder(norm: nn.Module) -> list[str] | None:
    """The children that a batch norm applies after normalising, or None if it may do anything else."""
    if type(norm).forward is nn.BatchNorm2d.forward and isinstance(norm, nn.BatchNorm2d):
        return []
    if (type(norm).__module__, type(norm).__name__) == ("timm.layers.norm_act", "BatchNormAct2d"):
        return ["drop", "act"]
    return None


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part)


class FoldFinder(TorchFunctionMode):
    """Watches forward passes for convolutions whose result goes to one batch norm and nowhere else.

    Watching real calls needs no tracing of the source, so it serves any model, and costs no pass of its own.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        unhooked = [m for m in model.modules() if not m._forward_hooks and not m._forward_pre_hooks]
        self._convs = {id(m._parameters.get("weight")): m for m in unhooked if isinstance(m, nn.Conv2d)}
        self._norms = {
            id(m.running_mean): m for m in unhooked if remainder(m) is not None and m.running_mean is not None
        }
        self._makers: dict[int, nn.Conv2d] = {}  # by the id of a convolution's result
        self._readers: defaultdict[nn.Conv2d, set[nn.Module | None]] = defaultdict(set)
        self._sources: defaultdict[nn.Module, set[nn.Conv2d | None]] = defaultdict(set)

    def __bool__(self) -> bool:
        return bool(self._convs and self._norms)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        made = list(_tensors(result))
        norm = self._norms.get(id(args[1])) if func is F.batch_norm and len(args) > 1 else None
        if norm is not None:
            self._sources[norm].add(self._makers.get(id(args[0])))
        if made or func is Tensor.__setitem__:  # reading a shape is no use of the values
            for tensor in _tensors((args, kwargs)):
                if id(tensor) in self._makers:
                    self._readers[self._makers[id(tensor)]].add(norm)
        for tensor in made:  # ids are reused once a tensor is freed
            self._makers.pop(id(tensor), None)
        if func is F.conv2d and len(args) > 1 and id(args[1]) in self._convs:
            self._makers[id(result)] = self._convs[id(args[1])]
        return result

    def folds(self) -> dict[nn.Conv2d, nn.Module]:
        return {
            conv: norm
            for conv, readers in self._readers.items()
            for norm in readers
            if len(readers) == 1 and norm is not None and self._sources[norm] == {conv}
        }


def fold(conv: nn.Conv2d, norm: Any) -> tuple[Tensor, Tensor]:
    """The weight and bias of the convolution that does the work of both, in at least float32."""
    mean, variance = (t.float() if t.element_size() < 4 else t for t in (norm.running_mean, norm.running_var))
    scale = (variance + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight
    bias = (-mean if conv.bias is None else conv.bias - mean) * scale
    return conv.weight * scale[:, None, None, None], bias if norm.bias is None else bias + norm.bias
