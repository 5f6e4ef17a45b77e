"""A run's inputs by name, each with a digest that tells later whether it has changed."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from gpuxai.io.arrays import as_array, is_sparse, plain
from gpuxai.io.folder import Files, file_digest
from gpuxai.runs.entries import Entries

_EXIF_ORIENTATION = 0x0112


class Listed:
    """Texts or rows that are in memory.

    Args:
        entries: the inputs, as `explain` takes them.
        content: from an input's index to what must stay the same, as JSON can hold it.
    """

    def __init__(self, entries: Entries, unit: str, content: Callable[[int], Any]) -> None:
        self.unit = unit
        self._indices = _indices(entries.names, unit)
        self._values = entries.values
        self._content = content

    def names(self) -> list[str]:
        return list(self._indices)

    def fetch(self, name: str) -> Any:
        return self._values[self._indices[name]]

    def describe(self, name: str) -> dict[str, Any]:
        content = json.dumps(self._content(self._indices[name]), default=str)
        source = {"name": name, "sha256": hashlib.sha256(content.encode()).hexdigest()}
        entry = self.fetch(name)
        if isinstance(entry, os.PathLike):  # of a text's file
            source["file_sha256"] = file_digest(Path(entry))
        return source

    def has_changed(self, source: Mapping[str, Any]) -> bool:
        try:
            current = self.describe(source["name"])
        except OSError:  # the result stands until the file can be read and proves different
            return False
        return any(source.get(key, value) != value for key, value in current.items())


class Images:
    """Images that are in memory, or that a Dataset loads one at a time.

    Args:
        bare: from an entry to its image, without any label.
    """

    unit = "image"

    def __init__(self, entries: Entries, bare: Callable[[Any], Any]) -> None:
        self._indices = _indices(entries.names, self.unit)
        self._values = entries.values
        self._bare = bare
        # Noted on fetching, as results are described in another thread, and a Dataset may hold an open file.
        self._digests: dict[str, str] = {}

    def names(self) -> list[str]:
        return list(self._indices)

    def fetch(self, name: str) -> Any:
        image = self._bare(self._values[self._indices[name]])
        self._digests[name] = _image_digest(image)
        return image

    def describe(self, name: str) -> dict[str, Any]:
        return {"name": name, "sha256": self._digests[name]}

    def has_changed(self, source: Mapping[str, Any]) -> bool:
        try:
            self.fetch(source["name"])
        except OSError:  # the result stands until the file can be read and proves different
            return False
        return bool(self._digests[source["name"]] != source["sha256"])


class DatasetFiles(Files):
    """The images of a torchvision `ImageFolder`, which its own loader reads. Each is named by its path in the root."""

    def __init__(self, dataset: Any) -> None:
        root = Path(dataset.root)
        names = [Path(os.path.relpath(path, root)).as_posix() for path, _ in dataset.samples]
        super().__init__(root, names, "image")
        self._dataset = dataset
        self._indices = _indices(names, self.unit)

    def fetch(self, name: str) -> Any:
        super().fetch(name)
        image, _ = self._dataset[self._indices[name]]
        return image


def row_content(row: Any, names: Sequence[Any] | None) -> list[Any]:
    """The cells that the model reads, in a form that does not depend on the kind of table."""
    if is_sparse(row):
        entries = row.reshape(1, -1).tocoo(copy=True)
        entries.sum_duplicates()
        entries.eliminate_zeros()
        return [entries.col.tolist(), comparable(entries.data)]
    if not hasattr(row, "keys"):
        return comparable(as_array(row).flat)
    keys = row.keys() if names is None else names
    return comparable(row.get(key) for key in keys)


def comparable(cells: Any) -> list[Any]:
    """Cells in a form that does not depend on their columns' dtypes, so that 1.0 is 1."""
    values = map(plain, cells)
    return [int(value) if isinstance(value, float) and value.is_integer() else value for value in values]


def _indices(names: list[str], unit: str) -> dict[str, int]:
    if not names:
        raise ValueError(f"There is no {unit} to explain. Give at least one.")
    return {name: index for index, name in enumerate(names)}


def _image_digest(image: Any) -> str:
    if isinstance(image, str | os.PathLike):
        return file_digest(Path(image))
    if isinstance(image, PIL.Image.Image):
        pixels = image.tobytes()
        orientation = image.getexif().get(_EXIF_ORIENTATION, 1)
        layout = [image.mode, image.size, image.getpalette(), image.info.get("transparency"), orientation]
    else:
        array = as_array(image)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"An image is a path, PIL image, array or tensor, not a {type(image).__name__}.")
        pixels = np.ascontiguousarray(array).tobytes()
        layout = [array.dtype.str, array.shape]
    digest = hashlib.sha256(repr(layout).encode())
    digest.update(pixels)
    return digest.hexdigest()
