"""The rows of a table for `explain_many`, whichever library holds them."""

from collections.abc import Iterator, Mapping
from typing import Any

from narwhals import dependencies

from gpuxai.io.arrays import collected, is_frame, is_sparse, records
from gpuxai.io.sources import Source


class TableSource(Source):
    """A mapping or a list of values is one row, and not an input beside its label."""

    def __init__(self, inputs: Any, targets: Any, shareable: bool) -> None:
        if is_frame(inputs) or (is_sparse(inputs) and inputs.ndim == 2):
            inputs = _Rows(collected(inputs))
        elif dependencies.is_polars_series(inputs) or getattr(inputs, "ndim", 2) == 1:
            raise ValueError("This is one row. Use explain, or give a table of rows.")
        if hasattr(targets, "to_pylist"):  # Arrow's arrays yield scalars of their own
            targets = targets.to_pylist()
        super().__init__(inputs, targets, batch_ndim=2, shareable=shareable)

    def _split(self, entry: Any) -> tuple[Any, Any]:
        if is_frame(entry) and len(entry) == 1:  # it is that row, and no batch to iterate over
            return next(records(entry)), None
        if type(entry) is tuple and len(entry) == 2 and hasattr(entry[1], "iloc"):  # from iterrows
            return entry[1], None
        first = entry[0] if isinstance(entry, tuple | list) and entry else None
        labelled = getattr(first, "ndim", 0) > 0 or isinstance(first, Mapping | tuple | list)
        return super()._split(entry) if labelled else (entry, None)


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
