"""Explaining any function of masks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuxai.core.checks import whole_number
from gpuxai.core.explanation import Explanation
from gpuxai.core.game import Method
from gpuxai.engine.core import Engine
from gpuxai.engine.model import Model
from gpuxai.explainers.pipeline import Item, explain_games
from gpuxai.explainers.progress import progress_bar
from gpuxai.explainers.request import Request
from gpuxai.maskers.plain import PlainMasker


def explain_game(
    function: Callable[[Tensor], Any],
    n_features: int,
    method: str | Method = "shap",
    budget: int | None = None,
    seed: int = 0,
    *,
    tolerance: float | None = None,
    feature_names: Sequence[str] | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Explanation:
    """Explain a function from boolean masks `[M, D]`, where true means kept, to outputs `[M]` or `[M, T]`.

    Every output is a target. The options are those of `ImageExplainer`.
    """
    request = Request.of(method, budget, tolerance, seed)
    masker = PlainMasker(whole_number("n_features", n_features, 1))
    budget = request.budget_for(masker)
    names = [f"feature {index}" for index in range(n_features)] if feature_names is None else feature_names
    if len(names) != n_features:
        raise ValueError(f"There are {len(names)} feature_names for {n_features} features. Give one name for each.")
    model = Model(function, device=device, batch_size=batch_size)
    with progress_bar(progress, budget, "mask") as advance, model.evaluating(model.device(masker.device)):
        engine = Engine(model, masker, advance)
        item = Item(masker, budget, tuple(map(str, names)))
        return explain_games(engine, [engine.open_plain(masker)], [item], request, "raw")[0]
