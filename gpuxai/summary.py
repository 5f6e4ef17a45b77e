"""The global view: what many explanations of one model have in common."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.checks import whole_number
from gpuxai.core.explanation import Z95, Cells, Explanation, Text, signed_row
from gpuxai.core.extras import import_extra
from gpuxai.core.targets import Column
from gpuxai.plots import text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from gpuxai.plots.summary import Dots, Heading

FigurePath = str | os.PathLike[str] | None

_MOST_LISTED = 30  # names in an error message


class Ranked(NamedTuple):
    """One row of `Summary.top`."""

    name: str
    importance: float
    stderr: float
    mean: float  # with its sign
    n_inputs: int  # those that have the feature


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Summary:
    """N explanations of F features. A word is one feature in any case or position, and counts where it occurs."""

    names: tuple[str, ...]
    importance: Tensor  # [F]: the mean absolute value
    stderr: Tensor  # [F]: of that mean, from the choice of inputs; NaN for a single input
    mean: Tensor  # [F]: with its sign
    counts: Tensor  # [F]: the inputs that have the feature
    target: str | None  # None where the explanations are of several classes
    units: str
    of_words: bool  # the inputs are texts
    # A sparse [N, F] matrix, input by input, since a text has few of all the words.
    entries: Tensor  # [E, 2]: each value's input and feature
    values: Tensor  # [E]
    cells: tuple[tuple[Any, ...], ...] | None  # the rows of a table

    def __len__(self) -> int:
        return int(self.entries[-1, 0]) + 1

    def top(self, k: int = 10, least: int | None = None) -> list[Ranked]:
        """The `k` most important features among those in at least `least` inputs.

        One text is little evidence, so by default a word must be in one text in a hundred, and in two if `k` words are.
        """
        k = whole_number("k", k, 0)
        if least is None:
            least = max(2, len(self) // 100)
            if (self.counts >= least).sum() < min(k, len(self.names)):
                least = 1
        order = self.importance.argsort(descending=True, stable=True)
        is_common = self.counts[order] >= whole_number("least", least, 1)
        chosen = order[is_common][:k]
        names = [self.names[feature] for feature in chosen.tolist()]
        numbers = [field[chosen].tolist() for field in (self.importance, self.stderr, self.mean, self.counts)]
        return [Ranked(*row) for row in zip(names, *numbers, strict=True)]

    def column(self, name: str) -> tuple[Tensor, list[Any] | None]:
        """One feature's values, each for the one target, and in a table the cells that they belong to."""
        if name not in self.names:
            raise ValueError(f"No feature is named {name!r}. Choose from {list(self.names[:_MOST_LISTED])}.")
        if self.target is None:
            raise ValueError("The explanations are of several classes, so their signs differ. Explain with targets=.")
        feature = self.names.index(name)
        values = self.values[self.entries[:, 1] == feature]
        if self.cells is None:
            return values, None
        return values, [row[feature] for row in self.cells]

    def pick(self, k: int = 5, n_features: int = 10) -> list[int]:
        """The indices of `k` explanations whose `n_features` greatest features best cover the model (SP-LIME).

        In a table, what is covered is a feature with the sign of its value, since every row has every column.
        """
        n_features = whole_number("n_features", n_features, 1)
        sizes = self.entries[:, 0].bincount().tolist()
        weights = []
        for features, values in zip(self.entries[:, 1].split(sizes), self.values.split(sizes), strict=True):
            best = values.abs().argsort(descending=True, stable=True)[:n_features]
            pairs = zip(features[best].tolist(), values[best].tolist(), strict=True)
            weights.append({(feature, self.of_words or value > 0): value for feature, value in pairs})
        return submodular_pick(weights, k)

    def plot(self, k: int = 15, *, path: FigurePath = None) -> "Figure":
        """Bars of the `k` most important features, with 95% intervals."""
        from gpuxai.plots.figure import check_bar_count
        from gpuxai.plots.summary import bars

        top = self.top(check_bar_count(k))
        text_counts = signed_means = None
        if self.of_words:
            text_counts = [ranked.n_inputs for ranked in top]
            if self.target is not None:
                signed_means = [ranked.mean for ranked in top]
        return bars(
            self._heading(),
            [ranked.name for ranked in top],
            [ranked.importance for ranked in top],
            [ranked.stderr for ranked in top],
            path,
            text_counts=text_counts,
            signed_means=signed_means,
        )

    def beeswarm(self, k: int = 12, *, path: FigurePath = None) -> "Figure":
        """A dot for each input and feature, placed by its value and coloured by the cell."""
        from gpuxai.plots.figure import check_bar_count
        from gpuxai.plots.summary import beeswarm

        features = [self._dots(ranked.name) for ranked in self.top(check_bar_count(k))]
        value_range = float(self.values.max() - self.values.min())
        return beeswarm(self._heading(), features, value_range, path)

    def dependence(self, name: str, *, colour: str | None = None, path: FigurePath = None) -> "Figure":
        """A column's values against its cells, coloured by the cells of another."""
        from gpuxai.plots.summary import dependence

        feature = self._dots(name)
        coloured_by = None if colour is None else self._dots(colour)
        return dependence(self._heading(), feature, coloured_by, path)

    def _heading(self) -> "Heading":
        from gpuxai.plots.summary import Heading

        return Heading(self.target, len(self), self.units)

    def _dots(self, name: str) -> "Dots":
        from gpuxai.plots.summary import Dots

        values, cells = self.column(name)
        return Dots(name, values.numpy(), cells)

    def to_frame(self) -> Any:
        """A pandas DataFrame of all features, the most important first."""
        rows = self.top(len(self.names), least=1)
        return import_extra("pandas").DataFrame(rows, columns=Ranked._fields).set_index("name")

    def __repr__(self) -> str:
        rows = [(ranked.name, ranked.importance, Z95 * ranked.stderr) for ranked in self.top()]
        subject = "each one's own class" if self.target is None else text.class_name(self.target)
        if subject != self.units:
            subject = f"{self.units} of {subject}"
        return f"Summary of {len(self):,} explanations: mean absolute effect on {subject}\n{text.ranking(rows)}"


