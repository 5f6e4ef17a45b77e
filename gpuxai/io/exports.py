"""Explanations as other libraries' types."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.explanation import Z95, Cells, Explanation, Text
from gpuxai.core.extras import import_extra


def to_frame(explanation: Explanation) -> Any:
    n_targets, n_features = explanation.values.shape
    columns = {
        "target": [target for target in explanation.targets for _ in range(n_features)],
        "target_name": [name for name in explanation.target_names for _ in range(n_features)],
        "feature": list(range(n_features)) * n_targets,
        "feature_name": list(explanation.feature_names) * n_targets,
        "value": explanation.values.flatten().numpy(),
    }
    if explanation.stderr is not None:
        columns["stderr"] = explanation.stderr.flatten().numpy()
    return import_extra("pandas").DataFrame(columns)


def to_shap(
    explanations: Explanation | Iterable[Explanation], target: int | str | None = None, *, pixels: bool = True
) -> Any:
    """A `shap.Explanation` for shap's own plots. Many explanations, such as a run's, add a first axis.

    Values are `[D]` for a table, `[tokens]` for a text and `[H, W, 3]` for an image; several targets add a last axis.
    A feature's value is shared equally among its tokens or pixels, so that sums hold. Bounds are 95% intervals.

    Args:
        target: keep only this class. Without it, rows that explain either class of two all explain the second.
            Otherwise images and texts keep their own targets, and rows of a table must have the same ones.
        pixels: False gives an image's regions, `[D]`, as the waterfall and bar plots need.
    """
    shap = import_extra("shap")
    given = [explanations] if isinstance(explanations, Explanation) else list(explanations)
    if not given or not all(isinstance(one, Explanation) for one in given):
        raise TypeError("to_shap takes an Explanation, or an iterable of at least one, as explain_many gives.")
    if len({(type(one.input), one.output) for one in given}) > 1:
        raise ValueError("These explanations differ in their kind of input or in `output`. Export each kind apart.")
    given = _aligned(given, target)
    first, names = given[0], [list(one.target_names) for one in given]
    same_targets = all(own == names[0] for own in names)
    by_column = first.segments is None and not isinstance(first.input, Text)
    if by_column and any(one.feature_names != first.feature_names for one in given):
        raise ValueError("These rows have different features. Export those of each explainer apart.")
    if not same_targets and (by_column or len(set(map(len, names))) > 1):
        raise ValueError(
            "These explanations have different targets, which shap's plots would mix. Explain one class for all, "
            "as in explain_many(rows, targets=0), or choose with target= one that they all have."
        )
    with_axis = len(names[0]) > 1 or not same_targets
    rows = [_fields(one, pixels, with_axis) for one in given]
    if first.segments is not None and pixels and len({row["values"].shape for row in rows}) > 1:
        raise ValueError("These images differ in size, and shap's image plot needs one. Export each size apart.")
    fields = {key: _stack([row[key] for row in rows]) for key in rows[0] if all(key in row for row in rows)}
    if by_column or (len(rows) == 1 and "feature_names" in fields):
        fields["feature_names"] = rows[0]["feature_names"]
    exported = shap.Explanation(**fields, output_names=names[0] if with_axis else None)
    if not same_targets:  # given names by row, shap would guess their axes from the shapes, at times wrongly
        exported.output_names = import_extra("slicer").Obj(np.array(names, object), [0, *exported.output_dims])
    # Through a batch of one, in which shap cannot take the targets' axis for the features'.
    return exported[0] if isinstance(explanations, Explanation) else exported


def _aligned(explanations: list[Explanation], target: int | str | None) -> list[Explanation]:
    if target is None and len({one.targets for one in explanations}) > 1:
        target = 1 if all(one.record.mirrored for one in explanations) else None
    return explanations if target is None else [_only(one, target) for one in explanations]


def _only(one: Explanation, target: int | str) -> Explanation:
    """With the fields that are exported narrowed to one target, which may be the mirror image of that explained."""
    name, row, sign = one._side(target)
    return replace(
        one,
        values=sign * one.values[[row]],
        stderr=None if one.stderr is None else one.stderr[[row]],
        pixel_values=None if one.pixel_values is None else sign * one.pixel_values[[row]],
        base=sign * one.base[[row]] + (sign < 0) * one.record.mirror_sum,
        target_names=(name,),
    )


def _fields(one: Explanation, pixels: bool, with_axis: bool) -> dict[str, Any]:
    """The arguments of `shap.Explanation` for one input."""
    values, margin = one.values, None if one.stderr is None else Z95 * one.stderr
    fields: dict[str, Any] = {"feature_names": list(one.labels if one.segments is not None else one.feature_names)}
    if one.segments is not None and pixels:
        values = _shared(values, one.segments) if one.pixel_values is None else one.pixel_values
        values, margin = (values / 3)[..., None].expand(*values.shape, 3), None
        fields = {"data": one.input.numpy().copy()} if isinstance(one.input, Tensor) else {}
    elif isinstance(one.input, Text):
        tokens, owners = _tokens(one.input)
        values, margin = _shared(values, owners), None if margin is None else _shared(margin, owners)
        fields = {"data": np.array(tokens, object), "feature_names": [token.strip() for token in tokens]}
    elif isinstance(one.input, Cells):
        cells = [np.nan if cell is None else cell for cell in one.input.values]
        fields["data"] = np.array(cells, object if any(isinstance(cell, str) for cell in cells) else float)
    arrays = {"values": values, "base_values": one.base}
    if margin is not None:
        arrays |= {"lower_bounds": values - margin, "upper_bounds": values + margin}
    for key, array in arrays.items():
        fields[key] = (array.movedim(0, -1) if with_axis else array[0]).double().numpy().copy()[()]
    return fields


def _shared(values: Tensor, owners: Tensor) -> Tensor:
    """Each feature's value `[T, D]`, divided among the places that `owners` gives it. The owner -1 gives zero."""
    owners = owners.long() + 1
    return torch.nn.functional.pad(values, (1, 0))[:, owners] / owners.flatten().bincount()[owners]


def _tokens(shown: Text) -> tuple[list[str], Tensor]:
    """Pieces that join to the whole text, and their features. What the model did not read belongs to none."""
    first, last = shown.read
    cuts = [0, first, *(span.start for span in shown.spans[1:]), last, len(shown.text)]
    owners = [-1, *(span.feature for span in shown.spans), -1]
    pieces = [(shown.text[start:stop], owner) for start, stop, owner in zip(cuts[:-1], cuts[1:], owners, strict=True)]
    pieces = [(token, owner) for token, owner in pieces if token or owner >= 0]
    return [token for token, _ in pieces], torch.tensor([owner for _, owner in pieces])


def _stack(rows: Sequence[Any]) -> Any:
    """Rows of different lengths become an array of arrays, as in shap's own explanations of texts."""
    if isinstance(rows[0], list):
        return list(rows)
    if len({row.shape for row in rows}) == 1:
        return np.stack(rows)
    ragged = np.empty(len(rows), object)
    ragged[:] = rows
    return ragged
