"""The boosters of XGBoost and LightGBM themselves. Their objective says what their predictions mean."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from gpuxai.core.model import Output, ScoreKind
from gpuxai.models import class_columns
from gpuxai.models.function import FunctionModel
from gpuxai.models.origins import full_class_names
from gpuxai.models.scikit_learn import EstimatorModel, own_column_names, scoring_method
from gpuxai.models.torch_module import owner_of

# By objective. Any other that has a name predicts amounts, such as a mean, a count or a rank.
_XGBOOST_KINDS = {
    "binary:hinge": ScoreKind.PROBABILITIES,
    "binary:logistic": ScoreKind.PROBABILITIES,
    "binary:logitraw": ScoreKind.INDEPENDENT_LOGITS,
    "multi:softmax": ScoreKind.PROBABILITIES,  # once its labels have become membership
    "multi:softprob": ScoreKind.PROBABILITIES,
    "reg:logistic": ScoreKind.PROBABILITIES,
}
_LIGHTGBM_KINDS = {
    "binary": ScoreKind.PROBABILITIES,
    "cross_entropy": ScoreKind.PROBABILITIES,
    "custom": None,
    "multiclass": ScoreKind.PROBABILITIES,
    "multiclassova": ScoreKind.PROBABILITIES,
}


def adapter_for(model: Any, output: Output) -> FunctionModel | None:
    """For a booster or its `predict`, or XGBoost's wrapper of one, and else None. Neither library is imported."""
    booster = owner_of(model)
    class_names = full_class_names(booster)
    if "xgboost.sklearn.XGBModel" in class_names:
        function = model if callable(model) else scoring_method(model)
        assert function is not None
        return XGBoostEstimator(model, function, output)
    if booster is not model and getattr(model, "__name__", "") not in ("predict", "inplace_predict"):
        return None
    if "xgboost.core.Booster" in class_names:
        return XGBoostModel(model, booster.inplace_predict, output)  # predict would need a DMatrix for each batch
    if "lightgbm.basic.Booster" in class_names:
        return LightGBMModel(model, booster.predict, output)
    return None


class XGBoostModel(EstimatorModel):
    def __init__(self, given: Any, function: Callable[..., Any], output: Output) -> None:
        super().__init__(given, function, output)
        learner = json.loads(self.estimator.save_config())["learner"]
        self._objective = learner["objective"]["name"]
        if learner["gradient_booster"]["name"] == "gblinear":
            raise TypeError(
                "A gblinear Booster cannot take plain rows. Pass lambda rows: booster.predict(DMatrix(rows))."
            )
        self._n_classes = int(learner["learner_model_param"]["num_class"])
        self.known_kind = _XGBOOST_KINDS.get(self._objective, ScoreKind.AMOUNTS)

    @property
    def units(self) -> str:
        gives_membership = self._objective in ("binary:hinge", "multi:softmax")
        if self.output != "raw":
            return super().units
        return "membership" if gives_membership else "raw"

    @property
    def fitted_columns(self) -> Sequence[str] | None:
        return own_column_names(self.estimator.feature_names)

    def pick_scores(self, returned: Any) -> Any:
        if self._objective == "multi:softmax":
            return class_columns.membership(returned, range(self._n_classes))
        return returned


class XGBoostEstimator(EstimatorModel):
    """Under some objectives, its methods do not give what their names say."""

    def __init__(self, given: Any, function: Callable[..., Any], output: Output) -> None:
        super().__init__(given, function, output)
        objective = self.estimator.objective
        self._gives_margins = objective == "binary:logitraw" and self.function_name == "predict_proba"
        if self._gives_margins:
            self.known_kind = ScoreKind.LOGITS
        elif self.known_kind is ScoreKind.AMOUNTS and output != "raw" and isinstance(objective, str):
            self.known_kind = _XGBOOST_KINDS.get(objective, ScoreKind.AMOUNTS)

    def pick_scores(self, returned: Any) -> Any:
        if self._gives_margins:  # it takes the margin m for a probability, and returns 1 - m beside it
            return returned[:, 1]
        return super().pick_scores(returned)


class LightGBMModel(EstimatorModel):
    def __init__(self, given: Any, function: Callable[..., Any], output: Output) -> None:
        super().__init__(given, function, output)
        objective = self.estimator.dump_model(num_iteration=1).get("objective", "custom")
        self.known_kind = _LIGHTGBM_KINDS.get(objective.split()[0], ScoreKind.AMOUNTS)  # its options follow its name

    @property
    def units(self) -> str:
        return "raw" if self.output == "raw" else super().units

    @property
    def fitted_columns(self) -> Sequence[str] | None:
        return own_column_names(self.estimator.feature_name())
