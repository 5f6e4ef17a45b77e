"""From the targets that a user names to columns of the model's scores."""

import difflib
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gpuxai.core.targets import AllColumns, Column, Target, listed

_MOST_SUGGESTIONS = 5


def column_names(class_names: Sequence[str] | None, n_columns: int, unnamed: str) -> Sequence[str]:
    """A name for each column of the scores. Without class names, they are `unnamed` and a number."""
    if class_names is None:
        return ["output"] if n_columns == 1 else [f"{unnamed} {index}" for index in range(n_columns)]
    if n_columns == 1 and len(class_names) == 2:  # the one column scores the positive class
        return class_names[1:]
    if len(class_names) != n_columns:
        raise ValueError(f"There are {len(class_names)} class_names for {n_columns} outputs. Give one name for each.")
    return class_names


def resolve_targets(target: Target, scores: Tensor, names: Sequence[str], labels: list[Any] | None) -> tuple[int, ...]:
    """The columns to explain.

    Args:
        scores: `[C]`, of the whole input.
        labels: a classifier's own label for each column, if it has them.
    """
    if target is None:
        return (int(scores.argmax()),)
    if isinstance(target, AllColumns):
        return tuple(range(len(scores)))
    wanted = listed(target)
    if not wanted:
        raise ValueError("target is empty. Name at least one class, or pass None for the predicted one.")
    return tuple(_column(entry, names, labels or []) for entry in wanted)


def _column(target: Any, names: Sequence[str], labels: list[Any]) -> int:
    if isinstance(target, str):
        return _column_named(target, names)
    if isinstance(target, int | float) and not isinstance(target, Column) and target in labels:
        target = _column_labelled(target, names, labels)
    if isinstance(target, bool) or not hasattr(target, "__index__"):
        raise TypeError(f"A target must be a class index or name, not {target!r}.")
    if not 0 <= target < len(names):
        raise ValueError(f"Target {target} is out of range: the model has {len(names)} outputs, numbered from 0.")
    return operator.index(target)


def _column_labelled(label: float, names: Sequence[str], labels: list[Any]) -> int:
    """A classifier's labels may be numbers other than their indices, and then a target could mean either."""
    column = labels.index(label)
    if column != label and 0 <= label < len(labels):
        raise ValueError(
            f"Target {label} could be the class of that label, or the one at that index. Give it by name, "
            f"as one of {list(names)[:20]}."
        )
    return column


def _column_named(target: str, names: Sequence[str]) -> int:
    """Match a name exactly, or else one of its comma-separated synonyms in any case."""
    matches = [index for index, name in enumerate(names) if name == target]
    if not matches:
        matches = [index for index, name in enumerate(names) if target.strip().lower() in _synonyms(name)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        choices = "; ".join(f"{index} ({names[index]})" for index in matches)
        raise ValueError(f"Target {target!r} names several classes: {choices}. Give the index.")

    close = [name for name in names if target.lower() in name.lower()][:_MOST_SUGGESTIONS]
    close = close or difflib.get_close_matches(target, names)
    hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else "Give an index, or one of class_names."
    raise ValueError(f"No class is named {target!r}. {hint}")


def _synonyms(name: str) -> list[str]:
    """ImageNet's classes have names such as "tabby, tabby cat"."""
    return [part.strip() for part in [name.lower(), *name.lower().split(",")]]
