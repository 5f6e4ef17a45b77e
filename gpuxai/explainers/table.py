"""Explaining models of tables."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gpuxai.core.model import Output
from gpuxai.explainers.explainer import ClassNames, Explainer
from gpuxai.maskers.table.background import Groups
from gpuxai.maskers.table.factory import Table


class TabularExplainer(Explainer):
    """Explains a model's predictions by the columns of a row: `Explainer(model, maskers.Table(...))`.

    A row is a tensor, array or list in the background's order. One with names, such as a mapping, a named tuple or a
    frame of one row, is aligned by them.

    Args:
        model: a module, which gets tensors; or a scikit-learn estimator, a Pipeline or any function, which gets
            rows of the background's own kind, with its columns and types.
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
        precision: "auto" is the model's own here, as 16 bits cannot hold a table's numbers.
        output, scores, class_names, device, batch_size, compile: as for `Explainer`.
    """

    masker: Table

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
        scores: str | None = None,
        class_names: ClassNames | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        compile: bool = False,
    ) -> None:
        masker = Table(
            background,
            fill=fill,
            weights=weights,
            n_background=n_background,
            feature_names=feature_names,
            groups=groups,
            categorical=categorical,
            n_bins=n_bins,
        )
        super().__init__(
            model,
            masker,
            output=output,
            scores=scores,
            class_names=class_names,
            device=device,
            precision=precision,
            batch_size=batch_size,
            compile=compile,
        )

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The columns' names, with each group in the place of its first column."""
        return self.masker.feature_names
