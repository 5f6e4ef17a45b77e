"""From what the masker, the probe and the method each know of an input to its `Explanation`."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gpuxai.core.attribution import Attribution
from gpuxai.core.explanation import Explanation, Record
from gpuxai.core.masker import Description
from gpuxai.engine.probe import Probe
from gpuxai.explainers.request import Request


def assemble(probe: Probe, attribution: Attribution, request: Request, n_evals: int) -> Explanation:
    _warn_of_constant_targets(probe, attribution)
    description = probe.masker.describe()
    units = probe.units
    prediction = probe.game.ends[0]
    predicted = probe.predicted
    if attribution.units is not None:
        units = attribution.units.name
        prediction = attribution.units.prediction
        predicted = predicted._replace(value=attribution.units.predicted_value)

    # Results are no finer than the model's own scores, unless those are integers.
    is_narrow_float = probe.scores.is_floating_point() and probe.scores.itemsize < 8
    dtype = torch.float32 if is_narrow_float else torch.float64
    stderr = fidelity = pixel_values = None
    if attribution.stderr is not None:
        stderr = _for_all_features(attribution.stderr, description).to(dtype)
    if attribution.fidelity is not None and not attribution.constant.all():
        fidelity = attribution.fidelity.to(dtype)
    if attribution.pixel_values is not None:
        pixel_values = attribution.pixel_values.to(dtype)

    explanation = Explanation(
        values=_for_all_features(attribution.values, description).to(dtype),
        stderr=stderr,
        prediction=prediction.to("cpu", dtype, copy=True),
        base=attribution.base.to(dtype, copy=True),
        targets=probe.game.targets,
        target_names=probe.target_names,
        feature_names=description.feature_names,
        output=units,
        predicted=predicted,
        fidelity=fidelity,
        n_evals=n_evals,
        record=_record(probe, attribution, request, description),
        input=description.input,
        segments=description.segments,
        pixel_values=pixel_values,
    )
    return _with_findings(explanation, attribution, description)


def _warn_of_constant_targets(probe: Probe, attribution: Attribution) -> None:
    flags = attribution.constant.tolist()
    names = [name for name, is_constant in zip(probe.target_names, flags, strict=True) if is_constant]
    if names:
        warnings.warn(
            f"No mask changed the output for {', '.join(names)}, so every value is zero. "
            "Check that the model reads its input, and that hidden features differ from kept ones.",
            stacklevel=2,
        )


def _for_all_features(columns: Tensor, description: Description) -> Tensor:
    """`[T, D]` over the features in a mask, widened with zeros for those that the masker left out."""
    if description.active is None:
        return columns
    zeros = columns.new_zeros(len(columns), len(description.feature_names))
    return zeros.index_copy_(1, description.active, columns)


def _record(probe: Probe, attribution: Attribution, request: Request, description: Description) -> Record:
    record = Record(
        method=request.method.name,
        options=attribution.options or request.method.recorded_options(),
        estimator=attribution.estimator,
        fallback=attribution.fallback,
        seed=request.seed,
        budget=probe.budget,
        tolerance=request.tolerance,
        stop=attribution.stop,
        precision=probe.precision,
        precision_error=probe.game.precision_error,
        masking=description.masking,
        class_labels=probe.class_labels,
    )
    if probe.mirror is None:
        return record
    return replace(record, mirrored=probe.mirror.names, mirror_sum=probe.mirror.total)


def _with_findings(explanation: Explanation, attribution: Attribution, description: Description) -> Explanation:
    """Add any rule, trees and interactions, with their features numbered and named as in the explanation."""
    if not (attribution.rule or attribution.trees or attribution.interactions):
        return explanation
    indices: Sequence[int] = range(len(description.feature_names))
    if description.active is not None:
        indices = description.active.tolist()
    labels = explanation.labels

    if attribution.rule:
        explanation = replace(explanation, rule=attribution.rule.named(indices, labels))
    if attribution.trees:
        explanation = replace(explanation, trees=tuple(tree.named(indices, labels) for tree in attribution.trees))
    if attribution.interactions:
        by_target = [tuple(pair.named(indices, labels) for pair in pairs) for pairs in attribution.interactions]
        explanation = replace(explanation, interactions=tuple(by_target))
    return explanation