def summarise(
    explanations: Iterable[Explanation] | Mapping[str, Explanation], target: int | str | None = None
) -> Summary:
    """Gather the explanations of rows, texts or games, such as those of `explain_many` or of a run.

    Args:
        target: by default each explanation's first. Where those are both of two classes, the second class.
    """
    if isinstance(explanations, Explanation):
        raise TypeError("summarise takes many explanations, such as those of explain_many. Use plot() for one.")
    if isinstance(explanations, Mapping):
        explanations = explanations.values()
    collector = _Collector(target)
    for explanation in explanations:
        collector.add(explanation)
    return collector.summary()


class _Collector:
    """Keeps only the values of each explanation, so that a whole run need not be in memory."""

    def __init__(self, target: int | str | None) -> None:
        self._target = target
        self._first: Explanation | None = None
        self._feature_indices: dict[str, int] = {}
        self._entries: list[Any] = []
        self._values: list[Any] = []
        self._cells: list[tuple[Any, ...]] = []
        self._summarised_classes: set[str] = set()
        self._first_targets: set[int] = set()

    def add(self, explanation: Explanation) -> None:
        if self._first is None:
            self._first = explanation
        _check_alike(explanation, self._first)
        class_name, values = _values_for(explanation, self._target)
        self._summarised_classes.add(class_name)
        self._first_targets.add(explanation.targets[0])

        names = explanation.feature_names
        if isinstance(explanation.input, Text):
            names = tuple(name.casefold() for name in names)
        indices = [self._feature_indices.setdefault(name, len(self._feature_indices)) for name in names]
        # A word that occurs several times gets the sum of its values.
        features, occurrences = np.unique(indices, return_inverse=True)
        self._values.append(np.bincount(occurrences, values.numpy()))
        input_index = len(self._entries)
        self._entries.append(np.stack([np.full_like(features, input_index), features], 1))
        if isinstance(explanation.input, Cells):
            self._cells.append(explanation.input.values)

    def summary(self) -> Summary:
        first = self._first
        if first is None:
            raise ValueError("There are no explanations to summarise. An iterator can be read only once: keep a list.")
        entries = torch.from_numpy(np.concatenate(self._entries))
        values = torch.from_numpy(np.concatenate(self._values))

        target = None
        if self._target is None and self._first_targets == {0} and _is_mirrored(first):
            # All explain the first class, so there was no need to turn them to the second.
            target = first.target_names[0]
            values = -values
        elif len(self._summarised_classes) == 1:
            (target,) = self._summarised_classes

        features = entries[:, 1]
        counts = features.bincount()
        importance = features.bincount(values.abs()) / counts
        squared_deviations = features.bincount((values.abs() - importance[features]).square())
        return Summary(
            names=tuple(self._feature_indices),
            importance=importance,
            stderr=(squared_deviations / (counts * (counts - 1))).sqrt(),
            mean=features.bincount(values) / counts,
            counts=counts,
            target=target,
            units=text.value_units(first),
            of_words=isinstance(first.input, Text),
            entries=entries,
            values=values,
            cells=tuple(self._cells) or None,
        )


def _check_alike(explanation: Explanation, first: Explanation) -> None:
    if not isinstance(explanation, Explanation):
        kind = type(explanation).__name__
        raise TypeError(f"summarise takes explanations, not a {kind}. Give it those of explain_many.")
    if explanation.segments is not None:
        raise ValueError("The regions of two images have nothing in common to summarise. See a run's report instead.")
    same_kind = type(explanation.input) is type(first.input)
    same_features = isinstance(explanation.input, Text) or explanation.feature_names == first.feature_names
    same_units = (explanation.output, explanation.record.method) == (first.output, first.record.method)
    if not (same_kind and same_features and same_units):
        raise ValueError("The explanations differ in their features, method or units. Summarise those of one call.")


def _is_mirrored(explanation: Explanation) -> bool:
    """Whether negated values explain the other of two classes. A rule's gains in precision never do."""
    return bool(explanation.record.mirrored) and explanation.rule is None


def _values_for(explanation: Explanation, target: int | str | None) -> tuple[str, Tensor]:
    """The name of the class that is summarised, and the values for it."""
    if _is_mirrored(explanation):
        name, row, sign = signed_row(explanation, Column(1) if target is None else target)
        return name, sign * explanation.values[row].double()
    row = explanation.row(target)
    return explanation.target_names[row], explanation.values[row].double()


def submodular_pick(weights: Sequence[Mapping[Any, float]], k: int) -> list[int]:
    """Greedily choose the `k` explanations that cover the most importance, and return their indices.

    Each explanation is its features' weights. A feature's importance is the root of their total size.
    """
    uncovered: dict[Hashable, float] = {}  # each feature's total size, until an explanation with it is chosen
    for explanation in weights:
        for feature, weight in explanation.items():
            uncovered[feature] = uncovered.get(feature, 0) + abs(weight)
    covers = [[feature for feature, weight in explanation.items() if weight] for explanation in weights]

    def gain(index: int) -> float:
        return float(sum(uncovered[feature] ** 0.5 for feature in covers[index]))

    remaining = list(range(len(weights)))
    chosen = []
    for _ in range(min(whole_number("k", k, 1), len(weights))):
        best = max(remaining, key=gain)
        chosen.append(best)
        remaining.remove(best)
        uncovered |= dict.fromkeys(covers[best], 0)
    return chosen
