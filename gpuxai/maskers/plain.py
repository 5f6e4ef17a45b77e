"""The masker of a function that reads the masks themselves."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.game import Format


@dataclass(frozen=True)
class PlainMasker:
    n_features: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n_features,)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def kind(self) -> Hashable:
        return self.n_features

    def neighbours(self) -> None:
        return None

    def renderer(self, format: Format) -> Callable[[Tensor], Tensor]:
        # A copy, since the function may write to its argument. A module with weights gets 0 and 1 in their dtype.
        return lambda masks: masks.to(format.dtype or torch.bool, copy=True)
