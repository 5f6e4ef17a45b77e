"""The global view: what many explanations of one model have in common."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.checks import whole_number
from gpuxai.core.explanation import Z95, Cells, Explanation, Text
from gpuxai.core.extras import import_extra
from gpuxai.plots import text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FigurePath = str | os.PathLike[str] | None


class Ranked(NamedTuple):
    """One row of `Summary.top`."""

    name: str
    importance: float
    stderr: float
    mean: float  # with its sign
    n_inputs: int  # those that have the feature


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Summary:
    """N explanations of F features. A word is one feature in any case or place, and counts where it occurs."""

    names: tuple[str, ...]
    importance: Tensor  # [F]: the mean absolute value
    stderr: Tensor  # [F]: of that mean, from the choice of inputs; NaN for a single input
    mean: Tensor  # [F]
    counts: Tensor  # [F]
    target: str | None  # None where the explanations are of several classes
    units: str
    of_words: bool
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
            least = least if (self.counts >= least).sum() >= min(k, len(self.names)) else 1
        order = self.importance.argsort(descending=True, stable=True)
        order = order[self.counts[order] >= whole_number("least", least, 1)][:k]
        columns = (column[order].tolist() for column in (self.importance, self.stderr, self.mean, self.counts))
        return [Ranked(self.names[i], *row) for i, *row in zip(order.tolist(), *columns, strict=True)]

    def column(self, name: str) -> tuple[Tensor, list[Any] | None]:
        """One feature's values, each for the one target, and in a table the cells that they belong to."""
        if name not in self.names:
            raise ValueError(f"No feature is named {name!r}. Choose from {list(self.names[:30])}.")
        if self.target is None:
            raise ValueError("The explanations are of several classes, so their signs differ. Explain with targets=.")
        feature = self.names.index(name)
        return self.values[self.entries[:, 1] == feature], self.cells and [row[feature] for row in self.cells]  # type: ignore[return-value]

    def pick(self, k: int = 5, n_features: int = 10) -> list[int]:
        """The places of `k` explanations whose `n_features` greatest features best cover the model (SP-LIME).

        In a table, what is covered is a feature with the sign of its value, since every row has every column.
        """
        n_features, sizes = whole_number("n_features", n_features, 1), self.entries[:, 0].bincount().tolist()
        weights = []
        for features, values in zip(self.entries[:, 1].split(sizes), self.values.split(sizes), strict=True):
            best = values.abs().argsort(descending=True, stable=True)[:n_features]
            pairs = zip(features[best].tolist(), values[best].tolist(), strict=True)
            weights.append({(feature, self.of_words or value > 0): value for feature, value in pairs})
        return submodular_pick(weights, k)

    def plot(self, k: int = 15, *, path: FigurePath = None) -> "Figure":
        """Bars of the `k` most important features, with 95% intervals."""
        from gpuxai.plots.summary import bars

        return bars(self, k, path)

    def beeswarm(self, k: int = 12, *, path: FigurePath = None) -> "Figure":
        """A dot for each input and feature, placed by its value and coloured by the cell."""
        from gpuxai.plots.summary import beeswarm

        return beeswarm(self, k, path)

    def dependence(self, name: str, *, colour: str | None = None, path: FigurePath = None) -> "Figure":
        """A column's values against its cells, coloured by the cells of another."""
        from gpuxai.plots.summary import dependence

        return dependence(self, name, colour, path)

    def to_frame(self) -> Any:
        """A pandas DataFrame of all features, the most important first."""
        return import_extra("pandas").DataFrame(self.top(len(self.names), 1), columns=Ranked._fields).set_index("name")

    def __repr__(self) -> str:
        rows = [(one.name, one.importance, Z95 * one.stderr) for one in self.top()]
        subject = "each one's own class" if self.target is None else text.class_name(self.target)
        subject = self.units if subject == self.units else f"{self.units} of {subject}"
        return f"Summary of {len(self):,} explanations: mean absolute effect on {subject}\n{text.ranking(rows)}"


