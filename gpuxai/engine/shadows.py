"""Gradients of part of a forward pass, taken without the model or its hooks ever seeing a tensor that has any.

Each operation on a followed tensor runs twice: as the model asked, and on that tensor's *shadow*, a copy that records
gradients. So whatever the model keeps or logs is as in any other pass, and it may turn gradients off as it likes.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map


class Shadows:
    """Follows `start`, and all that is computed from it in `call`.

    Attributes:
        leaf: what to differentiate a shadow in, to have its gradient in `start`.
    """

    def __init__(self, start: Tensor) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            self.leaf = start.detach().clone().requires_grad_()
            # By the tensor's id. The tensor itself is kept too, so that no other can get that id.
            self._by_id = {id(start): (start, self.leaf.clone())}  # a copy, as the model may write to it
        self._exported = self.leaf  # the shadow of what was last turned into a NumPy array

    def of(self, result: Tensor) -> Tensor:
        """The shadow of the model's result. One that has none is taken to have come back from NumPy."""
        return self._by_id[id(result)][1] if self._is_followed(result) else self._exported

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if not any(map(self._is_followed, tree_leaves((args, kwargs)))):
            return result
        if func in (Tensor.numpy, Tensor.__array__):
            self._exported = self.of(args[0])
        elif func is Tensor.detach:
            self._by_id[id(result)] = (result, self.of(args[0]))
        elif not self._writes_elsewhere(args, kwargs, result):
            self._follow(func, args, kwargs, result)
        return result

    def _is_followed(self, value: Any) -> bool:
        return id(value) in self._by_id

    def _writes_elsewhere(self, args: Any, kwargs: Any, result: Any) -> bool:
        """Whether the operation may have written to a tensor of the model's own, which must not happen twice."""
        is_in_place = len(args) > 0 and result is args[0]
        return "out" in kwargs or (is_in_place and not self._is_followed(args[0]))

    def _follow(self, func: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        if not any(isinstance(part, Tensor) for part in tree_leaves(result)):
            return
        args, kwargs = tree_map(lambda value: self.of(value) if self._is_followed(value) else value, (args, kwargs))
        # An operation that has no gradient ends the trail, which matters only if the scores lie on it.
        with torch.inference_mode(False), torch.enable_grad(), suppress(RuntimeError):
            for part, shadow in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(shadow, Tensor) and shadow.requires_grad:
                    self._by_id[id(part)] = (part, shadow)
