"""Layer-wise relevance propagation, through captum."""

import copy
import operator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from gpuxai.core.evaluator import GradientContext
from gpuxai.core.features import Features
from gpuxai.core.method import Budgets, Needs
from gpuxai.methods.gradient import GradientMethod

_WITH_RULES = (nn.Conv2d, nn.Linear, nn.BatchNorm2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d)
_SUMS = (operator.add, operator.iadd, torch.add)
# Relevance passes through these as a gradient does.
_PASSING = (
    torch.flatten,
    torch.cat,
    torch.relu,
    F.relu,
    getattr,
    operator.getitem,
    "view",
    "reshape",
    "flatten",
    "size",
    "contiguous",
    "relu",
)


def _refusal(cause: str) -> ValueError:
    return ValueError(
        f"LRP cannot handle this model: {cause}. It has rules for convolutions, linear layers, batch norm, pooling, "
        "ReLU and sums. Use 'integrated_gradients' or 'shap'."
    )


def _rewritten(model: nn.Module) -> fx.GraphModule:
    """A copy in the form that captum needs, which in any other gives wrong relevance without a word.

    Every sum is a module, every layer is used once, and each has its input to itself.
    """
    from captum.attr._utils.custom_modules import Addition_Module

    try:
        graph = fx.Tracer().trace(model)
    except Exception as error:
        raise _refusal(f"torch.fx cannot trace it ({type(error).__name__})") from error
    layers: dict[str, nn.Module] = {}
    for node in list(graph.nodes):
        layer = model.get_submodule(node.target) if node.op == "call_module" else None
        if type(layer) in _WITH_RULES:
            layer = copy.deepcopy(layer)
        elif (
            node.target in _SUMS
            and len(node.args) == 2
            and not node.kwargs
            and all(isinstance(a, fx.Node) for a in node.args)
        ):
            layer = Addition_Module()
        elif node.target is F.adaptive_avg_pool2d:
            layer, node.args = nn.AdaptiveAvgPool2d(node.args[1]), node.args[:1]
        elif isinstance(layer, nn.Identity | nn.Dropout | nn.ReLU):
            node.op, node.target = "call_function", torch.relu if isinstance(layer, nn.ReLU) else torch.clone
            continue
        elif isinstance(layer, nn.Flatten):
            node.op, node.target, node.args = (
                "call_function",
                torch.flatten,
                (*node.args, layer.start_dim, layer.end_dim),
            )
            continue
        elif node.op in ("placeholder", "output") or (layer is None and node.target in _PASSING):
            continue
        else:
            raise _refusal(
                f"it uses {type(layer).__name__ if layer else getattr(node.target, '__name__', node.target)}"
            )
        with graph.inserting_before(node):
            node.args = tuple(graph.call_function(torch.clone, (argument,)) for argument in node.args)
        node.op, node.target = "call_module", f"layer_{len(layers)}"
        layers[node.target] = layer  # type: ignore[assignment]
    return fx.GraphModule(layers, graph)


@dataclass(frozen=True, kw_only=True)
class Lrp(GradientMethod):
    """The raw score, passed back through the layers by captum's epsilon rule."""

    name = "lrp"

    def requirements(self) -> Needs:
        return Needs(reads="gradients", raw_scores=True)

    def budgets(self, features: Features) -> Budgets:
        return Budgets(1, 1, 1)

    def pixel_values(self, context: GradientContext, budget: int) -> Tensor:
        from captum.attr import LRP

        if context.module is None or not context.scores_are_the_modules:
            raise _refusal("it must be an nn.Module whose own scores are explained, with no output= function")
        network = _rewritten(context.module)
        with torch.no_grad():  # tracing misses hooks on the model, and results changed in place
            expected, found = context.scores(context.image), network(context.image.clone())
        if not isinstance(found, Tensor) or not torch.allclose(
            found, expected, 1e-2, 1e-3 * float(expected.abs().max())
        ):
            raise _refusal("its traced copy gives other scores")
        relevance = [
            LRP(network).attribute(context.image.clone().requires_grad_(), target) for target in context.targets
        ]
        return context.per_pixel(torch.cat(relevance))