def summarise(
    explanations: Iterable[Explanation] | Mapping[str, Explanation], target: int | str | None = None
) -> Summary:
    """Gather the explanations of rows, texts or games, such as those of `explain_many` or of a run.

    Args:
        target: by default each explanation's first. Where those are both of two classes, all face the second.
    """
    names: dict[str, int] = {}
    entries, values, cells, subjects = [], [], [], set()
    if isinstance(explanations, Explanation):
        raise TypeError("summarise takes many explanations, such as those of explain_many. Use plot() for one.")
    first, asked = None, set()
    for place, one in enumerate(explanations.values() if isinstance(explanations, Mapping) else explanations):
        first = first or one
        _check_alike(one, first)
        subject, own = _facing(one, target)
        keys = [name.casefold() for name in one.feature_names] if isinstance(one.input, Text) else one.feature_names
        features, where = np.unique([names.setdefault(key, len(names)) for key in keys], return_inverse=True)
        entries.append(np.stack([np.full_like(features, place), features], 1))
        values.append(np.bincount(where, own.numpy()))
        cells += [one.input.values] if isinstance(one.input, Cells) else []
        subjects.add(subject)
        asked.add(one.targets[0])
    if first is None:
        raise ValueError("There are no explanations to summarise. An iterator can be read only once: keep a list.")

    pairs, flat = torch.from_numpy(np.concatenate(entries)), torch.from_numpy(np.concatenate(values))
    if target is None and asked == {0} and first.record.mirrored and first.rule is None:
        subjects, flat = {first.target_names[0]}, -flat  # all were of the first class, so turn them back
    counts = pairs[:, 1].bincount()
    importance = pairs[:, 1].bincount(flat.abs()) / counts
    squares = pairs[:, 1].bincount((flat.abs() - importance[pairs[:, 1]]).square())
    return Summary(
        names=tuple(names),
        importance=importance,
        stderr=(squares / (counts * (counts - 1))).sqrt(),
        mean=pairs[:, 1].bincount(flat) / counts,
        counts=counts,
        target=subjects.pop() if len(subjects) == 1 else None,
        units=text.value_units(first),
        of_words=isinstance(first.input, Text),
        entries=pairs,
        values=flat,
        cells=tuple(cells) or None,
    )


def _check_alike(one: Explanation, first: Explanation) -> None:
    if not isinstance(one, Explanation):
        raise TypeError(f"summarise takes explanations, not a {type(one).__name__}. Give it those of explain_many.")
    if one.segments is not None:
        raise ValueError("The regions of two images have nothing in common to summarise. See a run's report instead.")
    same_features = isinstance(one.input, Text) or one.feature_names == first.feature_names
    same_units = (one.output, one.record.method) == (first.output, first.record.method)
    if not (same_features and same_units and type(one.input) is type(first.input)):
        raise ValueError("The explanations differ in their features, method or units. Summarise those of one call.")


def _facing(one: Explanation, target: int | str | None) -> tuple[str, Tensor]:
    """The class that is summarised, and the values for it."""
    if one.record.mirrored and one.rule is None:
        name, row, sign = one._side(1 if target is None else target)
        return name, sign * one.values[row].double()
    return one.target_names[row := one.row(target)], one.values[row].double()


def submodular_pick(weights: Sequence[Mapping[Any, float]], k: int) -> list[int]:
    """Greedily choose the explanations that cover the most importance: the root of a feature's total size."""
    totals: dict[Hashable, float] = {}
    for one in weights:
        for key, value in one.items():
            totals[key] = totals.get(key, 0) + abs(value)
    left, chosen = dict(enumerate(weights)), []
    for _ in range(min(whole_number("k", k, 1), len(weights))):
        chosen.append(max(left, key=lambda i: sum(totals[key] ** 0.5 for key, value in left[i].items() if value)))
        totals |= {key: 0 for key, value in left.pop(chosen[-1]).items() if value}
    return chosen
