"""Explaining any function of masks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuxai.core.checks import whole_number
from gpuxai.core.explanation import Explanation
from gpuxai.core.method import Method
from gpuxai.core.targets import AllColumns
from gpuxai.explainers.explainer import Explainer
from gpuxai.explainers.request import check_n_features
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

    Every output is a target. The options are those of `Explainer`.
    """
    n_features = whole_number("n_features", n_features, 1)
    check_n_features(n_features)
    names = [f"feature {index}" for index in range(n_features)] if feature_names is None else feature_names
    if len(names) != n_features:
        raise ValueError(f"There are {len(names)} feature_names for {n_features} features. Give one name for each.")
    explainer = Explainer(function, PlainMasker, device=device, batch_size=batch_size)
    # A game may be noisy, and is no network that could be tuned.
    explainer = explainer.with_options(skip_model_checks=True, tune=False, unnamed_column="output")
    explainer.class_names = None
    return explainer.explain(
        tuple(map(str, names)),
        method,
        target=AllColumns(),
        budget=budget,
        tolerance=tolerance,
        seed=seed,
        progress=progress,
    )
