"""The masker of a function that reads the masks themselves."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.core.game import Format, Masker, Rows


@dataclass(frozen=True)
class PlainMasker(Masker):
    width: int

    @property
    def n_features(self) -> int:
        return self.width

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n_features,)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def kind(self) -> Hashable:
        return self.n_features

    def renderer(self, format: Format) -> Callable[[Rows], Tensor]:
        # A copy, since the function may write to its argument. A module with weights gets 0 and 1 in their dtype.
        return lambda rows: rows.masks.to(format.dtype or torch.bool, copy=True)
