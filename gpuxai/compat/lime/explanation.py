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
from gpuxai.io.atomic import atomic_file
from gpuxai.plots.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
    predict_proba: Array  # classification only
    predicted_value: float  # these three are for regression only
    min_value: float
    max_value: float

    def __init__(self, domain_mapper: DomainMapper, mode: str, class_names: list[Any]) -> None:
        super().__init__()
        self.domain_mapper, self.mode, self.class_names = domain_mapper, mode, class_names

    def available_labels(self) -> list[int]:
        if self.mode == "regression":
            raise NotImplementedError("A regression has no labels. Call as_list() without one.")
        return list(self.top_labels or self.local_exp)

    def as_map(self) -> dict[int, Weights]:
        """For each label, (feature id, weight) pairs."""
        return self.local_exp

    def as_list(self, label: int = 1, **kwargs: Any) -> list[tuple[str, float]]:
        """(name, weight) pairs, greatest absolute weight first. For a text, `positions=True` adds each offset."""
        weights = self._weights(self.dummy_label if self.mode == "regression" else label)
        return [(name, float(weight)) for name, weight in self.domain_mapper.map_exp_ids(weights, **kwargs)]

    def _title(self, label: int) -> str:
        return "Local explanation" + ("" if self.mode == "regression" else f" for class {self.class_names[label]}")

    def as_pyplot_figure(self, label: int = 1, figsize: tuple[float, float] | None = None, **kwargs: Any) -> Figure:
        """The weights of `as_list` as bars, in lime's colours: green for, and red against."""
        from gpuxai.plots.canvas import canvas
        from gpuxai.plots.figure import draw_bars

        names, weights = zip(*self.as_list(label, **kwargs), strict=True)
        with canvas(None, *(figsize or (6.4, max(3.2, 1.4 + 0.25 * len(names)))), keep_open=True) as figure:
            axes = figure.subplots()
            bars = draw_bars(axes, [printable(name, 48) for name in names], weights, [], "weight")
            for bar, weight in zip(bars, weights, strict=True):
                bar.set_facecolor("tab:green" if weight > 0 else "tab:red")
            axes.set_title(printable(self._title(label), 80))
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
            shown, row = [self.dummy_label], 0
            values = [("min", self.min_value), ("predicted", self.predicted_value), ("max", self.max_value)]
            panels += [markup.bars("Predicted value", values, signed=False)] * bool(show_predicted_value)
        else:
            shown = list(() if labels is None else labels) or self.available_labels()
            self._weights(shown[0])
            row, best = self.native.row(shown[0]), (-self.predict_proba).argsort(kind="stable")[:5]
            values = [(self.class_names[label], self.predict_proba[label]) for label in best]
            panels += [markup.bars("Prediction probabilities", values, signed=False)] * bool(predict_proba)
        panels += [markup.bars(self._title(label), self.as_list(label), signed=True) for label in shown]
        return markup.page([*panels, self.domain_mapper.html(self.native, row, self.local_exp[shown[0]], **kwargs)])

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
