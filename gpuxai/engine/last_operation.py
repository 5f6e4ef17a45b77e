"""Telling logits from probabilities by the operation that produced them.

It watches PyTorch's dispatcher, and so sees into modules, functions and TorchScript alike.
"""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpuxai.core.model import ScoreKind

# The dispatcher's names for operations, without the underscore that marks a variant.
_MAKE_PROBABILITIES = {"sigmoid", "softmax", "hardsigmoid"}
_MAKE_LOG_PROBABILITIES = {"log_sigmoid_forward", "log_softmax"}
_LAYERS = {"addmm", "addmv", "convolution", "linear"}
_PRODUCTS = {"baddbmm", "bmm", "dot", "mm", "mv"}
_SELECTIONS = {"amax", "cat", "clone", "gather", "index", "index_select", "max", "stack", "to_copy"}
# As in a bias, a temperature, a complement or an ensemble's mean.
_ARITHMETIC = {"add", "div", "mean", "mul", "neg", "rsub", "sub", "sum"}

_MOST_RECENT = 16  # results that are kept, as a model may do a little more after it has made its scores


class LastOperation(TorchDispatchMode):
    """Follows which tensors hold the result of a linear layer, and which that of a sigmoid or softmax."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kinds: dict[int, ScoreKind] = {}  # by the address of a tensor's memory, which its views share
        self._recent: deque[tuple[Tensor, ScoreKind]] = deque(maxlen=_MOST_RECENT)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled while this watches, and the default would take a second to import the compiler."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.strip("_")
        if func.is_view or name == "unsafe_view":
            return result
        input_kinds = {self._kinds.get(_address(tensor), ScoreKind.UNKNOWN) for tensor in _plain_tensors(args)}
        for tensor in _plain_tensors(result):
            kind = ScoreKind.PROBABILITIES if tensor.dtype == torch.bool else _result_kind(name, input_kinds)
            self._kinds[_address(tensor)] = kind
            self._recent.append((tensor, kind))
        return result

    def kind_of(self, scores: Tensor) -> ScoreKind:
        """That of the latest result which holds all these scores. They may have been through NumPy since."""
        for tensor, kind in reversed(self._recent):
            if tensor.is_floating_point() and torch.isin(scores.double(), tensor.to(scores.device).double()).all():
                return kind
        return ScoreKind.UNKNOWN


def _result_kind(operation: str, input_kinds: set[ScoreKind]) -> ScoreKind:
    known = input_kinds - {ScoreKind.UNKNOWN}  # an index, a weight or a constant is unknown
    if operation in _MAKE_PROBABILITIES or (operation == "exp" and known == {ScoreKind.LOG_PROBABILITIES}):
        return ScoreKind.PROBABILITIES
    if operation in _MAKE_LOG_PROBABILITIES or (operation == "log" and known == {ScoreKind.PROBABILITIES}):
        return ScoreKind.LOG_PROBABILITIES
    if operation in _LAYERS:
        return ScoreKind.LOGITS
    if operation in _PRODUCTS:
        if input_kinds == {ScoreKind.PROBABILITIES}:  # a mixture
            return ScoreKind.PROBABILITIES
        # Probabilities times a matrix may be a sum of some of them, or a layer without a bias after a sigmoid.
        return ScoreKind.UNKNOWN if ScoreKind.PROBABILITIES in known else ScoreKind.LOGITS
    if len(known) != 1:
        return ScoreKind.UNKNOWN
    (kind,) = known
    if operation in _SELECTIONS or (operation == "clamp" and kind is ScoreKind.PROBABILITIES):
        return kind
    if operation in _ARITHMETIC and kind is not ScoreKind.LOG_PROBABILITIES:  # a difference of those is a logit
        return kind
    return ScoreKind.UNKNOWN


def _plain_tensors(values: Any) -> list[Tensor]:
    """Those with ordinary memory, which sparse, nested and wrapped tensors lack."""
    tensors = [leaf for leaf in tree_leaves(values) if type(leaf) is Tensor]
    return [tensor for tensor in tensors if tensor.layout == torch.strided and not tensor.is_nested]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
