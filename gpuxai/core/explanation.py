"""The result of explaining one input."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from gpuxai.core.attribution import Stop
from gpuxai.core.checks import whole_number
from gpuxai.core.findings import Interaction, LocalTree, Rule
from gpuxai.core.targets import Column, column_of_number, plain_target

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Z95 = 1.96  # standard errors to either side of a 95% interval
_ROUNDING = 1e-6  # of the greatest value: two values this close are tied, even where both are exact


@dataclass(frozen=True, kw_only=True)
class Record:
    """How an explanation was made."""

    method: str
    options: dict[str, Any]  # the method's, as its constructor takes them
    estimator: str  # the one that gave the values
    fallback: str | None  # why that is not the one asked for
    seed: int
    budget: int
    tolerance: float | None
    stop: Stop
    precision: str  # the arithmetic of the sampled forward passes
    precision_error: float  # its measured error, as a share of the outputs' spread
    masking: dict[str, Any]  # how the input was cut into features, and how they were hidden
    mirrored: tuple[str, str] | None = None  # the model's two classes, where one's values are the other's negated
    mirror_sum: int = 1  # of the two classes' outputs: 1 for probabilities, and 0 for margins or log-odds
    # A classifier's own label for each column, where those are numbers other than the columns' indices.
    class_labels: tuple[float, ...] | None = None


class Span(NamedTuple):
    """`text[start:stop]` belongs to a feature."""

    start: int
    stop: int
    feature: int


class Text(NamedTuple):
    """An explained text."""

    text: str
    spans: tuple[Span, ...]
    read: tuple[int, int]  # the offsets between which the model reads; the rest was cut off before anything else


class Cells(NamedTuple):
    """An explained row, by feature."""

    values: tuple[float | int | bool | str | None, ...]  # None is missing
    conditions: tuple[str, ...]  # what being kept means: "age = 43", or under LIME "age > 41"


class Predicted(NamedTuple):
    """The class with the greatest output, whether or not it was a target."""

    target: int
    name: str
    value: float


class Feature(NamedTuple):
    """One row of `Explanation.top`."""

    feature: int
    name: str
    value: float
    stderr: float | None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Explanation:
    """Attributions of T targets to D features, as CPU tensors.

    Methods that take a `target` read it as `explain` does, and default to the first of `targets`.
    """

    values: Tensor  # [T, D]
    stderr: Tensor | None  # [T, D]
    prediction: Tensor  # [T]
    base: Tensor  # [T]: the output with all hidden (SHAP), or the intercept (LIME)
    targets: tuple[int, ...]
    target_names: tuple[str, ...]
    feature_names: tuple[str, ...]
    output: str
    predicted: Predicted
    fidelity: Tensor | None  # [T]: how well one value per feature describes the model, as an R²
    n_evals: int
    record: Record
    input: Tensor | Text | Cells | None = None  # a picture is as displayed, [H, W, 3] uint8
    segments: Tensor | None = None  # [H, W]: each pixel's feature
    pixel_values: Tensor | None = None  # [T, H, W]
    rule: Rule | None = None  # from anchors, whose values are each feature's gain in precision over `base`
    trees: tuple[LocalTree, ...] | None = None  # one per target, from Lime(tree_depth=...)
    interactions: tuple[tuple[Interaction, ...], ...] | None = None  # per target, from Lime(interactions=...)

    def __post_init__(self) -> None:
        if self.record.class_labels is not None:
            # These are indices for certain, so they can be passed back as targets even where they look like labels.
            object.__setattr__(self, "targets", tuple(map(Column, self.targets)))
            object.__setattr__(self, "predicted", self.predicted._replace(target=Column(self.predicted.target)))

    @property
    def labels(self) -> tuple[str, ...]:
        """The features as plots name them: for a table, conditions such as "age > 41"."""
        if isinstance(self.input, Cells):
            return self.input.conditions
        if self.segments is None:
            return self.feature_names
        properties = self.record.masking.get("properties", ())
        return tuple(name if name in properties else f"region {name}" for name in self.feature_names)

    def row(self, target: int | str | None = None) -> int:
        """The row of `values` that explains a target."""
        if target is None:
            return 0
        wanted = column_of_number(plain_target(target), self.record.class_labels)
        known = self.target_names if isinstance(wanted, str) else self.targets
        if wanted not in known:
            explained = ", ".join(f"{i} ({name})" for i, name in zip(self.targets, self.target_names, strict=True))
            raise ValueError(f"Target {target!r} was not explained. Choose from {explained}, or explain it too.")
        return known.index(wanted)

    def top(self, k: int = 5, target: int | str | None = None) -> list[Feature]:
        """The `k` features of greatest absolute value, greatest first."""
        row = self.row(target)
        values = self.values[row]
        order = values.abs().argsort(descending=True, stable=True)[: whole_number("k", k, 0)]
        features = []
        for index in order.tolist():
            stderr = None if self.stderr is None else float(self.stderr[row, index])
            features.append(Feature(index, self.feature_names[index], float(values[index]), stderr))
        return features

    def settled(self, target: int | str | None = None) -> int:
        """How many ranks of `top` are settled: each beats every later one by more than a 95% interval."""
        row = self.row(target)
        if self.stderr is None:
            raise ValueError(
                f"The method {self.record.method!r} has no error bars to settle an order. Use 'shap' or 'lime'."
            )
        sizes, order = self.values[row].abs().sort(descending=True, stable=True)
        errors = self.stderr[row, order]
        rounding = _ROUNDING * sizes[0]
        for rank in range(len(sizes) - 1):
            leads = sizes[rank] - sizes[rank + 1 :]
            margins = Z95 * torch.hypot(errors[rank], errors[rank + 1 :]) + rounding
            if (leads <= margins).any():
                return rank
        return len(sizes)

    @property
    def relative_error(self) -> Tensor | None:
        """‖stderr‖ / ‖values‖ for each target, `[T]`: what `tolerance` is compared with."""
        if self.stderr is None:
            return None
        return relative_error(self.values, self.stderr)

    def heatmap(self, target: int | str | None = None) -> Tensor:
        """`[H, W]`, in which each pixel holds its segment's whole value, or its own where the method gives one."""
        if self.segments is None:
            raise ValueError("Only an image has a heatmap. Use values, top() or plot() for this explanation.")
        row = self.row(target)
        if self.pixel_values is not None:
            return self.pixel_values[row]
        return self.values[row][self.segments]

    def plot(
        self, target: int | str | None = None, *, k: int = 8, path: str | os.PathLike[str] | None = None
    ) -> Figure:
        """Draw one target, or all if none is named, with the `k` greatest features.

        With `path` the figure is written there. Without, it is a pyplot figure: `pyplot.show()` opens it.
        """
        from gpuxai.plots.figure import plot

        return plot(self, target, k, path)

    def waterfall(
        self, target: int | str | None = None, *, k: int = 10, path: str | os.PathLike[str] | None = None
    ) -> Figure:
        """Draw the steps from the base to the prediction: the `k` greatest features, and all others as one."""
        from gpuxai.plots.waterfall import waterfall

        return waterfall(self, self.row(target), k, path)

    def highlight(self, target: int | str | None = None) -> str:
        """A text with its words coloured for a terminal."""
        from gpuxai.plots.highlight import for_terminal

        return for_terminal(self, self.row(target))

    def to_html(self) -> str:
        """What a notebook shows: a text with its words coloured, or else the figure. It needs no other file."""
        if isinstance(self.input, Text):
            from gpuxai.plots.highlight import to_html
        else:
            from gpuxai.plots.figure import to_html

        return to_html(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, whole or not at all. `gpuxai.load` opens it without the model."""
        from gpuxai.io.storage import save

        save(self, path)

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row per target and feature."""
        from gpuxai.io.exports import to_frame

        return to_frame(self)

    def to_shap(self, target: int | str | None = None, *, pixels: bool = True) -> Any:
        """A `shap.Explanation` for shap's own plots, of one target or all. `gpuxai.to_shap` has the details."""
        from gpuxai.io.exports import to_shap

        return to_shap(self, target, pixels=pixels)

    def __repr__(self) -> str:
        from gpuxai.plots.text import describe

        return describe(self)

    def _repr_html_(self) -> str:
        return self.to_html()


class SignedRow(NamedTuple):
    """`sign * values[row]` explains the class `name`."""

    name: str
    row: int
    sign: int


def signed_row(explanation: Explanation, target: int | str) -> SignedRow:
    """Where a target's values are. Of two mirrored classes, the one not explained is the first row negated."""
    classes = explanation.record.mirrored
    if classes:
        wanted = column_of_number(plain_target(target), explanation.record.class_labels)
        index = classes.index(wanted) if wanted in classes else wanted
        if index in (0, 1) and index not in explanation.targets:
            return SignedRow(classes[int(index)], row=0, sign=-1)
    row = explanation.row(target)
    return SignedRow(explanation.target_names[row], row, sign=1)


def relative_error(values: Tensor, stderr: Tensor) -> Tensor:
    """‖stderr‖ / ‖values‖ over the last axis, in float64. It is zero where both are."""
    variance = stderr.double().square().sum(-1)
    squared_norm = values.double().square().sum(-1)
    return (variance / squared_norm.clamp_min(1e-300)).sqrt()
