"""The exact Shapley values of a sum of trees, for N rows and D features."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuxai.core.trees import DecisionTree, Floats, Indices
from gpuxai.estimation.tree_levels import ROWS_PER_SET, Levels, RowSets, bytes_of, slices

# Trees are taken in blocks of about this many nodes, and fewer for more rows, which bounds the memory of a walk.
_NODES_PER_BLOCK = 1 << 16
_MOST_NODES_BY_ROWS = 1 << 17  # one tree may be larger than a block, and is then walked by fewer rows at a time
_LEAST_COVER = 1e-12  # as a share of its parent's, for a branch that no training row took

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little").astype(np.float64)  # [256, 8]


def blocks(trees: Sequence[DecisionTree], n_rows: int) -> Iterator[Sequence[DecisionTree]]:
    """The trees, as many at a time as suit this number of rows."""
    most_nodes = _NODES_PER_BLOCK / min(n_rows, ROWS_PER_SET)
    start = n_nodes = 0
    for index, tree in enumerate(trees):
        n_nodes += len(tree.left)
        if n_nodes >= most_nodes or index == len(trees) - 1:
            yield trees[start : index + 1]
            start, n_nodes = index + 1, 0


def interventional_values(trees: Levels, rows: Floats, background: Floats, weights: Floats) -> Floats:
    """`[N, len(trees.features)]`, where hidden features come from the background's rows, which have these weights.

    For one row and one background row, a leaf is reached if k features are kept, whose tests only the row passes, and
    h are hidden, whose tests only the background row passes. Each of the k gains B(k, h + 1) of the leaf's value, and
    each of the h loses B(k + 1, h) of it, where B is the beta function.
    """
    values = np.zeros((len(rows), len(trees.features)))
    rows_passing = [trees.passing(rows[part]) for part in slices(len(rows), ROWS_PER_SET)]
    rows_per_walk = max(1, _MOST_NODES_BY_ROWS // len(trees.left))
    for part in slices(len(background), ROWS_PER_SET):
        background_passing = trees.passing(background[part])
        for row_part, passing in zip(slices(len(rows), ROWS_PER_SET), rows_passing, strict=True):
            n_rows = len(values[row_part])
            for walking in slices(n_rows, rows_per_walk):
                visits = _walk_down(trees, np.arange(n_rows, dtype=np.uint64)[walking], passing, background_passing)
                values[row_part] += _credit(trees, n_rows, visits, weights[part])
    return values


class _Visits(NamedTuple):
    """The visits to one level. Each is a row at a node, with the background rows that have fared alike on the way."""

    node: Indices
    row: RowSets  # its number among the 64
    background: RowSets
    counts: Indices  # k and h so far, as one index into the tables of `_shares`
    source: Indices  # the visit to the parent, in the level above
    newly_kept: slice  # the visits whose last branch added its feature to the k
    newly_hidden: slice  # and to the h


def _walk_down(trees: Levels, rows: RowSets, rows_passing: RowSets, background_passing: RowSets) -> list[_Visits]:
    """Follow every branch that a mix of a row and a background row can take."""
    node = np.arange(trees.n_roots).repeat(len(rows))
    row = np.tile(rows, trees.n_roots)
    visits = [_Visits(node, row, background_passing[node], np.zeros_like(node), node, slice(0), slice(0))]
    for _ in trees.levels:
        above = visits[-1]
        left = trees.left[above.node]
        at_split = np.flatnonzero(left >= 0)
        source = np.concatenate([at_split, at_split])
        node = left[source]
        node[len(at_split) :] += 1
        row = above.row[source]
        background = above.background[source]

        # The branch can be taken if the row passes its feature's tests, or the background row does, or both.
        row_passes = _holds(rows_passing[node], row)
        passing = background & background_passing[node]
        failing = background ^ passing
        both = np.flatnonzero(row_passes & (passing != 0))
        kept = np.flatnonzero(row_passes & (failing != 0))
        hidden = np.flatnonzero(~row_passes & (passing != 0))

        # A feature counts once, at the first of its tests that is failed.
        is_new_kept = (failing[kept] & background_passing[trees.previous[node[kept]]]) != 0
        is_new_hidden = _holds(rows_passing[trees.previous[node[hidden]]], row[hidden])
        kept = np.concatenate([kept[~is_new_kept], kept[is_new_kept]])
        chosen = np.concatenate([both, kept, hidden[~is_new_hidden], hidden[is_new_hidden]])
        kept_stop = len(both) + len(kept)
        newly_kept = slice(kept_stop - np.count_nonzero(is_new_kept), kept_stop)
        newly_hidden = slice(len(chosen) - np.count_nonzero(is_new_hidden), len(chosen))

        background = passing[chosen]
        background[len(both) : kept_stop] = failing[kept]
        source = source[chosen]
        counts = above.counts[source]
        counts[newly_kept] += len(trees.levels) + 1
        counts[newly_hidden] += 1
        visits.append(_Visits(node[chosen], row[chosen], background, counts, source, newly_kept, newly_hidden))
    return visits


def _holds(sets: RowSets, row: RowSets | np.uint64) -> NDArray[np.bool_]:
    is_member: NDArray[np.bool_] = ((sets >> row) & np.uint64(1)).astype(bool)
    return is_member


def _credit(trees: Levels, n_rows: int, visits: list[_Visits], weights: Floats) -> Floats:
    """Sum the leaves' shares upwards, and credit each feature at the branch where it came to count."""
    gain_shares, loss_shares = _shares(len(trees.levels))
    # A set's weight is looked up eight rows at a time.
    weight_tables = [_BITS[:, : len(weights[part])] @ weights[part] for part in slices(len(weights), 8)]
    credit = np.zeros(n_rows * len(trees.features))

    source = np.empty(0, np.intp)
    gains = losses = np.empty(0)
    for level in reversed(visits[1:]):
        gains = np.bincount(source, gains, len(level.node)).astype(np.float64, copy=False)
        losses = np.bincount(source, losses, len(level.node)).astype(np.float64, copy=False)
        source = level.source

        at_leaf = np.flatnonzero(trees.left[level.node] < 0)
        members = bytes_of(level.background[at_leaf])
        weight = sum(table.take(members[:, index]) for index, table in enumerate(weight_tables))
        worth = weight * trees.value[level.node[at_leaf]]
        counts = level.counts[at_leaf]
        gains[at_leaf] = worth * gain_shares[counts]
        losses[at_leaf] = worth * loss_shares[counts]

        for counted, amounts in ((level.newly_kept, gains), (level.newly_hidden, losses)):
            places = level.row[counted].astype(np.intp) * len(trees.features) + trees.feature[level.node[counted]]
            np.add.at(credit, places, amounts[counted])
    return credit.reshape(n_rows, len(trees.features))


