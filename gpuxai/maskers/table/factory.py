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
from gpuxai.io.arrays import is_sparse
from gpuxai.maskers.factory import MaskerFactory
from gpuxai.maskers.table.background import Background, Groups
from gpuxai.maskers.table.binning import Binning
from gpuxai.maskers.table.bins import BinMasker
from gpuxai.maskers.table.cells import describe_row
from gpuxai.maskers.table.columns import Column, Schema
from gpuxai.maskers.table.fitted import schema_for
from gpuxai.maskers.table.rows import RowMasker, ShuffleMasker, TableMasker
from gpuxai.maskers.table.similar import NeighbourIndex, SimilarMasker
from gpuxai.maskers.table.source import TableSource
from gpuxai.maskers.table.sparse import sparse_masker
from gpuxai.maskers.table.sparse_background import SparseBackground

_MOST_BINS = 1000


class Table(MaskerFactory):
    """Makes a feature of each column of a row, and hides it behind the values of other rows.

        explainer = gpuxai.Explainer(model, gpuxai.maskers.Table(training_rows, n_background=50))

    A row is a tensor, array or list in the background's order. One with names, such as a mapping, a named tuple or a
    frame of one row, is aligned by them. A module is given tensors. Any other model is given the background's own kind
    of table, with its columns and dtypes.

    Call it on a row to see what the model will be given, here with the first background row:

        masker = gpuxai.maskers.Table([[0, 0, 0]])([1, 2, 3])
        masker.render(torch.tensor([[True, False, True]]))  # array([[1, 0, 3]])

    A column that equals the row's value in all of the background has no place in a mask, as hiding it changes nothing.

    Args:
        background: typical rows, such as the training data, which stand in for hidden columns: a frame of pandas,
            polars or Arrow, an array, a tensor or a SciPy sparse matrix.
        fill: "background", or "similar" to fill hidden columns from rows that resemble this one in the kept ones.
        weights: one for each background row.
        n_background: summarise the background as this many of its rows, weighted by k-means; if it is sparse, drawn
            at random.
        feature_names: the columns' names, for a background that has none.
        groups: columns that form one feature, such as a one-hot code: `{"colour": ["red", "green"]}`.
        categorical: columns whose numbers are codes, which LIME must not put in ranges.
        n_bins: the ranges that LIME cuts each other column of numbers into.

    Attributes:
        table: the background's rows, dense or sparse, with their weights and features.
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

        self.input_device = background.device if isinstance(background, Tensor) else torch.device("cpu")
        self.categorical: list[int] = []
        self._neighbours: NeighbourIndex | None = None
        self.table: Background | SparseBackground
        if is_sparse(background):
            if fill == "similar" or groups or list(categorical):
                raise ValueError(
                    "A sparse background takes no groups, categorical or fill='similar'. Leave them out, or explain "
                    "the whole Pipeline on the table from before its encoder."
                )
            self.table = SparseBackground(background, weights, n_background, feature_names)
            return

        self._user_schema, rows = Schema.of(background, feature_names)
        self.table = Background(self._user_schema, rows, weights, n_background, groups)
        self.categorical = self.background.column_indices(categorical, "categorical")
        if fill == "similar":
            self._neighbours = NeighbourIndex(self.background, self.categorical)

    @property
    def background(self) -> Background:
        """`table`, for work that needs it to be dense."""
        if isinstance(self.table, SparseBackground):
            raise TypeError(
                "This needs a dense background, and this one is sparse. Use explain_many and gpuxai.summarise, "
                "or make the background dense with .toarray()."
            )
        return self.table

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.table, SparseBackground)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The columns' names, with each group in the place of its first column."""
        return self.table.names

    @functools.cached_property
    def binning(self) -> Binning:
        """The bins of LIME and anchors, which are made on first use."""
        return Binning(self.background, self.categorical, self._n_bins)

    def __call__(self, row: Any, method: Method | None = None, /) -> DeviceMasker:
        needs = Needs() if method is None else method.requirements()
        if isinstance(self.table, SparseBackground):
            return sparse_masker(self.table, row, needs)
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
        bound = copy.copy(self)
        if isinstance(self.table, SparseBackground):
            bound.table = self.table.for_model(model)
            return bound
        schema = schema_for(self._user_schema, model)
        if schema is self.table.schema:
            return self
        bound.table = self.table.with_schema(schema)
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

    def source(self, inputs: Any, targets: Any, shareable: bool, /) -> TableSource:
        return TableSource(inputs, targets, shareable)

    def reference_input(self) -> Any:
        """The first row of the data."""
        if isinstance(self.table, SparseBackground):
            return self.table.rows[[0]]
        return list(map(Column.value, self.background.schema.columns, self.background.data[0].tolist()))

    def fingerprint(self, reference: DeviceMasker) -> dict[str, Any]:
        return {"background": self.table.digest}

    def whole_rows(self, background: Background) -> DeviceMasker:
        """A masker that shows the model rows as they are: the empty mask with background i renders row i."""
        return TableMasker(**self._whole_table_fields(background))

    def shuffled(self, table: Background, permutations: Tensor) -> DeviceMasker:
        """A masker for permutation importance, which shuffles the hidden features among a table's N rows.

        `permutations` is `[repeats * N]`. Background i is row `i % N`, with the hidden features of `permutations[i]`.
        """
        return ShuffleMasker(**self._whole_table_fields(table), permutations=permutations)

    def _whole_table_fields(self, table: Background) -> dict[str, Any]:
        """For a masker with every feature active. It explains no row of its own, so the last stands for one."""
        return self._masker_fields(table, table.schema, table.rows[-1], torch.arange(len(table.names)))

    def _masker_fields(self, background: Background, schema: Schema, row: Tensor, active: Tensor) -> dict[str, Any]:
        """The arguments that every `RowMasker` takes."""
        return {
            "background": background,
            "schema": schema,
            "row": row,
            "active": active,
            "input_device": self.input_device,
        }
