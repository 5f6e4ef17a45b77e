"""The rows of a CSV or JSON Lines file, with a background's types or with those that pandas would give them."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gpuxai.core.extras import import_extra
from gpuxai.io.arrays import plain
from gpuxai.io.cell_values import inferred_type, read_columns
from gpuxai.io.delimited import Grid, read_grid
from gpuxai.io.documents import JSON_SUFFIXES
from gpuxai.io.json_lines import json_sheet, read_json_lines
from gpuxai.io.numerals import filled, is_number
from gpuxai.io.sheet import ColumnType, Sheet, match_names

_TIME_KINDS = ("date", "time", "duration")


class FileRows(NamedTuple):
    """Each row by name, and the same as a list that JSON can hold, with dates and times as the file writes them."""

    rows: list[dict[Any, Any]]
    written: list[list[Any]]


def read_rows(path: Path, types: Mapping[Any, ColumnType], *, named: bool) -> FileRows:
    """A file's rows, with the columns of a background.

    Args:
        named: the file may name these columns, in any order and among others. Otherwise it has just these, in order.
    """
    names = list(types)
    is_json = path.suffix.lower() in JSON_SUFFIXES
    sheet = json_sheet(path, read_json_lines(path), names) if is_json else _csv_sheet(path, types, named)
    sheet = sheet.renamed(names) if named else _by_position(sheet, names)
    sheet.require(names)

    columns = _read_json_columns(sheet, types) if is_json else read_columns(sheet, types)
    written = dict(columns)
    for name in names:
        if types[name].kind in _TIME_KINDS:
            pairs = zip(sheet.columns[name], columns[name], strict=True)
            written[name] = [None if value is None else cell for cell, value in pairs]
    rows = [dict(zip(names, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return FileRows(rows, [list(values) for values in zip(*written.values(), strict=True)])


def read_table(
    path: Path, wanted: Sequence[Any] = (), dropped: Sequence[str] = (), known: Mapping[Any, ColumnType] | None = None
) -> Any:
    """A file that has no background, as a pandas DataFrame.

    Args:
        wanted: the columns to give, if the model names its own. By default they are all but the `dropped`.
        known: the types that the model knows. The others are those that pandas would give a clean file.
    """
    known = known or {}
    is_json = path.suffix.lower() in JSON_SUFFIXES
    sheet = json_sheet(path, read_json_lines(path), wanted) if is_json else _untyped_csv_sheet(path, wanted, dropped)
    sheet = sheet.renamed([*wanted, *dropped])
    names = wanted or [name for name in sheet.columns if name not in dropped]
    replace(sheet, faults={}).require(dropped)
    sheet.require(names)

    columns = sheet.columns
    if not is_json:
        columns = read_columns(sheet, {name: known.get(name) or inferred_type(columns[name]) for name in names})
    with_nan = {name: [math.nan if value is None else value for value in columns[name]] for name in names}
    table = import_extra("pandas").DataFrame(with_nan)
    empty_texts = [name for name in table if name in known and known[name].kind == "text" and table[name].isna().all()]
    return table.astype(dict.fromkeys(empty_texts, object))  # pandas would take those for numbers


def _by_position(sheet: Sheet, names: list[Any]) -> Sheet:
    sheet.require(sheet.columns)
    if len(sheet.columns) != len(names):
        raise ValueError(
            f"{sheet.file} has {len(sheet.columns)} columns, and the background has {len(names)}. Remove the others, "
            "or name the background's with feature_names=."
        )
    return replace(sheet, columns=dict(zip(names, sheet.columns.values(), strict=True)))


def _read_json_columns(sheet: Sheet, types: Mapping[Any, ColumnType]) -> dict[Any, list[Any]]:
    """JSON's texts and numbers are what they say. Others may be quoted, as dates must be, so are read as cells."""
    parsed = {name: column_type for name, column_type in types.items() if column_type.kind not in ("text", "other")}
    cells = {name: [_as_cell(value, types[name]) for value in sheet.columns[name]] for name in parsed}
    columns = {name: sheet.columns[name] for name in types}
    for name, values in read_columns(replace(sheet, columns=cells), parsed).items():
        pairs = zip(columns[name], values, strict=True)
        columns[name] = [plain(given) if _is_json_number(given, types[name]) else value for given, value in pairs]
    return columns


