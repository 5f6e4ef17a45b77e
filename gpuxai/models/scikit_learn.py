"""A scikit-learn estimator or pipeline, or any other object whose method gives the scores."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpuxai.core.model import Output, ScoreKind
from gpuxai.models.function import FunctionModel
from gpuxai.models.margins import margin_function
from gpuxai.models.torch_module import TorchModel, owner_of

_SCORING_METHODS = ("predict_proba", "decision_function", "predict")  # the most informative first


def scoring_method(estimator: Any) -> Callable[..., Any] | None:
    return next((getattr(estimator, name) for name in _SCORING_METHODS if hasattr(estimator, name)), None)


class EstimatorModel(FunctionModel):
    def __init__(self, given: Any, function: Callable[..., Any], output: Output) -> None:
        super().__init__(given, function, output)
        self.estimator = owner_of(function)
        self.is_scikit_learn = hasattr(self.estimator, "get_params")

    @property
    def is_classifier(self) -> bool:
        return hasattr(self.estimator, "classes_")

    @property
    def labels(self) -> list[Any] | None:
        if not self.is_classifier or self.function_name == "predict" or callable(self.output):
            return None
        classes = self.estimator.classes_
        if getattr(classes, "ndim", 0) != 1:  # a classifier of several outputs has a list of arrays
            return None
        labels: list[Any] = classes.tolist()
        return labels

    @property
    def margin_function(self) -> Callable[[Any], Any] | None:
        return margin_function(self.estimator)

    def pick_scores(self, returned: Any) -> Any:
        is_margin = self.function_name == "decision_function" and self.output == "raw"
        if is_margin and len(self.labels or ()) == 2:
            # A binary classifier scores only its second class, but either may be the one predicted.
            return torch.as_tensor(returned).reshape(-1, 1) * torch.tensor([-1, 1])
        return super().pick_scores(returned)

    def score_kind(self, scores: Tensor, output: str, from_linear_layer: bool) -> ScoreKind:
        if output == "raw" and scores.shape[1] == 1 and scores.is_floating_point():
            if self.are_labels(scores):
                return ScoreKind.LABELS
            if hasattr(self.estimator, "predict") and not self.is_classifier:
                return ScoreKind.AMOUNTS
        return super().score_kind(scores, output, from_linear_layer)


class EstimatorModule(EstimatorModel, TorchModel):
    """A method of a PyTorch module that has `classes_`, as an estimator does."""
