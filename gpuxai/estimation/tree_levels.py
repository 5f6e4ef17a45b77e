"""Trees laid out level by level, so that one array operation handles a level of them all.

Rows go 64 at a time, and a set of them is the bits of one integer. A node also stands for the branch that leads to it.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from gpuxai.core.trees import DecisionTree, Floats, Indices

RowSets = NDArray[np.uint64]  # bit i stands for row i

ROWS_PER_SET = 64
_SPLITS_PER_COMPARISON = 2048  # so that their numbers stay in the cache


class Levels:
    """The nodes of some trees, numbered breadth first. The roots come first, and a split's children are adjacent.

    Args:
        columns: the model's columns that rows will hold, in rising order.
        column_features: the feature of each of the model's columns.

    Attributes:
        levels: the nodes at each depth below the roots.
        features: those that the trees split on. `feature` indexes this.
        parent, value, cover: of each node. Only leaves have a value.
        left: each node's left child, or -1 at a leaf.
        feature: the one on which each node's parent splits.
        previous: the nearest branch above each one that tests the same feature, or else its root.
    """

    def __init__(self, trees: Sequence[DecisionTree], columns: Indices, column_features: Indices) -> None:
        sizes = [len(tree.left) for tree in trees]
        roots = np.cumsum([0, *sizes[:-1]])
        left = np.concatenate([tree.left for tree in trees])
        right = np.concatenate([tree.right for tree in trees])
        is_split = left >= 0
        children = np.stack([left, right], 1) + roots.repeat(sizes)[:, None]

        by_depth = [roots]
        while is_split[by_depth[-1]].any():
            by_depth.append(children[by_depth[-1][is_split[by_depth[-1]]]].ravel())
        nodes = np.concatenate(by_depth)  # each node's number before
        bounds = np.cumsum([len(level) for level in by_depth]).tolist()
        self.levels = [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
        self.n_roots = len(trees)

        splits = np.flatnonzero(is_split[nodes])
        old_splits = nodes[splits]
        self.left = np.full(len(nodes), -1)
        self.left[splits] = np.arange(self.n_roots, len(nodes), 2)
        self.parent = np.concatenate([np.arange(self.n_roots), splits.repeat(2)])
        self.value = np.concatenate([tree.value for tree in trees])[nodes].astype(np.float64)
        self.value[splits] = 0
        self.cover = np.concatenate([tree.cover for tree in trees])[nodes].astype(np.float64)

        split_columns = np.concatenate([tree.column for tree in trees])[old_splits]
        self.features, split_features = _renumbered(column_features[split_columns])
        self.feature = np.concatenate([np.zeros(self.n_roots, np.intp), split_features.repeat(2)])
        self.previous = np.concatenate([np.arange(self.n_roots), self._previous(splits, split_features).repeat(2)])

        self._column = columns.searchsorted(split_columns)
        self._threshold = np.concatenate([tree.threshold for tree in trees])[old_splits]
        self._missing_left = np.concatenate([tree.missing_left for tree in trees])[old_splits]
        split_of = np.full(len(left), -1)
        split_of[old_splits] = np.arange(len(splits))
        pairs = np.concatenate([tree.categories for tree in trees])
        category_splits = split_of[pairs[:, 0] + roots.repeat([len(tree.categories) for tree in trees])]
        self._category_split = category_splits[category_splits >= 0]  # pruning can leave a node that nothing reaches
        self._category_code = pairs[category_splits >= 0, 1]

    def _previous(self, splits: Indices, split_features: Indices) -> Indices:
        """For each split, climb to the nearest branch that tests its feature."""
        found = splits.copy()
        climbing = np.arange(len(splits))
        branches = splits
        while len(climbing):
            goes_on = np.flatnonzero((branches >= self.n_roots) & (self.feature[branches] != split_features))
            climbing = climbing[goes_on]
            split_features = split_features[goes_on]
            branches = self.parent[branches[goes_on]]
            found[climbing] = branches
        return found

    def passing(self, rows: Floats) -> RowSets:
        """For each branch, which of up to 64 rows pass its test, and every test of the same feature above it."""
        everyone = np.uint64((1 << len(rows)) - 1)
        goes_left = self._going_left(rows)
        passing = np.full(len(self.left), everyone)
        passing[self.n_roots :: 2] = goes_left
        passing[self.n_roots + 1 :: 2] = goes_left ^ everyone
        for level in self.levels:
            passing[level] &= passing[self.previous[level]]
        return passing

    def _going_left(self, rows: Floats) -> RowSets:
        """For each split, the rows that it sends left."""
        by_column = np.ascontiguousarray(rows.T)
        goes_left: RowSets = _as_sets(np.isnan(by_column))[self._column] * self._missing_left
        for part in slices(len(goes_left), _SPLITS_PER_COMPARISON):
            goes_left[part] |= _as_sets(by_column.take(self._column[part], 0) <= self._threshold[part, None])
        for part in slices(len(self._category_split), _SPLITS_PER_COMPARISON):
            splits = self._category_split[part]
            is_member = np.trunc(by_column[self._column[splits]]) == self._category_code[part, None]
            np.bitwise_or.at(goes_left, splits, _as_sets(is_member))
        return goes_left


def slices(length: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, length, size))


def bytes_of(sets: RowSets) -> NDArray[np.uint8]:
    """`[sets, 8]`, in which byte k holds the rows from 8k."""
    return sets.astype("<u8", copy=False).view(np.uint8).reshape(-1, 8)


def _as_sets(flags: NDArray[np.bool_]) -> RowSets:
    """A set from each row of `[sets, up to 64]`."""
    if flags.shape[1] == 1:
        return flags[:, 0].astype(np.uint64)
    padded = np.zeros((len(flags), ROWS_PER_SET), bool)
    padded[:, : flags.shape[1]] = flags
    return np.packbits(padded, bitorder="little").view("<u8").astype(np.uint64, copy=False)


def _renumbered(numbers: Indices) -> tuple[Indices, Indices]:
    """The distinct numbers, and each one's place among them. Unlike `np.unique`, it does not sort."""
    occurs = np.bincount(numbers) > 0
    return np.flatnonzero(occurs), (occurs.cumsum() - 1)[numbers]
