"""What a run explains: the files of a folder, or the lines or rows of one file or table."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from gpuxai.explainers.base import Explainer
from gpuxai.explainers.table import TabularExplainer
from gpuxai.explainers.text import TextExplainer
from gpuxai.io import documents
from gpuxai.io.arrays import as_array, is_frame, plain, records
from gpuxai.io.folder import IMAGE_SUFFIXES, Folder


class Inputs(Protocol):
    unit: str

    def names(self) -> list[str]: ...

    def fetch(self, name: str) -> Any:
        """The input, as `explain` takes it."""

    def describe(self, name: str) -> dict[str, Any]:
        """What is kept beside the result of an input that was fetched, to tell later whether it has changed."""

    def has_changed(self, source: Mapping[str, Any]) -> bool: ...


class Listed:
    """Texts or rows, each named by its place, counting from 0."""

    def __init__(self, entries: list[Any], unit: str, columns: list[Any] | None = None) -> None:
        if not entries:
            raise ValueError(f"There is no {unit} to explain. Give at least one.")
        self._entries, self.unit, self._columns = entries, unit, columns

    def names(self) -> list[str]:
        return list(map(str, range(len(self._entries))))

    def fetch(self, name: str) -> Any:
        return self._entries[int(name)]

    def describe(self, name: str) -> dict[str, Any]:
        entry = self.fetch(name)
        if self._columns is not None:  # only what the model reads counts, and 1.0 is 1
            cells = [entry.get(column) for column in self._columns] if hasattr(entry, "keys") else as_array(entry).flat
            entry = [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in map(plain, cells)]
        return {"name": name, "sha256": hashlib.sha256(json.dumps(entry, default=str).encode()).hexdigest()}

    def has_changed(self, source: Mapping[str, Any]) -> bool:
        return bool(self.describe(source["name"])["sha256"] != source["sha256"])


def inputs_for(explainer: Explainer, given: Any, column: str | None = None) -> Inputs:
    path = Path(given) if isinstance(given, str | os.PathLike) else None
    is_table = path is not None and path.suffix.lower() in documents.TABLE_SUFFIXES
    if column is not None and not (is_table and isinstance(explainer, TextExplainer)):
        raise ValueError("column names the texts in a CSV file, for a model of text. Leave it out here.")
    if isinstance(explainer, TabularExplainer):
        columns = explainer._background.schema.columns
        if path is not None:
            texts = [str(one.name) for one in columns if one.holds_text]
            given = documents.read_table(path, texts, [str(one.name) for one in columns if one.levels is None])
            given = given.rename(columns={str(one.name): one.name for one in columns})
        names = [one.name for one in columns] if explainer._background.schema.named or not is_frame(given) else given
        return Listed(list(records(given) if is_frame(given) else given), "row", list(names))
    if not isinstance(explainer, TextExplainer):
        return Folder(Path(given), IMAGE_SUFFIXES, "image")
    if path is None:
        return Listed(list(given), "text")
    if is_table:
        return Listed(documents.read_column(path, column), "text")
    if path.is_dir():
        return Folder(path, documents.TEXT_SUFFIXES, "text")
    return Listed([line.strip() for line in documents.read_text(path).split("\n") if line.strip()], "text")
