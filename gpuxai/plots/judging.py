"""The figures that judge explanations."""

import os
from collections.abc import Mapping, Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from gpuxai.core.explanation import Explanation
from gpuxai.plots import text
from gpuxai.plots.canvas import canvas
from gpuxai.plots.overlay import COLOURS, view


def plot_curves(
    shares: Tensor, curves: Mapping[str, tuple[Tensor, Tensor | None]], output: str, path: str | os.PathLike[str] | None
) -> Figure:
    with canvas(path, 9, 3.6) as figure:
        for axes, (name, (curve, chance)) in zip(figure.subplots(1, 2, sharey=True), curves.items(), strict=True):
            axes.plot(shares, curve, color=COLOURS(0.9), label=f"heatmap, area {torch.trapezoid(curve, shares):.3g}")
            if chance is not None:
                axes.plot(
                    shares,
                    chance,
                    "--",
                    color="0.45",
                    label=f"random order, area {torch.trapezoid(chance, shares):.3g}",
                )
            deleting = name == "deletion"
            axes.set_title(f"{name.capitalize()}: {'lower' if deleting else 'higher'} is better")
            axes.set_xlabel(f"share of pixels {'hidden' if deleting else 'shown'}")
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(frameon=False)
        figure.axes[0].set_ylabel(text.UNITS.get(output, output))
    return figure


def plot_side_by_side(rows: Sequence[Mapping[str, Explanation]], path: str | os.PathLike[str] | None) -> Figure:
    """A row per image and a column per label. Each heatmap has its own scale."""
    with canvas(path, 2.3 * (len(rows[0]) + 1), 2.5 * len(rows) + 0.3) as figure:
        for cells, row in zip(figure.subplots(len(rows), len(rows[0]) + 1, squeeze=False), rows, strict=True):
            first = next(iter(row.values()))
            cells[0].imshow(view(first, 0, 448).picture)
            cells[0].set_title(text.printable(first.target_names[0], 26), fontweight="bold", fontsize=10)
            for axes, (label, explanation) in zip(cells[1:], row.items(), strict=True):
                axes.imshow(view(explanation, 0, 448).overlay)
                axes.set_title(text.printable(label, 30), fontsize=10)
        for axes in figure.axes:
            axes.set_axis_off()
        figure.supxlabel(
            "Red counts for the class and blue against it, each picture on its own scale.", fontsize=9, color="0.35"
        )
    return figure
