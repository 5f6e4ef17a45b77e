"""The inputs of `explain_many`, one by one, from any iterable, Dataset or DataLoader."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    default_collate,
    default_convert,
)

from gpuxai.core.targets import Label, listed

_INPUT_KEYS = ("image", "img", "pixel_values", "input", "text", "sentence")
_LABEL_KEYS = ("label", "labels", "target")
_MISSING = object()


@dataclass(frozen=True)
class Ticket:
    """What is needed to fetch one input, in any process."""

    entry: Any  # an (input, label) pair, or an index in a Dataset
    target: Any
    options: dict[str, Any]  # for the masker factory


class Source:
    """Inputs in order, each with its target. An entry that is a tuple, list or mapping holds an input and its label.

    Args:
        targets: one for each input, one for all, or "label" for each input's own label.
        options: for the masker factory. Each is an iterable with a value for every input.
        batch_ndim: the axes of an array that is a batch of inputs, and not one input.
        shareable: worker processes may read a Dataset themselves.
    """

    def __init__(
        self,
        inputs: Any,
        targets: Any,
        *,
        options: Mapping[str, Iterable[Any]] | None = None,
        batch_ndim: int | None = None,
        shareable: bool = False,
    ) -> None:
        self._is_dataset = _is_map_style_dataset(inputs)
        is_one_thing = isinstance(inputs, str | os.PathLike | Mapping) or hasattr(inputs, "columns")
        if is_one_thing or not (isinstance(inputs, Iterable) or self._is_dataset):
            raise TypeError(
                f"explain_many takes an iterable, Dataset or DataLoader of inputs, not a {type(inputs).__name__}. "
                "Use explain for one input, gpuxai.run for a folder, or give a table's one column of inputs."
            )
        self._inputs = inputs
        self._batch_ndim = batch_ndim
        # A Dataset may hold an open file, whose position forked workers would share and so read each other's bytes.
        self._by_index = self._is_dataset and (shareable or _opens_its_own_files(inputs))
        self.by_label = isinstance(targets, str) and targets == "label"
        self._classes = _class_names(inputs) if self.by_label else None
        self.length = _length(inputs)

        if targets is None or isinstance(targets, str | Integral) or getattr(targets, "ndim", 1) == 0:
            targets = itertools.repeat(targets)
        self._columns = {"targets": targets, **(options or {})}
        for name, column in self._columns.items():
            self._check_column(name, column)

    def _check_column(self, name: str, column: Any) -> None:
        if isinstance(column, Mapping | Set) or not isinstance(column, Iterable):
            raise TypeError(
                f"{name} must be in the order of the inputs, such as a list; not a {type(column).__name__}."
            )
        loader = self._inputs
        shuffled = isinstance(loader, DataLoader) and "Random" in type(loader.sampler).__name__
        if shuffled and not isinstance(column, itertools.repeat):
            raise ValueError(
                f"The DataLoader shuffles, so {name} would not match. Turn that off, or use targets='label'."
            )
        if self.length is not None and isinstance(column, Sized) and len(column) != self.length:
            raise ValueError(f"There are {len(column)} {name} for {self.length} inputs. Give one entry for each.")

    def __iter__(self) -> Iterator[Ticket]:
        columns = {name: iter(column) for name, column in self._columns.items()}
        for position, entry in enumerate(self._entries()):
            options = {name: next(column, _MISSING) for name, column in columns.items()}
            for name, value in options.items():
                if value is _MISSING:
                    raise ValueError(
                        f"{name} ended after {position} entries, before the inputs did. Give one for each."
                    )
            target = options.pop("targets")
            yield Ticket(entry, target, options)

    def _entries(self) -> Iterator[Any]:
        """What each ticket carries: an index in a Dataset, or an (input, label) pair."""
        if self._is_dataset:
            for index in range(len(self._inputs)):
                yield index if self._by_index else self._split(self._inputs[index])
            return
        is_batched = isinstance(self._inputs, DataLoader) and self._inputs.batch_sampler is not None
        for entry in self._inputs:
            if is_batched and self._holds_entries(entry):
                yield from map(self._split, entry)
                continue
            input, label = self._split(entry)
            if is_batched or getattr(input, "ndim", 0) == self._batch_ndim:
                has_labels = self.by_label and label is not None
                yield from zip(input, label if has_labels else itertools.repeat(None), strict=False)
            else:
                _check_is_label(label, input)
                yield input, label

    def _split(self, entry: Any) -> tuple[Any, Any]:
        """An entry or batch as its input and its label, if it has one."""
        if isinstance(entry, Mapping):
            key = next((key for key in _INPUT_KEYS if key in entry), None)
            if key is None:
                raise ValueError(f"The entries have the keys {list(entry)}. Put the input under one of {_INPUT_KEYS}.")
            return entry[key], next((entry[key] for key in _LABEL_KEYS if key in entry), None)
        if isinstance(entry, tuple | list) and entry:
            return entry[0], entry[1] if len(entry) > 1 else None
        return entry, None

    def _holds_entries(self, batch: Any) -> bool:
        """Whether a loader's batch is a list of entries, and not a column of inputs beside one of labels."""
        if not isinstance(batch, list | tuple):
            return False
        first, collate = batch[0], self._inputs.collate_fn
        if collate in (list, tuple) or isinstance(first, str | Mapping):
            return True
        if collate is default_collate:
            return False
        if isinstance(first, list | tuple):  # one labelled entry, or a column of inputs
            return not all(map(_is_input, first))
        return getattr(first, "ndim", 0) != self._batch_ndim and all(map(_is_input, batch))

    def fetch(self, ticket: Ticket) -> tuple[Any, Any]:
        """The input and its target."""
        input, label = self._split(self._inputs[ticket.entry]) if self._by_index else ticket.entry
        if not self.by_label:
            return input, ticket.target
        if label is None:
            raise ValueError(
                "targets='label' needs (input, label) pairs, or mappings with a 'label'. This input has none."
            )
        has_entries = getattr(label, "ndim", isinstance(label, Sized)) and not isinstance(label, str)
        if has_entries and len(label) != 1:
            raise ValueError(
                "targets='label' needs one class per input. For one-hot labels, pass their argmax as targets."
            )
        return input, Label(label, self._classes)


