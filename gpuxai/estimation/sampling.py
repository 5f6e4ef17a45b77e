"""Drawing masks: in complementary pairs, stratified by size, without replacement.

Masks are drawn on the host from private generators, so one seed gives the same masks on every device.
"""

import functools
import itertools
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


class MaskDistribution(Hashable, Protocol):
    """The least-squares problem that a method poses. It is hashable, and weighs masks by size alone."""

    @property
    def constrained(self) -> bool:
        """Whether the fit must pass through the outputs with all kept and with none kept."""

    def mass(self, n_features: int) -> Floats:
        """The total weight of the masks of each size, `[D + 1]`."""

    def rate(self, n_features: int) -> Floats:
        """How often each size should be drawn, up to a factor, `[D + 1]`."""


@dataclass(frozen=True)
class Sample:
    """Masks in pairs: row `2i + 1` is the complement of row `2i`. The first pair is all kept, none kept."""

    masks: Tensor  # [M, D] bool
    weights: Tensor  # [M], summing to the distribution's whole mass in expectation
    unseen: Tensor  # [M / 2], the share of each pair's stratum that was not drawn
    keys: Tensor | None = None  # [M], to each mask's random values. Such masks are independent, not complements.

    @property
    def complete(self) -> bool:
        """Whether every possible mask is here."""
        return self.keys is None and len(self.masks) == 1 << self.masks.shape[1]


def safe_budget(n_features: int) -> int:
    """The budget from which masks determine every coefficient, and each sample extends the smaller ones."""
    return 4 * n_features + 32


@functools.lru_cache(maxsize=64)
def _draw_cached(distribution: MaskDistribution, n_features: int, n_pairs: int, seed: int) -> Sample:
    return _draw(distribution, n_features, n_pairs, seed)


def draw(distribution: MaskDistribution, n_features: int, budget: int, seed: int) -> Sample:
    """Draw at most `budget` masks. Callers must not change the result: small samples are shared."""
    n_pairs = min(budget, 1 << n_features) // 2 - 1
    small = budget * n_features <= 1 << 21
    return (_draw_cached if small else _draw)(distribution, n_features, n_pairs, seed)


