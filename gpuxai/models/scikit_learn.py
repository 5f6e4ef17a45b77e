"""A scikit-learn estimator or pipeline, or any other object whose method gives the scores."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuxai.core.model import Output, ScoreKind
from gpuxai.core.trees import Ensemble
from gpuxai.models import class_columns
from gpuxai.models.function import FunctionModel
from gpuxai.models.origins import package_of, packages_of
from gpuxai.models.torch_module import TorchModel, owner_of
from gpuxai.models.trees import read_ensemble

_SCORING_METHODS = ("predict_proba", "decision_function", "predict")  # the most informative first
_METHOD_KINDS = {
    "predict_proba": ScoreKind.PROBABILITIES,
    "predict_log_proba": ScoreKind.LOGITS,
    "decision_function": ScoreKind.LOGITS,
}
_KNOWN_LIBRARIES = ("sklearn", "xgboost", "lightgbm", "catboost")
# Where a search, a feature selector or a frozen estimator keeps the fitted one that it passes its calls to.
_INNER_ESTIMATORS = ("best_estimator_", "final_estimator_", "estimator_", "estimator")


def scoring_method(estimator: Any) -> Callable[..., Any] | None:
    return next((getattr(estimator, name) for name in _SCORING_METHODS if hasattr(estimator, name)), None)


class EstimatorModel(FunctionModel):
    """Its scores have a column for each class, cluster or label, whatever form the method gives them in."""

    def __init__(self, given: Any, function: Callable[..., Any], output: Output) -> None:
        super().__init__(given, function, output)
        self.estimator = owner_of(function)
        self.is_scikit_learn = hasattr(self.estimator, "get_params")
        self._type = _estimator_type(self.estimator)
        self._predicts = self.function_name == "predict"
        self.known_kind = self._known_kind()
        self.has_independent_columns = self._is_multi_label
        runs_library_code = package_of(type(self.estimator)) in _KNOWN_LIBRARIES and not callable(output)
        self.promises_independent_rows = runs_library_code and _is_all_library_code(self.estimator)

        chose_another_method = given is self.estimator and not self._predicts and self.is_scikit_learn
        if chose_another_method and self.labels is not None and hasattr(given, "predict"):
            self.predictor = type(self)(given, given.predict, "raw")
            self.has_own_decision_rule = any(map(_has_own_decision_rule, _final_estimators(given)))

    def _known_kind(self) -> ScoreKind | None:
        if self._predicts and self._type == "regressor":
            return ScoreKind.AMOUNTS
        if self._gives_membership:
            return ScoreKind.PROBABILITIES
        return _METHOD_KINDS.get(self.function_name)

    # The estimator may be fitted again between explanations, so the properties below are never cached.

    @property
    def _classes(self) -> Any:
        """An array of the classes or clusters; or a list of arrays, with several outputs; or None."""
        if self.is_classifier:
            classes = self.estimator.classes_
            has_several_outputs = isinstance(classes, list) and isinstance(classes[0], np.ndarray)
            return classes if has_several_outputs else np.asarray(classes)
        fitted = _final_estimators(self.estimator)[-1]
        if self._type == "outlier_detector" and self._predicts:
            return np.array([-1, 1])
        if self._type == "density_estimator" and hasattr(fitted, "weights_"):  # a mixture
            return np.arange(len(fitted.weights_))
        if self._type == "clusterer":
            centres = getattr(fitted, "cluster_centers_", None)
            return np.unique(fitted.labels_) if centres is None else np.arange(len(centres))
        return None

    @property
    def _is_multi_label(self) -> bool:
        """Whether an input may have several labels, each with its own column in what `predict` returns."""
        if not self.is_classifier:
            return False
        return isinstance(self._classes, list) or any(map(_was_fitted_on_indicators, _final_estimators(self.estimator)))

    @property
    def _gives_membership(self) -> bool:
        return self._predicts and self._classes is not None

    @property
    def _scores_classes(self) -> bool:
        """Whether the columns of the scores are known to be the estimator's classes."""
        is_known_method = self._predicts or self.function_name in _METHOD_KINDS
        return is_known_method and not callable(self.output) and self._classes is not None

    @property
    def is_classifier(self) -> bool:
        classes = getattr(self.estimator, "classes_", None)
        return classes is not None and len(classes) > 0  # CatBoost's regressors have an empty list

    @property
    def labels(self) -> list[Any] | None:
        if not self._scores_classes or self._is_multi_label:
            return None
        labels: list[Any] = self._classes.tolist()
        return labels

    @property
    def class_names(self) -> Sequence[Any] | None:
        if self._scores_classes and isinstance(self._classes, list):
            return [column.name for column in class_columns.label_columns(self._classes)]
        if self._scores_classes and self._is_multi_label:
            return self._classes.tolist() if len(self._classes) > 2 else None  # XGBoost's are always 0 and 1
        return self.labels

    @property
    def units(self) -> str:
        return "membership" if self._gives_membership and self.output == "raw" else super().units

    @property
    def fitted_columns(self) -> Sequence[str] | None:
        return own_column_names(getattr(self.estimator, "feature_names_in_", None))

    @property
    def was_fitted_on_array(self) -> bool:
        first = self.estimator
        while hasattr(first, "steps"):
            first = first.steps[0][1]
        keeps_names = package_of(type(first)) == "sklearn"  # other libraries' estimators may not
        return keeps_names and hasattr(first, "n_features_in_") and not hasattr(first, "feature_names_in_")

    def ensemble(self) -> Ensemble | None:
        ensemble = read_ensemble(self.estimator)
        if ensemble is None and not (self._type == "outlier_detector" and hasattr(self.estimator, "estimators_")):
            return None
        # A subclass with a predict of its own may change the answers only where no check of the sum looks.
        extends_library = not packages_of(self.estimator).isdisjoint(_KNOWN_LIBRARIES)
        is_overridden = extends_library and package_of(self.function) not in _KNOWN_LIBRARIES
        if ensemble is None or is_overridden or self._gives_membership:
            raise ValueError(
                f"The trees of this {type(self.estimator).__name__} do not add up to what its {self.function_name} "
                "gives. If that is a classifier's predict, give the classifier itself; otherwise use 'shap'."
            )
        return ensemble

    def pick_scores(self, returned: Any) -> Any:
        if hasattr(returned, "toarray"):  # labels that were sparse in training
            returned = returned.toarray()
        classes = self._classes
        if classes is None:
            if self._predicts and self._type != "regressor":
                class_columns.check_not_labels(returned)
            return returned
        if isinstance(classes, list):
            if self._predicts:
                return class_columns.label_membership(np.asarray(returned), classes)
            is_by_output = self.function_name == "predict_proba" and isinstance(returned, list)
            return class_columns.label_probabilities(returned, classes) if is_by_output else returned
        if self._predicts and np.size(returned) == len(returned):
            return class_columns.membership(returned, classes.tolist())
        if self.function_name == "decision_function" and len(classes) > 2 and self._scores_pairs:
            return class_columns.votes(np.asarray(returned), len(classes))
        return returned

    @property
    def _scores_pairs(self) -> bool:
        return getattr(_final_estimators(self.estimator)[-1], "decision_function_shape", None) == "ovo"


