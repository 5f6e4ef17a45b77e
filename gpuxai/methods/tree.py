"""TreeSHAP, through the shap package. N counts rows to explain, D their columns, and C the ensemble's outputs."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpuxai.core.attribution import Attribution, Units
from gpuxai.core.evaluator import Evaluator, Game
from gpuxai.core.extras import import_extra
from gpuxai.core.features import Features, TableRow
from gpuxai.core.method import BatchedMethod, Budgets, Needs, SamplingOptions
from gpuxai.core.trees import TreeContext

Floats = NDArray[np.float64]

_MOST_NODES = 32_767  # shap numbers them in 16 bits, and crashes past that
# How near the sum of the trees must come to the model's own scores.
_RELATIVE_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 1e-5


@dataclass(frozen=True, kw_only=True)
class Tree(BatchedMethod):
    """The exact Shapley values of a tree ensemble's own output: a forest's probability, or a booster's margin.

    Args:
        background: hide columns behind the background, as "shap" does. Otherwise a hidden column follows the
            training rows down the trees, which is faster and answers another question.
    """

    background: bool = True

    name = "tree"

    def requirements(self) -> Needs:
        return Needs(reads="trees")

    def budgets(self, features: Features) -> Budgets:
        """The model is called only on the two ends, to settle the targets."""
        return Budgets(least=2, default=2, most=2)

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        games = evaluator.games
        tables = [self._table_of(game) for game in games]
        contexts = [evaluator.trees(index) for index in range(len(games))]
        rows = torch.stack([table.row for table in tables]).numpy()

        # The games of one evaluator share their model and their background.
        ensemble = contexts[0].ensemble
        if np.any(getattr(ensemble, "is_categorical_", None)):
            raise ValueError("method='tree' would misread this model's splits on categories. Use 'shap'.")
        if self.background:
            values, base = _weighted_tree_shap(
                ensemble, rows, tables[0].background.numpy(), games[0].features.backgrounds.weights
            )
        else:
            values, base = _tree_shap(ensemble, rows, None)

        return [
            _attribution(game, context, row_values, base)
            for game, context, row_values in zip(games, contexts, values, strict=True)
        ]

    def _table_of(self, game: Game) -> TableRow:
        if game.features.table is None:
            raise ValueError(f"The method {self.name!r} needs a TabularExplainer of a tree ensemble. Use 'shap' here.")
        return game.features.table


def _weighted_tree_shap(
    ensemble: Any, rows: Floats, background: Floats, background_weights: Tensor | None
) -> tuple[Floats, Floats]:
    """shap takes no weights, so the background is split into tables of equal weight, whose results are averaged."""
    if background_weights is None:
        weights = np.full(len(background), 1 / len(background))
    else:
        weights = background_weights.numpy()

    values = base = np.zeros(())
    for weight in np.unique(weights):
        in_table = weights == weight
        table_weight = float(weights[in_table].sum())
        table_values, table_base = _tree_shap(ensemble, rows, background[in_table])
        values = values + table_weight * table_values
        base = base + table_weight * table_base
    return values, base


def _tree_shap(ensemble: Any, rows: Floats, background: Floats | None) -> tuple[Floats, Floats]:
    """The values `[N, C, D]` of `rows` `[N, D]`, and the base `[C]`."""
    with warnings.catch_warnings(action="ignore"):
        explainer = _tree_explainer(ensemble, background)
        values = explainer.shap_values(rows, check_additivity=False)  # [N, D] or [N, D, C]
    values = np.atleast_3d(values).transpose(0, 2, 1)
    return values.astype(np.float64), np.ravel(explainer.expected_value).astype(np.float64)


def _tree_explainer(ensemble: Any, background: Floats | None) -> Any:
    """A `shap.TreeExplainer`, mended so that rows take the same branches as they do in the model."""
    shap = import_extra("shap")
    if background is None:
        masker = None
        perturbation = "tree_path_dependent"
    else:
        masker = shap.maskers.Independent(background, max_samples=len(background))  # or shap would keep 100 rows
        perturbation = "interventional"
    try:
        explainer = shap.TreeExplainer(ensemble, masker, feature_perturbation=perturbation)
    except ValueError as error:
        raise TypeError(
            f"method='tree' cannot read a {type(ensemble).__name__} ({error}). Give the explainer the "
            "tree ensemble itself and its numeric columns, not a Pipeline or function; or use 'shap'."
        ) from None

    if background is not None and explainer.model.thresholds.shape[1] > _MOST_NODES:
        raise ValueError(
            f"With a background, method='tree' reads trees of up to {_MOST_NODES:,} nodes, and one has "
            f"{explainer.model.thresholds.shape[1]:,}. Use 'shap', or gpuxai.Tree(background=False)."
        )
    if explainer.model.input_dtype == np.float32:
        _round_down(explainer.model.thresholds)
        if background is not None:  # shap rounds the rows to explain as the model would, but not these
            explainer.data = background.astype(np.float32).astype(float)
    return explainer


def _round_down(thresholds: Floats) -> None:
    """shap rounds thresholds to the nearest float32, which sends a value that lies just above one the wrong way."""
    nearest = thresholds.astype(np.float32)
    below = np.nextafter(nearest, np.float32(-np.inf))
    thresholds[:] = np.where(nearest > thresholds, below, nearest)


def _attribution(game: Game, context: TreeContext, values: Floats, base: Floats) -> Attribution:
    """One row's attribution, from its values `[C, D]` and the base `[C]`."""
    terms = np.concatenate([values, base[:, None]], 1)  # [C, D + 1]: each output is the sum of its row
    if len(terms) == 1 and len(context.scores) == 2:  # a binary booster has one margin, which is the second class's
        terms = np.concatenate([-terms, terms])
    target_terms = torch.from_numpy(terms[list(game.targets)])
    target_values = target_terms[:, :-1]
    return Attribution(
        values=target_values,
        stderr=torch.zeros_like(target_values),
        base=target_terms[:, -1],
        constant=torch.zeros(len(target_terms), dtype=torch.bool),
        estimator="trees",
        stop="enumerated",
        units=Units(
            name=_units_name(torch.from_numpy(terms.sum(1)), context),
            prediction=target_terms.sum(1),
            predicted_value=float(terms[context.predicted].sum()),
        ),
    )


def _units_name(sums: Tensor, context: TreeContext) -> str:
    """What the trees add up to, found by matching their sums `[C]` with the model's own scores on the same row."""
    scores = context.scores
    tolerance = _RELATIVE_TOLERANCE * float(scores.abs().max()) + _ABSOLUTE_TOLERANCE
    scores_by_units = {
        context.score_units: sums,
        "log_odds": sums.sigmoid(),
        "margin": sums.softmax(0),
        "log output": sums.exp(),
    }
    for name, implied_scores in scores_by_units.items():
        if implied_scores.shape == scores.shape and (implied_scores - scores).abs().max() < tolerance:
            if context.output not in ("raw", name):
                raise ValueError(
                    f"These trees add up their {name}, so output={context.output!r} is not exact. Use 'shap'."
                )
            return name
    raise ValueError("The trees do not add up to this model's output, so method='tree' would be wrong. Use 'shap'.")
