"""Showing a method that reads trees the rows as the model gets them, and the margins that its sums must come to."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.masker import DeviceMasker, Rows
from gpuxai.core.model import ModelAdapter
from gpuxai.core.trees import Indices, TreeContext, TreeRows
from gpuxai.engine.batches import Batcher
from gpuxai.engine.probe import Probe
from gpuxai.engine.variants import Variant


def tree_context(model: ModelAdapter, probes: Sequence[Probe], batcher: Batcher, as_given: Variant) -> TreeContext:
    ensemble = model.ensemble()
    if ensemble is None:
        raise TypeError(
            f"method='tree' cannot read a {type(model.given).__name__}. It takes a forest or boosted ensemble itself, "
            "and not a Pipeline, a function or trees of another kind. Use 'shap' for those."
        )
    first = probes[0]
    n_backgrounds = first.game.features.backgrounds.count
    scores = torch.cat([probe.scores[:1] for probe in probes] + [first.scores[1:2]]).cpu()

    def render(masker: DeviceMasker, masks: Tensor, backgrounds: Tensor | None) -> Any:
        return masker.renderer(as_given.format)(Rows(masks, masks, backgrounds))

    def rows(columns: Indices) -> TreeRows:
        batch = first.masker.join([render(probe.masker, probe.masks[:1], None) for probe in probes])
        margins = scores[:-1] if ensemble.margins is None else ensemble.margins(batch)
        return TreeRows(ensemble.numbers(batch, columns), np.asarray(margins).reshape(len(probes), -1))

    def background(columns: Indices) -> Iterator[TreeRows]:
        for indices in torch.arange(n_backgrounds).split(batcher.size):
            all_hidden = first.masks[1:2].expand(len(indices), -1)
            batch = first.masker.join([render(first.masker, all_hidden, indices)])
            margins = _background_scores(probes, indices) if ensemble.margins is None else ensemble.margins(batch)
            yield TreeRows(ensemble.numbers(batch, columns), np.asarray(margins).reshape(len(indices), -1))

    return TreeContext(
        ensemble=ensemble,
        rows=rows,
        background=background,
        scores=scores.double().numpy(),
        score_units="probability" if model.units == "probability" else "raw",
        output=model.output,
        predicted=[probe.predicted.target for probe in probes],
    )


def _background_scores(probes: Sequence[Probe], indices: Tensor) -> Tensor:
    """Those that the probes have seen, `[len(indices), C]`: all of the first row's, and the targets' of the others."""
    first_row = probes[0].scores[1].to("cpu", torch.float64)
    scores = first_row.new_full((len(indices), len(first_row)), torch.nan)
    for probe in probes:
        if probe.game.background_outputs is not None:
            scores[:, probe.game.targets] = probe.game.background_outputs[indices]
    scores[indices == 0] = first_row
    return scores
