"""From cells of text to values, by the type of each column."""

from collections.abc import Callable, Mapping
from typing import Any

from gpuxai.core.extras import import_extra
from gpuxai.io.dates import read_dates, time_of_day
from gpuxai.io.numerals import filled, is_number, read_numbers
from gpuxai.io.sheet import MISSING_WORDS, ColumnType, Sheet, normalised

_TRUTH_WORDS = {"true": True, "false": False}
_BOOLEAN_WORDS = _TRUTH_WORDS | {"yes": True, "no": False, "y": True, "n": False, "t": True, "f": False}
_SPREADSHEET_ERRORS = frozenset(["#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"])


def read_columns(sheet: Sheet, types: Mapping[Any, ColumnType]) -> dict[Any, list[Any]]:
    """The values of the columns whose types are given, with None where one is missing."""
    values = {name: _other_than_numbers(sheet, name, column_type) for name, column_type in types.items()}
    numerals = {name: [cell for cell in filled(sheet.columns[name]) if cell not in values[name]] for name in types}
    numbers = read_numbers(sheet, numerals, types)
    return {name: [values[name].get(cell, numbers.get(cell)) for cell in sheet.columns[name]] for name in types}


def inferred_type(column: list[str]) -> ColumnType:
    """The type that pandas gives such a column in a cleanly written file."""
    cells = [cell for cell in filled(column) if cell not in _SPREADSHEET_ERRORS]  # among numbers, those are refused
    if all(is_number(cell) and " " not in cell for cell in cells):  # 555 123 456 is as likely a telephone number
        return ColumnType("float")
    if all(cell.lower() in _TRUTH_WORDS for cell in cells):
        return ColumnType("boolean")
    return ColumnType("text", has_missing=True)


def _other_than_numbers(sheet: Sheet, name: Any, column_type: ColumnType) -> Mapping[str, Any]:
    """The value of each distinct cell of a column, less those that are missing or are to be read as numbers."""
    cells = filled(sheet.columns[name])
    match column_type.kind:
        case "boolean" | "integer" | "float":
            words = _BOOLEAN_WORDS if column_type.kind == "boolean" else _TRUTH_WORDS
            return {cell: words[cell.lower()] for cell in cells if cell.lower() in words}
        case "date":
            dates = read_dates(sheet, name, [cell for cell in cells if cell != "NaT"], column_type.known_values)
            return {**dates, "NaT": None}
        case "time":
            return _parsed(sheet, name, cells, time_of_day, "times of day. Write it as 14:30:00.")
        case "duration":
            return _parsed(sheet, name, cells, _duration, "durations. Write it as 2 days 01:30:00.")
        case "text":
            return _categories(sheet.columns[name], column_type)
    # In a column of no one kind, a cell that is no known value is a number if it is written as one.
    known = set(column_type.known_values)
    values = _categories(sheet.columns[name], column_type)
    return {cell: value for cell, value in values.items() if value in known or not is_number(cell)}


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


def _categories(cells: list[str], column_type: ColumnType) -> dict[str, Any]:
    """A cell is the known value that is written so, or else missing if it says so, or else a new text."""
    known = {normalised(str(value)): value for value in column_type.known_values}
    known |= {str(value): value for value in column_type.known_values}
    if column_type.has_missing:
        known.pop("", None)

    values = {}
    for cell in dict.fromkeys(cells):
        spelling = cell if cell in known else normalised(cell)
        if spelling in known:
            values[cell] = known[spelling]
        elif cell not in MISSING_WORDS:
            values[cell] = cell
    return values
