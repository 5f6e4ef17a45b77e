"""Folding a batch norm into the convolution before it, which saves a pass over the activations.

In eval mode a batch norm is a fixed scale and shift for each channel, so the convolution's weights can do its work.
That is only sound where nothing else reads the convolution's result, and nothing else feeds the batch norm.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

Folds = Mapping[nn.Conv2d, nn.Module]  # each convolution, and the batch norm that it can take over


def layers_after_norm(norm: nn.Module) -> list[str] | None:
    """The names of the children that a batch norm applies after normalising, or None if it is no known batch norm."""
    if isinstance(norm, nn.BatchNorm2d) and type(norm).forward is nn.BatchNorm2d.forward:
        return []
    if (type(norm).__module__, type(norm).__name__) == ("timm.layers.norm_act", "BatchNormAct2d"):
        return ["drop", "act"]
    return None


def folded_parameters(conv: nn.Conv2d, norm: Any) -> tuple[Tensor, Tensor]:
    """The weight and bias of the convolution that does the work of both, in at least float32."""
    mean, variance = _at_least_float32(norm.running_mean), _at_least_float32(norm.running_var)
    scale = (variance + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight
    shift = -mean if conv.bias is None else conv.bias - mean
    bias = shift * scale
    if norm.bias is not None:
        bias = bias + norm.bias
    return conv.weight * scale[:, None, None, None], bias


class FoldFinder(TorchFunctionMode):
    """Watches forward passes for convolutions whose result goes to one batch norm and nowhere else.

    Watching real calls needs no tracing of the source, so it serves any model, and costs no pass of its own. It sees
    torch functions and not modules, so it knows a convolution by its weight and a batch norm by its running mean.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._conv_by_weight: dict[Tensor, nn.Conv2d] = {}
        self._norm_by_mean: dict[Tensor, nn.Module] = {}
        for layer in model.modules():
            if not _has_hooks(layer):
                self._add_candidate(layer)
        self._conv_by_result: Any = WeakIdKeyDictionary()  # weak, so that watching keeps no activation alive
        # In both of these, None stands for any operation other than a batch norm or a convolution.
        self._readers: defaultdict[nn.Conv2d, set[nn.Module | None]] = defaultdict(set)
        self._sources: defaultdict[nn.Module, set[nn.Conv2d | None]] = defaultdict(set)

    def _add_candidate(self, layer: nn.Module) -> None:
        if isinstance(layer, nn.Conv2d):
            # Not layer.weight, which under a parametrisation is computed anew on each use.
            weight = dict(layer.named_parameters(recurse=False)).get("weight")
            if weight is not None:
                self._conv_by_weight[weight] = layer
        elif layers_after_norm(layer) is not None and isinstance(layer.running_mean, Tensor):
            self._norm_by_mean[layer.running_mean] = layer

    @property
    def has_candidates(self) -> bool:
        """Whether watching could find anything."""
        return bool(self._conv_by_weight and self._norm_by_mean)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        made = list(_tensors_in(result))
        if not made and func is not Tensor.__setitem__:  # reading a shape is no use of a tensor's values
            return result

        norm = self._norm_by_mean.get(args[1]) if func is F.batch_norm and len(args) > 1 else None
        if norm is not None:
            self._sources[norm].add(self._conv_by_result.get(args[0]))
        for tensor in _tensors_in((args, kwargs)):
            conv = self._conv_by_result.get(tensor)
            if conv is not None:
                self._readers[conv].add(norm)

        for tensor in made:  # after an operation in place, a tensor is no longer the convolution's result
            self._conv_by_result.pop(tensor, None)
        if func is F.conv2d and len(args) > 1 and args[1] in self._conv_by_weight:
            self._conv_by_result[result] = self._conv_by_weight[args[1]]
        return result

    def folds(self) -> Folds:
        folds = {}
        for conv, readers in self._readers.items():
            norm = next(iter(readers))
            if len(readers) == 1 and norm is not None and self._sources[norm] == {conv}:
                folds[conv] = norm
        return folds


def _has_hooks(layer: nn.Module) -> bool:
    """A user's hook must go on seeing what it saw, so such a layer is left alone."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks)  # noqa: SLF001  # torch lists hooks nowhere else


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors_in(part)
