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
from matplotlib.colors import Normalize
from matplotlib.container import BarContainer
from matplotlib.figure import Figure, FigureBase
from numpy.typing import NDArray

from gpuxai.core.checks import whole_number
from gpuxai.core.explanation import Z95, Explanation, Feature
from gpuxai.plots import text
from gpuxai.plots.canvas import canvas
from gpuxai.plots.overlay import COLOURS, view

_MOST_TARGETS = 6
MOST_BARS = 100
_SIDE = 900


def plot(explanation: Explanation, target: int | str | None, k: int, path: Any) -> Figure:
    whole_number("k", k, 1, MOST_BARS)
    rows = range(min(len(explanation.targets), _MOST_TARGETS)) if target is None else [explanation.row(target)]
    pictured = explanation.segments is not None
    height = max(4.1, 1.4 + 0.22 * min(k, explanation.values.shape[1]))
    height += 0.18 * max(len(text.findings(explanation, row)) for row in rows)
    with canvas(path, 12 if pictured else 7.5, height * len(rows)) as figure:
        for row, panel in zip(rows, figure.subfigures(len(rows), 1, squeeze=False)[:, 0], strict=True):
            top = explanation.top(k, explanation.targets[row])
            top = [one for one in top if one.feature in explanation.rule.features] if explanation.rule else top
            caption(panel, explanation, row)
            if pictured:
                plain, painted, bars = panel.subplots(1, 3, width_ratios=[1, 1, 0.9])
                _draw_pictures(plain, painted, explanation, row, top)
            else:
                bars = panel.subplots()
            labels = [text.feature_label(explanation, feature.feature) for feature in top]
            margins = [Z95 * (feature.stderr or 0) for feature in top]
            draw_bars(
                bars, labels, [feature.value for feature in top], margins, f"effect on {text.value_units(explanation)}"
            )
    return figure


def caption(panel: FigureBase, explanation: Explanation, row: int) -> None:
    panel.suptitle(text.headline(explanation, row), fontsize=14, fontweight="bold")
    footer = "; ".join(filter(None, [text.provenance(explanation), text.quality(explanation, row)]))
    caution, findings = text.caution(explanation, row), text.findings(explanation, row)
    style: Any = {"x": 0.02, "ha": "left", "family": "monospace"} if findings else {}
    lines = "\n".join(filter(None, [*findings, caution, footer]))
    panel.supxlabel(lines, fontsize=9, color="#a3202d" if caution and not findings else "0.25", wrap=True, **style)


def to_html(explanation: Explanation) -> str:
    buffer = io.BytesIO()
    plot(explanation, None, 8, buffer)
    words = html.escape(text.describe(explanation))
    source = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return f'<img src="{source}" alt="{words}" style="max-width: min(100%, 960px)">'


def _draw_pictures(plain: Axes, painted: Axes, explanation: Explanation, row: int, top: list[Feature]) -> None:
    picture, segments, overlay, limit, place = view(explanation, row, _SIDE)
    plain.imshow(picture)
    if place is not None:
        plain.set_title(f"slice {place}")
    painted.imshow(overlay)
    if explanation.pixel_values is None and len(explanation.feature_names) <= 300:
        painted.add_collection(LineCollection(list(_borders(segments)), colors="white", linewidths=0.5, alpha=0.6))
    for feature in top:
        if feature.value and (inside := segments == feature.feature).any():
            box = {"boxstyle": "round,pad=0.18", "facecolor": "white", "alpha": 0.85, "linewidth": 0}
            name = text.printable(feature.name, 10)
            painted.text(*_deepest_point(inside), name, ha="center", va="center", fontsize=8.5, bbox=box)
    for axes in (plain, painted):
        axes.set_axis_off()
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


def draw_bars(
    axes: Axes, labels: Sequence[str], values: Sequence[float], margins: Sequence[float], units: str, left: Any = None
) -> BarContainer:
    """From the top down, red for and blue against, with 95% intervals. They start at zero, or at `left`."""
    bars = axes.barh(
        range(len(labels)),
        values,
        left=left,
        color=[COLOURS(0.85 if value > 0 else 0.15) for value in values],
        xerr=margins if any(margins) else None,
        error_kw={"ecolor": "0.2", "elinewidth": 1, "capsize": 2},
    )
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    if left is None:
        axes.axvline(0, color="0.2", linewidth=0.8)
    axes.locator_params(axis="x", nbins=4)
    axes.ticklabel_format(axis="x", scilimits=(-3, 5), useOffset=False)
    axes.set_xlabel(units + ", with 95% interval" * any(margins), labelpad=12)  # below any power of ten
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    return bars
