"""Grad-CAM, through captum."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpuxai.core.evaluator import GradientContext
from gpuxai.core.features import Features
from gpuxai.core.hooks import hook_in_this_thread
from gpuxai.core.method import Budgets, Needs
from gpuxai.methods.feature_maps import FeatureMaps
from gpuxai.methods.gradient import GradientMethod, uncompiled

_LEAST_GRADIENT_SHARE = 0.2  # of a map's cells; even a 2 by 2 max pool passes a gradient to a quarter of them


@dataclass(frozen=True, kw_only=True)
class GradCam(GradientMethod):
    """A layer's channels, each weighted by its mean gradient, with negatives cut off. It explains raw scores.

    Args:
        layer: a name from `named_modules()`; by default the last layer that holds a map of the image.
            The explanation's `record.options` names the one used.
    """

    layer: str | None = None

    name = "gradcam"

    def __post_init__(self) -> None:
        if not isinstance(self.layer, str | None):
            raise TypeError(
                f"layer must be a name from named_modules(), such as 'layer4', not a {type(self.layer).__name__}."
            )

    def requirements(self) -> Needs:
        return Needs(reads="gradients", raw_scores=True)

    def budgets(self, features: Features) -> Budgets:
        return Budgets(least=1, default=1, most=1)

    def settled(self, context: GradientContext) -> Self:
        if self.layer is not None:
            return self
        return replace(self, layer=_last_spatial_layer(context))

    def pixel_values(self, context: GradientContext, budget: int) -> Tensor:
        from captum.attr import LayerGradCam

        module, image_size = _readable_module(context), _image_size(context)
        feature_maps = FeatureMaps(image_size)
        # captum expects a layer that gives [1, C, h, w]. So it is pointed at this one, through which the real layer's
        # output is passed in that shape, whether it holds tokens or has its channels last.
        stand_in = nn.Identity()

        def pass_through_stand_in(layer: nn.Module, args: Any, output: Any) -> Tensor:
            if isinstance(output, Tensor):
                replacement = output.clone()
                feature_map = feature_maps.view(replacement)
                if feature_map is not None:
                    feature_map.copy_(stand_in(feature_map.clone()))  # a view, so this writes to `replacement`
                    return replacement
            raise ValueError(f"The output of {self.layer!r} is not a map of the image. Choose another layer.")

        with feature_maps.watching(module), hook_in_this_thread(self._named_layer(module), pass_through_stand_in):
            grad_cam = LayerGradCam(context.scores, stand_in)
            maps = [grad_cam.attribute(context.image, target, relu_attributions=True) for target in context.targets]
        mode = "bilinear" if len(image_size) == 2 else "trilinear"
        return F.interpolate(torch.cat(maps).float(), image_size, mode=mode)[:, 0]

    def _named_layer(self, module: nn.Module) -> nn.Module:
        # A compiled model's own `named_modules()` puts this before every name.
        name = str(self.layer).removeprefix("_orig_mod.")
        layers = dict(module.named_modules())
        if name not in layers:
            names = ", ".join(name for name, _ in module.named_children())
            raise ValueError(f"The model has no layer {self.layer!r}. Its top layers are {names}.")
        layer: nn.Module = layers[name]
        return layer


def _readable_module(context: GradientContext) -> nn.Module:
    if context.module is None or isinstance(context.module, torch.jit.ScriptModule):
        raise ValueError(
            "Grad-CAM reads a layer, so it needs the nn.Module itself, unscripted. Pass that, or use 'shap'."
        )
    return uncompiled(context.module)


def _image_size(context: GradientContext) -> tuple[int, ...]:
    return tuple(context.per_pixel(context.image).shape[1:])


def _last_spatial_layer(context: GradientContext) -> str:
    """The name of the last layer to give a map of the image on which the score depends all over.

    That is a convolutional network's last block. In a transformer that reads only its class token, it is the norm
    before the last attention. A transformer on top of a convolutional backbone is passed over, since its tokens may
    be a detector's queries, which have no place in the image.
    """
    module = _readable_module(context)
    feature_maps = FeatureMaps(_image_size(context))
    names = {layer: name for name, layer in module.named_modules()}
    outputs: list[tuple[nn.Module, Tensor]] = []
    tokens_follow_backbone: list[bool] = []

    def record(layer: nn.Module, args: Any, output: Any) -> None:
        if not isinstance(output, Tensor) or not output.requires_grad:
            return
        if feature_maps.are_tokens(output):
            tokens_follow_backbone.append(feature_maps.has_passed_backbone)
            if "Norm" not in type(layer).__name__ or tokens_follow_backbone[0]:
                return
        outputs.append((layer, output))

    with feature_maps.watching(module), ExitStack() as hooks:
        for layer in names:
            # Inside attention these layers see the attention weights, whose shape can pass for a map's.
            if not isinstance(layer, nn.Dropout | nn.Softmax | nn.Identity):
                hooks.enter_context(hook_in_this_thread(layer, record))
        score = context.scores(context.image.clone().requires_grad_())[0, context.targets[0]]

    n_calls = Counter(layer for layer, _ in outputs)
    for layer, output in reversed(outputs):
        if n_calls[layer] > 1:  # a shared layer, such as a ReLU, has no one output
            continue
        if feature_maps.view(output) is None:
            continue
        (gradient,) = torch.autograd.grad(score, output, retain_graph=True, allow_unused=True)
        gradient_map = None if gradient is None else feature_maps.view(gradient)
        if gradient_map is not None and gradient_map.ne(0).any(1).float().mean() > _LEAST_GRADIENT_SHARE:
            return str(names[layer])
    raise ValueError(
        "Grad-CAM found no layer that holds a map of the image. Name one with GradCam(layer=...), or use 'shap'."
    )
