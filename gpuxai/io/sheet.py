"""A file's columns before their types are known, and what a background knows of those types."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

# The words that pandas reads as missing, so that a file gives the rows that a model was trained on.
MISSING_WORDS = frozenset(
    ["", "NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "NULL", "null", "None", "NaN", "nan", "-NaN", "-nan"]
) | {"1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}


@dataclass(frozen=True)
class ColumnType:
    """What is known of a column, from the background or the model.

    Attributes:
        kind: "boolean", "integer", "float", "text", "date", "time", "duration" or "other".
        known_values: its categories, if it has any.
        has_missing: it is known to have missing values.
        magnitudes: the least and greatest absolute value of its numbers, other than 0.
    """

    kind: str
    known_values: Collection[Any] = ()
    has_missing: bool = False
    magnitudes: tuple[float, float] | None = None


@dataclass(frozen=True)
class Sheet:
    """The cells of a file, by column.

    Attributes:
        file: the file's name, quoted for messages.
        lines: the line on which each row starts.
        faults: why a column cannot be read, by its `folded` name. That matters only if the column is required.
    """

    file: str
    delimiter: str
    lines: list[int]
    columns: dict[Any, list[Any]]
    faults: Mapping[str, str]

    def renamed(self, known: Iterable[Any]) -> Self:
        """With each column that has one of these names, but for its spelling, under that very name."""
        names = {written: name for name, written in match_names(known, self.columns).items()}
        return replace(self, columns={names.get(name, name): cells for name, cells in self.columns.items()})

    def require(self, names: Collection[Any]) -> None:
        for name in map(folded, names):
            if name in self.faults:
                raise ValueError(self.faults[name])
        missing = [name for name in names if name not in self.columns]
        if missing:
            raise ValueError(f"{self.file} lacks the columns {missing[:5]}. It has {list(self.columns)[:30]}.")

    def error(self, name: Any, cell: Any, problem: str) -> ValueError:
        """An error that says where a cell first stands in its column, followed by the problem and its remedy."""
        line = self.lines[self.columns[name].index(cell)]
        return ValueError(f"Line {line} of {self.file} has {str(cell)[:60]!r} in column {name!r}, {problem}")


def normalised(text: str) -> str:
    """Without the differences that cannot be seen: spaces around it, kinds of space, and how accents are stored."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def folded(name: Any) -> str:
    """A name without its case and spacing."""
    return normalised(str(name)).casefold()


def match_names(known: Iterable[Any], written: Iterable[Any]) -> dict[Any, Any]:
    """How a file writes each known name that it has: exactly so, or else in another case or spacing."""
    known = list(known)
    by_text = {str(name): name for name in written}
    matches = {name: by_text.pop(str(name)) for name in known if str(name) in by_text}
    by_key = {folded(text): name for text, name in by_text.items()}
    for name in known:
        key = folded(name)
        if name not in matches and key in by_key:
            matches[name] = by_key.pop(key)
    return matches
