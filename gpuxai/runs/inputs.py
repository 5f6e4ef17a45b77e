"""What a run explains: the files of a folder, or the lines or rows of one file or table."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from gpuxai.explainers.explainer import Explainer
from gpuxai.io import documents
from gpuxai.io.arrays import as_array, is_frame, plain, records
from gpuxai.io.folder import IMAGE_SUFFIXES, Folder
from gpuxai.maskers import Image, Table, Text


class Inputs(Protocol):
    unit: str

    def names(self) -> list[str]: ...

    def fetch(self, name: str) -> Any:
        """The input, as `explain` takes it."""

    def describe(self, name: str) -> dict[str, Any]:
        """What is kept beside the result of an input that was fetched, to tell later whether it has changed."""

    def has_changed(self, source: Mapping[str, Any]) -> bool: ...


class Listed:
    """Texts or rows, each named by its position, counting from 0."""

    def __init__(self, entries: list[Any], unit: str, columns: list[Any] | None = None) -> None:
        if not entries:
            raise ValueError(f"There is no {unit} to explain. Give at least one.")
        self.unit = unit
        self._entries = entries
        self._columns = columns  # of a row, those that the model reads

    def names(self) -> list[str]:
        return list(map(str, range(len(self._entries))))

    def fetch(self, name: str) -> Any:
        return self._entries[int(name)]

    def describe(self, name: str) -> dict[str, Any]:
        entry = self.fetch(name)
        if self._columns is not None:
            cells = [entry.get(column) for column in self._columns] if hasattr(entry, "keys") else as_array(entry).flat
            entry = [_comparable(cell) for cell in cells]
        return {"name": name, "sha256": hashlib.sha256(json.dumps(entry, default=str).encode()).hexdigest()}

    def has_changed(self, source: Mapping[str, Any]) -> bool:
        return bool(self.describe(source["name"])["sha256"] != source["sha256"])


def _comparable(cell: Any) -> Any:
    """A cell in a form that does not depend on its column's dtype, so that 1.0 is 1."""
    cell = plain(cell)
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def inputs_for(explainer: Explainer, given: Any, column: str | None = None) -> Inputs:
    """Read what a run is given as the explainer's kind of input."""
    path = Path(given) if isinstance(given, str | os.PathLike) else None
    is_csv = path is not None and path.suffix.lower() in documents.TABLE_SUFFIXES
    if column is not None and not (is_csv and isinstance(explainer.masker, Text)):
        raise ValueError("column names the texts in a CSV file, for a model of text. Leave it out here.")
    if isinstance(explainer.masker, Image):
        return Folder(Path(given), IMAGE_SUFFIXES, "image")
    if isinstance(explainer.masker, Table):
        return _rows(explainer.masker, given if path is None else _read_like_background(explainer.masker, path))
    if not isinstance(explainer.masker, Text):
        raise TypeError(
            "A run takes images, texts or rows, as it must be able to tell when an input has changed. "
            "With a masker of your own, use explain_many, and save each explanation."
        )
    if path is None:
        return Listed(list(given), "text")
    if is_csv:
        return Listed(documents.read_column(path, column), "text")
    if path.is_dir():
        return Folder(path, documents.TEXT_SUFFIXES, "text")
    lines = documents.read_text(path).split("\n")
    return Listed([line.strip() for line in lines if line.strip()], "text")


def _read_like_background(table: Table, path: Path) -> Any:
    """A CSV file as a DataFrame, with the background's column names and its kinds of value."""
    columns = table.background.schema.columns
    texts = [str(column.name) for column in columns if column.holds_text]
    numbers = [str(column.name) for column in columns if column.levels is None]
    frame = documents.read_table(path, texts, numbers)
    return frame.rename(columns={str(column.name): column.name for column in columns})


def _rows(table: Table, rows: Any) -> Listed:
    schema = table.background.schema
    names = [column.name for column in schema.columns]
    if not is_frame(rows):
        return Listed(list(rows), "row", names)
    return Listed(list(records(rows)), "row", names if schema.named else list(rows.columns))