@functools.lru_cache(maxsize=32)
def _shares(depth: int) -> tuple[Floats, Floats]:
    """The share of a leaf's value for each of the k and each of the h features, at index `k * (depth + 1) + h`."""
    from scipy.special import beta  # on use, as the import is slow

    kept, hidden = np.indices((depth + 1, depth + 1)).reshape(2, -1)
    return beta(kept.clip(1), hidden + 1), -beta(kept + 1, hidden.clip(1))


def path_dependent_values(trees: Levels, rows: Floats) -> Floats:
    """`[N, len(trees.features)]`, where a hidden feature sends a row down both branches, as it did the training rows.

    Keep each feature with probability t. A leaf is then reached with a probability that has one factor for each
    feature on its path, `t * passes + (1 - t) * cover`. A Shapley value is the integral over t of the derivative by
    one feature's own t (Owen's formula), and Gauss-Legendre quadrature is exact for such a polynomial.
    """
    points, point_weights = np.polynomial.legendre.leggauss(min(len(trees.levels), len(trees.features)) // 2 + 1)
    t = (points[:, None] + 1) / 2

    # The share of the training rows that pass the tests of a branch's feature.
    cover = (trees.cover / trees.cover[trees.parent].clip(_LEAST_COVER)).clip(_LEAST_COVER)
    cover[: trees.n_roots] = 1
    for level in trees.levels:
        cover[level] *= cover[trees.previous[level]]
    if_hidden = (1 - t) * cover  # [points, nodes]

    values = np.zeros((len(rows), len(trees.features)))
    for part in slices(len(rows), ROWS_PER_SET):
        passing = trees.passing(rows[part])
        for row, row_values in enumerate(values[part]):
            passes = _holds(passing, np.uint64(row)).astype(np.float64)
            factors = t * passes + if_hidden
            slopes = (passes - cover) / factors
            # A branch's factor takes the place of that of the previous branch on its feature.
            below = _expected_below(trees, factors / factors.take(trees.previous, 1))
            credit = point_weights / 2 @ (below * (slopes - slopes.take(trees.previous, 1)))
            row_values += np.bincount(trees.feature, credit)[: len(trees.features)]
    return values


def _expected_below(trees: Levels, steps: Floats) -> Floats:
    """For each node, its leaves' values times their probabilities, `[points, nodes]`. It overwrites `steps`."""
    for level in trees.levels:
        steps[:, level] *= steps.take(trees.parent[level], 1)
    steps *= trees.value
    for level in reversed(trees.levels):
        steps[:, trees.parent[level][::2]] = steps[:, level][:, ::2] + steps[:, level][:, 1::2]
    return steps
