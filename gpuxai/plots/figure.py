"""The figure of one explanation."""

import base64
import html
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.container import BarContainer
from matplotlib.figure import Figure, FigureBase, SubFigure
from numpy.typing import NDArray

from gpuxai.core.checks import whole_number
from gpuxai.core.explanation import Explanation, Feature
from gpuxai.plots import text
from gpuxai.plots.canvas import Destination, canvas
from gpuxai.plots.overlay import COLOURS, view

_MOST_BARS = 100
_NOTEBOOK_BARS = 8
_PICTURE_SIDE = 900  # pixels, at most
_MOST_OUTLINED = 300  # with more regions, their borders would hide the picture
_LONGEST_UNITS = 24  # characters that fit on one line under the bars, with the note on the interval
_CAUTION_COLOUR = "#a3202d"


def check_bar_count(k: int) -> int:
    return whole_number("k", k, 1, _MOST_BARS)


def plot(explanation: Explanation, target: int | str | None, k: int, destination: Destination) -> Figure:
    """A panel for one target, or for each of the first few."""
    check_bar_count(k)
    rows = list(text.shown_rows(explanation)) if target is None else [explanation.row(target)]

    # Sizes are in inches. A panel grows with its bars, and with the lines below them.
    n_bars = min(k, explanation.values.shape[1])
    n_lines = max(len(text.findings(explanation, row)) for row in rows)
    height = max(4.1, 1.4 + 0.22 * n_bars) + 0.18 * n_lines
    width = 7.5 if explanation.segments is None else 12
    with canvas(destination, width, height * len(rows)) as figure:
        panels = figure.subfigures(len(rows), 1, squeeze=False)[:, 0]
        for row, panel in zip(rows, panels, strict=True):
            _draw_panel(panel, explanation, row, k)
    return figure


def _draw_panel(panel: SubFigure, explanation: Explanation, row: int, k: int) -> None:
    top = explanation.top(k, explanation.targets[row])
    if explanation.rule is not None:
        top = [entry for entry in top if entry.feature in explanation.rule.features]
    caption(panel, explanation, row)
    if explanation.segments is None:
        bar_axes = panel.subplots()
    else:
        plain, painted, bar_axes = panel.subplots(1, 3, width_ratios=[1, 1, 0.9])
        _draw_pictures(plain, painted, explanation, row, top)
    labels = [text.feature_label(explanation, entry.feature) for entry in top]
    values = [entry.value for entry in top]
    margins = [text.margin_of(entry) for entry in top]
    draw_bars(bar_axes, labels, values, margins, text.value_label(explanation))


def caption(panel: FigureBase, explanation: Explanation, row: int) -> None:
    """The prediction above; findings, any caution, and how the explanation was made below."""
    panel.suptitle(text.headline(explanation, row), fontsize=14, fontweight="bold")
    caution = text.caution(explanation, row)
    findings = text.findings(explanation, row)
    style: dict[str, Any] = {"color": "0.25"}
    if findings:  # they are aligned in columns
        style |= {"x": 0.02, "ha": "left", "family": "monospace"}
    elif caution:
        style["color"] = _CAUTION_COLOUR
    lines = text.joined("\n", [*findings, caution, text.footer(explanation, row)])
    panel.supxlabel(lines, fontsize=9, wrap=True, **style)


def to_html(explanation: Explanation) -> str:
    buffer = io.BytesIO()
    plot(explanation, None, _NOTEBOOK_BARS, buffer)
    description = html.escape(text.describe(explanation))
    source = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return f'<img src="{source}" alt="{description}" style="max-width: min(100%, 960px)">'


