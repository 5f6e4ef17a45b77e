"""The scores that permutation importance judges a model by. In each, greater is better."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpuxai.core.model import ScoreKind
from gpuxai.core.probabilities import in_unit_range
from gpuxai.explainers.explainer import Explainer

METRICS = ("accuracy", "log_likelihood", "r2")
Metric = Callable[[Any, Any], float]  # a user's own, from labels [N] and outputs [N, C], as arrays
Scorer = Callable[[Tensor], Tensor]  # from the outputs [R, N, C] of R shuffles to their scores [R], on the CPU

_LEAST_PROBABILITY = 1e-15  # keeps one sure mistake from making the log-likelihood infinite


def choose_metric(
    metric: str | Metric | None, labels: Any, explainer: Explainer, outputs: Tensor, kind: ScoreKind
) -> tuple[str, Scorer]:
    """The metric's name and its scorer, given the unshuffled `outputs` `[N, C]` and the `kind` of the model's scores.

    By default it is accuracy for classes, and else R².
    """
    n_outputs = outputs.shape[1]
    if callable(metric):
        name = getattr(metric, "__name__", "score").replace("<lambda>", "score")
        return name, _user_scorer(metric, labels)
    is_whole = bool((outputs % 1 == 0).all())
    wants_accuracy = metric == "accuracy" or (metric is None and explainer.adapter.is_classifier)
    if kind is ScoreKind.LABELS and is_whole and wants_accuracy:
        return "accuracy", _label_scorer(labels)

    are_probabilities = explainer.output in ("probability", "sigmoid")
    if metric is None:
        has_classes = explainer.adapter.is_classifier or explainer.class_names is not None
        is_classifier = has_classes or are_probabilities or explainer.output == "log_odds"
        one_label_each = labels.size == len(labels)
        metric = "accuracy" if one_label_each and (is_classifier or n_outputs > 1) else "r2"
    if metric == "r2":
        return metric, _r2_scorer(labels, n_outputs)
    if metric == "log_likelihood" and not are_probabilities:
        raise ValueError("The log-likelihood needs probabilities. Give the explainer output='probability'.")
    if labels.shape == outputs.shape and n_outputs > 1:
        raise ValueError(f"The metric {metric!r} needs one class for each row. For several labels, pass a function.")
    classes = _class_indices(labels.ravel(), explainer, max(n_outputs, 2))
    # Log-odds that lay from 0 to 1 on every row would give them all one class, and so leave nothing to explain.
    are_log_odds = explainer.output == "log_odds" or kind.is_logit or not in_unit_range(outputs)
    total = 0.0 if are_log_odds and not are_probabilities else 1.0  # of two classes' outputs
    return metric, _class_scorer(metric, classes, total=total)


def _user_scorer(metric: Metric, labels: Any) -> Scorer:
    def score(shuffles: Tensor) -> Tensor:
        scores = [float(metric(labels, outputs)) for outputs in shuffles.cpu().numpy()]
        return torch.tensor(scores, dtype=torch.float64)

    return score


def _label_scorer(labels: Any) -> Scorer:
    """The accuracy of a function whose outputs are the labels themselves."""
    truth = torch.from_numpy(labels.astype(float)).view(-1, 1)
    return lambda shuffles: (shuffles.cpu() == truth).double().mean((1, 2))


def _r2_scorer(labels: Any, n_outputs: int) -> Scorer:
    truth = torch.from_numpy(labels.reshape(len(labels), -1).astype(float))
    if truth.shape[1] != n_outputs or not (truth.isfinite().all() and truth.var(0).all()):
        raise ValueError(f"R² needs {n_outputs} finite number(s) for each row, not all equal. Check the labels.")
    variance = truth.var(0, correction=0)

    def score(shuffles: Tensor) -> Tensor:
        squared_error = (shuffles - truth.to(shuffles.device)).square().mean(1).cpu()
        return (1 - squared_error / variance).mean(1)

    return score


def _class_scorer(metric: str, classes: Tensor, total: float) -> Scorer:
    """If there is one column, it scores the second class, and `total` is the sum of the two classes' outputs."""

    def score(shuffles: Tensor) -> Tensor:
        truth = classes.to(shuffles.device)
        if shuffles.shape[2] == 1:
            shuffles = torch.cat([total - shuffles, shuffles], 2)
        if metric == "accuracy":
            return (shuffles.argmax(2) == truth).double().mean(1).cpu()
        likelihoods = shuffles[:, torch.arange(len(truth)), truth]
        return likelihoods.clamp_min(_LEAST_PROBABILITY).log().mean(1).cpu()

    return score


def _class_indices(labels: Any, explainer: Explainer, n_classes: int) -> Tensor:
    """The labels as the classifier's own if they all are, or else as class names, indices or booleans. 1.0 is 1."""
    texts = [str(label).removesuffix(".0") for label in labels.tolist()]
    class_names = explainer.class_names or ()
    for names in (explainer.adapter.labels or (), class_names, range(n_classes), (False, True)):
        indices = {str(name).removesuffix(".0"): index for index, name in enumerate(names)}
        if all(text in indices for text in texts):
            return torch.tensor([indices[text] for text in texts])
    raise ValueError(
        f"The labels, such as {labels[:3].tolist()}, are not all classes of the model: "
        f"{list(class_names) or n_classes}. Give class names or indices, or metric='r2' for numbers."
    )
