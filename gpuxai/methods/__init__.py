"""Methods choose masks and reduce outputs. Only gradient methods see an input or a model."""

from gpuxai.core.method import Method
from gpuxai.methods.anchors import Anchors
from gpuxai.methods.banzhaf import Banzhaf
from gpuxai.methods.gradcam import GradCam
from gpuxai.methods.integrated_gradients import IntegratedGradients
from gpuxai.methods.lime import Lime
from gpuxai.methods.lrp import Lrp
from gpuxai.methods.occlusion import Occlusion
from gpuxai.methods.partition import Partition
from gpuxai.methods.rise import Rise
from gpuxai.methods.shap import Shap
from gpuxai.methods.tree import Tree

__all__ = [
    "METHODS",
    "Anchors",
    "Banzhaf",
    "GradCam",
    "IntegratedGradients",
    "Lime",
    "Lrp",
    "Occlusion",
    "Partition",
    "Rise",
    "Shap",
    "Tree",
    "resolve",
]

_KINDS = (Shap, Lime, Banzhaf, Partition, Occlusion, Rise, IntegratedGradients, GradCam, Lrp, Tree, Anchors)
METHODS: dict[str, Method] = {kind.name: kind() for kind in _KINDS}


def resolve(method: str | Method) -> Method:
    if isinstance(method, str) and method.lower() in METHODS:
        return METHODS[method.lower()]
    if isinstance(method, type) and issubclass(method, Method):
        raise TypeError(f"method must be an instance, not the class itself. Write {method.__name__}(), with brackets.")
    if not isinstance(method, Method):
        names = ", ".join(map(repr, METHODS))
        raise ValueError(f"method must be one of {names}, or options such as gpuxai.Lime(top_k=5), not {method!r}.")
    return method
