"""Reading the trees of a forest or a boosted ensemble, so that a row takes the same branches as in the model."""

from typing import Any

from gpuxai.core.trees import Ensemble
from gpuxai.models.trees.light_gbm import read_lightgbm
from gpuxai.models.trees.others import read_through_shap
from gpuxai.models.trees.scikit_learn import read_scikit_learn
from gpuxai.models.trees.xg_boost import read_xgboost

__all__ = ["read_ensemble"]


def read_ensemble(estimator: Any) -> Ensemble | None:
    """The estimator's trees as they are now, or None if it is not a tree ensemble that can be read."""
    # Going by the packages of its classes imports no library that the user has not.
    packages = {kind.__module__.partition(".")[0] for kind in type(estimator).__mro__}
    if "xgboost" in packages:
        return read_xgboost(estimator)
    if "lightgbm" in packages:
        return read_lightgbm(estimator)
    if type(estimator).__module__.startswith("sklearn."):
        return read_scikit_learn(estimator)
    return read_scikit_learn(estimator) or read_through_shap(estimator)