def _draw_pictures(plain: Axes, painted: Axes, explanation: Explanation, row: int, top: list[Feature]) -> None:
    shown = view(explanation, row, _PICTURE_SIDE)
    plain.imshow(shown.picture)
    if shown.slice_index is not None:
        plain.set_title(f"slice {shown.slice_index}")
    painted.imshow(shown.overlay)
    if explanation.pixel_values is None and len(explanation.feature_names) <= _MOST_OUTLINED:
        borders = list(_borders(shown.segments))
        painted.add_collection(LineCollection(borders, colors="white", linewidths=0.5, alpha=0.6))
    _name_regions(painted, shown.segments, top)
    for axes in (plain, painted):
        axes.set_axis_off()

    _draw_colour_bar(painted, explanation, shown.limit)


def _draw_colour_bar(painted: Axes, explanation: Explanation, limit: float) -> None:
    scale = ScalarMappable(Normalize(-limit, limit), COLOURS)
    label = "← against      for →"
    if text.is_unsigned(explanation):
        upper_half = ListedColormap(COLOURS(np.linspace(0.5, 1, COLOURS.N // 2)))
        scale = ScalarMappable(Normalize(0, limit), upper_half)
        label = "for →"
    if explanation.pixel_values is not None:  # and so on another scale than the bars, which sum over regions
        label += "\nper pixel"
    colour_bar = painted.figure.colorbar(scale, ax=painted, shrink=0.9, aspect=25)
    colour_bar.set_label(label)
    colour_bar.ax.spines[:].set_visible(False)


def _name_regions(axes: Axes, segments: NDArray[np.int64], top: list[Feature]) -> None:
    box = {"boxstyle": "round,pad=0.18", "facecolor": "white", "alpha": 0.85, "linewidth": 0}
    for entry in top:
        inside = segments == entry.feature
        if entry.value and inside.any():
            x, y = _deepest_point(inside)
            axes.text(x, y, text.printable(entry.name, 10), ha="center", va="center", fontsize=8.5, bbox=box)


def _borders(segments: NDArray[np.int64]) -> NDArray[np.float64]:
    """The pixel edges between segments, `[N, 2 ends, (x, y)]`."""

    def edges(differs: NDArray[np.bool_], ends: list[list[float]]) -> NDArray[np.float64]:
        pixels = np.argwhere(differs)[:, None, ::-1]  # from (row, column) to (x, y)
        return np.asarray(pixels + np.array(ends))

    below = edges(segments[1:] != segments[:-1], [[-0.5, 0.5], [0.5, 0.5]])
    to_the_right = edges(segments[:, 1:] != segments[:, :-1], [[0.5, -0.5], [0.5, 0.5]])
    return np.concatenate([below, to_the_right])


def _deepest_point(inside: NDArray[np.bool_]) -> tuple[float, float]:
    """A region's centre of mass may lie outside it; the point farthest from its edge never does."""
    from scipy.ndimage import distance_transform_edt

    depth = distance_transform_edt(np.pad(inside, 1))[1:-1, 1:-1]
    y, x = np.unravel_index(depth.argmax(), depth.shape)
    return float(x), float(y)


def sign_colour(value: float) -> tuple[float, float, float, float]:
    """Red for, and blue against."""
    return COLOURS(0.85 if value > 0 else 0.15)


def draw_bars(
    axes: Axes, labels: Sequence[str], values: Sequence[float], margins: Sequence[float], units: str, left: Any = None
) -> BarContainer:
    """From the top down, coloured by sign, with 95% intervals. They start at zero, or at `left`."""
    error_bars = None
    if any(margins):
        error_bars = margins
        units += ", with 95% interval" if len(units) < _LONGEST_UNITS else ",\nwith 95% interval"
    bars = axes.barh(
        range(len(labels)),
        values,
        left=left,
        color=[sign_colour(value) for value in values],
        xerr=error_bars,
        error_kw={"ecolor": "0.2", "elinewidth": 1, "capsize": 2},
    )
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    if left is None:
        axes.axvline(0, color="0.2", linewidth=0.8)
    axes.locator_params(axis="x", nbins=4)
    axes.ticklabel_format(axis="x", scilimits=(-3, 5), useOffset=False)
    axes.set_xlabel(units, labelpad=12)  # far enough down to clear the axis's power of ten
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    return bars
