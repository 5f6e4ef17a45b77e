"""Reading text and CSV files."""

import csv
import io
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from gpuxai.core.extras import import_extra

TEXT_SUFFIXES = frozenset([".txt", ".md", ".text", ".eml"])
TABLE_SUFFIXES = frozenset([".csv", ".tsv"])

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d+)*|[.,]\d+)([eE][-+]?\d+)?")  # with points or commas
_COULD_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")  # such as 1,234
_MISSING_NUMBERS = ("", "NA", "NaN")

_MOST_HEADER_CHARACTERS = 1_000_000
# A column's name may well hold a comma, but seldom a semicolon or a tab, so each of those counts for far more.
_DELIMITER_WEIGHTS = {",": 1, ";": 1000, "\t": 1000}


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


def read_cells(path: str | os.PathLike[str]) -> tuple[list[str], list[list[str]]]:
    """A CSV's column names and rows, without blank rows, nameless columns, or the spaces around a cell."""
    text = read_text(path).lstrip(" \n")
    file_name = repr(os.fspath(path))
    delimiter = _delimiter(text, file_name)
    lines = _numbered_lines(text, delimiter, file_name)
    if len(lines) < 2:
        raise ValueError(f"{file_name} has no rows. It needs a line of column names, and then the data.")

    _, header = lines[0]
    named = [index for index, name in enumerate(header) if name]  # a nameless column is empty, or a saved index
    width = named[-1] + 1
    for line_number, cells in lines:
        if len(cells) < width or any(cells[width:]):
            raise ValueError(
                f"Line {line_number} of {file_name} has {len(cells)} cells, and the first has {width} names. Put the "
                f"names on the first line, and quotation marks around any cell that holds {delimiter!r}."
            )

    names = [header[index] for index in named]
    # pandas saves unnamed columns as 0, 1, 2 and so on. Any other line of numbers is data.
    header_is_data = all(map(_NUMBER.fullmatch, names)) and names[0] != "0"
    if header_is_data or len(set(names)) < len(names):
        raise ValueError(f"The first line of {file_name} must give each column a name of its own, and is {names[:6]}.")
    return names, [[cells[index] for index in named] for _, cells in lines[1:]]


def _delimiter(text: str, file_name: str) -> str:
    """The likeliest delimiter, judged by the first line without its quoted parts."""
    unquoted = re.sub(r'"[^"]*"', "", text[:_MOST_HEADER_CHARACTERS])
    header, _, _ = unquoted.partition("\n")
    if header.startswith("sep="):
        raise ValueError(f"{file_name} starts with {header!r}, and not with its columns' names. Remove that line.")
    return max(_DELIMITER_WEIGHTS, key=lambda delimiter: header.count(delimiter) * _DELIMITER_WEIGHTS[delimiter])


def _numbered_lines(text: str, delimiter: str, file_name: str) -> list[tuple[int, list[str]]]:
    """The line number and the cells of each row that is not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    lines = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                lines.append((reader.line_num, cells))
    except csv.Error as error:
        raise ValueError(
            f"Cannot read line {reader.line_num} of {file_name} ({error}). Is a quotation left open?"
        ) from None
    return lines


def read_column(path: str | os.PathLike[str], column: str | None) -> list[str]:
    """The texts in one column, which needs no name if it is the only one."""
    names, rows = read_cells(path)
    if column is None and len(names) == 1:
        column = names[0]
    if column is None or column not in names:
        raise ValueError(f"Name the texts in {os.fspath(path)!r} with --column (column=): one of {names[:30]}.")
    index = names.index(column)
    return [row[index] for row in rows]


def read_table(path: str | os.PathLike[str], texts: Collection[Any] = (), numbers: Collection[Any] = ()) -> Any:
    """A DataFrame with the types that pandas would give a clean file.

    Args:
        texts: the names of columns that are text, even if they look like numbers.
        numbers: the names of columns that must hold numbers, if the file has them.
    """
    names, rows = read_cells(path)
    file_name = repr(os.fspath(path))
    columns = [list(cells) for cells in zip(*rows, strict=True)]
    numeric = [cells for name, cells in zip(names, columns, strict=True) if name not in texts and _is_numeric(cells)]
    if _uses_decimal_commas(numeric, file_name):
        for cells in numeric:
            cells[:] = [cell.replace(",", ".") for cell in cells]

    clean = io.StringIO()
    csv.writer(clean).writerows([names, *zip(*columns, strict=True)])
    clean.seek(0)
    table = import_extra("pandas").read_csv(clean, dtype=dict.fromkeys(texts, str), low_memory=False)
    for name in numbers:
        if name in table and table[name].dtype.kind == "O":
            _check_numbers(table[name], file_name)
    return table


def _is_numeric(cells: Sequence[str]) -> bool:
    return all(_NUMBER.fullmatch(cell) or cell in _MISSING_NUMBERS for cell in cells)


def _uses_decimal_commas(numeric_columns: Sequence[Sequence[str]], file_name: str) -> bool:
    """Whether the numbers hold commas. It raises if those might separate thousands."""
    with_commas = [cell for cells in numeric_columns for cell in cells if "," in cell]
    if not with_commas:
        return False
    has_points = any("." in cell for cells in numeric_columns for cell in cells)
    if has_points or all(map(_COULD_BE_THOUSANDS.fullmatch, with_commas)):
        raise ValueError(
            f"In {file_name} it is not clear whether the comma in {with_commas[0]!r} marks decimals or "
            "thousands. Save the numbers with a decimal point, and with no thousands separator."
        )
    return True


def _check_numbers(column: Any, file_name: str) -> None:
    """Name the first cell of a pandas Series that is neither a number nor missing."""
    cells = column.dropna()
    not_numbers = cells[import_extra("pandas").to_numeric(cells, errors="coerce").isna()]
    if len(not_numbers):
        raise ValueError(
            f"Column {column.name!r} of {file_name} must hold numbers, but row {not_numbers.index[0]} has "
            f"{not_numbers.iloc[0]!r}. Mend that cell, or leave it empty."
        )
