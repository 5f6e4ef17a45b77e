"""The ways to say which outputs are explained."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


class Column(int):
    """A target that is a column of the scores for certain, even if a classifier has that number as a label."""


class AllColumns:
    """The target that is every column of the scores."""


@dataclass(frozen=True)
class Label:
    """A target that is a dataset's own label for an input."""

    value: Any
    classes: tuple[str, ...] | None = None  # the dataset's name for each label, if `value` is an index in them


# None is the predicted class.
Target = int | str | Sequence[int | str] | Tensor | AllColumns | Label | None


def column_of_number(number: Any, labels: Sequence[Any] | None) -> Any:
    """The one rule for a target that is a number: it is a classifier's label if it has that one, and else an index.

    A number that could be both, for two different classes, is refused.
    """
    if labels is None or isinstance(number, Column) or number not in labels:
        return number
    column = labels.index(number)
    if column != number and number in range(len(labels)):
        raise ValueError(
            f"Target {number} could be the class of that label, or the one at that index, whose label is "
            f"{labels[int(number)]}. Give it by name, as text: '{labels[column]}', or its entry in any class_names."
        )
    return column


def numbers_unlike_indices(labels: Sequence[Any] | None) -> tuple[float, ...] | None:
    """A classifier's labels, if `column_of_number` needs them."""
    if labels is None or not all(isinstance(label, int | float) for label in labels):
        return None
    return None if list(labels) == list(range(len(labels))) else tuple(labels)


def plain_target(target: Any) -> Any:
    """A target with Python's own numbers and lists in place of a tensor's or an array's."""
    if isinstance(target, list | tuple):
        return [plain_target(entry) for entry in target]
    return target.tolist() if hasattr(target, "tolist") else target


def listed(target: Any) -> Sequence[Any]:
    """One target or several, as several."""
    target = plain_target(target)
    if isinstance(target, Sequence) and not isinstance(target, str):
        return target
    return [target]
