"""The rows of a table for `explain_many`, whichever library holds them."""

from collections.abc import Iterator
from typing import Any

from narwhals import dependencies

from gpuxai.io.arrays import collected, is_frame, is_sparse, records
from gpuxai.io.sources import RowSource


class TableSource(RowSource):
    def __init__(self, inputs: Any, targets: Any, shareable: bool) -> None:
        if dependencies.is_polars_series(inputs):
            raise ValueError("This is one row. Use explain, or give a table of rows.")
        if is_frame(inputs) or (is_sparse(inputs) and inputs.ndim == 2):
            inputs = _Rows(collected(inputs))
        if hasattr(targets, "to_pylist"):  # Arrow's arrays yield scalars of their own
            targets = targets.to_pylist()
        super().__init__(inputs, targets, shareable)

    def _split(self, entry: Any) -> tuple[Any, Any]:
        """A frame of one row is that row, and no batch to iterate over."""
        if is_frame(entry) and len(entry) == 1:
            return next(records(entry)), None
        return super()._split(entry)


class _Rows:
    """A frame's rows as mappings, or those of a sparse matrix as sparse rows."""

    def __init__(self, table: Any) -> None:
        self._table = table
        self.shape = table.shape

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        if is_sparse(self._table):
            yield from self._table.tocsr()
        else:
            yield from records(self._table)
