"""From the targets that a user names to columns of the model's scores."""

import difflib
import operator
from collections.abc import Sequence
from typing import Any

from gpuxai.core.targets import AllColumns, Label, Target, column_of_number, listed, numbers_unlike_indices
from gpuxai.engine.labels import column_of_class

_MOST_SUGGESTIONS = 5


def column_names(class_names: Sequence[str] | None, n_columns: int, unnamed: str) -> Sequence[str]:
    """A name for each column of the scores. Without class names, they are `unnamed` and a number."""
    if class_names is None:
        return ["output"] if n_columns == 1 else [f"{unnamed} {index}" for index in range(n_columns)]
    if len(class_names) != n_columns:
        raise ValueError(f"There are {len(class_names)} class_names for {n_columns} outputs. Give one name for each.")
    return class_names


def resolve_targets(target: Target, predicted: int, names: Sequence[str], labels: list[Any] | None) -> tuple[int, ...]:
    """The columns to explain.

    Args:
        predicted: the column of the model's class for the whole input.
        labels: a classifier's own label for each column, if it has them.
    """
    if target is None:
        return (predicted,)
    if isinstance(target, AllColumns):
        return tuple(range(len(names)))
    if isinstance(target, Label):
        return (_column_of_label(target, names, labels),)
    wanted = listed(target)
    if not wanted:
        raise ValueError("target is empty. Name at least one class, or pass None for the predicted one.")
    return tuple(_column(entry, names, labels) for entry in wanted)


def _column(target: Any, names: Sequence[str], labels: list[Any] | None) -> int:
    if isinstance(target, str):
        return _column_named(target, names)
    column = column_of_number(target, labels)
    if isinstance(column, bool) or not hasattr(column, "__index__"):
        raise TypeError(f"A target must be a class index or name, not {target!r}.")
    if not 0 <= column < len(names):
        hint = " For a binary classifier, give the explainer both class_names." if len(names) == 1 else ""
        raise ValueError(f"Target {target} is out of range: the model has {len(names)} outputs, numbered from 0.{hint}")
    return int(operator.index(column))


def _column_of_label(label: Label, names: Sequence[str], labels: list[Any] | None) -> int:
    (value,) = listed(label.value)
    if label.classes is not None and value in range(len(label.classes)):
        return column_of_class(int(value), label.classes, names)
    if labels is not None and value in labels:  # it is a label for certain, and no index
        return labels.index(value)
    if numbers_unlike_indices(labels) is not None and not isinstance(value, str):
        raise ValueError(f"The label {value!r} is not one of the model's classes, {list(names)[:20]}.")
    if isinstance(value, float) and value.is_integer():  # as a binary classifier's loss takes its labels
        value = int(value)
    return _column(value, names, None)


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
