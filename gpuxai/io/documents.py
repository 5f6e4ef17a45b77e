"""Text files, and the endings by which their kinds are told."""

import os
from pathlib import Path

TEXT_SUFFIXES = frozenset([".txt", ".md", ".text", ".eml"])
TABLE_SUFFIXES = frozenset([".csv", ".tsv"])
JSON_SUFFIXES = frozenset([".jsonl", ".ndjson", ".json"])


def read_text(path: str | os.PathLike[str]) -> str:
    """A UTF-8 file's text, without any byte-order mark."""
    message = f"{os.fspath(path)!r} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as CSV UTF-8)."
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(message) from None
    if "\0" in text:  # UTF-16 and binary files can be valid UTF-8, but are full of zero bytes
        raise ValueError(message)
    return text
