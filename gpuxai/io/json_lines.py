"""Files with a JSON value on each line."""

import json
import os
from collections.abc import Sequence
from typing import Any

from gpuxai.io.documents import read_text
from gpuxai.io.sheet import Sheet, folded


def read_json_lines(path: str | os.PathLike[str]) -> dict[int, Any]:
    """The value on each line that is not blank, by the line's number."""
    values = {}
    for line, text in enumerate(read_text(path).split("\n"), 1):
        if not text.strip():
            continue
        try:
            values[line] = json.loads(text)
        except ValueError as error:
            cause = str(error).partition(": line")[0]  # the parser's own line is always 1
            raise ValueError(
                f"Line {line} of {os.fspath(path)!r} is not JSON ({cause}). Put one whole object on each line."
            ) from None
    if not values:
        raise ValueError(f"{os.fspath(path)!r} is empty. Put one JSON object on each line.")
    return values


def json_sheet(path: str | os.PathLike[str], values: dict[int, Any], names: Sequence[Any] = ()) -> Sheet:
    """Objects as rows. A key that one lacks is missing there. A list of values is a row under the `names` given."""
    file = repr(os.fspath(path))
    rows = []
    for line, value in values.items():
        if isinstance(value, list) and len(value) == len(names) and not any(isinstance(cell, dict) for cell in value):
            value = dict(zip(names, value, strict=True))
        if not isinstance(value, dict):
            raise ValueError(f'Line {line} of {file} is no object such as {{"name": 1}}. Put one on each line.')
        rows.append(value)
    keys = dict.fromkeys(key for row in rows for key in row)

    faults = {}
    first_spellings: dict[str, Any] = {}
    for key in keys:
        first = first_spellings.setdefault(folded(key), key)
        if first != key and not any(first in row and key in row for row in rows):
            faults[folded(key)] = f"{file} has the key {first!r} on some lines and {key!r} on others. Write them alike."
    return Sheet(file, ",", list(values), {key: [row.get(key) for row in rows] for key in keys}, faults)
