"""Numbers as people write them. A whole column settles whether a point or a comma marks the decimals."""

import functools
import re
from collections.abc import Collection, Iterable
from typing import Any

from gpuxai.io.sheet import MISSING_WORDS, ColumnType, Sheet

Number = int | float

_GROUPING = "' \N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"  # never mark decimals
_MINUS = "\N{MINUS SIGN}"
_MARK_NAMES = {".": "point", ",": "comma"}
# The two readings of 1.234 differ a thousandfold, so a background's range can be widened this much and still tell.
_RANGE_MARGIN = 10


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{other}{_GROUPING}]\d{{3}})+"
    finite = rf"(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?"
    return re.compile(rf"[-+{_MINUS}]?(?:{finite}|inf|infinity)", re.ASCII | re.IGNORECASE)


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


def _possible_marks(cells: Collection[str]) -> list[str]:
    return [mark for mark, pattern in _PATTERNS.items() if all(map(pattern.fullmatch, cells))]


class NumberReader:
    """Reads the numbers of one file.

    Args:
        text_columns: those whose cells say nothing of how the file writes numbers.
    """

    def __init__(self, sheet: Sheet, text_columns: Collection[Any]) -> None:
        self._sheet = sheet
        self._text_columns = text_columns

    def values(self, name: Any, cells: Collection[str], column_type: ColumnType) -> dict[str, Number]:
        """The number in each of these distinct cells of a column."""
        marks = _possible_marks(cells)
        if not marks:
            raise self._unreadable(name, cells)
        mark = marks[0]
        if len(marks) > 1:  # then every point or comma is followed by three digits
            unclear = [cell for cell in cells if "." in cell or "," in cell]
            if unclear:
                mark = self._settle(name, unclear, column_type)
        return {cell: _value(cell, mark) for cell in cells}

    def check_one_mark(self) -> None:
        """With no background to say that a column holds numbers, "1,2" beside 3.5 may as well be a list."""
        if len(self._file_marks) > 1:
            name, cell = self._file_marks[","]
            raise self._sheet.error(
                name, cell, "but other columns have decimal points. Write all numbers alike, with a decimal point."
            )

    def _settle(self, name: Any, cells: list[str], column_type: ColumnType) -> str:
        """The decimal mark of cells such as 1.234, which may be a thousand times what they seem."""
        written = "." if "." in cells[0] else ","
        fitting = [mark for mark in _PATTERNS if all(_fits(_value(cell, mark), column_type) for cell in cells)]
        holds_integers = column_type.kind == "integer"
        suits_only_thousands = len(fitting) == 1 and fitting != [written]

        if self._sheet.delimiter == "," and written == "." and "," not in self._file_marks:  # any plain CSV file
            if not (holds_integers and suits_only_thousands):
                return written
        elif self._file_marks.keys() == {written} and not holds_integers:
            if not suits_only_thousands:
                return written
        elif len(fitting) == 1:
            return fitting[0]
        raise self._sheet.error(
            name,
            cells[0],
            f"and it is not clear whether the {_MARK_NAMES[written]} marks decimals or thousands. Save the numbers "
            "with no thousands separator; or, if it marks decimals, with one more decimal place.",
        )

    @functools.cached_property
    def _file_marks(self) -> dict[str, tuple[Any, str]]:
        """The decimal marks that some column settles by itself, each with that column's name and a cell that does."""
        found = {}
        for name, column in self._sheet.columns.items():
            cells = filled(column)
            marks = [] if name in self._text_columns else _possible_marks(cells)
            if len(marks) == 1:
                found[marks[0]] = name, next(cell for cell in cells if _possible_marks([cell]) == marks)
        return found

    def _unreadable(self, name: Any, cells: Collection[str]) -> ValueError:
        for cell in cells:
            if not is_number(cell):
                return self._sheet.error(
                    name, cell, "which must hold numbers. Write it as a plain number, or leave it empty."
                )
        with_comma = next(cell for cell in cells if not _PATTERNS["."].fullmatch(cell))
        return self._sheet.error(
            name, with_comma, "whose other cells have decimal points. Write all numbers alike, with a decimal point."
        )


def filled(cells: Iterable[str]) -> list[str]:
    """The distinct cells that are not missing, in order."""
    return [cell for cell in dict.fromkeys(cells) if cell not in MISSING_WORDS]


def _fits(number: Number, column_type: ColumnType) -> bool:
    """Whether a number is like those of the background's column."""
    if column_type.magnitudes is None or (column_type.kind == "integer" and number % 1):
        return False
    least, greatest = column_type.magnitudes
    return least / _RANGE_MARGIN <= abs(number) <= greatest * _RANGE_MARGIN
