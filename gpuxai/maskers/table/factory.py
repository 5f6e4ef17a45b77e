"""`gpuxai.maskers.Table`: the options for hiding columns, and the choice of a masker for each method."""

import copy
import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from gpuxai.core.checks import one_of, whole_number
from gpuxai.core.explanation import Cells
from gpuxai.core.masker import DeviceMasker
from gpuxai.core.method import Method, Needs
from gpuxai.core.model import ModelAdapter
from gpuxai.io.sources import RowSource
from gpuxai.maskers.factory import MaskerFactory
from gpuxai.maskers.table.background import Background, Groups
from gpuxai.maskers.table.binning import Binning
from gpuxai.maskers.table.bins import BinMasker
from gpuxai.maskers.table.cells import describe_row
from gpuxai.maskers.table.columns import Schema
from gpuxai.maskers.table.rows import RowMasker, ShuffleMasker, TableMasker
from gpuxai.maskers.table.similar import NeighbourIndex, SimilarMasker

_MOST_BINS = 1000


class Table(MaskerFactory):
    """Makes a feature of each column of a row, and hides it behind the values of other rows.

        explainer = gpuxai.Explainer(model, gpuxai.maskers.Table(training_rows, n_background=50))

    A row is a tensor, array or list in the background's order, or a Series, mapping or one-row DataFrame, which is
    aligned by name. A module is given tensors. Any other model is given the background's own kind of table, with its
    columns and dtypes.

    Call it on a row to see what the model will be given, here with the first background row:

        masker = gpuxai.maskers.Table([[0, 0, 0]])([1, 2, 3])
        masker.render(torch.tensor([[True, False, True]]))  # array([[1, 0, 3]])

    A column that equals the row's value in all of the background has no place in a mask, as hiding it changes nothing.

    Args:
        background: typical rows, such as the training data, as a DataFrame, array or tensor. They stand in for
            hidden columns.
        fill: "background", or "similar" to fill hidden columns from rows that resemble this one in the kept ones.
        weights: one for each background row.
        n_background: summarise the background as this many of its rows, weighted by k-means.
        feature_names: the columns' names, for an array or tensor.
        groups: columns that form one feature, such as a one-hot code: `{"colour": ["red", "green"]}`.
        categorical: columns whose numbers are codes, which LIME must not put in ranges.
        n_bins: the ranges that LIME cuts each other column of numbers into.

    Attributes:
        background: the encoded rows, with their weights and features.
        categorical: the indices of the columns that the option names.
        input_device: where the background was, and where a model that has no device of its own gets its rows.
    """

    def __init__(
        self,
        background: Any,
        *,
        fill: str = "background",
        weights: Any = None,
        n_background: int | None = None,
        feature_names: Sequence[str] | None = None,
        groups: Groups | None = None,
        categorical: Iterable[Any] = (),
        n_bins: int = 4,
    ) -> None:
        one_of("fill", fill, ("background", "similar"))
        self._n_bins = whole_number("n_bins", n_bins, 2, _MOST_BINS)
        if n_background is not None:
            n_background = whole_number("n_background", n_background, 1)

        self._user_schema, rows = Schema.of(background, feature_names)
        self.background = Background(self._user_schema, rows, weights, n_background, groups)
        self.categorical = self.background.column_indices(categorical, "categorical")
        self.input_device = background.device if isinstance(background, Tensor) else torch.device("cpu")
        self._neighbours = NeighbourIndex(self.background, self.categorical) if fill == "similar" else None

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The columns' names, with each group in the place of its first column."""
        return self.background.names

    @functools.cached_property
    def binning(self) -> Binning:
        """The bins of LIME and anchors, which are made on first use."""
        return Binning(self.background, self.categorical, self._n_bins)

    def __call__(self, row: Any, method: Method | None = None, /) -> RowMasker:
        needs = Needs() if method is None else method.requirements()
        masker = self._masker(row, needs)
        return replace(masker, cells=self.cells(masker))

    def _masker(self, row: Any, needs: Needs) -> RowMasker:
        background = self.background
        schema, numbers = background.schema.encode(row)
        for_trees = needs.reads == "trees"
        # Trees may give credit to a column that is constant in the background, if they follow their training rows.
        active = torch.arange(len(background.names)) if for_trees else background.varying(numbers)
        common = self._masker_fields(background, schema, numbers, active)
        masking: dict[str, Any] = {"data_rows": len(background.data), "fill": "background"}

        if self._neighbours is not None:
            masking |= {"fill": "similar", "background_rows": len(background.rows), "categorical": self.categorical}
            return SimilarMasker(**common, masking=masking, neighbours=self._neighbours)
        if needs.table_fill in ("bins", "real rows"):
            masking |= {"n_bins": self._n_bins, "categorical": self.categorical}
            real_rows = needs.table_fill == "real rows"
            return BinMasker(**common, masking=masking, binning=self.binning, real_rows=real_rows)
        masking |= {"background_rows": len(background.rows), "weighted": background.weights is not None}
        return TableMasker(**common, masking=masking, for_trees=for_trees)

    def cells(self, masker: RowMasker) -> Cells:
        """The masker's row in words, for the explanation. A subclass that has no use for them may skip the work."""
        return describe_row(masker)

    def bind(self, model: ModelAdapter, *, compiled: bool) -> Self:
        """This same object if it can be, so that explainers of several models share one binning."""
        schema = self._user_schema.for_module() if model.takes_tensors else self._user_schema
        if schema.container == self.background.schema.container:
            return self
        bound = copy.copy(self)
        bound.background = self.background.with_schema(schema)
        return bound

    @property
    def allows_16_bits(self) -> bool:
        """Never, as 16 bits cannot hold a table's numbers."""
        return False

    def objection(self, method: Method) -> str | None:
        needs = method.requirements()
        if self._neighbours is not None and (needs.reads == "trees" or needs.table_fill == "real rows"):
            return f"method={method.name!r} has no similar fill. Use 'shap', or leave fill out."
        if needs.reads != "trees":
            return super().objection(method)
        return None

    def source(self, inputs: Any, targets: Any, shareable: bool, /) -> RowSource:
        return RowSource(inputs, targets, shareable)

    def reference_input(self) -> list[Any]:
        """The first row of the data."""
        first_row = self.background.data[:1].numpy()
        columns = zip(self.background.schema.columns, first_row.T, strict=True)
        return [column.decode(numbers)[0] for column, numbers in columns]

    def fingerprint(self, reference: DeviceMasker) -> dict[str, Any]:
        return {"background": self.background.digest}

    def whole_rows(self, background: Background) -> DeviceMasker:
        """A masker that shows the model rows as they are: the empty mask with background i renders row i."""
        return TableMasker(**self._whole_table_fields(background))

    def shuffled(self, table: Background, permutations: Tensor) -> DeviceMasker:
        """A masker for permutation importance, which shuffles the hidden features among a table's N rows.

        `permutations` is `[repeats * N]`. Background i is row `i % N`, with the hidden features of `permutations[i]`.
        """
        return ShuffleMasker(**self._whole_table_fields(table), permutations=permutations)

    def _whole_table_fields(self, table: Background) -> dict[str, Any]:
        """For a masker with every feature active. It explains no row of its own, so the first stands for one."""
        return self._masker_fields(table, table.schema, table.rows[0], torch.arange(len(table.names)))

    def _masker_fields(self, background: Background, schema: Schema, row: Tensor, active: Tensor) -> dict[str, Any]:
        """The arguments that every `RowMasker` takes."""
        return {
            "background": background,
            "schema": schema,
            "row": row,
            "active": active,
            "input_device": self.input_device,
        }
