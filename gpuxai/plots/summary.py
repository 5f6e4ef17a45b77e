"""Figures of many explanations. They take plain names and numbers, already chosen and in order."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.stats import rankdata

from gpuxai.core.explanation import Z95
from gpuxai.plots import text
from gpuxai.plots.canvas import Destination, canvas
from gpuxai.plots.figure import draw_bars, sign_colour

Floats = NDArray[np.float64]

_CELL_COLOURS = colormaps["viridis"].with_extremes(bad="0.7")  # not red and blue, which mean for and against
_PLAIN_DOT = 0.3  # where on those colours a dot lies if no column colours it
_UNSIGNED_BAR = "0.55"  # grey
_NAME_WIDTH = 40
_MOST_LEVELS = 30  # of a text column, along an axis
_MOST_VECTOR_DOTS = 1000  # more are rasterised, to keep an SVG or PDF small
_SWARM_BINS = 100  # across the range of all values
_SWARM_REACH = 0.4  # to either side, where features lie 1 apart
_LEAST_SWARM_DEPTH = 6  # dots to either side, so that a few dots stay close together


class Heading(NamedTuple):
    """What a figure summarises."""

    target: str | None  # None where the explanations are of several classes
    n_explanations: int
    units: str


class Dots(NamedTuple):
    """One feature, with a dot for each input."""

    name: str
    values: Floats
    cells: Sequence[Any] | None  # in a table, the feature's cell in each row


def bars(
    heading: Heading,
    names: Sequence[str],
    importances: Sequence[float],
    stderrs: Sequence[float],
    destination: Destination,
    *,
    text_counts: Sequence[int] | None = None,
    signed_means: Sequence[float] | None = None,
) -> Figure:
    """Mean absolute values, with 95% intervals where the standard error is not NaN.

    Args:
        text_counts: of words, how many texts have each.
        signed_means: these colour the bars, which are otherwise grey.
    """
    labels = [text.printable(name, _NAME_WIDTH) for name in names]
    if text_counts is not None:
        labels = [f"{label} ({count:,})" for label, count in zip(labels, text_counts, strict=True)]
    margins = [0.0 if math.isnan(stderr) else Z95 * stderr for stderr in stderrs]
    colours: list[Any] = [_UNSIGNED_BAR] * len(names)
    note = "In brackets, the texts that have the word."
    if signed_means is not None:
        colours = [sign_colour(mean) for mean in signed_means]
        note += " Red is mostly for, blue against."

    with canvas(destination, 7.5, _bars_height(len(names))) as figure:
        _draw_title(figure, heading)
        drawn = draw_bars(figure.subplots(), labels, importances, margins, f"mean absolute effect on {heading.units}")
        for bar, colour in zip(drawn, colours, strict=True):
            bar.set_color(colour)
        if text_counts is not None:
            figure.supxlabel(note, fontsize=9, color="0.35")
    return figure


def beeswarm(heading: Heading, features: Sequence[Dots], value_range: float, destination: Destination) -> Figure:
    """A line of dots for each feature. `value_range` is that of all values, also of features not shown."""
    with canvas(destination, 8, 1.5 + 0.38 * len(features)) as figure:
        _draw_title(figure, heading)
        axes = figure.subplots()
        axes.axvline(0, color="0.2", linewidth=0.8, zorder=0)
        for line, feature in enumerate(features):
            heights = line + _swarm_offsets(feature.values, value_range / _SWARM_BINS)
            _scatter(axes, feature.values, heights, _cell_ranks(feature))
        axes.set_yticks(range(len(features)), [text.printable(feature.name, _NAME_WIDTH) for feature in features])
        axes.set(xlabel=f"effect on {heading.units}", ylim=(len(features) - 0.4, -0.6))
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
        if any(feature.cells is not None for feature in features):
            _draw_colour_bar(axes, "the cell; grey is text or missing")
    return figure


def dependence(heading: Heading, feature: Dots, coloured_by: Dots | None, destination: Destination) -> Figure:
    """A feature's values against its cells."""
    if feature.cells is None:
        raise ValueError("A dependence plot needs the cells of a table. Use plot() or beeswarm() here.")
    with canvas(destination, 7.5, 4.5) as figure:
        _draw_title(figure, heading)
        axes = figure.subplots()
        numbers = _as_numbers(feature.cells)
        x = _lay_out_levels(axes, feature.cells) if numbers is None else _lay_out_numbers(axes, numbers)
        axes.axhline(0, color="0.2", linewidth=0.8, zorder=0)
        axes.set(xlabel=text.printable(feature.name, 60), ylabel=f"effect on {heading.units}")
        if coloured_by is None:
            _scatter(axes, x, feature.values, np.full(len(x), _PLAIN_DOT))
        else:
            _scatter(axes, x, feature.values, _cell_ranks(coloured_by))
            _draw_colour_bar(axes, text.printable(coloured_by.name, _NAME_WIDTH))
    return figure


