"""The cells of a CSV file, as text: its delimiter, where its table starts, and each row's line."""

import csv
import importlib.util
import io
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from gpuxai.io.documents import read_text
from gpuxai.io.numerals import is_number
from gpuxai.io.sheet import Sheet, folded, match_names

# Where two fit a file equally, the earlier is taken: a cell may well hold a comma, but seldom a tab.
_DELIMITERS = ("\t", ";", ",")
_MOST_LEADING_ROWS = 100  # in which the header is looked for
_MOST_CELL_CHARACTERS = 2**31 - 1  # the most that the parser takes on every platform


def _private_csv_parser() -> Any:
    """Another instance of the standard parser. Its limit on a cell's size is raised, and everyone else's is not."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None
    assert spec.loader is not None
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(_MOST_CELL_CHARACTERS)
    return parser


_csv = _private_csv_parser()


class Row(NamedTuple):
    line: int  # on which it starts, counting from 1
    cells: list[str]

    @property
    def extent(self) -> int:
        """The number of cells up to the last that is filled."""
        return max(index + 1 for index, cell in enumerate(self.cells) if cell)


@dataclass(frozen=True)
class Grid:
    """A file's rows from the start of its table. The caller decides whether the first is a header.

    Attributes:
        file: the file's name, quoted for messages.
        has_title: there are lines above the table.
    """

    file: str
    delimiter: str
    rows: list[Row]
    has_title: bool

    def with_header(self) -> Sheet:
        """The columns that the first row names. A nameless one is empty, or a saved index, and is left out."""
        header, *rows = self.rows
        if not rows:
            raise ValueError(f"{self.file} has no rows. It needs a line of column names, and then the data.")
        indices = {name: index for index, name in enumerate(header.cells) if name}
        sheet = self._sheet(rows, indices, f"line {header.line} has {header.extent} names")
        fault = f"Line {header.line} of {self.file} must give each column a name of its own, and repeats"
        repeated = [name for name, count in Counter(header.cells).items() if count > 1]
        return replace(sheet, faults={folded(name): f"{fault} {name!r}." for name in repeated})

    def without_header(self, names: Sequence[Any]) -> Sheet:
        """Every row, under these names."""
        if self.has_title:
            raise ValueError(f"{self.file} has no column names above line {self.rows[0].line}. Add a line of them.")
        indices = {name: index for index, name in enumerate(names)}
        return self._sheet(self.rows, indices, f"{len(names)} columns are expected")

    def _sheet(self, rows: list[Row], indices: dict[Any, int], expectation: str) -> Sheet:
        width = max(indices.values()) + 1
        for line, cells in rows:
            if len(cells) < width or any(cells[width:]):
                raise ValueError(
                    f"Line {line} of {self.file} has {len(cells)} cells, and {expectation}. Give each column a name "
                    f"and each row a cell for it, with quotation marks around any cell that holds {self.delimiter!r}."
                )
        columns = {name: [row.cells[index] for row in rows] for name, index in indices.items()}
        return Sheet(self.file, self.delimiter, [row.line for row in rows], columns, {})


def read_grid(path: str | os.PathLike[str], known: Sequence[Any] = (), *, titles: bool = True) -> Grid:
    """The rows of a CSV file, without blank ones or the spaces around a cell.

    Args:
        known: names that the header should hold. The first line that holds them all, below titles, starts the table.
        titles: where no line holds them, short lines above the table are passed over.
    """
    text = read_text(path)
    file = repr(os.fspath(path))
    leading = {delimiter: _leading_rows(text, delimiter) for delimiter in _DELIMITERS}
    if not all(leading.values()):
        raise ValueError(f"{file} has no rows. It needs a line of column names, and then the data.")

    tables = {delimiter: _from_header(rows, known) for delimiter, rows in leading.items()}
    if not any(tables.values()):
        tables = {delimiter: _below_titles(rows) if titles else rows for delimiter, rows in leading.items()}
    tables = {delimiter: rows for delimiter, rows in tables.items() if rows}
    usual = "\t" if Path(path).suffix.lower() == ".tsv" else ","
    delimiter = _delimiter(tables, usual)

    first_line = tables[delimiter][0].line
    rows = _table_rows(text.split("\n", first_line - 1)[-1], delimiter, first_line, file)
    return Grid(file, delimiter, rows, has_title=first_line > leading[delimiter][0].line)


def _table_rows(text: str, delimiter: str, first_line: int, file: str) -> list[Row]:
    """Tab-separated files often have no quoting, so they are read as written where only that gives a table."""
    as_written = []
    if delimiter == "\t" and '"' in text:
        as_written = list(_rows(text, delimiter, first_line, quoting=csv.QUOTE_NONE))
    is_table_as_written = len({len(row.cells) for row in as_written}) == 1
    try:
        rows = list(_rows(_without_padding(text, delimiter), delimiter, first_line, file))
    except ValueError:
        if is_table_as_written:
            return as_written
        raise
    if is_table_as_written and len(rows) != len(as_written) and len(as_written[0].cells) > 1:
        raise ValueError(
            f"{file} has {len(rows)} rows if its quotation marks enclose cells, and {len(as_written)} if they are "
            "part of the text. Save it as a comma-separated file, or as JSON Lines."
        )
    return rows


def _rows(
    text: str, delimiter: str, first_line: int = 1, strict_in: str | None = None, quoting: int = csv.QUOTE_MINIMAL
) -> Iterator[Row]:
    """The rows that are not blank. Misplaced quotation marks are an error only if a file is named for the message."""
    is_strict = strict_in is not None
    reader = _csv.reader(
        io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=is_strict
    )
    line = first_line
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                yield Row(line, cells)
            line = first_line + reader.line_num
    except _csv.Error:
        raise ValueError(
            f"On line {line} of {strict_in}, a cell opens with a quotation mark and does not end with one. Put the "
            'whole cell between quotation marks, and double any inside it: """Jaws"" is good".'
        ) from None


