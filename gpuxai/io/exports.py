"""Explanations as other libraries' types."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.explanation import Z95, Cells, Explanation, Text, signed_row
from gpuxai.core.extras import import_extra
from gpuxai.core.targets import Column

_NO_FEATURE = -1


def to_frame(explanation: Explanation) -> Any:
    """A pandas DataFrame with a row per target and feature."""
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
    batch = _checked_batch(explanations)
    batch = _align_targets(batch, target)
    first = batch[0]
    target_names = [list(explanation.target_names) for explanation in batch]
    same_targets = all(names == target_names[0] for names in target_names)
    _check_stackable(batch, same_targets)

    target_axis = len(target_names[0]) > 1 or not same_targets
    rows = [_shap_fields(explanation, pixels, target_axis) for explanation in batch]
    if first.segments is not None and pixels and len({row["values"].shape for row in rows}) > 1:
        raise ValueError("These images differ in size, and shap's image plot needs one. Export each size apart.")
    common_keys = [key for key in rows[0] if all(key in row for row in rows)]
    fields = {key: _stack([row[key] for row in rows]) for key in common_keys}
    if _has_columns(first) or (len(rows) == 1 and "feature_names" in fields):
        fields["feature_names"] = rows[0]["feature_names"]

    exported = shap.Explanation(**fields, output_names=target_names[0] if target_axis else None)
    if not same_targets:  # given names by row, shap would guess their axes from the shapes, at times wrongly
        axes = [0, *exported.output_dims]
        exported.output_names = import_extra("slicer").Obj(np.array(target_names, object), axes)
    if isinstance(explanations, Explanation):
        # It went through a batch of one, in which shap cannot take the targets' axis for the features'.
        return exported[0]
    return exported


def _checked_batch(explanations: Explanation | Iterable[Explanation]) -> list[Explanation]:
    if isinstance(explanations, Explanation):
        return [explanations]
    batch = list(explanations)
    if not batch or not all(isinstance(explanation, Explanation) for explanation in batch):
        raise TypeError("to_shap takes an Explanation, or an iterable of at least one, as explain_many gives.")
    if len({(type(explanation.input), explanation.output) for explanation in batch}) > 1:
        raise ValueError("These explanations differ in their kind of input or in `output`. Export each kind apart.")
    return batch


def _has_columns(explanation: Explanation) -> bool:
    """Whether every input has the same features, unlike the regions of images and the words of texts."""
    return explanation.segments is None and not isinstance(explanation.input, Text)


def _check_stackable(batch: list[Explanation], same_targets: bool) -> None:
    first = batch[0]
    if _has_columns(first) and any(explanation.feature_names != first.feature_names for explanation in batch):
        raise ValueError("These rows have different features. Export those of each explainer apart.")
    target_counts = {len(explanation.target_names) for explanation in batch}
    if not same_targets and (_has_columns(first) or len(target_counts) > 1):
        raise ValueError(
            "These explanations have different targets, which shap's plots would mix. Explain one class for all, "
            "as in explain_many(rows, targets=0), or choose with target= one that they all have."
        )


def _align_targets(batch: list[Explanation], target: int | str | None) -> list[Explanation]:
    """Narrow all to `target`. Without one, a mixture of two mirrored classes is turned to the second."""
    if target is None:
        mixed = len({explanation.targets for explanation in batch}) > 1
        if not (mixed and all(explanation.record.mirrored for explanation in batch)):
            return batch
        target = Column(1)
    return [_narrowed(explanation, target) for explanation in batch]


def _narrowed(explanation: Explanation, target: int | str) -> Explanation:
    """With the fields that are exported narrowed to one target, which may be the mirror image of that explained."""
    name, row, sign = signed_row(explanation, target)
    stderr = explanation.stderr
    if stderr is not None:
        stderr = stderr[[row]]
    pixel_values = explanation.pixel_values
    if pixel_values is not None:
        pixel_values = sign * pixel_values[[row]]
    base = explanation.base[[row]]
    if sign < 0:
        base = explanation.record.mirror_sum - base
    values = sign * explanation.values[[row]]
    return replace(
        explanation, values=values, stderr=stderr, pixel_values=pixel_values, base=base, target_names=(name,)
    )


def _shap_fields(explanation: Explanation, pixels: bool, target_axis: bool) -> dict[str, Any]:
    """The arguments of `shap.Explanation` for one input."""
    values = explanation.values
    margins = None if explanation.stderr is None else Z95 * explanation.stderr
    fields: dict[str, Any] = {}
    if explanation.segments is not None and pixels:
        values = _by_channel(explanation, explanation.segments)
        margins = None
        if isinstance(explanation.input, Tensor):
            fields["data"] = explanation.input.numpy().copy()
    elif explanation.segments is not None:
        fields["feature_names"] = list(explanation.labels)
    elif isinstance(explanation.input, Text):
        tokens, token_features = _tokens(explanation.input)
        values = _share_out(values, token_features)
        if margins is not None:
            margins = _share_out(margins, token_features)
        fields["data"] = np.array(tokens, object)
        fields["feature_names"] = [token.strip() for token in tokens]
    else:
        fields["feature_names"] = list(explanation.feature_names)
        if isinstance(explanation.input, Cells):
            fields["data"] = _cell_array(explanation.input)

    tensors = {"values": values, "base_values": explanation.base}
    if margins is not None:
        tensors |= {"lower_bounds": values - margins, "upper_bounds": values + margins}
    return fields | {key: _targets_last(tensor, target_axis) for key, tensor in tensors.items()}


def _targets_last(tensor: Tensor, target_axis: bool) -> Any:
    """From `[T, ...]` to a new float64 array `[..., T]`, or `[...]` without a target axis."""
    tensor = tensor.movedim(0, -1) if target_axis else tensor[0]
    return tensor.double().numpy().copy()[()]  # the empty index turns an array of no axes into a scalar


def _by_channel(explanation: Explanation, segments: Tensor) -> Tensor:
    """An image's values shared among its pixels and their three colours, `[T, H, W, 3]`."""
    by_pixel = explanation.pixel_values
    if by_pixel is None:
        by_pixel = _share_out(explanation.values, segments)
    return (by_pixel / 3)[..., None].expand(*by_pixel.shape, 3)


