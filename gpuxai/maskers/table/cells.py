"""A row in words: each feature's value, and the condition that plots label it with."""

import bisect
import math
from collections.abc import Sequence

from gpuxai.core.explanation import Cells
from gpuxai.maskers.table.binning import Binning
from gpuxai.maskers.table.bins import BinMasker
from gpuxai.maskers.table.column import Cell, Column
from gpuxai.maskers.table.rows import RowMasker
from gpuxai.plots.text import number, stated

_USUAL_DIGITS = 4
_FLOAT64_DIGITS = 17  # so many significant digits tell any two floats apart


def describe_row(masker: RowMasker) -> Cells:
    """The values and conditions of all the features, whether or not they are active."""
    columns = masker.schema.columns
    row = masker.row.tolist()
    binning = masker.binning if isinstance(masker, BinMasker) else None

    values: list[Cell] = []
    conditions = []
    for name, members in zip(masker.background.names, masker.background.members, strict=True):
        cells = [columns[index].show(row[index]) for index in members]
        is_one_hot = len(cells) > 1 and cells.count(1) == 1 and cells.count(0) == len(cells) - 1
        value: Cell
        if len(cells) == 1:
            value = cells[0]
        elif is_one_hot:  # the value is the name of the column that is set
            value = str(columns[members[cells.index(1)]].name)
        else:
            value = ", ".join(stated("", cell).lstrip(" =") for cell in cells)
        values.append(value)

        if binning is None or is_one_hot:
            conditions.append(stated(name, value))
        else:
            by_column = [_bin_condition(binning, index, columns[index], row[index]) for index in members]
            conditions.append(" and ".join(by_column))
    return Cells(tuple(values), tuple(conditions))


def _bin_condition(binning: Binning, index: int, column: Column, value: float) -> str:
    """What it means for a column to lie in this value's bin, such as "30 < age <= 41"."""
    edges = binning.edges[index]
    if edges is None or math.isnan(value) or binning.is_outlier(index, value):
        return stated(str(column.name), column.show(value))

    # The first and last bins have only one edge, which is then both `low` and `high`.
    n_edges_below = bisect.bisect_left(edges, value)
    low = edges[max(n_edges_below - 1, 0)]
    high = edges[min(n_edges_below, len(edges) - 1)]
    if column.dtype.kind in "iu":
        low, high = math.floor(low), math.floor(high)
    digits = _digits_needed(value, (low, high))

    if n_edges_below == 0:
        return f"{column.name} <= {number(high, digits)}"
    if n_edges_below == len(edges):
        return f"{column.name} > {number(low, digits)}"
    return f"{number(low, digits)} < {column.name} <= {number(high, digits)}"


def _digits_needed(value: float, edges: Sequence[float]) -> int:
    """The fewest digits with which rounding moves no edge past the value, so that the printed condition is true."""
    for digits in range(_USUAL_DIGITS, _FLOAT64_DIGITS):
        if all((value > edge) == (value > float(number(edge, digits))) for edge in edges):
            return digits
    return _FLOAT64_DIGITS
