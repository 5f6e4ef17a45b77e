"""Drawing samples of masks. A mask's *size* is the number of features that it keeps, of D.

`draw` lowers the error of a sample in three ways:

* Masks come in complementary pairs (antithetic sampling).
* The sample is stratified by size: each size gets its due number of masks, and not a random one.
* No pair is drawn twice, so small strata are used up, and a budget of 2^D gives every mask.

Masks are drawn on the CPU from private generators, so one seed gives the same masks on every device.
"""

import functools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Indices = NDArray[np.intp]

LEAST_CHANCE = 1e-6  # a feature's chance of being kept, or of being hidden, is never taken to be less

_MOST_CACHED_ELEMENTS = 1 << 21  # masks times features; larger samples are drawn anew each time
_BLOCK_ELEMENTS = 1 << 21  # of random numbers at a time
_MOST_ATTEMPTS = 21  # at a small sample that determines every slope
_SPARE_MASKS = 8  # drawn beyond those wanted, since some may be repeats
_ENDLESS_BITS = 60  # a stratum of 2^60 pairs is never used up, so none need be counted further
LEAST_RATE = 1e-200  # a size whose weight underflows must still be reached when every mask is wanted
# `draw_independent` draws the rare side of a feature, kept or hidden, with at least this chance.
_RARE_CHANCE = 0.02
# With many features that floor is lowered, so that on average it changes no more than this many features of a mask.
_RARE_FEATURES_PER_MASK = 0.5


class MaskDistribution(Hashable, Protocol):
    """The weights of the least-squares problem that a method poses, where a mask's weight depends on its size alone."""

    @property
    def constrained(self) -> bool:
        """Whether the fit must pass through the outputs with all kept and with none kept."""

    def size_weights(self, n_features: int) -> Floats:
        """The total weight of all the masks of each size, `[D + 1]`. This defines the values."""

    def size_rates(self, n_features: int) -> Floats:
        """How often each size is drawn, up to a factor, `[D + 1]`. This affects only their error."""


@dataclass(frozen=True)
class Sample:
    """Masks in pairs, which are rows 2i and 2i + 1. The first pair is all kept, none kept."""

    masks: Tensor  # [M, D] bool
    weights: Tensor  # [M]; in expectation, those of each size sum to the distribution's weight for it
    unsampled: Tensor  # [M]: of all masks of this one's size, the share that was not drawn
    # [D + 1]: the masks of each size; or the chance of one, where the size is too rare to be sure of a draw. It is
    # empty if the masks were not drawn by size.
    size_counts: Floats
    complementary: bool = True  # the masks of each pair are each other's complements
    # [M], only from `draw_independent`: the seed of each mask's random feature values.
    keys: Tensor | None = None

    @property
    def complete(self) -> bool:
        """Whether every possible mask is here."""
        return self.keys is None and len(self.masks) == 1 << self.masks.shape[1]


def safe_budget(n_features: int) -> int:
    """The budget from which masks are taken to determine every slope, and each sample extends the smaller ones."""
    return 4 * n_features + 32


def draw(distribution: MaskDistribution, n_features: int, budget: int, seed: int, nested: bool = False) -> Sample:
    """Draw at most `budget` masks. Callers must not change the result, as small samples are cached and shared.

    Args:
        nested: make even a small sample the start of the larger ones, though it may then leave a slope undetermined.
    """
    n_pairs = min(budget, 1 << n_features) // 2 - 1  # beside the first
    if budget * n_features <= _MOST_CACHED_ELEMENTS:
        return _draw_cached(distribution, n_features, n_pairs, seed, nested)
    return _draw(distribution, n_features, n_pairs, seed, nested)


