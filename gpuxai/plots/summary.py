"""Figures of many explanations."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from scipy.stats import rankdata

from gpuxai.core.checks import whole_number
from gpuxai.core.explanation import Z95
from gpuxai.plots import text
from gpuxai.plots.canvas import canvas
from gpuxai.plots.figure import MOST_BARS, draw_bars
from gpuxai.plots.overlay import COLOURS

if TYPE_CHECKING:
    from gpuxai.explainers.permutation import Importance
    from gpuxai.summary import Summary

_CELLS = colormaps["viridis"].with_extremes(bad="0.7")  # not red and blue, which mean for and against
_MOST_LEVELS = 30


def _title(figure: Figure, summary: "Summary") -> None:
    subject = "each input's own class" if summary.target is None else text.class_name(summary.target)
    figure.suptitle(f"{subject}: {len(summary):,} explanations", fontsize=14, fontweight="bold")


def bars(summary: "Summary", k: int, path: Any) -> Figure:
    top = summary.top(whole_number("k", k, 1, MOST_BARS))
    labels = [text.printable(one.name, 40) + f" ({one.n_inputs:,})" * summary.of_words for one in top]
    margins = [0.0 if math.isnan(one.stderr) else Z95 * one.stderr for one in top]
    with canvas(path, 7.5, 1.5 + 0.26 * len(top)) as figure:
        _title(figure, summary)
        units = f"mean absolute effect on {summary.units}"
        drawn = draw_bars(figure.subplots(), labels, [one.importance for one in top], margins, units)
        signed = summary.of_words and summary.target is not None
        for bar, one in zip(drawn, top, strict=True):
            bar.set_color(COLOURS(0.85 if one.mean > 0 else 0.15) if signed else "0.55")
        if summary.of_words:
            note = "In brackets, the texts that have the word." + " Red is mostly for, blue against." * signed
            figure.supxlabel(note, fontsize=9, color="0.35")
    return figure


def _numbers(cells: Sequence[Any]) -> Any:
    """Cells as floats, or None if they are text."""
    return None if any(isinstance(cell, str) for cell in cells) else np.array(cells, float)


def _ranks(cells: Sequence[Any] | None, count: int) -> Any:
    """From 0 to 1, so that an outlier does not take the whole scale. Text and missing cells are NaN."""
    numbers = None if cells is None else _numbers(cells)
    if numbers is None or np.isnan(numbers).all():
        return np.full(count, np.nan)
    ranks = rankdata(numbers, nan_policy="omit")
    return (ranks - np.nanmin(ranks)) / (np.nanmax(ranks) - np.nanmin(ranks) or 1)


def _swarm(values: Any, width: float) -> Any:
    """Offsets that spread dots of like value to either side."""
    bins = np.floor(values / (width or 1)).astype(int)
    order = np.lexsort((np.random.default_rng(0).random(len(bins)), bins))
    depth = np.empty(len(bins))
    depth[order] = np.arange(len(bins)) - np.searchsorted(bins[order], bins[order])
    return 0.4 * np.ceil(depth / 2) * (-1) ** depth / max(depth.max() / 2, 6)


def _scatter(axes: Axes, x: Any, y: Any, ranks: Any) -> None:
    axes.scatter(x, y, 12, _CELLS(ranks), linewidths=0, alpha=0.85, rasterized=len(x) > 1000)
    axes.spines[["top", "right"]].set_visible(False)


def _scale(axes: Axes, label: str) -> None:
    bar = axes.figure.colorbar(ScalarMappable(cmap=_CELLS), ax=axes, aspect=35, label=label)
    bar.set_ticks([0, 1], labels=["low", "high"])
    bar.ax.spines[:].set_visible(False)


def beeswarm(summary: "Summary", k: int, path: Any) -> Figure:
    names = [one.name for one in summary.top(whole_number("k", k, 1, MOST_BARS))]
    columns = [summary.column(name) for name in names]
    width = float(summary.values.max() - summary.values.min()) / 100
    with canvas(path, 8, 1.5 + 0.38 * len(names)) as figure:
        _title(figure, summary)
        axes = figure.subplots()
        axes.axvline(0, color="0.2", linewidth=0.8, zorder=0)
        for place, (values, cells) in enumerate(columns):
            _scatter(axes, values.numpy(), place + _swarm(values.numpy(), width), _ranks(cells, len(values)))
        axes.set_yticks(range(len(names)), [text.printable(name, 40) for name in names])
        axes.set(xlabel=f"effect on {summary.units}", ylim=(len(names) - 0.4, -0.6))
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
        if summary.cells is not None:
            _scale(axes, "the cell; grey is text or missing")
    return figure


def dependence(summary: "Summary", name: str, colour: str | None, path: Any) -> Figure:
    values, cells = summary.column(name)
    if cells is None:
        raise ValueError("A dependence plot needs the cells of a table. Use plot() or beeswarm() here.")
    ranks = np.full(len(cells), 0.3) if colour is None else _ranks(summary.column(colour)[1], len(cells))
    with canvas(path, 7.5, 4.5) as figure:
        _title(figure, summary)
        axes = figure.subplots()
        if (x := _numbers(cells)) is None:
            shown = ["missing" if cell is None else text.printable(str(cell), 20) for cell in cells]
            levels, places, counts = np.unique(shown, return_inverse=True, return_counts=True)
            order = np.argsort(-counts, kind="stable")  # the rarest share the last place
            x = np.minimum(order.argsort()[places], _MOST_LEVELS) + np.random.default_rng(0).uniform(
                -0.2, 0.2, len(cells)
            )
            ticks = [*levels[order[:_MOST_LEVELS]], *["others"] * (len(levels) > _MOST_LEVELS)]
            axes.set_xticks(range(len(ticks)), ticks, rotation=40, ha="right")
        elif (missing := np.isnan(x)).any() and not missing.all():
            edge = np.nanmin(x) - 0.08 * (np.nanmax(x) - np.nanmin(x) or 1)
            x = np.where(missing, edge, x)
            axes.text(edge, 1, "missing", transform=axes.get_xaxis_transform(), ha="center", va="bottom", color="0.35")
        axes.axhline(0, color="0.2", linewidth=0.8, zorder=0)
        _scatter(axes, x, values.numpy(), ranks)
        axes.set(xlabel=text.printable(name, 60), ylabel=f"effect on {summary.units}")
        if colour is not None:
            _scale(axes, text.printable(colour, 40))
    return figure


def permutation(importance: "Importance", k: int, path: Any) -> Figure:
    order = importance.values.argsort(descending=True, stable=True)[: whole_number("k", k, 1, MOST_BARS)]
    labels = [text.printable(importance.names[place], 40) for place in order.tolist()]
    panels = [(importance.values, Z95 * importance.stderr, f"fall in {importance.metric} when shuffled")]
    if importance.gini is not None:
        panels.append((importance.gini, 0 * importance.gini, "Gini importance, from the training data"))
    with canvas(path, 3.5 + 3.5 * len(panels), 1.5 + 0.26 * len(labels)) as figure:
        figure.suptitle(f"Permutation importance: {importance.metric} {importance.score:.4g}", fontweight="bold")
        for place, axes in enumerate(figure.subplots(1, len(panels), squeeze=False)[0]):
            values, margins, units = panels[place]
            names = [""] * len(labels) if place else labels
            for bar in draw_bars(axes, names, values[order].tolist(), margins[order].tolist(), units):
                bar.set_color("0.55")
    return figure
