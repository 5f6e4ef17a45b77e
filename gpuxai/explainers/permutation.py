"""Permutation importance: how much worse the model scores when one feature is shuffled among the rows."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.checks import one_of, whole_number
from gpuxai.core.evaluator import Evaluator
from gpuxai.core.explanation import Z95
from gpuxai.core.method import Needs
from gpuxai.core.targets import AllColumns
from gpuxai.engine.probe import Query
from gpuxai.explainers.explainer import Explainer
from gpuxai.explainers.metrics import METRICS, Metric, choose_metric
from gpuxai.explainers.progress import progress_bar
from gpuxai.io.arrays import as_array
from gpuxai.maskers.table.background import Background
from gpuxai.maskers.table.factory import Table
from gpuxai.plots import text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_REPEATS = 10_000
_ROWS_AT_ONCE = 1 << 18  # shuffled rows whose outputs are held together
_MASK_ENTRIES_AT_ONCE = 1 << 25  # or fewer, where their masks would take more bytes than this


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Importance:
    names: tuple[str, ...]
    values: Tensor  # [D]: the mean fall of the score
    stderr: Tensor  # [D]: of that mean, over the shuffles of these rows
    score: float  # with nothing shuffled
    metric: str
    gini: Tensor | None  # [D]: a tree ensemble's own importances

    def plot(self, k: int = 15, *, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Bars of the `k` most important features, beside their Gini importance where there is one."""
        from gpuxai.plots.figure import check_bar_count
        from gpuxai.plots.summary import permutation

        top = self.values.argsort(descending=True, stable=True)[: check_bar_count(k)]
        names = [self.names[feature] for feature in top.tolist()]
        falls = self.values[top].tolist()
        stderrs = self.stderr[top].tolist()
        gini = None if self.gini is None else self.gini[top].tolist()
        return permutation(names, falls, stderrs, gini, path, metric=self.metric, score=self.score)

    def __repr__(self) -> str:
        order = self.values.argsort(descending=True, stable=True)[:10].tolist()
        rows = [(self.names[i], float(self.values[i]), Z95 * float(self.stderr[i])) for i in order]
        notes = None if self.gini is None else [f"Gini {float(self.gini[i]):.3f}" for i in order]
        return f"Permutation importance: fall in {self.metric} from {self.score:.4g}\n{text.ranking(rows, notes)}"


def permutation_importance(
    explainer: Explainer,
    rows: Any,
    labels: Any,
    *,
    metric: str | Metric | None = None,
    repeats: int = 5,
    seed: int = 0,
    progress: bool | None = None,
) -> Importance:
    """Shuffle each of the explainer's features or groups in turn, best on rows that the model was not trained on.

    Args:
        labels: each row's class, by name or index, or its true number.
        metric: "accuracy", "log_likelihood", "r2", or a function of the labels and the outputs `[N, C]`, as arrays,
            for which greater is better. By default accuracy for classes, and else R².
        repeats: the shuffles of each feature.
    """
    if not isinstance(explainer, Explainer) or not isinstance(explainer.masker, Table):
        raise TypeError("permutation_importance takes a TabularExplainer(model, rows) first, then rows and labels.")
    if not (metric is None or callable(metric)):
        one_of("metric", metric, METRICS)
    repeats = whole_number("repeats", repeats, 2, _MOST_REPEATS)
    labels = as_array(labels)
    table = explainer.masker.background.like(rows)
    n_rows, n_features = len(table.rows), len(table.names)
    if labels.shape[:1] != (n_rows,) or n_rows < 2:
        raise ValueError(
            f"There are {n_rows} rows and labels of shape {list(labels.shape)}. Give one each, for 2 or more."
        )

    # Each shuffled row is one background of a masker, in which hiding a feature takes it from another row.
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    permutations = rng.permuted(np.tile(np.arange(n_rows), (repeats, 1)), axis=1)
    masker = explainer.masker.shuffled(table, torch.from_numpy(permutations).flatten())
    leave_one_out = ~torch.eye(n_features, dtype=torch.bool)
    keep_all = torch.ones((1, n_features), dtype=torch.bool)
    masks_at_once = max(1, min(_ROWS_AT_ONCE, _MASK_ENTRIES_AT_ONCE // n_features) // (repeats * n_rows))

    query = Query(masker, AllColumns())
    needs = Needs(score_kind=True, own_decision=metric in (None, "accuracy"))
    engine = explainer.with_options(tune=False, compile=False).engine
    with (
        progress_bar(progress, n_features * repeats * n_rows, "row") as advance,
        engine.open([query], needs, on_progress=advance) as ((probe,), evaluator),
    ):
        (unshuffled,) = _outputs(evaluator, keep_all, 1, n_rows)
        name, score_of = choose_metric(metric, labels, explainer, unshuffled[0], probe.readout.kind)
        score = score_of(unshuffled)
        falls = []
        for masks in leave_one_out.split(masks_at_once):
            falls += [score - score_of(shuffled) for shuffled in _outputs(evaluator, masks, repeats, n_rows)]

    return Importance(
        names=table.names,
        values=torch.stack(falls).mean(1),
        stderr=torch.stack(falls).std(1) / repeats**0.5,
        score=float(score),
        metric=name,
        gini=_gini(explainer.adapter.estimator, table),
    )


def _outputs(evaluator: Evaluator, masks: Tensor, repeats: int, n_rows: int) -> Tensor:
    """The outputs `[M, repeats, N, C]` of each of the masks `[M, D]` on every row of the first few shuffles."""
    backgrounds = torch.arange(repeats * n_rows)
    # A lone mask is expanded and not copied, which matters on a large table.
    repeated = masks[:, None].expand(-1, len(backgrounds), -1).flatten(0, 1)
    outputs = evaluator.values({0: repeated}, {0: backgrounds.repeat(len(masks))})[0]
    return outputs.view(len(masks), repeats, n_rows, -1)


def _gini(estimator: Any, table: Background) -> Tensor | None:
    """A tree ensemble's own importances, summed by feature; None if it has none, or they cannot be matched."""
    steps = getattr(estimator, "steps", None)  # of a Pipeline
    last_step = steps[-1][1] if steps else estimator
    importances = getattr(last_step, "feature_importances_", None)
    if importances is None:
        return None
    if steps and len(steps) > 1:
        columns = _source_columns(estimator[:-1], table)
    else:
        columns = list(range(len(table.model_owners)))
    if columns is None or len(columns) != len(importances):
        return None
    return table.model_owners[torch.tensor(columns)].bincount(torch.tensor(importances), len(table.names))


def _source_columns(encoder: Any, table: Background) -> list[int] | None:
    """The table's column behind each one that a Pipeline makes, traced by names such as "onehot__town_Bonn"."""
    names = list(map(str, table.schema.model_names))
    try:
        encoded_names = [name.rpartition("__")[2] for name in encoder.get_feature_names_out(names)]
    except (AttributeError, ValueError):  # a step that does not name its columns
        return None
    columns = []
    for encoded in encoded_names:
        matches = [index for index, name in enumerate(names) if f"{encoded}_".startswith(f"{name}_")]
        if not matches:
            return None
        columns.append(max(matches, key=lambda index: len(names[index])))
    return columns
