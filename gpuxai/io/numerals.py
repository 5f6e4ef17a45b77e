"""Numbers as people write them. A file has one decimal mark, a point or a comma."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from gpuxai.io.sheet import MISSING_WORDS, ColumnType, Sheet

Number = int | float

_GROUPING = "' \N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"  # never mark decimals
_MINUS = "\N{MINUS SIGN}"
# The two readings of 1.234 differ a thousandfold, so a background's range can be widened this much and still tell.
_RANGE_MARGIN = 10


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    plain = rf"(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?"
    grouped = rf"[1-9]\d{{0,2}}(?:[{other}{_GROUPING}]\d{{3}})+(?:[{mark}]\d*)?"
    return re.compile(rf"[-+{_MINUS}]?(?:{plain}|{grouped}|inf|infinity)", re.ASCII | re.IGNORECASE)


# By decimal mark: the numbers that can be written with it, and how they become Python's.
_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PYTHON = {
    ".": str.maketrans(_MINUS, "-", "," + _GROUPING),
    ",": str.maketrans(_MINUS + ",", "-.", "." + _GROUPING),
}


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _PATTERNS.values())


def _value(cell: str, mark: str) -> Number:
    text = cell.translate(_TO_PYTHON[mark])
    if text.lstrip("+-").isdigit():  # float would round a long id
        return int(text)
    return float(text)


def filled(cells: Iterable[str]) -> list[str]:
    """The distinct cells that are not missing, in order."""
    return [cell for cell in dict.fromkeys(cells) if cell not in MISSING_WORDS]


def read_numbers(
    sheet: Sheet, cells: Mapping[Any, Collection[str]], types: Mapping[Any, ColumnType]
) -> dict[str, Number]:
    """The number in each of these cells, which are given by column."""
    settled = {}  # by mark, a cell such as 1,5 that can have no other, and its column
    unclear: dict[Any, list[str]] = {}  # by column, the cells such as 1.234
    for name, column in cells.items():
        for cell in column:
            marks = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(cell)]
            if not marks:
                raise sheet.error(name, cell, "which must hold numbers. Write it as a plain number, or leave it empty.")
            if len(marks) == 1:
                settled[marks[0]] = name, cell
            elif "." in cell or "," in cell:
                unclear.setdefault(name, []).append(cell)
    if len(settled) > 1:
        name, cell = settled[","]
        raise sheet.error(name, cell, "but other cells have decimal points. Write all numbers alike, with a point.")

    mark = next(iter(settled), ".")
    if mark == ".":
        for name, column in unclear.items():
            _check_point(sheet, name, column, types[name], settled.get("."))
    return {cell: _value(cell, mark) for column in cells.values() for cell in column}


def _check_point(
    sheet: Sheet, name: Any, cells: Collection[str], column_type: ColumnType, evidence: tuple[Any, str] | None
) -> None:
    """Raise if cells such as 1.234 may be a thousand times what they seem. The background never chooses a reading.

    Args:
        evidence: a column and its cell, such as 1.5, which shows that the file has decimal points.
    """
    holds_integers = column_type.kind == "integer"
    if evidence is None:
        suits_only_thousands = _fit(cells, ",", column_type) and not _fit(cells, ".", column_type)
        is_doubtful = sheet.delimiter != "," and (holds_integers or suits_only_thousands)
    else:  # semicolons come from the countries that write 52.000, so only a cell such as 0.250 vouches for that
        _, _, decimals = evidence[1].partition(".")
        is_doubtful = sheet.delimiter == ";" and holds_integers and len(decimals) != len("000")

    for cell in cells:
        if ("." in cell and is_doubtful) or ("," in cell and evidence is None):
            raise sheet.error(
                name,
                cell,
                "and it is not clear whether its separator marks decimals or thousands. Save the numbers with no "
                "thousands separator; or, if it marks decimals, with one more decimal place.",
            )


def _fit(cells: Collection[str], mark: str, column_type: ColumnType) -> bool:
    """Whether the cells, read with this decimal mark, are like the numbers of the background's column."""
    if column_type.magnitudes is None:
        return False
    least, greatest = column_type.magnitudes
    return all(least / _RANGE_MARGIN <= abs(_value(cell, mark)) <= greatest * _RANGE_MARGIN for cell in cells)
