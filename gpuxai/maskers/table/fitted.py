"""Matching the background's columns to those that an estimator was fitted on."""

import importlib
import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuxai.core.model import ModelAdapter
from gpuxai.maskers.table.column import Column
from gpuxai.maskers.table.columns import ModelColumns, Schema
from gpuxai.maskers.table.libraries import NUMPY, PANDAS, POLARS, Library


def schema_for(schema: Schema, model: ModelAdapter) -> Schema:
    """A schema that encodes rows alike, and decodes them as the model takes them. It is this one if that does."""
    if model.takes_tensors:
        return schema.for_module()
    if model.fitted_columns is not None:
        return _for_named_columns(schema, list(model.fitted_columns))
    # scikit-learn keeps a frame's names only if they are all text, so a model may have been fitted on any other.
    has_text_names = all(isinstance(name, str) for name in schema.names)
    if model.was_fitted_on_array and schema.library is not NUMPY and has_text_names:
        every_column = tuple(range(len(schema.columns)))
        return replace(schema, model_columns=ModelColumns(every_column, schema.names, NUMPY))
    return schema


def _for_named_columns(schema: Schema, fitted: list[str]) -> Schema:
    indices = fitted_indices(schema.names if schema.named else None, len(schema.columns), fitted)
    if schema.library.is_frame:
        if indices is None or indices == tuple(range(len(schema.columns))):
            return schema  # the model itself says what it makes of a frame that lacks some of its columns
        names = tuple(schema.names[index] for index in indices)
        return replace(schema, model_columns=ModelColumns(indices, names, schema.library))

    if indices is None and len(fitted) != len(schema.columns):
        raise ValueError(
            f"The model was fitted on the {len(fitted)} columns {fitted[:30]}, and the background has "
            f"{len(schema.columns)}. Give it those, or name its own with feature_names."
        )
    columns = tuple(map(_with_own_dtype, schema.columns))
    if not schema.named:
        columns = tuple(replace(column, name=name) for column, name in zip(columns, fitted, strict=True))
    model_columns = ModelColumns(indices or tuple(range(len(fitted))), tuple(fitted), _installed_frames())
    return replace(schema, columns=columns, named=True, as_tensor=False, model_columns=model_columns)


def fitted_indices(names: Sequence[Any] | None, n_columns: int, fitted: Sequence[str]) -> tuple[int, ...] | None:
    """The index among `names` of each of the model's columns, or None if they do not name them all."""
    if names is None:
        return None
    index_of = {str(name).replace(" ", "_"): index for index, name in enumerate(names)}  # as LightGBM spells them
    index_of |= {str(name): index for index, name in enumerate(names)}
    if all(name in index_of for name in fitted):
        return tuple(index_of[name] for name in fitted)

    is_out_of_place = any(index_of.get(name, place) != place for place, name in enumerate(fitted))
    if len(fitted) == n_columns and is_out_of_place:
        missing = [name for name in fitted if name not in index_of]
        raise ValueError(
            f"The background lacks the columns {missing[:5]}, on which the model was fitted. Give it those."
        )
    return None


def _with_own_dtype(column: Column) -> Column:
    """An array with any text holds its numbers as objects, which the frame that the model was fitted on did not."""
    if column.levels is None and column.dtype.kind == "O":
        return replace(column, dtype=np.dtype(float), holds_int_objects=False)
    return column


def _installed_frames() -> Library:
    """An estimator does not say which library's frame it was fitted on, and takes either."""
    for module, library in (("pandas", PANDAS), ("polars", POLARS)):
        if importlib.util.find_spec(module) is not None:
            importlib.import_module(module)
            return library
    return NUMPY