def permutation(
    names: Sequence[str],
    falls: Sequence[float],
    stderrs: Sequence[float],
    gini: Sequence[float] | None,
    destination: Destination,
    *,
    metric: str,
    score: float,
) -> Figure:
    """How far a metric falls from `score` when each feature is shuffled, beside any Gini importance."""
    labels = [text.printable(name, _NAME_WIDTH) for name in names]
    margins = [Z95 * stderr for stderr in stderrs]
    n_panels = 1 if gini is None else 2
    with canvas(destination, 3.5 + 3.5 * n_panels, _bars_height(len(names))) as figure:
        figure.suptitle(f"Permutation importance: {metric} {score:.4g}", fontweight="bold")
        panels = figure.subplots(1, n_panels, squeeze=False)[0]
        drawn = list(draw_bars(panels[0], labels, falls, margins, f"fall in {metric} when shuffled"))
        if gini is not None:
            drawn += draw_bars(panels[1], [""] * len(labels), gini, [], "Gini importance, from the training data")
        for bar in drawn:
            bar.set_color(_UNSIGNED_BAR)
    return figure


def _bars_height(n_bars: int) -> float:
    """Of a figure, in inches."""
    return 1.5 + 0.26 * n_bars


def _draw_title(figure: Figure, heading: Heading) -> None:
    subject = "each input's own class" if heading.target is None else text.class_name(heading.target)
    figure.suptitle(f"{subject}: {heading.n_explanations:,} explanations", fontsize=14, fontweight="bold")


def _as_numbers(cells: Sequence[Any] | None) -> Floats | None:
    """Cells as floats, with NaN for a missing one; or None if they are text."""
    if cells is None or any(isinstance(cell, str) for cell in cells):
        return None
    return np.array(cells, float)


def _cell_ranks(feature: Dots) -> Floats:
    """From 0 to 1, so that an outlier does not take the whole scale. Text and missing cells are NaN."""
    numbers = _as_numbers(feature.cells)
    if numbers is None or np.isnan(numbers).all():
        return np.full(len(feature.values), np.nan)
    ranks = rankdata(numbers, nan_policy="omit")
    lowest, highest = np.nanmin(ranks), np.nanmax(ranks)
    return np.asarray((ranks - lowest) / (highest - lowest or 1))


def _swarm_offsets(values: Floats, bin_width: float) -> Floats:
    """Stack the dots of each bin in random order, on alternate sides of the line."""
    bins = np.floor(values / (bin_width or 1)).astype(int)
    order = np.lexsort((np.random.default_rng(0).random(len(bins)), bins))
    bin_starts = np.searchsorted(bins[order], bins[order])
    rank_in_bin = np.empty(len(bins))
    rank_in_bin[order] = np.arange(len(bins)) - bin_starts
    side = (-1) ** rank_in_bin
    deepest = max(rank_in_bin.max() / 2, _LEAST_SWARM_DEPTH)
    return np.asarray(_SWARM_REACH * np.ceil(rank_in_bin / 2) * side / deepest)


def _lay_out_levels(axes: Axes, cells: Sequence[Any]) -> Floats:
    """Label the x axis with the commonest levels and then "others". Returns each cell's x, with some jitter."""
    labels = ["missing" if cell is None else text.printable(str(cell), 20) for cell in cells]
    levels, level_of_cell, counts = np.unique(labels, return_inverse=True, return_counts=True)
    commonest_first = np.argsort(-counts, kind="stable")
    ticks = list(levels[commonest_first[:_MOST_LEVELS]])
    if len(levels) > _MOST_LEVELS:
        ticks.append("others")
    axes.set_xticks(range(len(ticks)), ticks, rotation=40, ha="right")

    tick_of_level = np.minimum(commonest_first.argsort(), _MOST_LEVELS)
    jitter = np.random.default_rng(0).uniform(-0.2, 0.2, len(cells))
    return np.asarray(tick_of_level[level_of_cell] + jitter)


def _lay_out_numbers(axes: Axes, numbers: Floats) -> Floats:
    """Each cell's x. Missing ones get a labelled strip to the left of all others."""
    missing = np.isnan(numbers)
    if missing.all() or not missing.any():
        return numbers
    lowest, highest = np.nanmin(numbers), np.nanmax(numbers)
    strip = lowest - 0.08 * (highest - lowest or 1)
    axes.text(strip, 1, "missing", transform=axes.get_xaxis_transform(), ha="center", va="bottom", color="0.35")
    return np.where(missing, strip, numbers)


def _scatter(axes: Axes, x: Floats, y: Floats, ranks: Floats) -> None:
    axes.scatter(x, y, 12, _CELL_COLOURS(ranks), linewidths=0, alpha=0.85, rasterized=len(x) > _MOST_VECTOR_DOTS)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_colour_bar(axes: Axes, label: str) -> None:
    colour_bar = axes.figure.colorbar(ScalarMappable(cmap=_CELL_COLOURS), ax=axes, aspect=35, label=label)
    colour_bar.set_ticks([0, 1], labels=["low", "high"])
    colour_bar.ax.spines[:].set_visible(False)
