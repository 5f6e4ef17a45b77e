"""The steps from an explanation's base to its prediction."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpuxai.core.explanation import Explanation
from gpuxai.plots import text
from gpuxai.plots.canvas import Destination, canvas
from gpuxai.plots.figure import caption, check_bar_count, draw_bars

# A gap is put down to rounding below these shares of the values' total size and of the prediction.
_VALUES_ROUNDING = 1e-4
_PREDICTION_ROUNDING = 1e-6


class _Step(NamedTuple):
    label: str
    value: float
    margin: float = 0.0


def waterfall(explanation: Explanation, row: int, k: int, destination: Destination) -> Figure:
    if explanation.rule is not None:
        raise ValueError("A rule has no steps that lead to the prediction. Use plot() for it.")
    if explanation.record.method == "gradcam":
        raise ValueError("Grad-CAM's values have units of their own, and do not lead to the prediction. Use plot().")
    base = float(explanation.base[row])
    prediction = float(explanation.prediction[row])
    steps = _feature_steps(explanation, row, check_bar_count(k))
    gap = _unexplained(explanation, row)
    if gap:
        steps.append(_Step("not explained", gap))
    labels, values, margins = zip(*steps, strict=True)
    ends = prediction - np.cumsum([0, *values])  # the greatest step is drawn on top, and taken last

    with canvas(destination, 8, 1.9 + 0.3 * len(steps)) as figure:
        caption(figure, explanation, row)
        axes = figure.subplots()
        bars = draw_bars(axes, labels, values, margins, text.units(explanation), left=ends[1:])
        if gap:
            bars[-1].set_color("0.7")
        for index, step in enumerate(steps):
            tip = (max(ends[index] + step.margin, ends[index + 1]), index)
            axes.annotate(f"{step.value:+.3g}", tip, (4, 0), textcoords="offset points", va="center", fontsize=9)
        # A thin line joins each bar to the next.
        axes.vlines(ends[1:-1], np.arange(len(steps) - 1), np.arange(1, len(steps)), color="0.5", linewidth=0.7)
        _mark(axes, "prediction", prediction, y=-0.85)
        _mark(axes, "base", base, y=len(steps) - 0.15)
        axes.use_sticky_edges = False
        axes.margins(x=0.14)
        axes.set_ylim(len(steps) + 0.3, -1.3)
    return figure


def _feature_steps(explanation: Explanation, row: int, k: int) -> list[_Step]:
    """The `k` greatest features, then all the others as one."""
    top = explanation.top(k, explanation.targets[row])
    steps = [_Step(text.feature_label(explanation, entry.feature), entry.value, text.margin_of(entry)) for entry in top]
    n_others = explanation.values.shape[1] - len(top)
    if n_others:
        noun = "feature" if n_others == 1 else "features"
        total = float(explanation.values[row].double().sum())
        steps.append(_Step(f"{n_others:,} other {noun}", total - sum(entry.value for entry in top)))
    return steps


def _unexplained(explanation: Explanation, row: int) -> float:
    """SHAP's values lead all the way from the base to the prediction. LIME's line need not pass through the input."""
    values = explanation.values[row]
    prediction = float(explanation.prediction[row])
    gap = prediction - float(explanation.base[row]) - float(values.double().sum())
    rounding = _VALUES_ROUNDING * float(values.abs().sum()) + _PREDICTION_ROUNDING * abs(prediction)
    if abs(gap) > rounding:
        return gap
    return 0.0


def _mark(axes: Axes, name: str, value: float, y: float) -> None:
    """A dotted line at a value, with its label at the height `y`."""
    axes.axvline(value, color="0.4", linewidth=0.8, linestyle=":")
    box = {"facecolor": "white", "linewidth": 0, "pad": 1}
    axes.text(value, y, f"{name} {text.number(value)}", ha="center", va="center", fontsize=9, bbox=box)
