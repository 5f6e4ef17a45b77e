"""The masker of a function that reads the masks themselves."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from gpuxai.core.features import Features, usual_budget
from gpuxai.core.masker import Description, DeviceMasker, Format, Rows


class PlainMasker(DeviceMasker):
    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names

    @functools.cached_property
    def features(self) -> Features:
        return Features(count=len(self._names), default_budget=usual_budget(len(self._names)))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self._names),)

    @property
    def batch_key(self) -> object:
        return self.shape

    def describe(self) -> Description:
        return Description(feature_names=self._names)

    def renderer(self, format: Format) -> Callable[[Rows], Tensor]:
        # A copy, since the function may write to its argument. A module with weights gets 0 and 1 in their dtype.
        return lambda rows: rows.masks.to(format.dtype or torch.bool, copy=True)
