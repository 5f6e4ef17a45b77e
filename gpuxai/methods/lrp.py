"""Layer-wise relevance propagation, through captum."""

import copy
import operator
import threading
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from gpuxai.core.evaluator import GradientContext
from gpuxai.core.features import Features
from gpuxai.core.method import Budgets, Needs
from gpuxai.methods.gradient import GradientMethod, uncompiled

_LAYERS_WITH_RULES = (nn.Conv2d, nn.Linear, nn.BatchNorm2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d)
_ADDITIONS = (operator.add, operator.iadd, torch.add)
# Relevance passes through these functions and tensor methods as a gradient does, so they need no rule.
_FUNCTIONS_WITHOUT_RULES = (torch.flatten, torch.cat, torch.relu, F.relu, getattr, operator.getitem)
_METHODS_WITHOUT_RULES = ("view", "reshape", "flatten", "size", "contiguous", "relu")
# How near the traced copy's scores must come to the model's: of each score, and of the greatest.
_RELATIVE_TOLERANCE = 1e-2
_TOLERANCE_OF_GREATEST = 1e-3

_TRACING = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class Lrp(GradientMethod):
    """The raw score, passed back through the layers by captum's epsilon rule."""

    name = "lrp"

    def requirements(self) -> Needs:
        return Needs(reads="gradients", raw_scores=True)

    def budgets(self, features: Features) -> Budgets:
        return Budgets(least=1, default=1, most=1)

    def pixel_values(self, context: GradientContext, budget: int) -> Tensor:
        from captum.attr import LRP

        if context.module is None or not context.scores_are_the_modules:
            raise _refusal("it must be an nn.Module whose own scores are explained, with no output= function")
        network = _rewrite_for_captum(uncompiled(context.module))
        _check_same_scores(network, context)
        relevances = []
        for target in context.targets:
            image = context.image.clone().requires_grad_()
            if context.adds_first_class:  # the module scores only the second class, and the first is its opposite
                sign = 1 if target == 1 else -1
                relevances.append(sign * LRP(network).attribute(image, 0))
            else:
                relevances.append(LRP(network).attribute(image, target))
        return context.per_pixel(torch.cat(relevances))


class _OneThreadTracer(fx.Tracer):
    """While it traces, torch.fx patches nn.Module for every thread. This lets the calls of other threads pass."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        return super().call_module(m, forward, args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        if threading.get_ident() != self._thread:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)


def _rewrite_for_captum(model: nn.Module) -> fx.GraphModule:
    """A copy in the form that captum needs. In any other form it gives wrong relevance, and no warning.

    captum applies its rules by hooks on modules. So every step that needs a rule must be a module, each module must
    be called only once, and each must have its own copy of its input.
    """
    try:
        with _TRACING:
            graph = _OneThreadTracer().trace(model)
    except Exception as error:
        raise _refusal(f"torch.fx cannot trace it ({type(error).__name__})") from error

    layers: dict[str, nn.Module] = {}
    for node in list(graph.nodes):
        layer = _rewrite_node(node, model)
        if layer is None:
            continue
        with graph.inserting_before(node):
            node.args = tuple(graph.call_function(torch.clone, (argument,)) for argument in node.args)
        name = f"layer_{len(layers)}"
        layers[name] = layer
        node.op = "call_module"
        node.target = name
    return fx.GraphModule(layers, graph)


def _rewrite_node(node: fx.Node, model: nn.Module) -> nn.Module | None:
    """A new module for a step that needs a rule, or None for one that does not. The node may be changed to suit."""
    from captum.attr._utils.custom_modules import Addition_Module

    if node.op == "call_module":
        return _rewrite_module_call(node, model.get_submodule(str(node.target)))
    if _adds_two_tensors(node):
        addition: nn.Module = Addition_Module()
        return addition
    if node.target is F.adaptive_avg_pool2d:
        output_size: Any = node.args[1]
        node.args = node.args[:1]
        return nn.AdaptiveAvgPool2d(output_size)
    if node.op in ("placeholder", "output"):
        return None
    if node.target in _FUNCTIONS_WITHOUT_RULES or node.target in _METHODS_WITHOUT_RULES:
        return None
    raise _refusal(f"it uses {getattr(node.target, '__name__', node.target)}")


def _rewrite_module_call(node: fx.Node, layer: nn.Module) -> nn.Module | None:
    """A copy of a layer that has a rule. A layer that needs none becomes a function, which captum does not see."""
    if type(layer) in _LAYERS_WITH_RULES:
        return copy.deepcopy(layer)
    if isinstance(layer, nn.ReLU):
        node.target = torch.relu
    elif isinstance(layer, nn.Identity | nn.Dropout):
        node.target = torch.clone
    elif isinstance(layer, nn.Flatten):
        node.target = torch.flatten
        node.args = (*node.args, layer.start_dim, layer.end_dim)
    else:
        raise _refusal(f"it uses {type(layer).__name__}")
    node.op = "call_function"
    return None


def _adds_two_tensors(node: fx.Node) -> bool:
    if node.target not in _ADDITIONS or node.kwargs or len(node.args) != 2:
        return False
    return all(isinstance(argument, fx.Node) for argument in node.args)


def _check_same_scores(network: nn.Module, context: GradientContext) -> None:
    """Tracing misses hooks on the model, and results that are changed in place."""
    with torch.no_grad():
        expected = context.scores(context.image)
        if context.adds_first_class:
            expected = expected[:, 1:]
        traced = network(context.image.clone())
    absolute_tolerance = _TOLERANCE_OF_GREATEST * float(expected.abs().max())
    if not isinstance(traced, Tensor) or not torch.allclose(traced, expected, _RELATIVE_TOLERANCE, absolute_tolerance):
        raise _refusal("its traced copy gives other scores")


def _refusal(cause: str) -> ValueError:
    return ValueError(
        f"LRP cannot handle this model: {cause}. It has rules for convolutions, linear layers, batch norm, pooling, "
        "ReLU and sums. Use 'integrated_gradients' or 'shap'."
    )
