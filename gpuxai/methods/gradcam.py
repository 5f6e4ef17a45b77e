"""Grad-CAM, through captum."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpuxai.core.evaluator import GradientContext
from gpuxai.core.features import Features
from gpuxai.core.method import Budgets, Needs
from gpuxai.methods.gradient import GradientMethod

_LEAST_PATCHES = 4
_MOST_EXTRA_TOKENS = 8  # class, distillation and register tokens, which come before the patches
_MOST_SHAPE_ERROR = 1.5  # in cells of a feature map, by which strides and padding may round its sides
_LEAST_GRADIENT_SHARE = 0.2  # of a map's cells; even a 2 by 2 max pool passes a gradient to a quarter of them


@dataclass(frozen=True, kw_only=True)
class GradCam(GradientMethod):
    """A layer's channels, each weighted by its mean gradient, with negatives cut off. It explains raw scores.

    Args:
        layer: a name from `named_modules()`; by default the last layer that holds a map of the image.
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

    def pixel_values(self, context: GradientContext, budget: int) -> Tensor:
        from captum.attr import LayerGradCam

        image_size = tuple(context.per_pixel(context.image).shape[1:])
        layer = self._find_layer(context, image_size)
        # captum expects a layer that gives [1, C, h, w]. So it is pointed at this one, through which the real layer's
        # output is passed in that shape, whether it holds tokens or has its channels last.
        stand_in = nn.Identity()

        def pass_through_stand_in(layer: nn.Module, args: Any, output: Any) -> Tensor:
            if isinstance(output, Tensor):
                replacement = output.clone()
                feature_map = _as_feature_map(replacement, image_size, may_be_tokens=True)
                if feature_map is not None:
                    feature_map.copy_(stand_in(feature_map.clone()))  # a view, so this writes to `replacement`
                    return replacement
            raise ValueError(f"The output of {self.layer!r} is not a map of the image. Choose another layer.")

        with layer.register_forward_hook(pass_through_stand_in):
            grad_cam = LayerGradCam(context.scores, stand_in)
            maps = [grad_cam.attribute(context.image, target, relu_attributions=True) for target in context.targets]
        mode = "bilinear" if len(image_size) == 2 else "trilinear"
        return F.interpolate(torch.cat(maps).float(), image_size, mode=mode)[:, 0]

    def _find_layer(self, context: GradientContext, image_size: tuple[int, ...]) -> nn.Module:
        module = context.module
        if module is None or isinstance(module, torch.jit.ScriptModule):
            raise ValueError(
                "Grad-CAM reads a layer, so it needs the nn.Module itself, unscripted. Pass that, or use 'shap'."
            )
        if self.layer is None:
            return _last_spatial_layer(context, module, image_size)
        if self.layer not in dict(module.named_modules()):
            names = ", ".join(name for name, _ in module.named_children())
            raise ValueError(f"The model has no layer {self.layer!r}. Its top layers are {names}.")
        return module.get_submodule(self.layer)


def _last_spatial_layer(context: GradientContext, module: nn.Module, image_size: tuple[int, ...]) -> nn.Module:
    """The last layer to give a map of the image on which the score depends all over.

    That is a convolutional network's last block. In a transformer that reads only its class token, it is the norm
    before the last attention.
    """
    calls: list[tuple[nn.Module, Tensor]] = []

    def record(layer: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            calls.append((layer, output))

    with ExitStack() as hooks:
        for layer in module.modules():
            # Inside attention these layers see the attention weights, whose shape can pass for a map's.
            if not isinstance(layer, nn.Dropout | nn.Softmax | nn.Identity):
                hooks.enter_context(layer.register_forward_hook(record))
        score = context.scores(context.image.clone().requires_grad_())[0, context.targets[0]]

    called_layers = [layer for layer, _ in calls]
    for layer, output in reversed(calls):
        may_be_tokens = "Norm" in type(layer).__name__
        if _as_feature_map(output, image_size, may_be_tokens) is None:
            continue
        if called_layers.count(layer) > 1:  # a shared layer, such as a ReLU, has no one output
            continue
        (gradient,) = torch.autograd.grad(score, output, retain_graph=True, allow_unused=True)
        if gradient is None:
            continue
        gradient_map = _as_feature_map(gradient, image_size, may_be_tokens)
        if gradient_map is not None and gradient_map.ne(0).any(1).float().mean() > _LEAST_GRADIENT_SHARE:
            return layer
    raise ValueError(
        "Grad-CAM found no layer that holds a map of the image. Name one with GradCam(layer=...), or use 'shap'."
    )


def _as_feature_map(output: Tensor, image_size: tuple[int, ...], may_be_tokens: bool) -> Tensor | None:
    """A view `[1, C, h, w]` of a layer's output, or None unless it has the shape of the image, scaled down."""
    if may_be_tokens and output.ndim == 3 and len(image_size) == 2:
        return _tokens_as_map(output, image_size)
    if output.ndim != len(image_size) + 2 or len(output) != 1:
        return None
    channels_last = output.movedim(-1, 1)
    view = min(output, channels_last, key=lambda view: _shape_error(view.shape[2:], image_size))
    map_size = view.shape[2:]
    if _shape_error(map_size, image_size) > _MOST_SHAPE_ERROR or math.prod(map_size) <= 1:
        return None
    return view


def _tokens_as_map(tokens: Tensor, image_size: tuple[int, ...]) -> Tensor | None:
    """From `[1, tokens, C]`, if those can be a few extra tokens and then square patches, perhaps leaving a margin."""
    height, width = image_size
    grids = {(height // side, width // side) for side in range(2, min(image_size) + 1)}
    possible_grids = []
    for grid in grids:
        n_patches = math.prod(grid)
        if n_patches >= _LEAST_PATCHES and 0 <= tokens.shape[1] - n_patches <= _MOST_EXTRA_TOKENS:
            possible_grids.append(grid)
    if not possible_grids:
        return None
    grid = max(possible_grids, key=math.prod)
    patches = tokens[:, -math.prod(grid) :]
    return torch.unflatten(patches, 1, grid).movedim(-1, 1)


def _shape_error(map_size: tuple[int, ...], image_size: tuple[int, ...]) -> float:
    """By how many cells a map's sides differ from the image's, scaled to match; infinite if the map is larger."""
    scale = max(map_size) / max(image_size)
    if scale > 1:
        return math.inf
    return max(abs(cells - scale * pixels) for cells, pixels in zip(map_size, image_size, strict=True))
