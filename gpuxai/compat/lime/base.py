"""What the three explainers share: from lime's options to gpuxai's, and from gpuxai's result to lime's fields."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpuxai.core.checks import one_of, whole_number
from gpuxai.core.explanation import Explanation
from gpuxai.core.targets import Column
from gpuxai.explainers.explainer import Explainer
from gpuxai.io.arrays import plain
from gpuxai.methods import Lime
from gpuxai.models import adapt
from gpuxai.models.scores import to_scores

Array = NDArray[Any]
Predict = Callable[[Any], Any]
Weights = list[tuple[Any, Any]]  # (feature id, weight), greatest absolute weight first

# From lime's `feature_selection` to the `selection` of `gpuxai.Lime`.
_SELECTIONS = {"auto": "auto", "forward_selection": "forward", "highest_weights": "highest_weights", "none": "auto"}


def refuse(option: str, remedy: str) -> NotImplementedError:
    """The error to raise for one of lime's options that is not supported."""
    return NotImplementedError(f"gpuxai.compat.lime does not support {option}. {remedy}")


class Fitted:
    """lime's fields for the linear fits of one input.

    Attributes:
        local_exp, intercept: the weights and the intercept for each label.
        top_labels: the labels with the greatest scores, best first, if those were asked for.
        score, local_pred: one fit's R², and its value on the input. As in lime, that fit is for the best of
            `top_labels`, or else for the last label.
        native: the `gpuxai.Explanation`, with its error bars.
    """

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


class LimeBase:
    """The options of the fit, which all three of lime's explainers take."""

    _metric = "cosine"  # lime's default `distance_metric` for this kind of input, and the only one supported

    def __init__(
        self, kernel_width: float | None, kernel: Any, verbose: bool, feature_selection: str, random_state: Any
    ) -> None:
        if kernel is not None:
            raise refuse("kernel", "Set the width of the Gaussian with kernel_width.")
        if feature_selection == "lasso_path":
            raise refuse("feature_selection='lasso_path'", "Use 'forward_selection' or 'highest_weights'.")
        one_of("feature_selection", feature_selection, _SELECTIONS)
        self._kernel_width = Lime(kernel_width=kernel_width).kernel_width  # so that a bad one is reported now
        self.verbose = verbose
        self.feature_selection = feature_selection
        self.seed = _as_seed(random_state)

    def _method(self, num_features: int, distance_metric: str, model_regressor: Any) -> Lime:
        """The method for these arguments of `explain_instance`."""
        if model_regressor is not None:
            raise refuse("model_regressor", "Leave it out: the fit is weighted least squares.")
        if distance_metric != self._metric:
            raise refuse(f"distance_metric={distance_metric!r}", f"Use {self._metric!r}, and tune kernel_width.")
        top_k = None
        if self.feature_selection != "none":
            top_k = whole_number("num_features", num_features, 1)
        return Lime(kernel_width=self._kernel_width, top_k=top_k, selection=_SELECTIONS[self.feature_selection])

    def _fill(self, result: Fitted, native: Explanation, ranked: bool, ids: Array | None = None) -> None:
        """Set a result's fields from gpuxai's explanation.

        Args:
            ranked: the targets are the top labels, best first.
            ids: what the user calls each feature; by default its index.
        """
        result.native = native
        values = native.values.double().numpy()
        if ids is None:
            ids = np.arange(values.shape[1])
        rows = list(range(len(native.targets)))
        if ranked:
            result.top_labels = list(np.array(native.targets))
            rows.reverse()  # lime fits the best label last, and the last fit sets score and local_pred

        for row in rows:
            label = native.targets[row]
            greatest = np.argsort(-np.abs(values[row]), kind="stable")[: native.record.options["top_k"]]
            result.local_exp[label] = list(zip(ids[greatest], values[row, greatest], strict=True))
            result.intercept[label] = np.float64(native.base[row].item())
            result.local_pred = result.intercept[label] + values[row].sum(keepdims=True)
            if native.fidelity is not None:
                result.score = float(native.fidelity[row])
            else:  # there were too few samples for a line's R², or no mask changed the output
                result.score = math.nan if values[row].any() else 0.0
            if self.verbose:
                print(
                    f"Label {label}: intercept {result.intercept[label]:.6g}, linear fit {result.local_pred[0]:.6g}, "
                    f"model {native.prediction[row]:.6g}"
                )


def _as_seed(random_state: Any) -> int:
    if random_state is None:
        return 0
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(1 << 31)
    return whole_number("random_state", random_state, 0)


def class_scores(predict: Predict, inputs: Any) -> Array:
    """All of a classifier's scores on unchanged inputs, `[N, C]`. An explanation keeps only those of its targets."""
    if not callable(predict):
        raise TypeError(f"The model must be a callable, not a {type(predict).__name__}. Pass its predict function.")
    with adapt(predict).eval_no_grad(torch.device("cpu")):
        returned = predict(inputs)
    if getattr(returned, "ndim", 2) < 2 and np.prod(returned.shape) == len(inputs):
        raise refuse(
            "a classifier that returns one number for each input",
            "Pass a function that gives a score for each class, such as predict_proba; for a table, mode='regression'.",
        )
    scores = to_scores(returned, len(inputs)).detach().cpu()
    if scores.dtype == torch.bfloat16:  # NumPy has no such dtype
        scores = scores.float()
    return scores.numpy().copy()  # the model may write into the same array on its next call


def choose_labels(scores: Array, labels: Iterable[int], top_labels: int | None) -> list[int]:
    """The targets for one input, whose scores are `[C]`.

    lime's labels are columns of the scores, whatever an estimator calls its classes.
    """
    if top_labels:
        labels = scores.argsort()[::-1][: whole_number("top_labels", top_labels, 1)]
    # A label that is no integer is passed on as it is, for the explainer to look up or refuse.
    return [Column(label) if type(label) is int else label for label in map(plain, labels)]


def explain_all(
    explainer: Explainer, inputs: Sequence[Any], targets: Sequence[list[int]], method: Lime, num_samples: int, seed: int
) -> list[Explanation]:
    """An explanation of each input. Several inputs share the model's batches."""
    budget = whole_number("num_samples", num_samples, 1)
    if len(inputs) == 1:
        return [explainer.explain(inputs[0], method, target=targets[0], budget=budget, seed=seed)]
    return list(explainer.explain_many(inputs, method, targets=targets, budget=budget, seed=seed))


def name_classes(explainer: Explainer, class_names: Iterable[Any] | None, n_classes: int) -> list[Any]:
    """The names that a result shows. If the user gave them, the explainer is given them too."""
    if class_names is None:
        return [str(label) for label in range(n_classes)]
    names = list(class_names)
    if len(names) < n_classes:
        raise ValueError(f"There are {len(names)} class_names for {n_classes} classes. Give one name for each.")
    explainer.class_names = tuple(map(str, names[:n_classes]))
    return names
