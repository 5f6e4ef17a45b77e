"""The ways to say which outputs are explained."""

from collections.abc import Sequence

from torch import Tensor


class Column(int):
    """A target that is a column of the scores for certain, even if a classifier has that number as a label."""


class AllColumns:
    """The target that is every column of the scores."""


# None is the predicted class.
Target = int | str | Sequence[int | str] | Tensor | AllColumns | None
