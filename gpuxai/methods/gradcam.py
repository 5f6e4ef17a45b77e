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


def _as_map(output: Tensor, size: tuple[int, ...], tokens: bool) -> Tensor | None:
    """A view `[1, C, h, w]` of a layer's output, if its shape is that of the image, scaled down."""
    if tokens and output.ndim == 3 and len(size) == 2:
        # Square patches, whole or with a margin left over, after a few tokens that are not patches.
        grids = {(size[0] // side, size[1] // side) for side in range(2, min(size) + 1)}
        grid = max(
            (grid for grid in grids if math.prod(grid) >= 4 and 0 <= output.shape[1] - math.prod(grid) <= 8),
            key=math.prod,
            default=None,
        )
        if grid is not None:
            return torch.unflatten(output[:, -math.prod(grid) :], 1, grid).movedim(-1, 1)
    if output.ndim == len(size) + 2 and len(output) == 1:

        def misfit(view: Tensor) -> float:
            scale = max(view.shape[2:]) / max(size)
            gap = max(abs(n - scale * length) for n, length in zip(view.shape[2:], size, strict=True))
            return gap if scale <= 1 else math.inf

        view = min(output, output.movedim(-1, 1), key=misfit)
        if misfit(view) <= 1.5 and math.prod(view.shape[2:]) > 1:
            return view
    return None


def _is_spread(gradient: Tensor) -> bool:
    """Whether the score depends on a fair part of a map. Even a 2 by 2 max pool passes a quarter."""
    return bool(gradient.ne(0).any(1).float().mean() > 0.2)


def _last_map(context: GradientContext, module: nn.Module, size: tuple[int, ...]) -> nn.Module:
    """The last layer to give a map of the image on which the score depends all over.

    That is a convolutional network's last block. In a transformer that reads only its class token, it is the norm
    before the last attention.
    """
    seen: list[tuple[nn.Module, Tensor]] = []

    def record(layer: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            seen.append((layer, output))

    with ExitStack() as hooks:
        for layer in module.modules():
            if not isinstance(layer, nn.Dropout | nn.Softmax | nn.Identity):  # inside attention, these see false maps
                hooks.enter_context(layer.register_forward_hook(record))
        score = context.scores(context.image.clone().requires_grad_())[0, context.targets[0]]
    layers = [layer for layer, _ in seen]
    for layer, output in reversed(seen):
        tokens = "Norm" in type(layer).__name__
        if _as_map(output, size, tokens) is not None and layers.count(layer) == 1:
            (gradient,) = torch.autograd.grad(score, output, retain_graph=True, allow_unused=True)
            if gradient is not None and (view := _as_map(gradient, size, tokens)) is not None and _is_spread(view):
                return layer
    raise ValueError(
        "Grad-CAM found no layer that holds a map of the image. Name one with GradCam(layer=...), or use 'shap'."
    )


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
        return Budgets(1, 1, 1)

    def pixel_values(self, context: GradientContext, budget: int) -> Tensor:
        from captum.attr import LayerGradCam

        module, size = context.module, tuple(context.per_pixel(context.image).shape[1:])
        if module is None or isinstance(module, torch.jit.ScriptModule):
            raise ValueError(
                "Grad-CAM reads a layer, so it needs the nn.Module itself, unscripted. Pass that, or use 'shap'."
            )
        if self.layer is not None and self.layer not in dict(module.named_modules()):
            names = ", ".join(name for name, _ in module.named_children())
            raise ValueError(f"The model has no layer {self.layer!r}. Its top layers are {names}.")
        layer = _last_map(context, module, size) if self.layer is None else module.get_submodule(self.layer)
        tap = nn.Identity()

        def through_tap(layer: nn.Module, args: Any, output: Any) -> Tensor:
            """captum reads the tap, which sees tokens and channels-last outputs as the maps that they are."""
            copy = output.clone() if isinstance(output, Tensor) else None
            if copy is None or (view := _as_map(copy, size, tokens=True)) is None:
                raise ValueError(f"The output of {self.layer!r} is not a map of the image. Choose another layer.")
            view.copy_(tap(view.clone()))
            return copy

        with layer.register_forward_hook(through_tap):
            method = LayerGradCam(context.scores, tap)
            maps = torch.cat(
                [method.attribute(context.image, target, relu_attributions=True) for target in context.targets]
            )
        return F.interpolate(maps.float(), size, mode="bilinear" if len(size) == 2 else "trilinear")[:, 0]
