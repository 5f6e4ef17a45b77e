"""One column's values as numbers, and back again with their own type."""

import datetime
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpuxai.io.arrays import plain
from gpuxai.maskers.table.kinds import EXACT_INTEGERS, Kind, check_not_rounded, conformed, kind_of
from gpuxai.maskers.table.libraries import NULL, Library, is_null

Cell = float | int | bool | str | None  # a value that JSON can hold; None is missing

_NUMBER_TYPES = (float, int, Real, Decimal)  # the usual ones come first, as they are the quickest to test
_KIND_OF_NUMPY_KIND: dict[str, Kind] = {"b": "boolean", "i": "integer", "u": "integer"}


@dataclass(frozen=True, eq=False)
class Column:
    """One column's encoding. Numbers stand for themselves, and any other value has a code: its index in `levels`."""

    name: Hashable
    library: Library
    dtype: Any  # NumPy's, or one of pandas' own
    levels: Any = None  # the distinct values, as an array of the library; None in a column of numbers
    codes: Mapping[Any, int] = field(default_factory=dict)  # of each level, as a plain Python value
    holds_int_objects: bool = False  # its dtype is object, and the objects are integers
    holds_nulls: bool = False  # its numbers include `NULL`
    # A row's integers that float64 would round, by the float that stands for each, where the background has none.
    large_integers: Mapping[float, int] = field(default_factory=dict)

    @staticmethod
    def of(name: Hashable, array: Any, library: Library) -> tuple["Column", Any]:
        """The column for one of a library's arrays, and the array's encoding as float64."""
        column = Column(name, library, library.dtype(array))
        numbers = None
        are_integers = column.dtype.kind in "iu"
        if column.dtype.kind in "fiub":
            numbers = library.numbers(array)
        elif isinstance(array, np.ndarray) and array.dtype.kind == "O":  # objects may be numbers all the same
            cells = library.values(array)
            if all(map(_is_number_or_missing, cells)):
                numbers = np.array(cells, float)
                are_integers = not any(type(cell) is float for cell in cells)
                column = replace(column, holds_int_objects=are_integers)

        # Great integers, such as ids, would be rounded, so they get codes.
        if numbers is None or (are_integers and (np.abs(numbers) >= EXACT_INTEGERS).any()):
            return Column._with_levels(name, array, library)
        if library.has_nulls and is_null(numbers).any():
            column = replace(column, holds_nulls=True)
        return column, numbers

    @staticmethod
    def _with_levels(name: Hashable, array: Any, library: Library) -> tuple["Column", Any]:
        """Give codes to the distinct values, in the order in which they first appear."""
        codes: dict[Any, int] = {}
        try:
            encoded = np.array([codes.setdefault(_key(cell), len(codes)) for cell in library.values(array)])
        except (TypeError, ValueError):
            raise TypeError(f"Column {name!r} holds lists or arrays. Give each value a column of its own.") from None
        _, first_rows = np.unique(encoded, return_index=True)
        levels = library.take(array, first_rows)
        return Column(name, library, library.dtype(array), levels, codes), encoded.astype(float)

    @functools.cached_property
    def kind(self) -> Kind:
        """What the values are, whichever library holds them. A categorical column has the kind of its categories."""
        if self.levels is not None:
            return kind_of(self.known_values)
        if self.holds_int_objects:
            return "integer"
        return _KIND_OF_NUMPY_KIND.get(self.dtype.kind, "float")

    @functools.cached_property
    def known_values(self) -> list[Any]:
        """The distinct values of a column of text, categories or dates, less any missing one. Numbers list none."""
        if self.levels is None:
            return []
        return [value for value in self.library.values(self.levels) if value is not None]

    @property
    def has_missing(self) -> bool:
        """Whether a column of text, categories or dates has a missing value."""
        return None in self.codes

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether a cast to a NumPy dtype is all that decodes it."""
        is_numpy = isinstance(self.dtype, np.dtype) and self.dtype.kind != "O"
        return is_numpy and self.levels is None and not (self.holds_nulls or self.large_integers)

    def encode(self, value: Any) -> tuple["Column", float]:
        """This column, widened if it cannot hold the value, and the value's encoding."""
        cell = plain(value)
        if self.levels is not None:
            if cell in self.codes:
                return self, self.codes[cell]
            column, (code,) = self._encode_levels([value])
            return column, code

        if cell is None:
            return self._encode_missing(value)
        if not isinstance(cell, _NUMBER_TYPES):
            raise TypeError(f"Column {self.name!r} holds numbers, but this row has {cell!r}. Give a number, or NaN.")
        number = float(cell)
        if self.dtype.kind in "iub" and not _fits_integer_dtype(cell, self.dtype):
            return self._widened(cell).encode(cell)
        if abs(number) >= EXACT_INTEGERS and self.kind == "integer" and math.isfinite(number):
            return self._encode_large_integer(cell)
        return self, number

    def _widened(self, cell: Any) -> "Column":
        """A column of integers or booleans that holds this number too: as floats, unless they would round it."""
        if not isinstance(cell, int) or abs(cell) < EXACT_INTEGERS:
            return replace(self, dtype=np.dtype(float))
        if not _fits_integer_dtype(cell, np.dtype(np.int64)):
            raise ValueError(f"Column {self.name!r} cannot hold {cell}. Give the background a type that can.")
        return replace(self, dtype=self.library.int64_like(self.dtype))

    def _encode_missing(self, value: Any) -> tuple["Column", float]:
        is_nan = isinstance(value, float | np.floating) and self.dtype.kind == "f"
        if self.library.has_nulls and not is_nan:
            return self if self.holds_nulls else replace(self, holds_nulls=True), NULL
        if self.dtype.kind in "iub" and isinstance(self.dtype, np.dtype):  # only pandas' own dtypes hold a gap
            return replace(self, dtype=np.dtype(float)), np.nan
        return self, np.nan

    def _encode_large_integer(self, cell: Any) -> tuple["Column", float]:
        """It is encoded as the nearest float that stands for no other integer."""
        if not isinstance(cell, Integral | Decimal):
            check_not_rounded(cell, self.name)
        number = float(cell)
        while self.large_integers.get(number, cell) != cell:
            number = math.nextafter(number, math.copysign(math.inf, number))
        return replace(self, large_integers={**self.large_integers, number: int(cell)}), number

    def _encode_levels(self, values: Sequence[Any]) -> tuple["Column", list[int]]:
        """Values that are new become further levels."""
        keys = []
        new: dict[Any, Any] = {}
        for value in values:
            cell = plain(value)
            if cell is not None and _key(cell) not in self.codes and self.known_values:
                value = cell = conformed(cell, self.kind, self.known_values[0], self.name)
            keys.append(_key(cell))
            if keys[-1] not in self.codes:
                new[keys[-1]] = value
        column = self._with_more_levels(new) if new else self
        return column, [column.codes[key] for key in keys]

    def _with_more_levels(self, new: Mapping[Any, Any]) -> "Column":
        """`new` has each value by its key in `codes`."""
        cannot_hold = f"Column {self.name!r} has a type that cannot hold {list(new.values())[:5]}."
        remedy = "Give values of that type, or widen it in the background."
        try:
            levels = self.library.extended(self.levels, list(new.values()))
        except Exception as error:  # each library has errors of its own
            raise TypeError(f"{cannot_hold} {remedy}") from error
        added = self.library.values(self.library.take(levels, np.arange(len(self.codes), len(levels))))
        if self.library.has_nulls and list(map(_key, added)) != list(new):  # their casts may round
            raise TypeError(f"{cannot_hold} {remedy}")
        codes = {**self.codes, **{key: code for code, key in enumerate(new, len(self.codes))}}
        return Column(self.name, self.library, self.library.dtype(levels), levels, codes)

    def encode_array(self, array: Any, library: Library) -> tuple["Column", Any]:
        """As `encode`, for a whole array of any library."""
        other, numbers = Column.of(self.name, array, library)
        if other.levels is None and self.levels is None:
            return self._encode_numbers(numbers, library)
        values = library.values(array)
        if self.levels is not None:
            column, codes = self._encode_levels(values)
            return column, np.array(codes, float)
        column = self
        for index, value in enumerate(values):
            column, numbers[index] = column.encode(value)
        return column, numbers

    def _encode_numbers(self, numbers: Any, library: Library) -> tuple["Column", Any]:
        """A column that holds the extremes, a fraction and a missing value holds all the rest."""
        present = numbers[~np.isnan(numbers)]
        hardest = present[present != present.round()][:1].tolist()
        if len(present):
            hardest += [present.min(), present.max()]
        column = self
        for number in hardest:
            column, _ = column.encode(number)

        nulls = np.isnan(numbers) if library.nan_is_missing else is_null(numbers)
        for value, cells in ((None, nulls), (np.nan, np.isnan(numbers) & ~nulls)):
            if cells.any():
                column, numbers[cells] = column.encode(value)
        return column, numbers

    def decode(self, numbers: Any) -> Any:
        """From a float64 array of encodings to an array of this column's own dtype, which its library takes."""
        if self.levels is not None:
            return self.library.take(self.levels, numbers.astype(np.intp))
        if self.large_integers:
            return self._decode_large_integers(numbers)
        if self.is_plain:
            return numbers.astype(self.dtype)
        return self._decode_numbers(numbers)

    def _decode_numbers(self, numbers: Any) -> Any:
        if self.holds_int_objects:
            integers = np.nan_to_num(numbers).astype(np.int64)
            return np.where(numbers % 1 == 0, integers, numbers.astype(object))
        return self.library.from_numbers(numbers, self.dtype)

    def _decode_large_integers(self, numbers: Any) -> Any:
        """The other numbers are decoded as ever, and the large ones are then taken from behind them."""
        stand_ins = np.array(sorted(self.large_integers))
        is_large = np.isin(numbers, stand_ins)
        small = self._decode_numbers(np.where(is_large, 0, numbers))
        both = self.library.extended(small, [self.large_integers[number] for number in stand_ins])
        indices = np.where(is_large, len(numbers) + stand_ins.searchsorted(numbers), np.arange(len(numbers)))
        return self.library.take(both, indices)

    def value(self, number: float) -> Any:
        """From one encoding to its value, which encodes as that again."""
        if self.levels is not None:
            return plain(self.levels[int(number)])
        if math.isnan(number):
            return None if is_null(np.array(number)) else number
        if self.dtype.kind == "b":
            return bool(number)
        if self.dtype.kind in "iu" or number in self.large_integers:
            return self.large_integers.get(number, int(number))
        return float(number)

    def show(self, number: float) -> Cell:
        """From one encoding to its value, as JSON can hold it."""
        cell = plain(self.value(number))
        return cell if isinstance(cell, float | int | None) else str(cell)


def _key(cell: Any) -> Any:
    """A plain value as a key. Python takes the two hours that share a clock time in autumn as equal, but not in UTC."""
    if type(cell) is datetime.datetime and cell.tzinfo is not None:
        return cell.astimezone(datetime.UTC)
    return cell


def _is_number_or_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, Real) and not isinstance(cell, bool))


def _fits_integer_dtype(number: Any, dtype: Any) -> bool:
    """Whether a dtype of integers or booleans holds this number."""
    if dtype.kind == "b":
        return number in (0, 1)
    limits = np.iinfo(dtype if isinstance(dtype, np.dtype) else dtype.numpy_dtype)
    return bool(limits.min <= number <= limits.max and number % 1 == 0)