def _draw(distribution: MaskDistribution, n_features: int, n_pairs: int, seed: int) -> Sample:
    # Stratum k holds the pairs of a mask of size k and its complement, for k <= D / 2.
    sizes = np.arange(1, n_features // 2 + 1)
    rows_per_size = np.where(2 * sizes == n_features, 2, 1)
    capacity = np.array([min(math.comb(n_features, min(int(k), 60)), 1 << 60) for k in sizes], float) / rows_per_size
    rate = distribution.rate(n_features)
    rate = np.maximum((rate[sizes] + rate[n_features - sizes]) / rate.sum() / rows_per_size, 1e-200)

    for attempt in itertools.count():
        strata, expected = _allocate(rate, capacity, n_pairs, np.random.default_rng([seed, attempt, 0]))
        counts = np.bincount(strata, minlength=len(sizes))
        masks = np.empty((n_pairs + 1, 2, n_features), bool)
        masks[0, 0] = True
        places = np.split(np.argsort(strata, kind="stable") + 1, np.cumsum(counts))
        for index in np.flatnonzero(counts):
            rng = np.random.default_rng([seed, attempt, sizes[index]])
            masks[places[index], 0] = _distinct(n_features, int(sizes[index]), int(counts[index]), rng)
        if 2 * n_pairs + 2 >= safe_budget(n_features) or _spans(masks[:, 0]) or attempt == 20:
            break
    np.logical_not(masks[:, 0], out=masks[:, 1])

    # A size too rare to be sure of a draw is weighted by its chance of one, which keeps the fit unbiased.
    drawn = (np.where(expected < 1, expected, counts) * rows_per_size)[strata]
    mass = distribution.mass(n_features)
    pair_weights = np.stack([mass[sizes[strata]], mass[n_features - sizes[strata]]], 1) / drawn[:, None]
    return Sample(
        masks=torch.from_numpy(masks.reshape(-1, n_features)),
        weights=torch.from_numpy(np.concatenate([mass[[-1, 0]], pair_weights.ravel()])),
        unseen=torch.from_numpy(np.concatenate([[0.0], (1 - counts / capacity)[strata]])),
    )


def draw_coins(chances: Tensor, budget: int, seed: int) -> Sample:
    """Masks that keep each feature by its own chance, `[D]` float64. The first two have no weight."""
    n_features, n_rows = len(chances), budget // 2 * 2
    small = n_rows * n_features <= 1 << 21
    # A rare side is drawn often enough to be measured, and weighted down to match.
    floor = min(0.02, 0.5 / n_features)
    drawn, chances = chances.clamp(floor, 1 - floor), chances.clamp(1e-6, 1 - 1e-6)
    rare = (drawn != chances).nonzero()[:, 0]
    masks = torch.empty((n_rows, n_features), dtype=torch.bool)
    limits = drawn.float().numpy()
    for start, uniform in (_uniform_cached if small else _uniform)(n_rows, n_features, seed):
        np.less(uniform, limits, out=masks[start : start + len(uniform)].numpy())
    masks[0], masks[1] = True, False
    odds = torch.where(masks[:, rare], (chances / drawn)[rare], ((1 - chances) / (1 - drawn))[rare])
    weights = odds.prod(1).index_fill_(0, torch.arange(2), 0)
    keys = torch.from_numpy(np.random.default_rng([seed, 1]).integers(1, 1 << 62, n_rows))
    return Sample(masks, weights, torch.ones(n_rows // 2, dtype=torch.float64), keys)


def _uniform(n_rows: int, n_features: int, seed: int) -> Iterator[tuple[int, NDArray[np.float32]]]:
    rng, step = np.random.default_rng([seed, 0]), (1 << 21) // n_features
    for start in range(0, n_rows, step):
        yield start, rng.random((min(step, n_rows - start), n_features), np.float32)


@functools.lru_cache(maxsize=4)
def _uniform_cached(n_rows: int, n_features: int, seed: int) -> list[tuple[int, NDArray[np.float32]]]:
    return list(_uniform(n_rows, n_features, seed))


def _allocate(
    rate: Floats, capacity: Floats, n_pairs: int, rng: np.random.Generator
) -> tuple[NDArray[np.intp], Floats]:
    """The stratum of each pair, and each stratum's expected count.

    Every stratum ticks at its own rate from a random phase until it is used up, and pairs are taken in the
    order of the ticks. So any prefix is itself a balanced sample.
    """
    if n_pairs == 0:
        return np.empty(0, np.intp), capacity
    phase = rng.random(len(rate))
    horizon = float(n_pairs)
    while (counts := np.minimum(np.ceil(horizon * rate - phase), capacity).astype(np.intp)).sum() < n_pairs:
        horizon *= 2
    strata = np.repeat(np.arange(len(rate)), counts)
    tick = np.arange(len(strata)) - (np.cumsum(counts) - counts)[strata]
    times = (tick + phase[strata]) / rate[strata]
    order = np.argsort(times, kind="stable")[:n_pairs]
    return strata[order], capacity if n_pairs == capacity.sum() else times[order[-1]] * rate


def _distinct(n_features: int, size: int, count: int, rng: np.random.Generator) -> Bools:
    """The first `count` distinct pairs in a stream of random masks of one size, `[count, D]`."""
    found = np.empty((0, n_features), bool)
    while len(found) < count:
        fresh = rng.permuted(np.broadcast_to(np.arange(n_features) < size, (count + 8, n_features)), axis=1)
        if 2 * size == n_features:  # here a mask and its complement have one size, and are one pair
            fresh = fresh ^ fresh[:, :1]
        found = np.concatenate([found, fresh])
        keys = np.ascontiguousarray(np.packbits(found, axis=1))
        found = found[np.sort(np.unique(keys.view(f"V{keys.shape[1]}").ravel(), return_index=True)[1])]
    return found[:count]


def _spans(masks: Bools) -> bool:
    signs = torch.from_numpy(masks).double() * 2 - 1
    return bool(torch.linalg.matrix_rank(signs.T @ signs, hermitian=True) == masks.shape[1])
