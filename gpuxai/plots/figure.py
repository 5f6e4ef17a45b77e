"""The figure of one explanation."""

import base64
import html
import io
import os
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from numpy.typing import NDArray

from gpuxai.atomic import check_destination
from gpuxai.checks import whole_number
from gpuxai.explanation import Z95, Explanation, Feature
from gpuxai.plots import text
from gpuxai.plots.overlay import COLOURS, at_most, colour_limit, overlay

_MOST_TARGETS = 6
_MOST_BARS = 100
_SIDE = 900
# Names are users' text, so a dollar sign in one is not mathematics.
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 10}


def check_figure_path(path: str | os.PathLike[str]) -> None:
    formats = FigureCanvasBase.get_supported_filetypes()
    if os.path.splitext(path)[1][1:].lower() not in formats:
        raise ValueError(f"Cannot tell a picture format from {os.fspath(path)!r}. End it in .png, .jpg, .svg or .pdf.")
    check_destination(path)


def plot(explanation: Explanation, target: int | str | None, k: int, path: str | os.PathLike[str] | None) -> Figure:
    whole_number("k", k, 1, _MOST_BARS)
    rows = _first_rows(explanation) if target is None else [explanation.row(target)]
    if path is None:
        from matplotlib import pyplot

        figure = _draw(pyplot.figure(), explanation, rows, k)
        if "inline" in pyplot.get_backend():  # a notebook would show it twice: as a result, and as an open figure
            pyplot.close(figure)
        return figure
    check_figure_path(path)
    figure = _draw(Figure(), explanation, rows, k)
    figure.savefig(path, dpi=110)
    return figure


def to_html(explanation: Explanation) -> str:
    buffer = io.BytesIO()
    _draw(Figure(), explanation, _first_rows(explanation), 8).savefig(buffer, format="png", dpi=80)
    words = html.escape(text.describe(explanation))
    source = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return f'<img src="{source}" alt="{words}" style="max-width: 100%">'


def _first_rows(explanation: Explanation) -> list[int]:
    return list(range(min(len(explanation.targets), _MOST_TARGETS)))


def _draw(figure: Figure, explanation: Explanation, rows: list[int], k: int) -> Figure:
    pictured = explanation.segments is not None
    height = max(4.1, 1.4 + 0.22 * min(k, explanation.values.shape[1]))
    figure.set_size_inches(12 if pictured else 7.5, height * len(rows))
    figure.set_layout_engine("constrained")
    with matplotlib.rc_context(_STYLE):
        for row, panel in zip(rows, figure.subfigures(len(rows), 1, squeeze=False)[:, 0], strict=True):
            top = explanation.top(k, explanation.targets[row])
            panel.suptitle(text.headline(explanation, row), fontsize=14, fontweight="bold")
            footer = filter(None, [text.provenance(explanation), text.quality(explanation, row)])
            panel.supxlabel("; ".join(footer), fontsize=9, color="0.35", wrap=True)
            if pictured:
                plain, painted, bars = panel.subplots(1, 3, width_ratios=[1, 1, 0.9])
                _draw_pictures(plain, painted, explanation, row, top)
            else:
                bars = panel.subplots()
            _draw_bars(bars, explanation, row, top)
    return figure


def _draw_pictures(plain: Axes, painted: Axes, explanation: Explanation, row: int, top: list[Feature]) -> None:
    picture, segments = at_most(explanation, _SIDE)
    plain.imshow(picture)
    painted.imshow(overlay(explanation, row, _SIDE))
    painted.add_collection(LineCollection(list(_borders(segments)), colors="white", linewidths=0.5, alpha=0.6))
    for feature in top:
        if feature.value and (inside := segments == feature.feature).any():
            box = {"boxstyle": "round,pad=0.18", "facecolor": "white", "alpha": 0.85, "linewidth": 0}
            name = text.printable(feature.name, 10)
            painted.text(*_deepest_point(inside), name, ha="center", va="center", fontsize=8.5, bbox=box)
    for axes in (plain, painted):
        axes.set_axis_off()
    limit = colour_limit(explanation, row)
    bar = painted.figure.colorbar(ScalarMappable(Normalize(-limit, limit), COLOURS), ax=painted, shrink=0.9, aspect=25)
    bar.set_label("← against      for →")
    bar.ax.spines[:].set_visible(False)


def _borders(segments: NDArray[np.int64]) -> NDArray[np.float64]:
    """The pixel edges between segments, `[N, 2 ends, (x, y)]`."""
    across = np.argwhere(segments[1:] != segments[:-1])[:, None, ::-1] + np.array([[-0.5, 0.5], [0.5, 0.5]])
    down = np.argwhere(segments[:, 1:] != segments[:, :-1])[:, None, ::-1] + np.array([[0.5, -0.5], [0.5, 0.5]])
    return np.concatenate([across, down])


def _deepest_point(inside: NDArray[np.bool_]) -> tuple[float, float]:
    """A region's centre of mass may lie outside it; the point farthest from its edge never does."""
    from scipy.ndimage import distance_transform_edt

    depth = distance_transform_edt(np.pad(inside, 1))[1:-1, 1:-1]
    y, x = np.unravel_index(depth.argmax(), depth.shape)
    return float(x), float(y)


def _draw_bars(axes: Axes, explanation: Explanation, row: int, top: list[Feature]) -> None:
    values = [feature.value for feature in top]
    margins = [Z95 * (feature.stderr or 0) for feature in top]
    axes.barh(
        range(len(top)),
        values,
        color=[COLOURS(0.85 if value > 0 else 0.15) for value in values],
        xerr=margins if any(margins) else None,
        error_kw={"ecolor": "0.2", "elinewidth": 1, "capsize": 2},
    )
    axes.set_yticks(range(len(top)), [text.feature_label(explanation, feature.feature) for feature in top])
    axes.invert_yaxis()
    axes.axvline(0, color="0.2", linewidth=0.8)
    axes.locator_params(axis="x", nbins=5)
    axes.set_xlabel(f"effect on {text.units(explanation)}" + (", with 95% interval" if any(margins) else ""))
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
