"""From a batch in the model's own kind of table to the numbers that its trees compare."""

from collections.abc import Callable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from gpuxai.core.trees import Floats, Indices
from gpuxai.io.arrays import is_sparse

# From a data frame and the index of a column of categories to the codes that the model gives its values.
Coder = Callable[["nw.DataFrame[Any]", int], Any]


def as_numbers(batch: Any, columns: Indices, *, coder: Coder | None = None, absent: float = 0) -> Floats:
    """Some columns of an array, a sparse matrix or a data frame, `[N, len(columns)]`, with NaN for missing values.

    Args:
        coder: for a model that has codes for categories. Any other reads their values as numbers.
        absent: what an entry means that a sparse matrix does not store.
    """
    if is_sparse(batch):
        stored = batch.tocsr()[:, columns].tocoo()
        numbers = np.full(stored.shape, absent, np.float64)
        numbers[stored.row, stored.col] = stored.data
        return numbers

    frame = nw.from_native(batch, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        return np.asarray(batch)[:, columns].astype(np.float64)
    numbers = np.empty((len(frame), len(columns)))
    for index, column in enumerate(columns.tolist()):
        series = frame[:, column]
        if coder is not None and holds_categories(series.dtype):
            numbers[:, index] = coder(frame, column)
        else:
            numbers[:, index] = series.cast(nw.Float64).to_numpy()
    return numbers


def holds_categories(dtype: Any) -> bool:
    return dtype in (nw.Categorical, nw.Enum)


def in_float32(numbers: Floats) -> Floats:
    """Rounded as by a library that compares in single precision."""
    return numbers.astype(np.float32).astype(np.float64)


def codes_in_bitset(words: Any) -> Indices:
    """The positions of the set bits in a sequence of 32-bit words."""
    return np.flatnonzero(np.unpackbits(np.array(words, "<u4").view(np.uint8), bitorder="little"))


def category_pairs(codes_by_node: dict[int, Any]) -> Indices:
    """`DecisionTree.categories`, from the codes that go left at each node."""
    pairs = [(node, code) for node, codes in codes_by_node.items() for code in codes]
    return np.array(pairs, np.intp).reshape(-1, 2)