def _draw(distribution: MaskDistribution, n_features: int, n_pairs: int, seed: int, nested: bool) -> Sample:
    # A stratum holds the pairs of a mask of size k and its complement, of size D - k, for one k from 1 to D / 2.
    sizes = np.arange(1, n_features // 2 + 1)
    masks_per_pair = np.where(2 * sizes == n_features, 2, 1)  # those of size k; in the middle stratum, both
    capacity = np.array([n_masks_of_size(n_features, int(size)) for size in sizes], float) / masks_per_pair
    size_rates = distribution.size_rates(n_features)
    rates = (size_rates[sizes] + size_rates[n_features - sizes]) / size_rates.sum() / masks_per_pair
    rates = np.maximum(rates, LEAST_RATE)

    # A small sample may leave some slope undetermined, and is then drawn again. Under a very narrow kernel every
    # attempt may, and the regression then gives such slopes error bars as wide as the outputs' range.
    is_worth_checking = not nested and 2 * n_pairs + 2 < safe_budget(n_features)
    for attempt in range(_MOST_ATTEMPTS):
        phases = np.random.default_rng([seed, attempt, 0]).random(len(rates))
        strata, expected_counts = allocate(rates, capacity, n_pairs, phases)
        counts = np.bincount(strata, minlength=len(sizes))
        pairs = _fill_strata(n_features, strata, counts, seed, attempt)
        if not is_worth_checking or _has_full_rank(pairs[:, 0]):
            break

    # The masks of a size share its weight. A size that is too rare to be sure of a draw is divided by its chance of
    # one instead, which keeps the fit unbiased (Horvitz-Thompson weighting).
    n_sharing = np.where(expected_counts < 1, expected_counts, counts) * masks_per_pair
    size_weights = distribution.size_weights(n_features)
    pair_sizes = np.stack([sizes[strata], n_features - sizes[strata]], 1)  # [pairs, 2]
    pair_weights = size_weights[pair_sizes] / n_sharing[strata, None]
    end_weights = size_weights[[n_features, 0]]
    unsampled = 1 - counts / capacity
    size_counts = np.ones(n_features + 1)
    size_counts[sizes] = size_counts[n_features - sizes] = n_sharing
    return Sample(
        masks=torch.from_numpy(pairs.reshape(-1, n_features)),
        weights=torch.from_numpy(np.concatenate([end_weights, pair_weights.ravel()])),
        unsampled=torch.from_numpy(np.concatenate([[0.0], unsampled[strata]]).repeat(2)),
        size_counts=size_counts,
    )


_draw_cached = functools.lru_cache(maxsize=64)(_draw)


def n_masks_of_size(n_features: int, size: int) -> int:
    """D choose k, or 2^60 if that is less. For k up to D / 2 it is at least 2^k, so no greater k need be tried."""
    return min(math.comb(n_features, min(size, n_features - size, _ENDLESS_BITS)), 1 << _ENDLESS_BITS)


def allocate(rates: Floats, capacity: Floats, n_draws: int, phases: Floats) -> tuple[Indices, Floats]:
    """The stratum of each of `n_draws` draws, and each stratum's expected count, by systematic sampling.

    Each stratum is a clock that ticks at its own rate, from a phase between 0 and 1, until it is used up. Draws
    are taken in the order of the ticks. So any prefix is itself a balanced sample, and a larger one only adds to it.
    """
    if n_draws == 0:
        return np.empty(0, np.intp), capacity

    def ticks_until(time: float) -> Indices:
        ticks: Indices = np.minimum(np.ceil(time * rates - phases), capacity).astype(np.intp)
        return ticks

    horizon = float(n_draws)
    while ticks_until(horizon).sum() < n_draws:
        horizon *= 2
    counts = ticks_until(horizon)

    strata = np.repeat(np.arange(len(rates)), counts)  # of every tick before the horizon
    first_ticks = np.cumsum(counts) - counts
    tick_numbers = np.arange(len(strata)) - first_ticks[strata]  # from 0 in each stratum
    times = (tick_numbers + phases[strata]) / rates[strata]
    earliest = np.argsort(times, kind="stable")[:n_draws]
    if n_draws == capacity.sum():
        return strata[earliest], capacity
    return strata[earliest], times[earliest[-1]] * rates


def _fill_strata(n_features: int, strata: Indices, counts: Indices, seed: int, attempt: int) -> Bools:
    """The first pair, and then a random pair from each of `strata`: `[1 + pairs, 2, D]`."""
    pairs = np.empty((1 + len(strata), 2, n_features), bool)
    pairs[0, 0] = True
    rows_by_stratum = np.split(1 + np.argsort(strata, kind="stable"), np.cumsum(counts))
    for stratum in np.flatnonzero(counts).tolist():
        size = stratum + 1
        rng = np.random.default_rng([seed, attempt, size])  # its own, so that other strata's counts do not affect it
        masks = distinct_masks(pairs[:0, 0], size, int(counts[stratum]), rng, are_pairs=True)
        pairs[rows_by_stratum[stratum], 0] = masks
    np.logical_not(pairs[:, 0], out=pairs[:, 1])
    return pairs


def distinct_masks(taken: Bools, size: int, count: int, rng: np.random.Generator, are_pairs: bool = False) -> Bools:
    """From a stream of random masks of one size, the first `count` that repeat no other and none `taken`, `[count, D]`.

    With `are_pairs`, each stands for its complement too.
    """
    n_taken, n_features = taken.shape
    unshuffled = np.broadcast_to(np.arange(n_features) < size, (count + _SPARE_MASKS, n_features))
    masks = taken
    while len(masks) < n_taken + count:
        new_masks = rng.permuted(unshuffled, axis=1)
        # A mask and its complement may have the same size. The pair then goes by the one that hides feature 0.
        if are_pairs and 2 * size == n_features:
            new_masks = new_masks ^ new_masks[:, :1]
        masks = _without_repeats(np.concatenate([masks, new_masks]))
    return masks[n_taken : n_taken + count]


def _without_repeats(masks: Bools) -> Bools:
    """The first occurrence of each row, in order. Each is packed into one string of bytes, to be compared whole."""
    packed = np.ascontiguousarray(np.packbits(masks, axis=1))
    strings = packed.view(f"V{packed.shape[1]}").ravel()
    _, first_occurrences = np.unique(strings, return_index=True)
    return masks[np.sort(first_occurrences)]


def _has_full_rank(masks: Bools) -> bool:
    """Whether these masks `[M, D]` and their complements determine all D slopes."""
    signs = torch.from_numpy(masks).double() * 2 - 1
    return bool(torch.linalg.matrix_rank(signs.T @ signs, hermitian=True) == masks.shape[1])


def draw_independent(keep_chances: Tensor, budget: int, seed: int) -> Sample:
    """Masks that keep each feature by its own chance, `[D]` float64. The first two are the ends, and have no weight."""
    n_features = len(keep_chances)
    n_masks = budget // 2 * 2
    # Importance sampling: a coin's rare side is drawn often enough to be measured, and weighted down to match.
    floor = min(_RARE_CHANCE, _RARE_FEATURES_PER_MASK / n_features)
    drawn_chances = keep_chances.clamp(floor, 1 - floor)
    true_chances = keep_chances.clamp(LEAST_CHANCE, 1 - LEAST_CHANCE)

    masks = torch.empty((n_masks, n_features), dtype=torch.bool)
    thresholds = drawn_chances.float().numpy()
    is_small = n_masks * n_features <= _MOST_CACHED_ELEMENTS
    blocks = _uniform_blocks_cached if is_small else _uniform_blocks
    for start, uniform in blocks(n_masks, n_features, seed):
        np.less(uniform, thresholds, out=masks[start : start + len(uniform)].numpy())
    masks[0] = True
    masks[1] = False

    rare = (drawn_chances != true_chances).nonzero()[:, 0]
    weight_if_kept = (true_chances / drawn_chances)[rare]
    weight_if_hidden = ((1 - true_chances) / (1 - drawn_chances))[rare]
    weights = torch.where(masks[:, rare], weight_if_kept, weight_if_hidden).prod(1)
    weights[:2] = 0
    keys = torch.from_numpy(np.random.default_rng([seed, 1]).integers(1, 1 << 62, n_masks))
    unsampled = torch.ones(n_masks, dtype=torch.float64)
    return Sample(masks, weights, unsampled, size_counts=np.empty(0), complementary=False, keys=keys)


def _uniform_blocks(n_masks: int, n_features: int, seed: int) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """Uniform numbers `[M, D]`, in blocks of rows, each with the index of its first row."""
    rng = np.random.default_rng([seed, 0])
    step = _BLOCK_ELEMENTS // n_features
    for start in range(0, n_masks, step):
        yield start, rng.random((min(step, n_masks - start), n_features), np.float32)


@functools.lru_cache(maxsize=4)
def _uniform_blocks_cached(n_masks: int, n_features: int, seed: int) -> list[tuple[int, NDArray[np.float32]]]:
    return list(_uniform_blocks(n_masks, n_features, seed))