def _leading_rows(text: str, delimiter: str) -> list[Row]:
    return list(itertools.islice(_rows(text, delimiter), _MOST_LEADING_ROWS))


def _without_padding(text: str, delimiter: str) -> str:
    """Remove the spaces that follow a quoted cell, which the strict parser would refuse."""
    if '" ' not in text:
        return text
    return re.sub(rf'(?<![^{delimiter}\n])( *+"(?:[^"]++|"")*+") *+', r"\1", text)


def _from_header(rows: list[Row], known: Sequence[Any]) -> list[Row]:
    """The rows from the first that holds all the known names, or none."""
    if all(is_number(str(name)) for name in known):  # a row of data could hold those by chance
        return []
    for index, row in enumerate(rows):
        if len(match_names(known, row.cells)) < len(known):
            continue
        # A cell may hold one name by chance, so then the lines above it must be narrower than the table.
        are_narrower = all(title.extent < row.extent for title in rows[:index])
        is_one_title_of_one_column = index == 1 and row.extent == 1
        if len(known) > 1 or are_narrower or is_one_title_of_one_column:
            return rows[index:]
    return []


def _below_titles(rows: list[Row]) -> list[Row]:
    """The rows less any titles, which are clearly shorter than the table and are followed by a line of words."""
    least_extent = max(2, max(row.extent for row in rows) - 1)
    table = list(itertools.dropwhile(lambda row: row.extent < least_extent, rows))
    if len(table) < 2 or any(map(is_number, table[0].cells)):
        return rows
    return table


def _delimiter(tables: dict[str, list[Row]], usual: str) -> str:
    """The one that splits the most rows as it does the first. A file of one column has the `usual` one."""

    def fit(delimiter: str) -> tuple[int, bool]:
        first = tables[delimiter][0].cells
        n_alike = sum(len(row.cells) == len(first) for row in tables[delimiter])
        keeps_quoted_cells_whole = not any('"' in cell for cell in first)
        return n_alike, keeps_quoted_cells_whole

    splitting = [delimiter for delimiter, rows in tables.items() if len(rows[0].cells) > 1]
    return max(splitting, key=fit, default=usual if usual in tables else next(iter(tables)))