class EstimatorModule(EstimatorModel, TorchModel):
    """A method of a PyTorch module that has `classes_`, as an estimator does."""


def own_column_names(names: Any) -> list[str] | None:
    """The names, unless they are those that LightGBM makes up for an array."""
    if names is None or list(names) == [f"Column_{index}" for index in range(len(names))]:
        return None
    return list(map(str, names))


def _estimator_type(estimator: Any) -> str | None:
    """As scikit-learn names it: "classifier", "regressor", "clusterer", "outlier_detector" or "density_estimator"."""
    kind: str | None = getattr(estimator, "_estimator_type", None)  # before scikit-learn 1.6, and in other libraries
    if kind is None and hasattr(estimator, "get_params") and hasattr(estimator, "__sklearn_tags__"):
        kind = estimator.__sklearn_tags__().estimator_type
    return "density_estimator" if kind == "DensityEstimator" else kind


def _final_estimators(estimator: Any) -> list[Any]:
    """The estimator, and then each that gives the one before it its answers, such as a pipeline's last step."""
    if hasattr(estimator, "steps"):
        return [estimator, *_final_estimators(estimator.steps[-1][1])]
    for name in _INNER_ESTIMATORS:
        inner = getattr(estimator, name, None)
        # An ensemble's `estimator` is only the pattern for its members, and was never fitted itself.
        if hasattr(inner, "n_features_in_") or hasattr(inner, "classes_"):
            return [estimator, *_final_estimators(inner)]
    return [estimator]


def _is_all_library_code(part: Any) -> bool:
    """Whether an estimator, and every step, member and function among its parameters, is a known library's."""
    if isinstance(part, list | tuple):
        return all(map(_is_all_library_code, part))
    if isinstance(part, type):  # such as a dtype
        return True
    if not hasattr(part, "fit") and not hasattr(part, "predict"):
        return not callable(part)
    is_known = package_of(type(part)) in _KNOWN_LIBRARIES
    return is_known and all(_is_all_library_code(value) for name, value in vars(part).items() if name[-1] != "_")


def _has_own_decision_rule(estimator: Any) -> bool:
    """A tuned threshold, a support vector machine's votes, or whatever a class of the user's own does."""
    is_of_known_library = package_of(type(estimator)) in _KNOWN_LIBRARIES
    return "Threshold" in type(estimator).__name__ or hasattr(estimator, "support_vectors_") or not is_of_known_library


def _was_fitted_on_indicators(estimator: Any) -> bool:
    """Whether a classifier's training labels were a table of 0 and 1, which each kind keeps in its own way."""
    binarizer = getattr(estimator, "label_binarizer_", None) or getattr(estimator, "_label_binarizer", None)
    if binarizer is not None:
        return bool(binarizer.y_type_ == "multilabel-indicator")
    is_binary_xgboost = hasattr(estimator, "get_booster") and len(getattr(estimator, "classes_", ())) == 2
    return is_binary_xgboost and np.size(estimator.intercept_) > 1
