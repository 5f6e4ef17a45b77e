"""From TreeSHAP's arrays to explanations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.explanation import Explanation
from gpuxai.core.game import Attribution
from gpuxai.engine.core import Engine
from gpuxai.explainers.base import Explainer
from gpuxai.explainers.pipeline import Item, assemble
from gpuxai.explainers.request import Request
from gpuxai.maskers.table.background import Background
from gpuxai.maskers.table.rows import RowMasker
from gpuxai.methods import Tree


def explain_trees(
    explainer: Explainer, background: Background, items: Sequence[Item], request: Request, method: Tree
) -> list[Explanation]:
    ensemble = explainer.model if explainer._model.estimator is None else explainer._model.estimator
    if len(background.names) < len(background.owners) or any(c.levels is not None for c in background.schema.columns):
        raise ValueError(
            "method='tree' takes columns of numbers, each a feature of its own. Use 'shap' for this table."
        )
    weights = np.full(len(background.rows), 1 / len(background.rows))
    weights = weights if background.weights is None else background.weights.numpy()
    tables = [(float(weights[weights == w].sum()), background.rows.numpy()[weights == w]) for w in np.unique(weights)]
    rows = torch.stack([cast(RowMasker, item.masker).row for item in items]).numpy()
    values, base = method.values(ensemble, rows, tables)
    with explainer._model.evaluating(torch.device("cpu")):
        games = explainer._open(Engine(explainer._model, items[0].masker), items)

    explanations = []
    for item, game, own in zip(items, games, values, strict=True):
        every: Any = np.concatenate([own, base[:, None]], 1)  # [C, D + 1]
        if len(every) == 1 and game.probe_scores.shape[1] == 2:  # a booster's one margin is the second class's
            every = np.concatenate([-every, every])
        units = _units(torch.from_numpy(every.sum(1)), game.probe_scores[0].double(), explainer)
        chosen = torch.from_numpy(every[game.targets])
        game.ends = torch.stack([chosen.sum(1), chosen[:, -1]])
        game.predicted = (*game.predicted[:2], float(every[game.predicted[0]].sum()))
        found = Attribution(
            values=chosen[:, :-1],
            stderr=torch.zeros_like(chosen[:, :-1]),
            base=chosen[:, -1],
            constant=torch.zeros(len(chosen), dtype=torch.bool),
            estimator="trees",
            stop="enumerated",
        )
        explanations.append(assemble(game, replace(item, played=None), found, request, units))
    return explanations


def _units(sums: Tensor, scores: Tensor, explainer: Explainer) -> str:
    """What the trees add up to, found by matching their sums with the model's own scores on the same row."""
    own = "probability" if explainer._model.gives_probabilities else "raw"
    links = {own: sums, "log_odds": sums.sigmoid(), "margin": sums.softmax(0), "log output": sums.exp()}
    slack = 1e-4 * float(scores.abs().max()) + 1e-5
    units = next(
        (name for name, one in links.items() if one.shape == scores.shape and (one - scores).abs().max() < slack), None
    )
    if units is None:
        raise ValueError("The trees do not add up to this model's output, so method='tree' would be wrong. Use 'shap'.")
    if explainer._model.output not in ("raw", units):
        raise ValueError(
            f"These trees add up their {units}, so output={explainer._model.output!r} is not exact. Use 'shap'."
        )
    return units
