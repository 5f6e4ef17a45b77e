"""The built-in methods. Each chooses masks and reduces their outputs; only gradient and tree methods see a model."""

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

_CLASSES = (Shap, Lime, Banzhaf, Partition, Occlusion, Rise, IntegratedGradients, GradCam, Lrp, Tree, Anchors)
METHODS: dict[str, Method] = {method_class.name: method_class() for method_class in _CLASSES}


def resolve(method: str | Method) -> Method:
    """The method that a user's `method` argument stands for. A name gives that method with its default options."""
    if isinstance(method, Method):
        return method
    if isinstance(method, str) and method.lower() in METHODS:
        return METHODS[method.lower()]
    if isinstance(method, type) and issubclass(method, Method):
        raise ValueError(
            f"method must be one of the methods' names or an instance, not the class {method.__name__} itself. "
            f"Pass {method.__name__}()."
        )
    names = ", ".join(map(repr, METHODS))
    raise ValueError(f"method must be one of {names}, or options such as gpuxai.Lime(top_k=5), not {method!r}.")
