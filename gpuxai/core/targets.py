"""The ways to say which outputs are explained."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


class Column(int):
    """A target that is a column of the scores for certain, even if a classifier has that number as a label."""


class AllColumns:
    """The target that is every column of the scores."""


# None is the predicted class.
Target = int | str | Sequence[int | str] | Tensor | AllColumns | None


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
