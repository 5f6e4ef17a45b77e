"""Methods choose masks and reduce outputs. They never see an input or a model."""

from gpuxai.game import Method
from gpuxai.methods.lime import Lime
from gpuxai.methods.shap import Shap

__all__ = ["METHODS", "Lime", "Shap", "resolve"]

METHODS: dict[str, Method] = {method.name: method for method in (Shap(), Lime())}


def resolve(method: str | Method) -> Method:
    if isinstance(method, str) and method.lower() in METHODS:
        return METHODS[method.lower()]
    if isinstance(method, str | type) or not isinstance(method, Method):
        names = ", ".join(map(repr, METHODS))
        raise ValueError(f"method must be one of {names}, or options such as gpuxai.Lime(top_k=5), not {method!r}.")
    return method
