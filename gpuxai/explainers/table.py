"""Explaining models of tables."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from gpuxai.core.checks import one_of, whole_number
from gpuxai.core.explanation import Cells, Explanation
from gpuxai.core.game import Masker
from gpuxai.engine.model import Model, predict_function
from gpuxai.engine.outputs import Output, Target
from gpuxai.explainers.base import ClassNames, Explainer
from gpuxai.explainers.pipeline import Item
from gpuxai.explainers.request import Request
from gpuxai.explainers.trees import explain_trees
from gpuxai.io.sources import RowSource
from gpuxai.maskers.table.background import Background, Groups
from gpuxai.maskers.table.bins import BinMasker, Binning
from gpuxai.maskers.table.columns import Schema
from gpuxai.maskers.table.rows import RowMasker, TableMasker
from gpuxai.maskers.table.similar import Donors, SimilarMasker
from gpuxai.methods import Anchors, Lime, Tree
from gpuxai.plots.text import stated


class TabularExplainer(Explainer):
    """Explains a model's predictions by the columns of a row.

    A row is a tensor, array or list in the background's order, or a Series, mapping or one-row DataFrame, which is
    aligned by name.

    Args:
        model: a module, which gets tensors; or a scikit-learn estimator, a Pipeline or any function, which gets
            rows of the background's own kind, with its columns and types.
        background: typical rows, such as the training data, as a DataFrame, array or tensor. They stand in for
            hidden columns.
        fill: "background", or "similar" to fill hidden columns from rows that resemble this one in the kept ones.
        weights: one for each background row.
        n_background: summarise the background as this many of its rows, weighted by k-means.
        feature_names: the columns' names, for an array or tensor.
        groups: columns that form one feature, such as a one-hot code: `{"colour": ["red", "green"]}`.
        categorical: columns whose numbers are codes, which LIME must not put in ranges.
        n_bins: the ranges that LIME cuts each other column of numbers into.
        precision: "auto" is the model's own here, as 16 bits cannot hold a table's numbers.
        output, class_names, device, batch_size, compile: as for `ImageExplainer`.
    """

    def __init__(
        self,
        model: Any,
        background: Any,
        *,
        fill: str = "background",
        weights: Any = None,
        n_background: int | None = None,
        feature_names: Sequence[str] | None = None,
        groups: Groups | None = None,
        categorical: Iterable[Any] = (),
        n_bins: int = 4,
        output: Output = "raw",
        class_names: ClassNames | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        compile: bool = False,
    ) -> None:
        function = predict_function(model)
        precision = "full" if precision == "auto" else precision
        running = Model(
            function, output=output, device=device, precision=precision, batch_size=batch_size, compile=compile
        )
        super().__init__(model, running, class_names)
        for_module = isinstance(function, nn.Module) or (running.module is not None and function.__name__ == "forward")
        schema, rows = Schema.of(background, feature_names, for_module)
        size = None if n_background is None else whole_number("n_background", n_background, 1)
        self._background = Background(schema, rows, weights, size, groups)
        self._home = background.device if isinstance(background, Tensor) else torch.device("cpu")
        self._categorical = self._background.find(categorical, "categorical")
        self._n_bins = whole_number("n_bins", n_bins, 2, 1000)
        one_of("fill", fill, ("background", "similar"))
        self._donors = Donors(self._background, self._categorical) if fill == "similar" else None

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The columns' names, with each group in the place of its first column."""
        return self._background.names

    @functools.cached_property
    def _binning(self) -> Binning:
        return Binning(self._background, self._categorical, self._n_bins)

    def _witness(self) -> Any:
        columns, row = self._background.schema.columns, self._background.data[:1].numpy()
        return [column.decode(numbers)[0] for column, numbers in zip(columns, row.T, strict=True)]

    def _identity(self, witness: Item) -> dict[str, Any]:
        return super()._identity(witness) | {"background": self._background.digest}

    def _source(self, inputs: Any, targets: Any, shareable: bool) -> RowSource:
        return RowSource(inputs, targets, shareable)

    def _prepare(self, row: Any, target: Target, request: Request) -> Item:
        background = self._background
        schema, numbers = background.schema.encode(row)
        played = background.varying(numbers)
        masking: dict[str, Any] = {"data_rows": len(background.data), "fill": "background"}
        if self._donors is not None:
            if isinstance(request.method, Anchors | Tree):
                raise ValueError(f"method={request.method.name!r} has no similar fill. Use 'shap', or leave fill out.")
            masker: RowMasker = SimilarMasker(background, schema, numbers, played, self._home, donors=self._donors)
            masking |= {"fill": "similar", "background_rows": masker.n_backgrounds, "categorical": self._categorical}
        elif (anchors := isinstance(request.method, Anchors)) or isinstance(request.method, Lime):
            masker = BinMasker(
                background, schema, numbers, played, self._home, binning=self._binning, real_rows=anchors
            )
            masking |= {"n_bins": self._n_bins, "categorical": self._categorical}
        else:
            masker = TableMasker(background, schema, numbers, played, self._home)
            masking |= {"background_rows": masker.n_backgrounds, "weighted": masker.weights is not None}
        return Item(
            masker=masker,
            budget=request.budget_for(masker),
            feature_names=background.names,
            target=target,
            masking=masking,
            input=self._cells(masker),
            played=played if len(played) < len(background.names) else None,
        )

    def _cells(self, masker: RowMasker) -> Cells:
        columns, numbers = masker.schema.columns, masker.row.tolist()
        values, conditions = [], []
        for name, places in zip(self._background.names, self._background.members, strict=True):
            cells = [columns[place].show(numbers[place]) for place in places]
            one_hot = len(cells) > 1 and cells.count(1) == 1 and cells.count(0) == len(cells) - 1
            if one_hot:
                value: Any = str(columns[places[cells.index(1)]].name)
            else:
                value = cells[0] if len(cells) == 1 else ", ".join(stated("", cell).lstrip(" =") for cell in cells)
            values.append(value)
            if isinstance(masker, BinMasker) and not one_hot:
                conditions.append(" and ".join(masker.binning.condition(p, columns[p], numbers[p]) for p in places))
            else:
                conditions.append(stated(name, value))
        return Cells(tuple(values), tuple(conditions))

    def _alternatives(self, masker: Masker) -> Sequence[Masker]:
        own = cast(RowMasker, masker)
        embeds = self._model.module is not None and any(
            isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in self._model.module.modules()
        )
        whole = embeds and getattr(own.schema.dtype, "kind", "") in ("i", "u")
        return [replace(own, as_given=True), own] if whole else [own]

    def _explain_group(
        self, items: Sequence[Item], request: Request, advance: Callable[[float], Any] = lambda rows: None
    ) -> list[Explanation]:
        if isinstance(request.method, Tree):
            return explain_trees(self, self._background, items, request, request.method)
        return super()._explain_group(items, request, advance)
