"""The figures that judge explanations."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from gpuxai.core.explanation import Explanation
from gpuxai.plots import text
from gpuxai.plots.canvas import Destination, canvas
from gpuxai.plots.overlay import COLOURS, view

_PICTURE_SIDE = 448  # pixels, at most
# Each curve's title, and the label of its x axis.
_CURVE_LABELS = {
    "deletion": ("Deletion: lower is better", "share of pixels hidden"),
    "insertion": ("Insertion: higher is better", "share of pixels shown"),
}


def plot_curves(
    shares: Tensor, curves: Mapping[str, tuple[Tensor, Tensor | None]], output: str, destination: Destination
) -> Figure:
    """`curves` has, for "deletion" and "insertion", the outputs in the heatmap's order and perhaps in a random one."""
    with canvas(destination, 9, 3.6) as figure:
        for axes, name in zip(figure.subplots(1, 2, sharey=True), curves, strict=True):
            _draw_curves(axes, shares, *curves[name])
            title, x_label = _CURVE_LABELS[name]
            axes.set_title(title)
            axes.set_xlabel(x_label)
        figure.axes[0].set_ylabel(text.UNITS.get(output, output))
    return figure


def _draw_curves(axes: Axes, shares: Tensor, by_heatmap: Tensor, by_chance: Tensor | None) -> None:
    area = torch.trapezoid(by_heatmap, shares)
    axes.plot(shares, by_heatmap, color=COLOURS(0.9), label=f"heatmap, area {area:.3g}")
    if by_chance is not None:
        area = torch.trapezoid(by_chance, shares)
        axes.plot(shares, by_chance, "--", color="0.45", label=f"random order, area {area:.3g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def plot_side_by_side(rows: Sequence[Mapping[str, Explanation]], destination: Destination) -> Figure:
    """A row per image: the picture, then a heatmap for each label. Each heatmap has its own scale."""
    n_columns = 1 + len(rows[0])
    with canvas(destination, 2.3 * n_columns, 2.5 * len(rows) + 0.3) as figure:
        grid = figure.subplots(len(rows), n_columns, squeeze=False)
        for (picture_axes, *heatmap_axes), row in zip(grid, rows, strict=True):
            first = next(iter(row.values()))
            picture_axes.imshow(view(first, 0, _PICTURE_SIDE).picture)
            picture_axes.set_title(text.printable(first.target_names[0], 26), fontweight="bold", fontsize=10)
            for axes, (label, explanation) in zip(heatmap_axes, row.items(), strict=True):
                axes.imshow(view(explanation, 0, _PICTURE_SIDE).overlay)
                axes.set_title(text.printable(label, 30), fontsize=10)
        for axes in figure.axes:
            axes.set_axis_off()
        note = "Red counts for the class and blue against it, each picture on its own scale."
        figure.supxlabel(note, fontsize=9, color="0.35")
    return figure