def _cell_array(row: Cells) -> Any:
    cells = [np.nan if cell is None else cell for cell in row.values]
    if any(isinstance(cell, str) for cell in cells):
        return np.array(cells, object)
    return np.array(cells, float)


def _share_out(values: Tensor, features: Tensor) -> Tensor:
    """Divide each feature's value `[T, D]` among its tokens or pixels, whose `features` are given.

    One of `_NO_FEATURE` gets zero, from a column that is put before the others.
    """
    padded = torch.nn.functional.pad(values, (1, 0))
    columns = features.long() - _NO_FEATURE
    sizes = columns.flatten().bincount()
    return padded[:, columns] / sizes[columns]


def _tokens(text: Text) -> tuple[list[str], Tensor]:
    """Pieces that join to the whole text, and their features. What the model did not read belongs to none."""
    read_start, read_stop = text.read
    cuts = [0, read_start, *(span.start for span in text.spans[1:]), read_stop, len(text.text)]
    piece_features = [_NO_FEATURE, *(span.feature for span in text.spans), _NO_FEATURE]
    tokens = []
    features = []
    for start, stop, feature in zip(cuts[:-1], cuts[1:], piece_features, strict=True):
        token = text.text[start:stop]
        if token or feature != _NO_FEATURE:
            tokens.append(token)
            features.append(feature)
    return tokens, torch.tensor(features)


def _stack(rows: Sequence[Any]) -> Any:
    """Rows of different lengths become an array of arrays, as in shap's own explanations of texts."""
    if isinstance(rows[0], list):
        return list(rows)
    if len({row.shape for row in rows}) == 1:
        return np.stack(rows)
    ragged = np.empty(len(rows), object)
    ragged[:] = rows
    return ragged
