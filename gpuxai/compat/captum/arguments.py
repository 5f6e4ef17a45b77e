"""From the arguments of captum's `attribute` to a masker for each example, and from values back to its shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from gpuxai.maskers.tensors import Part, TensorsMasker


@dataclass(frozen=True)
class Batch:
    """Baselines and ids have the axes of their inputs, and a length of one along those that they are shared by."""

    inputs: tuple[Tensor, ...]
    baselines: tuple[Tensor, ...]
    ids: tuple[Tensor, ...]  # from 0
    n_ids: int
    extras: tuple[Any, ...]

    @staticmethod
    def of(inputs: Any, baselines: Any, feature_mask: Any, extras: Any) -> "Batch":
        inputs = _as_tuple(inputs)
        if not inputs or not all(isinstance(one, Tensor) and one.ndim and one.numel() for one in inputs):
            raise TypeError("inputs must be a tensor or a tuple of them, none empty, each with the batch's axis first.")
        if len({len(one) for one in inputs}) > 1:
            raise ValueError(f"The inputs hold {[len(one) for one in inputs]} examples. Give each the same number.")
        baselines = 0 if baselines is None else baselines
        baselines = baselines if isinstance(baselines, tuple | Tensor) else (baselines,) * len(inputs)
        if feature_mask is None:
            sizes = [one[0].numel() for one in inputs]
            counted = torch.arange(sum(sizes)).split(sizes)
            feature_mask = tuple(part.view(one[:1].shape) for part, one in zip(counted, inputs, strict=True))
        ids = _matched("feature_mask", feature_mask, inputs)
        if any((one != one.long()).any() for one in ids):
            raise ValueError("feature_mask must hold whole numbers: the feature of each element.")
        least = min(int(one.min()) for one in ids)
        ids = tuple(one.long() - least for one in ids)
        return Batch(
            inputs,
            _matched("baselines", baselines, inputs),
            ids,
            max(int(one.max()) for one in ids) + 1,
            () if extras is None else _as_tuple(extras),
        )

    def __len__(self) -> int:
        return len(self.inputs[0])

    def whole(self) -> TensorsMasker:
        """The batch as one example, for a function that gives it one number."""
        return TensorsMasker(tuple(map(Part.of, self.inputs, self.baselines, self.ids)), self.n_ids, self.extras, ())

    def examples(self, target: Any) -> list[tuple[TensorsMasker, int]]:
        """Each example's masker, and the column to explain of the scores that its index picks."""
        found = []
        for place, own in enumerate(self._targets(target)):
            inputs, baselines, ids, extras = (
                tuple(self._pick(one, place) for one in values)
                for values in (self.inputs, self.baselines, self.ids, self.extras)
            )
            # Left whole, the scores let examples with different targets share batches, and inform the surrogate.
            index, column = (None, own[0]) if len(own) == 1 and isinstance(own[0], int) and own[0] >= 0 else (own, 0)
            found.append(
                (TensorsMasker(tuple(map(Part.of, inputs, baselines, ids)), self.n_ids, extras, index), column)
            )
        return found

    def _pick(self, value: Any, place: int) -> Any:
        by_example = isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)
        return value[place : place + 1] if by_example and len(value) == len(self) > 1 else value

    def _targets(self, target: Any) -> list[tuple[Any, ...]]:
        if hasattr(target, "tolist"):
            target = target.item() if target.reshape(-1).shape[0] == 1 else target.tolist()
        targets = target if isinstance(target, list) else [() if target is None else target] * len(self)
        if len(targets) != len(self):
            raise ValueError(f"target has {len(targets)} entries for {len(self)} examples. Give one, or one for each.")
        return [tuple(map(_index, _as_tuple(own))) for own in targets]

    def spread(self, values: Tensor) -> tuple[Tensor, ...]:
        """From `[N, n_ids]` to the inputs' shapes. Each element holds its feature's whole value."""
        shaped = []
        for tensor, ids in zip(self.inputs, self.ids, strict=True):
            index = ids[: len(values)].to(tensor.device).expand(len(values), *ids.shape[1:])
            gathered = values.to(tensor.device).gather(1, index.reshape(len(values), -1)).view(index.shape)
            shaped.append(gathered.expand(-1, *tensor.shape[1:]).contiguous())
        return tuple(shaped)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _index(part: Any) -> int | slice:
    part = part.item() if isinstance(part, Tensor) and part.numel() == 1 else part
    if not isinstance(part, Integral | slice):
        raise TypeError(f"target must be an index, a tuple of them, or a list or tensor of those; not {part!r}.")
    return part if isinstance(part, slice) else int(part)


def _matched(option: str, given: Any, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if len(given := _as_tuple(given)) != len(inputs):
        raise ValueError(f"{option} has {len(given)} parts for {len(inputs)} inputs. Give a tuple with one for each.")
    matched = []
    for value, tensor in zip(given, inputs, strict=True):
        value = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        full = value[(None,) * (tensor.ndim - value.ndim)]
        if full.ndim > tensor.ndim or any(n not in (1, m) for n, m in zip(full.shape, tensor.shape, strict=True)):
            raise ValueError(
                f"{option} has shape {list(value.shape)}, and does not broadcast to its input's {list(tensor.shape)}."
            )
        matched.append(full)
    return tuple(matched)
