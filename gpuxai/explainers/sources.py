"""The inputs of `explain_many`, one by one, from any iterable, Dataset or DataLoader."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

_INPUT_KEYS = ("image", "img", "pixel_values", "input")
_LABEL_KEYS = ("label", "labels", "target")
_MISSING = object()


@dataclass(frozen=True)
class Ticket:
    """What is needed to fetch one input, in any process."""

    entry: Any  # the input, with or without its label; or its index in a Dataset
    target: Any
    segments: Any


class Source:
    def __init__(self, inputs: Any, targets: Any, segments: Iterable[Any] | None) -> None:
        # A Dataset is indexed by whoever prepares the input, so that its decoding happens in the workers.
        self._indexed = isinstance(inputs, Dataset) and not isinstance(inputs, IterableDataset)
        if isinstance(inputs, str | os.PathLike | Mapping) or not (isinstance(inputs, Iterable) or self._indexed):
            raise TypeError(
                f"explain_many takes an iterable, Dataset or DataLoader, not a {type(inputs).__name__}. "
                "Use explain for one input, or gpuxai.run for a folder."
            )
        self._inputs = inputs
        self._batched = isinstance(inputs, DataLoader) and inputs.batch_sampler is not None
        self._by_label = isinstance(targets, str) and targets == "label"
        shared = targets is None or isinstance(targets, str | Integral) or getattr(targets, "ndim", 1) == 0
        self._columns = {
            "targets": itertools.repeat(targets) if shared else targets,
            "segments": itertools.repeat(None) if segments is None else segments,
        }
        self.length = _length(inputs)
        for name, column in self._columns.items():
            if self.length is not None and isinstance(column, Sized) and len(column) != self.length:
                raise ValueError(f"There are {len(column)} {name} for {self.length} inputs. Give one entry for each.")

    def __iter__(self) -> Iterator[Ticket]:
        columns = {name: iter(column) for name, column in self._columns.items()}
        for place, entry in enumerate(self._entries()):
            row = {name: next(column, _MISSING) for name, column in columns.items()}
            for name in (name for name, value in row.items() if value is _MISSING):
                raise ValueError(f"{name} ended after {place} entries, before the inputs did. Give one for each.")
            yield Ticket(entry, row["targets"], row["segments"])

    def _entries(self) -> Iterator[Any]:
        if self._indexed:
            yield from range(len(self._inputs))
        elif not self._batched:
            yield from self._inputs
        else:
            for batch in self._inputs:
                yield from self._unbatch(batch)

    def _unbatch(self, batch: Any) -> Iterable[Any]:
        """Batches are columns, as the default collation makes them, or lists of entries, as `collate_fn=list` does."""
        if (
            isinstance(batch, list | tuple)
            and self._inputs.collate_fn is not default_collate
            and not _is_columns(batch)
        ):
            return batch
        if isinstance(batch, list | tuple) and isinstance(batch[0], str):  # collated paths
            return batch
        inputs, labels = _split(batch)
        return zip(inputs, labels if self._by_label and labels is not None else itertools.repeat(None), strict=False)

    def fetch(self, ticket: Ticket) -> tuple[Any, Any]:
        """The input and its target."""
        one, label = _split(self._inputs[ticket.entry] if self._indexed else ticket.entry)
        if self._by_label and label is None:
            raise ValueError(
                "targets='label' needs (input, label) pairs, or mappings with a 'label'. This input has none."
            )
        return one, label if self._by_label else ticket.target


def _is_columns(batch: Sequence[Any]) -> bool:
    """Whether the first part is a batch of images, and not one image or one labelled entry."""
    first = batch[0]
    if isinstance(first, list | tuple):
        return len({(type(part), getattr(part, "ndim", None)) for part in first}) == 1
    return getattr(first, "ndim", 0) == 4


def _split(entry: Any) -> tuple[Any, Any]:
    """An entry or batch as its input and its label, if it has one."""
    if isinstance(entry, Mapping):
        key = next((key for key in _INPUT_KEYS if key in entry), None)
        if key is None:
            raise ValueError(f"The entries have the keys {list(entry)}. Put the input under one of {_INPUT_KEYS}.")
        return entry[key], next((entry[key] for key in _LABEL_KEYS if key in entry), None)
    if isinstance(entry, tuple | list) and entry:
        return entry[0], entry[1] if len(entry) > 1 else None
    return entry, None


def _length(inputs: Any) -> int | None:
    """The number of inputs, where it is known without reading them."""
    if not isinstance(inputs, DataLoader):
        return len(inputs) if isinstance(inputs, Sized) and not isinstance(inputs, IterableDataset) else None
    plain = inputs.batch_size is not None and not inputs.drop_last and isinstance(inputs.sampler, Sized)
    return len(inputs.sampler) if plain else None  # type: ignore[arg-type]
