"""The scores that permutation importance judges a model by. In each, greater is better."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuxai.explainers.explainer import Explainer
from gpuxai.models.scores import in_unit_range

METRICS = ("accuracy", "log_likelihood", "r2")
Metric = Callable[[Any, Any], float]  # a user's own, from labels [N] and outputs [N, C], as arrays
Scorer = Callable[[Tensor], Tensor]  # from the outputs [R, N, C] of R shuffles to their scores [R], on the CPU

_LEAST_PROBABILITY = 1e-15  # keeps one sure mistake from making the log-likelihood infinite


def choose_metric(
    metric: str | Metric | None, labels: Any, explainer: Explainer, outputs: Tensor
) -> tuple[str, Scorer]:
    """The metric's name and its scorer, given the unshuffled `outputs` `[N, C]`.

    By default it is accuracy for classes, and else R².
    """
    n_outputs = outputs.shape[1]
    if callable(metric):
        name = getattr(metric, "__name__", "score").replace("<lambda>", "score")
        return name, _user_scorer(metric, labels)
    if metric != "r2" and explainer.adapter.are_labels(outputs):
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
    classes = _class_indices(labels.ravel(), explainer.class_names or (), max(n_outputs, 2))
    return metric, _class_scorer(metric, classes, are_probabilities)


def _user_scorer(metric: Metric, labels: Any) -> Scorer:
    def score(shuffles: Tensor) -> Tensor:
        scores = [float(metric(labels, outputs)) for outputs in shuffles.cpu().numpy()]
        return torch.tensor(scores, dtype=torch.float64)

    return score


def _label_scorer(labels: Any) -> Scorer:
    """The accuracy of a classifier's `predict`, whose outputs are the labels themselves."""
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


def _class_scorer(metric: str, classes: Tensor, are_probabilities: bool) -> Scorer:
    def score(shuffles: Tensor) -> Tensor:
        truth = classes.to(shuffles.device)
        if shuffles.shape[2] == 1:
            # The one column scores the second class: as a probability or a 0/1 label, or else as a margin.
            total = 1.0 if are_probabilities or in_unit_range(shuffles) else 0.0
            shuffles = torch.cat([total - shuffles, shuffles], 2)
        if metric == "accuracy":
            return (shuffles.argmax(2) == truth).double().mean(1).cpu()
        likelihoods = shuffles[:, torch.arange(len(truth)), truth]
        return likelihoods.clamp_min(_LEAST_PROBABILITY).log().mean(1).cpu()

    return score


def _class_indices(labels: Any, class_names: Sequence[str], n_classes: int) -> Tensor:
    """The labels as class names if they all are, or else as indices, or else as booleans. 1.0 is read as 1."""
    texts = [str(label).removesuffix(".0") for label in labels.tolist()]
    for names in (class_names, [str(index) for index in range(n_classes)], ["False", "True"]):
        indices = {name.removesuffix(".0"): index for index, name in enumerate(names)}
        if all(text in indices for text in texts):
            return torch.tensor([indices[text] for text in texts])
    raise ValueError(
        f"The labels, such as {labels[:3].tolist()}, are not all classes of the model: "
        f"{list(class_names) or n_classes}. Give class names or indices, or metric='r2' for numbers."
    )
