"""From cells of text to values, by the type of each column."""

import datetime
from collections.abc import Callable, Mapping
from typing import Any

from gpuxai.core.extras import import_extra
from gpuxai.io.dates import read_dates
from gpuxai.io.numerals import NumberReader, filled, is_number
from gpuxai.io.sheet import MISSING_WORDS, ColumnType, Sheet, normalised

_TRUTH_WORDS = {"true": True, "false": False}
_BOOLEAN_WORDS = _TRUTH_WORDS | {"yes": True, "no": False, "y": True, "n": False, "t": True, "f": False}
_SPREADSHEET_ERRORS = frozenset(["#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"])
_ALSO_CATEGORIES = ("NA", "None")  # of the words for a missing value, those that are as often Namibia, or no garage


def read_columns(sheet: Sheet, types: Mapping[Any, ColumnType]) -> dict[Any, list[Any]]:
    """The values of the columns whose types are given, with None where one is missing."""
    numbers = NumberReader(sheet, [name for name, column_type in types.items() if column_type.kind == "text"])
    columns = {}
    for name, column_type in types.items():
        values = _values(sheet, name, column_type, numbers)
        columns[name] = [values.get(cell) for cell in sheet.columns[name]]
    return columns


def infer_types(sheet: Sheet, known: Mapping[Any, ColumnType]) -> dict[Any, ColumnType]:
    """Every column's type: the known one, or else that which pandas gives a cleanly written file."""
    types = {name: known.get(name) or _inferred(cells) for name, cells in sheet.columns.items()}
    NumberReader(sheet, [name for name, column_type in types.items() if column_type.kind == "text"]).check_one_mark()
    return types


def _inferred(column: list[str]) -> ColumnType:
    cells = [cell for cell in filled(column) if cell not in _SPREADSHEET_ERRORS]  # among numbers, those are refused
    if all(is_number(cell) and " " not in cell for cell in cells):  # 555 123 456 is as likely a telephone number
        return ColumnType("float")
    if all(cell.lower() in _TRUTH_WORDS for cell in cells):
        return ColumnType("boolean")
    return ColumnType("text", has_missing=True)


def _values(sheet: Sheet, name: Any, column_type: ColumnType, numbers: NumberReader) -> Mapping[str, Any]:
    """The value of each distinct cell of a column. Missing ones are left out."""
    cells = filled(sheet.columns[name])
    match column_type.kind:
        case "boolean" | "integer" | "float":
            words = _BOOLEAN_WORDS if column_type.kind == "boolean" else _TRUTH_WORDS
            booleans = {cell: words[cell.lower()] for cell in cells if cell.lower() in words}
            return booleans | numbers.values(name, [cell for cell in cells if cell not in booleans], column_type)
        case "date":
            return read_dates(sheet, name, [cell for cell in cells if cell != "NaT"], column_type.known_values)
        case "time":
            return _parsed(sheet, name, cells, datetime.time.fromisoformat, "times of day. Write it as 14:30:00.")
        case "duration":
            return _parsed(sheet, name, cells, _duration, "durations. Write it as 2 days 01:30:00.")
        case "text":
            return _categories(sheet, name, column_type)
    return _mixed(sheet, name, column_type, numbers)


def _parsed(sheet: Sheet, name: Any, cells: list[str], parse: Callable[[str], Any], expected: str) -> dict[str, Any]:
    values = {}
    for cell in cells:
        try:
            values[cell] = parse(cell)
        except ValueError:
            raise sheet.error(name, cell, f"which must hold {expected}") from None
    return values


def _duration(cell: str) -> Any:
    if is_number(cell):
        raise ValueError("A duration needs a unit.")
    return import_extra("pandas").Timedelta(cell)


def _categories(sheet: Sheet, name: Any, column_type: ColumnType) -> dict[str, Any]:
    """A cell is the known value that is written so, or else missing if it says so, or else a new text."""
    known = {normalised(str(value)): value for value in column_type.known_values}
    known |= {str(value): value for value in column_type.known_values}
    if column_type.has_missing:
        known.pop("", None)

    values = {}
    for cell in dict.fromkeys(sheet.columns[name]):
        spelling = cell if cell in known else normalised(cell)
        if spelling in known:
            values[cell] = known[spelling]
        elif cell in _ALSO_CATEGORIES and column_type.kind == "text" and not column_type.has_missing:
            raise sheet.error(
                name,
                cell,
                "where the background has neither that text nor a missing value. If it means missing, leave the cell "
                "empty. If it is a category, add a row that has it to the background.",
            )
        elif cell not in MISSING_WORDS:
            values[cell] = cell
    return values


def _mixed(sheet: Sheet, name: Any, column_type: ColumnType, numbers: NumberReader) -> dict[str, Any]:
    """In a column of no one kind, a cell that is no known value is a number if it is written as one."""
    values = _categories(sheet, name, column_type)
    known = set(column_type.known_values)
    new_numbers = [cell for cell, value in values.items() if value not in known and is_number(cell)]
    return values | numbers.values(name, new_numbers, column_type)
