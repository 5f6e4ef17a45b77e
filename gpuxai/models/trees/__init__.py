"""Reading the trees of a forest or a boosted ensemble, so that a row takes the same branches as in the model."""

from typing import Any

from gpuxai.core.trees import Ensemble
from gpuxai.models.origins import package_of, packages_of
from gpuxai.models.trees.light_gbm import read_lightgbm
from gpuxai.models.trees.others import read_through_shap
from gpuxai.models.trees.scikit_learn import read_scikit_learn
from gpuxai.models.trees.xg_boost import read_xgboost

__all__ = ["read_ensemble"]


def read_ensemble(estimator: Any) -> Ensemble | None:
    """The estimator's trees as they are now, or None if it is not a tree ensemble that can be read."""
    packages = packages_of(estimator)
    if "xgboost" in packages:
        return read_xgboost(estimator)
    if "lightgbm" in packages:
        return read_lightgbm(estimator)
    if package_of(type(estimator)) == "sklearn":
        return read_scikit_learn(estimator)
    return read_scikit_learn(estimator) or read_through_shap(estimator)
