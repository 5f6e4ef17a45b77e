"""Reading text and CSV files."""

import csv
import io
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from gpuxai.core.extras import import_extra

TEXT_SUFFIXES = frozenset([".txt", ".md", ".text", ".eml"])
TABLE_SUFFIXES = frozenset([".csv", ".tsv"])
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d+)*|[.,]\d+)([eE][-+]?\d+)?")


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(f"{os.fspath(path)!r} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as CSV UTF-8).")
    return text


def read_cells(path: str | os.PathLike[str]) -> tuple[list[str], list[list[str]]]:
    """A CSV's column names and rows, without blank rows, blank columns, or the spaces around a cell."""
    text, name = read_text(path).lstrip(" \n"), repr(os.fspath(path))
    header = re.sub(r'"[^"]*"', "", text[:1_000_000]).partition("\n")[0]
    if header.startswith("sep="):
        raise ValueError(f"{name} starts with {header!r}, and not with its columns' names. Remove that line.")
    delimiter = max(",;\t", key=lambda mark: header.count(mark) * (1 if mark == "," else 1000))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        lines = [(reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row])]
    except csv.Error as error:
        raise ValueError(f"Cannot read line {reader.line_num} of {name} ({error}). Is a quotation left open?") from None
    if len(lines) < 2:
        raise ValueError(f"{name} has no rows. It needs a line of column names, and then the data.")
    names = lines[0][1]
    width = max(place for place, cell in enumerate(names) if cell) + 1
    for line, cells in lines:
        if len(cells) < width or any(cells[width:]):
            raise ValueError(
                f"Line {line} of {name} has {len(cells)} cells, and the first has {width} names. Put the names on "
                f"the first line, and quotation marks around any cell that holds {delimiter!r}."
            )
    kept = [place for place in range(width) if names[place]]  # a nameless one is empty, or holds a saved index
    names = [names[place] for place in kept]
    if len(set(names)) < len(names) or (all(map(_NUMBER.fullmatch, names)) and names[0] != "0"):
        raise ValueError(f"The first line of {name} must give each column a name of its own, and is {names[:6]}.")
    return names, [[cells[place] for place in kept] for _, cells in lines[1:]]


def read_column(path: str | os.PathLike[str], column: str | None) -> list[str]:
    """The texts in one column, which needs no name if it is the only one."""
    names, rows = read_cells(path)
    column = names[0] if column is None and len(names) == 1 else column
    if column is None or column not in names:
        raise ValueError(f"Name the texts in {os.fspath(path)!r} with --column (column=): one of {names[:30]}.")
    return [row[names.index(column)] for row in rows]


def read_table(path: str | os.PathLike[str], texts: Collection[Any] = (), numbers: Collection[Any] = ()) -> Any:
    """A DataFrame with the types that pandas would give a clean file. Some columns may be known as text or numbers."""
    names, rows = read_cells(path)
    columns = [list(cells) for cells in zip(*rows, strict=True)]
    numeric = [
        cells
        for name, cells in zip(names, columns, strict=True)
        if name not in texts and all(_NUMBER.fullmatch(cell) or cell in ("", "NA", "NaN") for cell in cells)
    ]
    marked = [cell for cells in numeric for cell in cells if "," in cell or "." in cell]
    if commas := [cell for cell in marked if "," in cell]:
        grouped = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")  # 1,234 could be either
        if len(commas) < len(marked) or any("." in cell for cell in commas) or all(map(grouped.fullmatch, commas)):
            raise ValueError(
                f"In {os.fspath(path)!r} it is not clear whether the comma in {commas[0]!r} marks decimals or "
                "thousands. Save the numbers with a decimal point, and with no thousands separator."
            )
        for cells in numeric:
            cells[:] = [cell.replace(",", ".") for cell in cells]
    clean = io.StringIO()
    csv.writer(clean).writerows([names, *zip(*columns, strict=True)])
    clean.seek(0)
    pandas = import_extra("pandas")
    table = pandas.read_csv(clean, dtype=dict.fromkeys(texts, str), low_memory=False)
    for name in (name for name in numbers if name in table and table[name].dtype.kind == "O"):
        cells = table[name].dropna()
        if len(odd := cells[pandas.to_numeric(cells, errors="coerce").isna()]):
            raise ValueError(
                f"Column {name!r} of {os.fspath(path)!r} must hold numbers, but row {odd.index[0]} has "
                f"{odd.iloc[0]!r}. Mend that cell, or leave it empty."
            )
    return table
