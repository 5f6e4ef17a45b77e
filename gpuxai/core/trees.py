"""A tree ensemble in one form for every library, and what a method that reads trees is told of the model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]


@dataclass(frozen=True, kw_only=True, eq=False)
class DecisionTree:
    """One tree, as arrays with an entry for each node. The root is node 0.

    A row goes left if its number is at most the threshold, is one of the node's categories, or is missing where
    `missing_left` is true.
    """

    left: Indices  # negative at a leaf
    right: Indices
    column: Indices
    threshold: Floats  # NaN at a split on categories
    missing_left: NDArray[np.bool_]
    value: Floats  # what a leaf adds to the output
    cover: Floats  # the weight of the training rows that reached the node
    categories: Indices = field(default_factory=lambda: np.empty((0, 2), np.intp))  # pairs of a node and a code


@dataclass(frozen=True, kw_only=True, eq=False)
class Ensemble:
    """A model with C outputs, each of which is a constant plus a sum of trees."""

    n_outputs: int
    trees: Callable[[int], Sequence[DecisionTree]]  # those of one output
    # From the model's batch and some of its columns to the numbers that the trees compare, with NaN for missing.
    numbers: Callable[[Any, Indices], Floats]
    # From the model's batch to its own outputs before any sigmoid, softmax or exponential. None if it has no such link.
    margins: Callable[[Any], Any] | None = None


class TreeRows(NamedTuple):
    """N rows, as the trees and as the model see them."""

    numbers: Floats  # [N, columns]: only the columns that were asked for
    margins: NDArray[np.floating[Any]]  # [N, C], in the model's own dtype. Without a link, these are its scores


@dataclass(frozen=True, kw_only=True, eq=False)
class TreeContext:
    """The model and an evaluator's games, which share one background, for a method that reads trees."""

    ensemble: Ensemble
    rows: Callable[[Indices], TreeRows]  # from the columns that are wanted to a row for each game
    background: Callable[[Indices], Iterator[TreeRows]]  # the same for the background, a batch at a time
    scores: Floats  # on each game's row, and then on the first background row
    score_units: str  # "probability" if the scores are known to be that, or else "raw"
    output: Any  # the explainer's `output` option
    predicted: Sequence[int]  # each game's predicted class
