"""From what an estimator returns to one column of scores for each class or label."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuxai.core.model import UnreadableScoresError

Array = NDArray[Any]


def membership(predicted: Any, labels: Sequence[Any]) -> Array:
    """From predicted labels `[N]` to `[N, K]`, with a 1 in each row's class. How classes are numbered has no effect."""
    predicted = np.asarray(predicted).reshape(-1, 1)
    is_member = predicted == np.asarray(labels)
    is_known = is_member.any(1)
    if not is_known.all():
        raise UnreadableScoresError(
            f"The model predicted {predicted[~is_known].tolist()[0][0]!r}, which is not one of its classes, "
            f"{list(labels)[:20]}. Pass a function that gives a score for each class."
        )
    return np.asarray(is_member, np.float64)


def check_not_labels(predicted: Any) -> None:
    """For the `predict` of an estimator that is not known to be a regressor, and does not list its classes."""
    if isinstance(predicted, np.ndarray) and predicted.dtype.kind in "iu" and not np.isin(predicted, (0, 1)).all():
        raise UnreadableScoresError(
            "The model's predict gives integers, which may be labels or amounts. If they are labels, give the "
            "estimator an attribute classes_ that lists them. If they are amounts, pass output=lambda y: y * 1.0."
        )


def votes(pairwise: Array, n_classes: int) -> Array:
    """From one-against-one margins `[N, K(K - 1) / 2]` to a score for each class, as `decision_function_shape="ovr"`.

    A class's score is the number of pairs that it wins, plus its total margin squeezed to less than a third of a vote.
    """
    first, second = np.array(list(itertools.combinations(range(n_classes), 2))).T
    one_hot = np.eye(n_classes)
    first_wins = pairwise >= 0
    wins = first_wins @ one_hot[first] + ~first_wins @ one_hot[second]
    margins = pairwise @ (one_hot[first] - one_hot[second])
    scores: Array = wins + margins / (3 * (np.abs(margins) + 1))
    return scores


class LabelColumn(NamedTuple):
    """One column of the scores of a classifier that has several outputs: that one of them takes one value."""

    output: int
    value: Any
    name: str


def label_columns(classes: Sequence[Array]) -> list[LabelColumn]:
    """Given each output's classes: one column for an output of two, which is its second, and else one for each."""
    columns = []
    for output, output_classes in enumerate(classes):
        values = output_classes.tolist()
        if set(values) <= {0, 1}:  # even if the training data had only one of those
            columns.append(LabelColumn(output, 1, f"label {output}"))
            continue
        for value in values[1:] if len(values) == 2 else values:
            columns.append(LabelColumn(output, value, f"label {output} = {value}"))
    return columns


def label_probabilities(by_output: Sequence[Array], classes: Sequence[Array]) -> Array:
    """From a table of probabilities for each output to those of the `label_columns`."""
    columns = [by_output[output] @ (classes[output] == value) for output, value, _ in label_columns(classes)]
    return np.stack(columns, 1)


def label_membership(predicted: Array, classes: Sequence[Array]) -> Array:
    """From each output's predicted class `[N, outputs]` to 1 in those of the `label_columns` that hold."""
    columns = [predicted[:, output] == value for output, value, _ in label_columns(classes)]
    return np.stack(columns, 1).astype(np.float64)
