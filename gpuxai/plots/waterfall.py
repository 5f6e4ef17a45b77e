"""The steps from an explanation's base to its prediction."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from gpuxai.core.checks import whole_number
from gpuxai.core.explanation import Z95, Explanation
from gpuxai.plots import text
from gpuxai.plots.canvas import canvas
from gpuxai.plots.figure import MOST_BARS, caption, draw_bars


def waterfall(explanation: Explanation, row: int, k: int, path: Any) -> Figure:
    if explanation.rule is not None:
        raise ValueError("A rule has no steps that lead to the prediction. Use plot() for it.")
    top = explanation.top(whole_number("k", k, 1, MOST_BARS), explanation.targets[row])
    base, prediction = float(explanation.base[row]), float(explanation.prediction[row])
    steps = [(text.feature_label(explanation, one.feature), one.value, Z95 * (one.stderr or 0)) for one in top]
    total = float(explanation.values[row].double().sum())
    if rest := explanation.values.shape[1] - len(top):
        steps.append((f"{rest:,} other feature{'s' * (rest > 1)}", total - sum(one.value for one in top), 0.0))
    # SHAP's values account for the whole gap. LIME's line need not pass through the input.
    missed = prediction - base - total
    if unexplained := abs(missed) > 1e-4 * float(explanation.values[row].abs().sum()) + 1e-6 * abs(prediction):
        steps.append(("not explained", missed, 0.0))
    labels, values, margins = zip(*steps, strict=True)
    ends = prediction - np.cumsum([0, *values])  # the greatest step is drawn on top, and taken last

    with canvas(path, 8, 1.9 + 0.3 * len(steps)) as figure:
        caption(figure, explanation, row)
        axes = figure.subplots()
        bars = draw_bars(axes, labels, values, margins, text.units(explanation), left=ends[1:])
        if unexplained:
            bars[-1].set_color("0.7")
        for place, (value, margin) in enumerate(zip(values, margins, strict=True)):
            tip = max(ends[place] + margin, ends[place + 1])
            axes.annotate(f"{value:+.3g}", (tip, place), (4, 0), textcoords="offset points", va="center", fontsize=9)
        axes.vlines(ends[1:-1], np.arange(len(steps) - 1), np.arange(1, len(steps)), color="0.5", linewidth=0.7)
        for name, value, height in (("prediction", prediction, -0.85), ("base", base, len(steps) - 0.15)):
            axes.axvline(value, color="0.4", linewidth=0.8, linestyle=":")
            box = {"facecolor": "white", "linewidth": 0, "pad": 1}
            axes.text(value, height, f"{name} {text.number(value)}", ha="center", va="center", fontsize=9, bbox=box)
        axes.use_sticky_edges = False
        axes.margins(x=0.14)
        axes.set_ylim(len(steps) + 0.3, -1.3)
    return figure
