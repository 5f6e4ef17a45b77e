"""Where a model's classes are written. Going by their names imports no library that the user has not."""

from typing import Any


def package_of(definition: Any) -> str:
    """The top-level package in which a class or function is written."""
    return str(definition.__module__).partition(".")[0]


def packages_of(model: Any) -> set[str]:
    """The packages of the model's class and of every class that it extends."""
    return {package_of(kind) for kind in type(model).__mro__}


def full_class_names(model: Any) -> set[str]:
    """The model's class and every class that it extends, by names such as "xgboost.core.Booster"."""
    return {f"{kind.__module__}.{kind.__name__}" for kind in type(model).__mro__}
