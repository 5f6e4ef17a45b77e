"""From the arguments of captum's `attribute` to a masker for each example, and from values back to its shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from gpuxai.maskers.broadcasting import broadcasts_to, with_leading_axes
from gpuxai.maskers.tensors import Part, TensorsMasker

_Index = tuple[int | slice, ...]  # picks an example's target from its scores


@dataclass(frozen=True)
class Batch:
    """The checked arguments of one call, for N examples. There is a baseline and a map of ids for each input.

    Baselines and ids have the axes of their inputs, with a length of one along those that they are shared by.
    """

    inputs: tuple[Tensor, ...]
    baselines: tuple[Tensor, ...]
    ids: tuple[Tensor, ...]  # each element's feature, from 0
    n_ids: int
    extras: tuple[Any, ...]  # captum's additional_forward_args

    @staticmethod
    def of(inputs: Any, baselines: Any, feature_mask: Any, extras: Any) -> "Batch":
        """Check the arguments, in any of the forms that captum takes."""
        inputs = _checked_inputs(inputs)
        ids = _feature_ids(feature_mask, inputs)
        return Batch(
            inputs=inputs,
            baselines=_baselines(baselines, inputs),
            ids=ids,
            n_ids=max(int(id_map.max()) for id_map in ids) + 1,
            extras=() if extras is None else _as_tuple(extras),
        )

    def __len__(self) -> int:
        return len(self.inputs[0])

    def whole(self) -> TensorsMasker:
        """The batch as one example, for a function that gives it one number."""
        parts = tuple(map(Part.of, self.inputs, self.baselines, self.ids))
        return TensorsMasker(parts, self.n_ids, self.extras, index=())

    def examples(self, target: Any) -> list[tuple[TensorsMasker, int]]:
        """Each example's masker, and the column to explain of the scores that the masker's index picks."""
        examples = []
        for row, index in enumerate(self._target_indices(target)):
            if len(index) == 1 and isinstance(index[0], int) and index[0] >= 0:
                # Left whole, the scores let examples with different targets share batches, and inform the surrogate.
                examples.append((self._masker(row, None), index[0]))
            else:
                examples.append((self._masker(row, index), 0))
        return examples

    def spread(self, values: Tensor) -> tuple[Tensor, ...]:
        """From `[N, n_ids]` to the inputs' shapes. Each element holds its feature's whole value."""
        n_rows = len(values)  # 1 if the batch was explained as a whole
        attributions = []
        for tensor, id_map in zip(self.inputs, self.ids, strict=True):
            ids = id_map[:n_rows].to(tensor.device).expand(n_rows, *id_map.shape[1:])
            gathered = values.to(tensor.device).gather(1, ids.reshape(n_rows, -1)).view(ids.shape)
            attributions.append(gathered.expand(-1, *tensor.shape[1:]).contiguous())
        return tuple(attributions)

    def _masker(self, row: int, index: _Index | None) -> TensorsMasker:
        inputs = self._for_example(self.inputs, row)
        baselines = self._for_example(self.baselines, row)
        ids = self._for_example(self.ids, row)
        parts = tuple(map(Part.of, inputs, baselines, ids))
        return TensorsMasker(parts, self.n_ids, self._for_example(self.extras, row), index)

    def _for_example(self, arguments: tuple[Any, ...], row: int) -> tuple[Any, ...]:
        """Each argument as a batch of one. An argument that has no entry for each example is shared by all."""
        sliced = []
        for argument in arguments:
            has_rows = isinstance(argument, list) or (isinstance(argument, Tensor) and argument.ndim > 0)
            if has_rows and len(self) > 1 and len(argument) == len(self):
                argument = argument[row : row + 1]
            sliced.append(argument)
        return tuple(sliced)

    def _target_indices(self, target: Any) -> list[_Index]:
        """An index for each example. A list, array or tensor has an entry for each, and anything else is for all."""
        if target is None:
            target = ()
        elif hasattr(target, "tolist"):
            is_single = len(target.reshape(-1)) == 1
            target = target.item() if is_single else target.tolist()
        if not isinstance(target, list):
            target = [target] * len(self)
        if len(target) != len(self):
            raise ValueError(f"target has {len(target)} entries for {len(self)} examples. Give one, or one for each.")
        return [tuple(map(_axis_index, _as_tuple(entry))) for entry in target]


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if isinstance(value, tuple):
        return value
    return (value,)


def _checked_inputs(inputs: Any) -> tuple[Tensor, ...]:
    tensors = _as_tuple(inputs)
    are_batches = all(isinstance(tensor, Tensor) and tensor.ndim > 0 and tensor.numel() > 0 for tensor in tensors)
    if not tensors or not are_batches:
        raise TypeError("inputs must be a tensor or a tuple of them, none empty, each with the batch's axis first.")
    lengths = [len(tensor) for tensor in tensors]
    if len(set(lengths)) > 1:
        raise ValueError(f"The inputs hold {lengths} examples. Give each the same number.")
    return tensors


def _baselines(baselines: Any, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if baselines is None:
        baselines = 0
    if not isinstance(baselines, tuple | Tensor):  # one number serves every input
        baselines = (baselines,) * len(inputs)
    return _aligned("baselines", baselines, inputs)


def _feature_ids(feature_mask: Any, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Each input's map of ids, shifted so that the least is 0. By default every element is a feature of its own."""
    if feature_mask is None:
        sizes = [tensor[0].numel() for tensor in inputs]
        ranges = torch.arange(sum(sizes)).split(sizes)
        feature_mask = tuple(ids.view(tensor[:1].shape) for ids, tensor in zip(ranges, inputs, strict=True))
    id_maps = _aligned("feature_mask", feature_mask, inputs)
    if any((id_map != id_map.long()).any() for id_map in id_maps):
        raise ValueError("feature_mask must hold whole numbers: the feature of each element.")
    least = min(int(id_map.min()) for id_map in id_maps)
    return tuple(id_map.long() - least for id_map in id_maps)


def _aligned(option: str, values: Any, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """An option that has a part for each input, as tensors with their inputs' axes."""
    values = _as_tuple(values)
    if len(values) != len(inputs):
        raise ValueError(f"{option} has {len(values)} parts for {len(inputs)} inputs. Give a tuple with one for each.")
    aligned = []
    for value, tensor in zip(values, inputs, strict=True):
        dtype = torch.float64 if isinstance(value, float) else None  # torch would round a Python float to float32
        part = torch.as_tensor(value, dtype=dtype)
        with_all_axes = with_leading_axes(part, tensor.ndim)
        if not broadcasts_to(with_all_axes.shape, tensor.shape):
            raise ValueError(
                f"{option} has shape {list(part.shape)}, and does not broadcast to its input's {list(tensor.shape)}."
            )
        aligned.append(with_all_axes)
    return tuple(aligned)


def _axis_index(index: Any) -> int | slice:
    if isinstance(index, Tensor) and index.numel() == 1:
        index = index.item()
    if isinstance(index, slice):
        return index
    if not isinstance(index, Integral):
        raise TypeError(f"target must be an index, a tuple of them, or a list or tensor of those; not {index!r}.")
    return int(index)
