"""What the three explainers share: from lime's options to gpuxai's, and from gpuxai's result to lime's fields."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpuxai.core.checks import one_of, whole_number
from gpuxai.core.explanation import Explanation
from gpuxai.engine.model import Model
from gpuxai.engine.outputs import to_scores
from gpuxai.explainers.base import Explainer
from gpuxai.methods import Lime

Array = NDArray[Any]
Predict = Callable[[Any], Any]
Weights = list[tuple[Any, Any]]  # (feature id, weight), greatest absolute weight first

_SELECTIONS = {"auto": "auto", "forward_selection": "forward", "highest_weights": "highest_weights", "none": "auto"}


def refuse(option: str, remedy: str) -> NotImplementedError:
    return NotImplementedError(f"gpuxai.compat.lime does not support {option}. {remedy}")


class Fitted:
    """lime's fields for the linear fits of one input. `native` is the `gpuxai.Explanation`, with its error bars."""

    native: Explanation

    def __init__(self) -> None:
        self.local_exp: dict[int, Weights] = {}
        self.intercept: dict[int, Any] = {}
        self.top_labels: list[Any] | None = None
        self.score: float | None = None
        self.local_pred: Array | None = None

    def _weights(self, label: int) -> Weights:
        if label not in self.local_exp:
            raise KeyError(
                f"Label {label!r} was not explained. Choose from {list(map(int, self.local_exp))}, or ask "
                "explain_instance for it with labels= and top_labels=None."
            )
        return self.local_exp[label]


class ByColumn(Explainer):
    """lime's labels are columns of the scores, whatever an estimator calls its classes."""

    def _unambiguous(self, target: Any) -> Any:
        return target


class LimeBase:
    """The options of the fit."""

    _metric = "cosine"

    def __init__(
        self, kernel_width: float | None, kernel: Any, verbose: bool, feature_selection: str, random_state: Any
    ) -> None:
        if kernel is not None:
            raise refuse("kernel", "Set the width of the Gaussian with kernel_width.")
        if feature_selection == "lasso_path":
            raise refuse("feature_selection='lasso_path'", "Use 'forward_selection' or 'highest_weights'.")
        one_of("feature_selection", feature_selection, _SELECTIONS)
        self._kernel_width = Lime(kernel_width=kernel_width).kernel_width
        self.verbose, self.feature_selection = verbose, feature_selection
        if isinstance(random_state, np.random.RandomState):
            random_state = random_state.randint(1 << 31)
        self.seed = 0 if random_state is None else whole_number("random_state", random_state, 0)

    def _method(self, num_features: int, distance_metric: str, model_regressor: Any) -> Lime:
        if model_regressor is not None:
            raise refuse("model_regressor", "Leave it out: the fit is weighted least squares.")
        if distance_metric != self._metric:
            raise refuse(f"distance_metric={distance_metric!r}", f"Use {self._metric!r}, and tune kernel_width.")
        top_k = None if self.feature_selection == "none" else whole_number("num_features", num_features, 1)
        return Lime(kernel_width=self._kernel_width, top_k=top_k, selection=_SELECTIONS[self.feature_selection])

    def _fill(self, result: Fitted, native: Explanation, ranked: bool, ids: Array | None = None) -> None:
        """`ranked` targets are the top labels, best first. `ids` are what the user calls the features."""
        values, rows = native.values.double().numpy(), range(len(native.targets))
        result.native = native
        result.top_labels = list(np.array(native.targets)) if ranked else None
        for row in reversed(rows) if ranked else rows:  # lime's order, in which the last sets score and local_pred
            label = native.targets[row]
            order = np.argsort(-np.abs(values[row]), kind="stable")[: native.record.options["top_k"]]
            result.local_exp[label] = list(zip(order if ids is None else ids[order], values[row, order], strict=True))
            result.intercept[label] = np.float64(native.base[row].item())
            result.local_pred = result.intercept[label] + values[row].sum(keepdims=True)
            result.score = 0.0 if native.fidelity is None else float(native.fidelity[row])
            if self.verbose:
                print(
                    f"Label {label}: intercept {result.intercept[label]:.6g}, linear fit {result.local_pred[0]:.6g}, "
                    f"model {native.prediction[row]:.6g}"
                )


def class_scores(predict: Predict, inputs: Any) -> Array:
    """All of a classifier's scores on unchanged inputs, `[N, C]`. An explanation keeps only those of its targets."""
    with Model(predict).evaluating(torch.device("cpu")):
        returned = predict(inputs)
    if getattr(returned, "ndim", 2) < 2 and np.prod(returned.shape) == len(inputs):
        raise refuse(
            "a classifier that returns one number for each input",
            "Pass a function that gives a score for each class, such as predict_proba; for a table, mode='regression'.",
        )
    scores = to_scores(returned, len(inputs)).detach().cpu()
    return (scores.float() if scores.dtype == torch.bfloat16 else scores).numpy().copy()


def choose_labels(scores: Array, labels: Iterable[int], top_labels: int | None) -> list[int]:
    if not top_labels:
        return list(labels)
    best: list[int] = scores.argsort()[::-1][: whole_number("top_labels", top_labels, 1)].tolist()
    return best


def explain_all(
    explainer: Explainer, inputs: Sequence[Any], targets: Sequence[list[int]], method: Lime, num_samples: int, seed: int
) -> list[Explanation]:
    budget = whole_number("num_samples", num_samples, 1)
    if len(inputs) == 1:
        return [explainer.explain(inputs[0], method, target=targets[0], budget=budget, seed=seed)]
    return list(explainer.explain_many(inputs, method, targets=targets, budget=budget, seed=seed))


def name_classes(explainer: Explainer, class_names: Iterable[Any] | None, n_classes: int) -> list[Any]:
    """The names that a result shows, which the native explainer learns too."""
    names = list(map(str, range(n_classes)) if class_names is None else class_names)
    if len(names) < n_classes:
        raise ValueError(f"There are {len(names)} class_names for {n_classes} classes. Give one name for each.")
    if class_names is not None:
        explainer.class_names = tuple(map(str, names[:n_classes]))
    return names
