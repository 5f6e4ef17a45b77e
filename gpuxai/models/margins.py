"""A boosted ensemble's margins: the sum of its trees, before any sigmoid, softmax or exponential."""

from collections.abc import Callable
from typing import Any


def margin_function(estimator: Any) -> Callable[[Any], Any] | None:
    """The function from a batch of rows to its margins, or None for any other model."""
    return None
