"""What a method may know of an input's features. It never sees the input itself, and all of this is on the CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

MAX_FEATURES = 10_000  # the least-squares fit takes memory in their square, and time in their cube
LEAST_MAP_BUDGET = 64  # with a feature map, any number of features can be explained from so many masks


class Geometry:
    """How the features lie to each other. This base class knows of no arrangement."""

    @property
    def grid(self) -> tuple[int, ...] | None:
        """The shape of the grid that the features form, in row-major order."""
        return None

    @property
    def neighbour_pairs(self) -> Tensor | None:
        """The pairs of features that lie side by side, `[E, 2]`."""
        return None

    @property
    def hierarchy(self) -> list[tuple[int, int]] | None:
        """The D - 1 merges that join all features into one, like with like. Merge i makes node D + i."""
        return None

    @property
    def segments(self) -> Tensor | None:
        """The feature of each pixel, `[H, W]`."""
        return None


def distinct_pairs(pairs: Tensor) -> Tensor:
    """Each pair of `[N, 2]` once, with the lower index first, and without those of a feature with itself."""
    ordered = pairs[pairs[:, 0] != pairs[:, 1]].sort(1).values
    if len(ordered) == 0:
        return ordered
    distinct: Tensor = ordered.unique(dim=0)
    return distinct


class Neighbourhood:
    """The inputs that LIME and anchors count as near this one. In this base class, a fair coin keeps each feature."""

    def coverage(self, kept: Sequence[int]) -> float:
        """The share of the neighbourhood that keeps all of these features."""
        return 0.5 ** len(kept)


class UniformSizes(Neighbourhood):
    """LIME's neighbourhood of a text: every number of hidden features is equally likely."""


@dataclass(frozen=True, kw_only=True)
class Bins(Neighbourhood):
    """LIME's neighbourhood of a row.

    Values are drawn anew for each mask: from the row's own bin if the feature is kept, and from the others if not.
    """

    keep_probabilities: Tensor  # [D] float64: how often the data falls in the row's bin
    n_all_features: int  # counting those that never vary, which have no place in a mask
    share_in_bins: Callable[[Sequence[int]], float]  # of the data, that which is in the row's bin in all these features

    def coverage(self, kept: Sequence[int]) -> float:
        return self.share_in_bins(kept)


@dataclass(frozen=True, eq=False)
class Backgrounds:
    """What stands in for hidden features. A mask's output is the weighted mean over `count` backgrounds."""

    count: int = 1
    weights: Tensor | None = None  # [count], summing to 1; None if they are equal
    # From the indices of K backgrounds to numbers that describe each, less their mean over all: [K, P] float64.
    # A sample of the backgrounds uses them as control variates.
    covariates: Callable[[Tensor], Tensor] | None = None
    contrasting: tuple[int, int] | None = None  # two that are unlike the first, on which to try a model

    @property
    def shares(self) -> Tensor:
        """Each background's share of the mean, `[count]`: its weight, or an equal share if none were given."""
        if self.weights is None:
            return torch.full((self.count,), 1 / self.count, dtype=torch.float64)
        return self.weights


class Differences(NamedTuple):
    """The few features in which each background differs from the input, as a sparse row does from another.

    A mask then has a place only for those of the background that it is run with: entry k is `by_background[j][k]`.
    """

    by_background: Sequence[Tensor]  # indices, below `n_features`
    n_features: int  # those in which any background differs


@dataclass(frozen=True, kw_only=True)
class Features:
    """The D features of one input that have a place in a mask."""

    count: int
    default_budget: int  # for a least-squares fit
    cheap: bool = False  # models of this kind of input, such as tables, are usually fast and often not PyTorch's
    geometry: Geometry = field(default_factory=Geometry)
    neighbourhood: Neighbourhood = field(default_factory=Neighbourhood)
    backgrounds: Backgrounds = field(default_factory=Backgrounds)
    differences: Differences | None = None  # only for a method that can explain each background apart
    # For a method that reads trees, `[C]`: the feature of each column of the model's batch.
    column_features: Tensor | None = None
    has_feature_map: bool = False  # the model has one that the method can learn from; only the probe can tell

    def is_enumerated_by(self, budget: int) -> bool:
        """Whether a budget covers every possible mask."""
        return budget >= 1 << self.count


def usual_budget(n_features: int, least: int = 512) -> int:
    """Twenty masks for each feature."""
    return max(least, 20 * n_features)


def map_budget(n_features: int) -> int:
    """With a feature map, so many masks give no more error than `usual_budget` does without one."""
    return 400 + 5 * n_features


def one_fit_budget(n_features: int) -> int:
    """Enough masks for a fit of its own, among many whose errors average out."""
    return 4 * n_features + 32


def least_budget(n_features: int) -> int:
    """A pair of masks for each slope, and the two ends."""
    return 2 * n_features + 2