class WholeEntrySource(Source):
    """Inputs of a user's own kind, which may well be tuples, lists or mappings themselves.

    So an entry is read as an input beside its label only where that is known: in the tuples of a Dataset, and with
    `targets="label"`. A collated batch no longer shows which parts were one entry, so a DataLoader's entries are read
    from its dataset, in its order.
    """

    def __init__(self, inputs: Any, targets: Any, shareable: bool) -> None:
        if hasattr(inputs, "columns"):
            raise TypeError(
                "With a masker of your own, give a table's rows one by one, in the form that the masker takes, "
                "such as (row for _, row in frame.iterrows())."
            )
        if isinstance(inputs, DataLoader) and inputs.collate_fn not in (default_collate, default_convert, list, tuple):
            raise ValueError(
                "This DataLoader has its own collate_fn, so its batches cannot be taken apart again. "
                "Give its dataset, or a generator of the inputs one by one."
            )
        super().__init__(inputs, targets, shareable=shareable)

    def _entries(self) -> Iterator[Any]:
        if not isinstance(self._inputs, DataLoader):
            yield from super()._entries()
            return
        for entry in _uncollated(self._inputs):
            input, label = self._split(entry)
            is_converted = isinstance(input, np.ndarray) and self._inputs.collate_fn not in (list, tuple)
            yield default_convert(input) if is_converted else input, label

    def _split(self, entry: Any) -> tuple[Any, Any]:
        is_dataset_pair = isinstance(self._inputs, Dataset | DataLoader) and isinstance(entry, tuple)
        if self.by_label or is_dataset_pair:
            return super()._split(entry)
        return entry, None


def _uncollated(loader: DataLoader[Any]) -> Iterator[Any]:
    """The entries of a loader's dataset, in the loader's order."""
    if isinstance(loader.dataset, IterableDataset):
        return iter(loader.dataset)
    indices = loader.sampler if loader.batch_sampler is None else itertools.chain.from_iterable(loader.batch_sampler)
    return (loader.dataset[index] for index in indices)


def _class_names(inputs: Any) -> tuple[str, ...] | None:
    """The name of each label, if the dataset keeps them, as torchvision's and Hugging Face's do."""
    while isinstance(inputs, DataLoader | Subset):
        inputs = inputs.dataset
    if isinstance(inputs, ConcatDataset):
        names = set(map(_class_names, inputs.datasets))
        if len(names) > 1:
            raise ValueError("The joined datasets number their classes differently. Explain each one by itself.")
        return names.pop()
    if hasattr(inputs, "class_to_idx") and _keeps_labels(inputs):
        by_label = {label: str(name) for name, label in inputs.class_to_idx.items()}
        if set(by_label) != set(range(len(by_label))):  # labels with gaps have been renumbered for a model already
            return None
        return tuple(by_label[label] for label in sorted(by_label))
    features = getattr(inputs, "features", None)
    if isinstance(features, Mapping):
        label_key = next((key for key in _LABEL_KEYS if key in features), None)
        return tuple(getattr(features.get(label_key), "names", ())) or None
    return None


def _keeps_labels(dataset: Any) -> bool:
    """Whether any `target_transform` leaves the numbers as they are, as torch.tensor does."""
    transform = getattr(dataset, "target_transform", None)
    return transform is None or all(listed(transform(label)) == [label] for label in dataset.class_to_idx.values())


def _is_map_style_dataset(inputs: Any) -> bool:
    """Whether the inputs are read by index, as those of PyTorch's usual Dataset are."""
    if isinstance(inputs, IterableDataset) or not isinstance(inputs, Sized):
        return False
    return isinstance(inputs, Dataset) or (hasattr(inputs, "__getitem__") and not isinstance(inputs, Iterable))


def _check_is_label(label: Any, input: Any) -> None:
    is_like_input = type(label) is type(input) and getattr(label, "ndim", 0) == getattr(input, "ndim", 0)
    if is_like_input and _is_input(label):
        raise ValueError(
            "An entry holds several inputs where (input, label) was expected. Give the inputs one by one, "
            "or pass the DataLoader itself, unwrapped."
        )


def _is_input(thing: Any) -> bool:
    """Whether this is a file, an array or a PIL image, and so no label."""
    is_path = isinstance(thing, os.PathLike) or (isinstance(thing, str) and os.path.isfile(thing))
    return is_path or getattr(thing, "ndim", 0) >= 2 or hasattr(thing, "getpixel")


def _opens_its_own_files(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _opens_its_own_files(dataset.dataset)
    return type(dataset).__module__ == "torchvision.datasets.folder"


def _length(inputs: Any) -> int | None:
    """The number of inputs, where it is known without reading them."""
    if isinstance(inputs, DataLoader):
        yields_every_sample = inputs.batch_size is not None and not inputs.drop_last
        return len(inputs.sampler) if yields_every_sample and isinstance(inputs.sampler, Sized) else None
    if isinstance(inputs, IterableDataset) or not isinstance(inputs, Sized):
        return None
    # Anything else with a length, such as a loader inside a progress bar, may be counting batches.
    counts_inputs = isinstance(inputs, list | tuple | Dataset) or hasattr(inputs, "shape")
    return len(inputs) if counts_inputs else None
