"""What a run explains: the files of a folder, the lines or rows of one file, or a collection in memory."""

import contextlib
import functools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from gpuxai.explainers.explainer import Explainer
from gpuxai.io.arrays import as_tensor
from gpuxai.io.documents import TEXT_SUFFIXES
from gpuxai.io.folder import IMAGE_SUFFIXES, Files, Folder
from gpuxai.io.sheet import ColumnType
from gpuxai.io.table_files import read_rows
from gpuxai.io.text_files import read_texts
from gpuxai.maskers import Image, Table, Text
from gpuxai.runs.entries import Entries, by_position, column_entries, row_entries
from gpuxai.runs.items import DatasetFiles, Images, Listed, comparable, row_content

_WHITE = 255  # in an image of integers


class Inputs(Protocol):
    unit: str

    def names(self) -> list[str]: ...

    def fetch(self, name: str) -> Any:
        """The input, as `explain` takes it."""

    def describe(self, name: str) -> dict[str, Any]:
        """What is kept beside the result of an input that was fetched, to tell later whether it has changed."""

    def has_changed(self, source: Mapping[str, Any]) -> bool: ...


def inputs_for(explainer: Explainer, given: Any, column: str | None = None) -> Inputs:
    """Read what a run is given as the explainer's kind of input."""
    masker = explainer.masker
    if not isinstance(masker, Image | Text | Table):
        raise TypeError(
            "A run takes images, texts or rows, as it must be able to tell when an input has changed. "
            "With a masker of your own, use explain_many, and save each explanation."
        )
    if isinstance(masker, Table) and column is not None:
        raise ValueError("column names the texts in a table, and this model takes whole rows. Leave it out here.")
    if isinstance(given, str | os.PathLike):
        return _from_path(masker, Path(given), column)
    if isinstance(masker, Image):
        return _images(masker, given, column)
    if isinstance(masker, Text):
        return _texts(masker, column_entries(given, column, "text"))
    return _rows(masker, given)


def reference_for(explainer: Explainer, inputs: Inputs) -> Any:
    """The fixed input on which a run's model is compared with that of an earlier call.

    A model that is given tensors or arrays may take no picture, and no other shape. It gets noise that is like them.
    """
    first = None
    if isinstance(inputs, Images | DatasetFiles):
        for name in inputs.names():
            with contextlib.suppress(OSError):  # that is reported when the image's turn comes
                first = inputs.fetch(name)
                break
    if not isinstance(first, Tensor | np.ndarray):
        return explainer.masker.reference_input()

    like = first if isinstance(first, Tensor) else as_tensor(first)
    noise = torch.from_numpy(np.random.default_rng(0).random(tuple(like.shape)))
    if not like.is_floating_point():
        noise *= _WHITE
    return noise.to(like) if isinstance(first, Tensor) else noise.to(like).numpy()


def _from_path(masker: Image | Text | Table, path: Path, column: str | None) -> Inputs:
    if column is not None and (isinstance(masker, Image) or os.path.isdir(path)):
        raise ValueError("column names the texts in a CSV or JSON Lines file. Leave it out here.")
    if isinstance(masker, Image):
        return Folder(path, IMAGE_SUFFIXES, "image")
    if not os.path.exists(path):
        raise FileNotFoundError(f"There is no file {str(path)[:200]!r}. Check the path. For one input, use explain.")
    if isinstance(masker, Table):
        return _rows_of_file(masker, path)
    if path.is_dir():
        return Folder(path, TEXT_SUFFIXES, "text")
    texts = read_texts(path, column)
    return Listed(by_position(texts), "text", texts.__getitem__)


def _images(masker: Image, given: Any, column: str | None) -> Inputs:
    _check_one_transform(masker, given)
    # Unless torchvision's datasets have been imported, this cannot be one. A subclass may give other entries.
    if type(given) is getattr(sys.modules.get("torchvision.datasets"), "ImageFolder", None) and column is None:
        return DatasetFiles(given)
    masker.check_several(given)
    entries = column_entries(given, column, "image")
    are_paths = isinstance(entries.values, list | tuple) and all(map(_is_path, entries.values))
    if are_paths and entries.values and not isinstance(given, Mapping):
        return Files(Path(), [Path(path).as_posix() for path in entries.values], "image")
    return Images(entries, functools.partial(_without_label, masker))


def _check_one_transform(masker: Image, dataset: Any) -> None:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    is_image_folder = isinstance(dataset, getattr(sys.modules.get("torchvision.datasets"), "ImageFolder", ()))
    if is_image_folder and dataset.transform is not None and masker.preprocesses:
        raise ValueError(
            "The ImageFolder has a transform and the explainer has a preprocess, so each image would go through "
            "both. Give the ImageFolder no transform, or the explainer no preprocess."
        )


def _texts(masker: Text, entries: Entries) -> Inputs:
    given = [entries.values[index] for index in range(len(entries.names))]
    texts = [_without_label(masker, entry) for entry in given]
    return Listed(Entries(entries.names, texts), "text", given.__getitem__)


def _rows(table: Table, given: Any) -> Inputs:
    names = _column_names(table)
    entries = row_entries(given, names)
    rows = [_without_label(table, entries.values[index]) for index in range(len(entries.names))]
    return Listed(Entries(entries.names, rows), "row", lambda index: row_content(rows[index], names))


def _rows_of_file(table: Table, path: Path) -> Inputs:
    if path.is_dir():
        raise IsADirectoryError(f"{str(path)!r} is a folder, and this model takes rows. Give one CSV file.")
    rows, written = read_rows(path, _column_types(table), named=_column_names(table) is not None)
    return Listed(by_position(rows), "row", lambda index: comparable(written[index]))


def _column_names(table: Table) -> list[Any] | None:
    """The names by which a row is aligned, or None if it is read in order."""
    if table.is_sparse:
        return list(table.feature_names)
    schema = table.background.schema
    return list(schema.names) if schema.named else None


def _column_types(table: Table) -> dict[Any, ColumnType]:
    if table.is_sparse:
        return dict.fromkeys(table.feature_names, ColumnType("float"))
    types = {}
    for column, numbers in zip(table.background.schema.columns, table.background.data.T, strict=True):
        sizes = numbers[numbers.isfinite() & (numbers != 0)].abs()
        holds_amounts = len(sizes) > 0 and not column.known_values  # and no codes
        magnitudes = (float(sizes.min()), float(sizes.max())) if holds_amounts else None
        types[column.name] = ColumnType(column.kind, column.known_values, column.has_missing, magnitudes)
    return types


def _without_label(masker: Image | Text | Table, entry: Any) -> Any:
    """The input in a pair or mapping, as `explain_many` finds it."""
    if not isinstance(entry, tuple | list | Mapping):
        return entry
    if isinstance(masker, Text) and not isinstance(entry, Mapping) and len(entry) > 2:
        raise ValueError(f"An entry holds {len(entry)} values, and not a text or (text, label). Give the texts alone.")
    source = masker.source([entry], None, False)
    tickets = list(source)
    if len(tickets) != 1:
        raise ValueError(f"An entry holds a batch of {len(tickets)} inputs. Give them one by one.")
    input, _ = source.fetch(tickets[0])
    return input


def _is_path(entry: Any) -> bool:
    return isinstance(entry, str | os.PathLike)
