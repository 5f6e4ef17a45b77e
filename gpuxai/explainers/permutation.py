"""Permutation importance: how much worse the model scores when one feature is shuffled among the rows."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.checks import one_of, whole_number
from gpuxai.core.explanation import Z95
from gpuxai.engine.core import Engine, Entry
from gpuxai.engine.table import check_finite
from gpuxai.explainers.progress import progress_bar
from gpuxai.explainers.table import TabularExplainer
from gpuxai.io.arrays import as_array
from gpuxai.maskers.table.background import Background
from gpuxai.maskers.table.rows import ShuffleMasker
from gpuxai.plots import text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Metric = Callable[[Any, Any], float]
_ROWS_AT_ONCE = 1 << 18

# From labels [N] and outputs [..., N, C] to a score for each set of rows. Greater is better.
_METRICS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "accuracy": lambda y, outputs: (outputs.argmax(-1) == y).double().mean(-1),
    "log_likelihood": lambda y, outputs: outputs[..., torch.arange(len(y)), y].clamp_min(1e-15).log().mean(-1),
    "r2": lambda y, outputs: (1 - (outputs - y).square().mean(-2) / y.var(0, correction=0)).mean(-1),
}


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
    explainer: TabularExplainer,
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
    if not isinstance(explainer, TabularExplainer):
        raise TypeError("permutation_importance takes a TabularExplainer(model, rows) first, then rows and labels.")
    if not (metric is None or callable(metric)):
        one_of("metric", metric, _METRICS)
    repeats, model, labels = whole_number("repeats", repeats, 2, 10_000), explainer._model, as_array(labels)
    table = explainer._background.like(rows)
    n_rows, n_features = len(table.rows), len(table.names)
    if labels.shape[:1] != (n_rows,) or n_rows < 2:
        raise ValueError(
            f"There are {n_rows} rows and labels of shape {list(labels.shape)}. Give one each, for 2 or more."
        )
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    donors = torch.from_numpy(rng.permuted(np.tile(np.arange(n_rows), (repeats, 1)), axis=1)).flatten()
    shuffler = ShuffleMasker(
        table, table.schema, table.rows[0], torch.arange(n_features), explainer._home, donors=donors
    )
    masks = torch.cat([~torch.eye(n_features, dtype=torch.bool), torch.ones((1, n_features), dtype=torch.bool)])

    with (
        model.evaluating(model.device(shuffler.device)),
        progress_bar(progress, n_features * len(donors), "row") as advance,
    ):
        engine = Engine(model, shuffler, advance)
        forms = explainer._alternatives(shuffler)
        masker = forms[engine.first_accepted(forms)]
        (game,) = engine.open([Entry(masker, None, 2)], None)
        (whole,) = engine.scores(masker, [masks[-1].expand(n_rows, -1)], [torch.arange(n_rows)])
        readout = replace(game.readout, targets=torch.arange(whole.shape[1], device=whole.device))
        name, judge = _judge(metric, labels, explainer, whole.shape[1])
        score = judge(check_finite(readout(whole), readout)[None])
        falls = []
        for block in masks[:-1].split(max(1, _ROWS_AT_ONCE // len(donors))):
            shuffled = [mask.expand(len(donors), -1) for mask in block]
            for scores in engine.scores(masker, shuffled, [torch.arange(len(donors))] * len(block)):
                falls.append(score - judge(check_finite(readout(scores), readout).reshape(repeats, n_rows, -1)))

    return Importance(
        names=table.names,
        values=torch.stack(falls).mean(1),
        stderr=torch.stack(falls).std(1) / repeats**0.5,
        score=float(score),
        metric=name,
        gini=_gini(model.estimator, table),
    )


def _gini(estimator: Any, table: Background) -> Tensor | None:
    """By feature. A Pipeline's encoded columns are traced back by their names, such as "onehot__town_Bonn"."""
    steps = getattr(estimator, "steps", None)
    importances = getattr(steps[-1][1] if steps else estimator, "feature_importances_", None)
    columns: list[int | None] = list(range(len(table.owners)))
    if importances is not None and steps and len(steps) > 1:
        names = [str(column.name) for column in table.schema.columns]
        try:
            made = [name.rpartition("__")[2] for name in estimator[:-1].get_feature_names_out(names)]
        except (AttributeError, ValueError):  # a step that does not name its columns
            return None
        longest_first = sorted(range(len(names)), key=lambda place: -len(names[place]))
        columns = [next((p for p in longest_first if f"{name}_".startswith(f"{names[p]}_")), None) for name in made]
    if importances is None or None in columns or len(importances) != len(columns):
        return None
    return table.owners[torch.tensor(columns)].bincount(torch.tensor(importances), len(table.names))


def _judge(
    metric: str | Metric | None, labels: Any, explainer: TabularExplainer, n_outputs: int
) -> tuple[str, Callable[[Tensor], Tensor]]:
    """The metric's name, and a function from outputs `[R, N, C]` to scores `[R]`."""
    if callable(metric):
        name = getattr(metric, "__name__", "score").replace("<lambda>", "score")
        return name, lambda sets: torch.tensor(
            [float(metric(labels, one)) for one in sets.cpu().numpy()], dtype=torch.float64
        )
    model = explainer._model
    if metric != "r2" and hasattr(model.estimator, "classes_") and model.classes is None and n_outputs == 1:
        predicted = torch.from_numpy(labels.astype(float)).view(-1, 1)  # a classifier's `predict` gives the labels
        return "accuracy", lambda sets: (sets.cpu() == predicted).double().mean((1, 2))
    of_probabilities = explainer.output in ("probability", "sigmoid")
    classifies = explainer.class_names is not None or of_probabilities or explainer.output == "log_odds"
    name = metric or ("accuracy" if labels.size == len(labels) and (classifies or n_outputs > 1) else "r2")
    if name == "r2":
        truth = torch.from_numpy(labels.reshape(len(labels), -1).astype(float))
        if truth.shape[1] != n_outputs or not (truth.isfinite().all() and truth.var(0).all()):
            raise ValueError(f"R² needs {n_outputs} finite number(s) for each row, not all equal. Check the labels.")
        return name, lambda sets: _METRICS[name](truth.to(sets.device), sets).cpu()
    if name == "log_likelihood" and not of_probabilities:
        raise ValueError("The log-likelihood needs probabilities. Give the explainer output='probability'.")
    classes = _class_indices(labels.ravel(), explainer.class_names or (), max(n_outputs, 2))

    def judge(sets: Tensor) -> Tensor:
        if n_outputs == 1:  # it scores the second class: as a probability or a 0/1 label, or else as a margin
            sets = torch.cat([float(of_probabilities or bool(((sets >= 0) & (sets <= 1)).all())) - sets, sets], -1)
        return _METRICS[name](classes.to(sets.device), sets).cpu()

    return name, judge


def _class_indices(labels: Any, names: Sequence[str], n_classes: int) -> Tensor:
    for known in (names, [str(index) for index in range(n_classes)], ["False", "True"]):
        places = {name.removesuffix(".0"): place for place, name in enumerate(known)}
        found = [places.get(str(label).removesuffix(".0")) for label in labels.tolist()]
        if None not in found:
            return torch.tensor(found)
    raise ValueError(
        f"The labels, such as {labels[:3].tolist()}, are not all classes of the model: {list(names) or n_classes}. "
        "Give class names or indices, or metric='r2' for numbers."
    )
