"""The README's figure of error against calls and against time."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from benchmarks.harness import geometric_mean

# By method and estimator: for each game, the error and seconds at each budget.
Curves = Mapping[tuple[str, str], Sequence[Mapping[int, tuple[float, float]]]]


def draw_curves(curves: Curves, path: Path) -> None:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    by_calls, by_time = figure.subplots(1, 2, sharey=True)
    for (method, name), games in curves.items():
        budgets = sorted(set.intersection(*map(set, games)))
        errors, times = (
            [geometric_mean(game[budget][part] for game in games) for budget in budgets] for part in (0, 1)
        )
        ours = name == "gpuxai"
        for axes, x in ((by_calls, budgets), (by_time, times)):
            colour = "#b2182b" if method == "shap" else "#2166ac"
            axes.loglog(
                x, errors, "o-" if ours else "s--", color=colour, label=f"gpuxai {method.upper()}" if ours else name
            )
    for axes, label in ((by_calls, "model calls"), (by_time, "seconds")):
        axes.set_xlabel(label)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
            axis.set_minor_locator(NullLocator())
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    by_calls.set_ylabel("relative squared error")
    figure.legend(*by_calls.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)