def _is_json_number(value: Any, column_type: ColumnType) -> bool:
    return isinstance(value, int | float) and column_type.kind not in _TIME_KINDS


def _as_cell(value: Any, column_type: ColumnType) -> str:
    if _is_json_number(value, column_type):
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value)


def _csv_sheet(path: Path, types: Mapping[Any, ColumnType], named: bool) -> Sheet:
    """The first line is a row if it does not name the columns, and a cell there is a value of its own column."""
    names = list(types)
    grid = read_grid(path, names if named else ())
    first = grid.rows[0].cells
    if named and _names_some(first, names):
        are_places = list(map(str, names)) == list(map(str, range(len(names))))
        if are_places and all(map(is_number, first)) and first != list(map(str, range(len(first)))):
            raise _unclear_first_line(grid)  # a row such as 1,0 holds those names by chance
        return grid.with_header()
    has_a_value = any(map(_is_value, first, types.values()))
    if not has_a_value or _numbers_the_columns(grid):
        return grid.with_header()
    return grid.without_header(names)


def _is_value(cell: str, column_type: ColumnType) -> bool:
    if is_number(cell) or cell.lower() in ("true", "false"):
        return True
    return cell in map(str, column_type.known_values)


def _names_some(cells: list[str], names: Sequence[Any]) -> bool:
    """Whether a line has these names. A few are enough, for an error to name the rest, unless they are numbers."""
    matched = match_names(names, cells)
    return len(matched) == len(names) or not all(is_number(str(name)) for name in matched)


def _untyped_csv_sheet(path: Path, wanted: Sequence[Any], dropped: Sequence[str]) -> Sheet:
    known = list(dict.fromkeys([*wanted, *dropped]))
    grid = read_grid(path, known)
    first = grid.rows[0].cells
    names_a_dropped_column = any(not is_number(name) for name in match_names(dropped, first))
    if (wanted and _names_some(first, wanted)) or names_a_dropped_column or not _starts_with_a_row(grid):
        return grid.with_header()
    width = max(row.extent for row in grid.rows)
    return grid.without_header(wanted or range(width))


def _starts_with_a_row(grid: Grid) -> bool:
    """Whether the first line is like those below it, where nothing else is known of the columns."""
    first, *rest = grid.rows
    below = itertools.zip_longest(*(row.cells for row in rest), fillvalue="")
    columns = [(cell, filled(cells)) for cell, cells in itertools.zip_longest(first.cells, below, fillvalue="")]
    words = [(cell, cells) for cell, cells in columns if filled([cell]) and not is_number(cell)]
    if not words:
        return not _numbers_the_columns(grid)
    if any(cells and all(map(is_number, cells)) for _, cells in words):  # a word above numbers is their name
        return False
    recurring = [cell in cells for cell, cells in words]
    if not any(map(is_number, first.cells)):
        return all(recurring)
    if any(recurring):
        return True
    raise _unclear_first_line(grid)


def _numbers_the_columns(grid: Grid) -> bool:
    """Whether the first line is the header 0,1,2 that pandas saves. It raises for others that may be names."""
    first, *rest = grid.rows
    cells = [cell for cell in first.cells if cell]
    if not rest or not all(cell.isdecimal() for cell in cells):
        return False
    numbers = list(map(int, cells))
    below = [filled(column) for column in zip(*(row.cells for row in rest), strict=False)]

    if numbers == list(range(len(numbers))):
        has_floats = any(column and not any(map(_is_whole, column)) for column in below)
        has_index = not first.cells[0]
        if len(numbers) > 2 or has_floats or has_index:
            return True
        raise _unclear_first_line(grid)  # 0 and 0,1 are ordinary rows too
    rises = len(numbers) > 1 and all(earlier < later for earlier, later in itertools.pairwise(numbers))
    if rises and numbers[0] > 0 and not all(_is_whole(cell) for column in below for cell in column):
        raise _unclear_first_line(grid)  # years, say, above decimals
    return False


def _is_whole(cell: str) -> bool:
    return cell.lstrip("+-").isdecimal()


def _unclear_first_line(grid: Grid) -> ValueError:
    first = grid.rows[0]
    return ValueError(
        f"Line {first.line} of {grid.file} is {first.cells[:6]}, which may be the columns' names or a row. "
        "Start the file with a line that gives each column a name of its own, in words."
    )
