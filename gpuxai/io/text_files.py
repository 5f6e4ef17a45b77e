"""The texts in one file: its lines, a column of a CSV file, or the lines of a JSON Lines file."""

import re
from pathlib import Path
from typing import Any

from gpuxai.io.delimited import read_grid
from gpuxai.io.documents import JSON_SUFFIXES, TABLE_SUFFIXES, read_text
from gpuxai.io.json_lines import json_sheet, read_json_lines
from gpuxai.io.sheet import Sheet

_TEXT_KEY = "text"  # of a JSON object, unless another is named; `explain_many` reads a mapping's text there too
# A file's only column may have no header, so its first line is one only if it is made of these. pandas saves a 0.
_HEADER_WORDS = re.compile(
    r"0|(?:(?:text|review|sentence|comment|tweet|message|document|doc|content|body|title|headline|description|summary"
    r"|abstract|question|query|prompt|input|post|phrase|utterance|feedback|raw|clean|full|user|customer)s?[ _-]?)+",
    re.IGNORECASE,
)


def read_texts(path: Path, column: str | None) -> list[Any]:
    """Every text in order. Blank lines are passed over, but not empty cells, so that places are those of the rows."""
    suffix = path.suffix.lower()
    if suffix in JSON_SUFFIXES:
        return _from_json_lines(path, column)
    if suffix in TABLE_SUFFIXES or column is not None:
        return _from_csv(path, column)
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def holds_json_texts(path: Path) -> bool:
    """Whether a JSON Lines file has texts that need no column to be named."""
    values = list(read_json_lines(path).values())
    if not all(isinstance(value, dict) for value in values):
        return isinstance(values[0], str)
    columns = {key: cell for value in values for key, cell in value.items() if cell is not None}
    return _TEXT_KEY in columns or list(map(type, columns.values())) == [str]


def _from_csv(path: Path, column: str | None) -> list[Any]:
    if column is not None:
        return _column(read_grid(path, [column]).with_header(), column)
    grid = read_grid(path, titles=False)
    first = grid.rows[0]
    if first.extent == 1 and not _HEADER_WORDS.fullmatch(first.cells[0]):
        raise ValueError(
            f"Line {first.line} of {grid.file} has {first.cells[0][:60]!r}, which may be a column's name or a text. "
            "Name the texts' column with --column (column=), or save a file of texts alone as .txt."
        )
    return _column(grid.with_header(), None)


def _from_json_lines(path: Path, column: str | None) -> list[Any]:
    values = read_json_lines(path)
    if column is None and all(isinstance(value, str) for value in values.values()):
        return list(values.values())
    sheet = json_sheet(path, values)
    if column is None and _TEXT_KEY in sheet.columns:
        column = _TEXT_KEY
    texts = _column(sheet, column)
    return ["" if text is None else text for text in texts]


def _column(sheet: Sheet, column: str | None) -> list[Any]:
    """The cells of one column, which needs no name if it is the only one."""
    if column is None and len(sheet.columns) == 1:
        (column,) = sheet.columns
    sheet = sheet.renamed([] if column is None else [column])
    if column not in sheet.columns:
        raise ValueError(f"Name the texts in {sheet.file} with --column (column=): one of {list(sheet.columns)[:30]}.")
    sheet.require([column])
    return sheet.columns[column]
