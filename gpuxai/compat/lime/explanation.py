"""lime's result for a text or a row."""

from __future__ import annotations

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuxai.compat.lime import markup
from gpuxai.compat.lime.base import Array, Fitted, Weights
from gpuxai.core.explanation import Explanation as Native
from gpuxai.core.targets import Column
from gpuxai.io.atomic import atomic_file
from gpuxai.plots.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CLASSES_SHOWN = 5  # among a page's prediction probabilities
_MOST_NAME_CHARACTERS = 48  # beside a figure's bar
_MOST_TITLE_CHARACTERS = 80


class DomainMapper(ABC):
    """Names the features of one input, and shows it. Each kind of input has its own keywords."""

    @abstractmethod
    def map_exp_ids(self, exp: Weights) -> list[tuple[str, float]]:
        """The weights, with names in place of ids."""

    @abstractmethod
    def html(self, native: Native, row: int, exp: Weights) -> str:
        """The input, marked with the weights of one of the native explanation's rows."""


class Explanation(Fitted):
    """The weights of a text's words or a row's columns. A regression has them under label 1, and negated under 0."""

    dummy_label = 1

    # A classification has this,
    predict_proba: Array
    # and a regression has these.
    predicted_value: float
    min_value: float
    max_value: float

    def __init__(self, domain_mapper: DomainMapper, mode: str, class_names: list[Any]) -> None:
        super().__init__()
        self.domain_mapper = domain_mapper
        self.mode = mode
        self.class_names = class_names

    def available_labels(self) -> list[int]:
        if self.mode == "regression":
            raise NotImplementedError("A regression has no labels. Call as_list() without one.")
        return list(self.top_labels or self.local_exp)

    def as_map(self) -> dict[int, Weights]:
        """For each label, (feature id, weight) pairs."""
        return self.local_exp

    def as_list(self, label: int = 1, **kwargs: Any) -> list[tuple[str, float]]:
        """(name, weight) pairs, greatest absolute weight first. For a text, `positions=True` adds each offset."""
        if self.mode == "regression":
            label = self.dummy_label
        named = self.domain_mapper.map_exp_ids(self._weights(label), **kwargs)
        return [(name, float(weight)) for name, weight in named]

    def _title(self, label: int) -> str:
        if self.mode == "regression":
            return "Local explanation"
        return f"Local explanation for class {self.class_names[label]}"

    def as_pyplot_figure(self, label: int = 1, figsize: tuple[float, float] | None = None, **kwargs: Any) -> Figure:
        """The weights of `as_list` as bars, in lime's colours: green for, and red against."""
        from gpuxai.plots.canvas import canvas
        from gpuxai.plots.figure import draw_bars

        names, weights = zip(*self.as_list(label, **kwargs), strict=True)
        bar_names = [printable(name, _MOST_NAME_CHARACTERS) for name in names]
        width, height = figsize or _figure_size(len(names))
        with canvas(None, width, height, keep_open=True) as figure:
            axes = figure.subplots()
            bars = draw_bars(axes, bar_names, weights, [], "weight")
            for bar, weight in zip(bars, weights, strict=True):
                bar.set_facecolor("tab:green" if weight > 0 else "tab:red")
            axes.set_title(printable(self._title(label), _MOST_TITLE_CHARACTERS))
        return figure

    def as_html(
        self,
        labels: Iterable[int] | None = None,
        predict_proba: bool = True,
        show_predicted_value: bool = True,
        **kwargs: Any,
    ) -> str:
        """A page without scripts: the prediction, each label's weights, and the input as the first label sees it.

        A text takes `text` and `opacity`; a row takes `show_table` and `show_all`.
        """
        panels = []
        if self.mode == "regression":
            labels = [self.dummy_label]
            if show_predicted_value:
                panels.append(self._predicted_value_panel())
        else:
            labels = [] if labels is None else list(labels)
            labels = labels or self.available_labels()
            if predict_proba:
                panels.append(self._probabilities_panel())
        for label in labels:
            weights = self.as_list(label)
            panels.append(markup.bars(self._title(label), weights, signed=True))

        native_row = 0 if self.mode == "regression" else self.native.row(Column(labels[0]))
        panels.append(self.domain_mapper.html(self.native, native_row, self.local_exp[labels[0]], **kwargs))
        return markup.page(panels)

    def _predicted_value_panel(self) -> str:
        values = [("min", self.min_value), ("predicted", self.predicted_value), ("max", self.max_value)]
        return markup.bars("Predicted value", values, signed=False)

    def _probabilities_panel(self) -> str:
        likeliest = (-self.predict_proba).argsort(kind="stable")[:_MOST_CLASSES_SHOWN]
        values = [(self.class_names[label], self.predict_proba[label]) for label in likeliest]
        return markup.bars("Prediction probabilities", values, signed=False)

    def save_to_file(self, file_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Write `as_html`, whose arguments follow the path."""
        page = self.as_html(*args, **kwargs)
        with atomic_file(Path(file_path)) as file:
            file.write(page.encode(errors="replace"))

    def show_in_notebook(self, *args: Any, **kwargs: Any) -> None:
        """Display `as_html`, whose arguments these are."""
        try:
            display = importlib.import_module("IPython.display")
        except ModuleNotFoundError:
            raise ImportError("show_in_notebook needs IPython. Outside a notebook, use save_to_file.") from None
        display.display(display.HTML(self.as_html(*args, **kwargs)))


def _figure_size(n_bars: int) -> tuple[float, float]:
    """In inches: Matplotlib's usual width, and a height that gives each bar a quarter of an inch."""
    return 6.4, max(3.2, 1.4 + 0.25 * n_bars)
