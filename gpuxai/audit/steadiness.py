"""Does an explanation stay the same under another seed, or a change of the input too small to see?"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpuxai.audit.heatmaps import agreement, per_pixel
from gpuxai.audit.images import image_factory, settled_masker, with_fill_of
from gpuxai.core.checks import number_above, whole_number
from gpuxai.core.method import Method
from gpuxai.core.targets import Column
from gpuxai.explainers.explainer import Explainer
from gpuxai.maskers.image.layout import from_planes
from gpuxai.methods import resolve

# A method, or a function from the model's input, without a batch axis, to any heatmap.
AnyMethod = str | Method | Callable[[Tensor], Any]


def stability(
    explainer: Explainer,
    image: Any,
    method: AnyMethod = "shap",
    *,
    repeats: int = 3,
    seed: int = 0,
    **options: Any,
) -> float:
    """The mean correlation between the heatmaps of different seeds: 1 if the seed makes no difference.

    `options` go to `explain`. A function given as the method is called `repeats` times, and draws its own randomness.
    """
    repeats = whole_number("repeats", repeats, 2)
    model_input, heatmap_of = _heatmap_function("stability", explainer, image, method, options)
    return agreement([heatmap_of(model_input, seed + repeat) for repeat in range(repeats)])


@dataclass(frozen=True)
class Robustness:
    """The worst case over the changed inputs. Lower is better for both."""

    lipschitz: float  # ‖change of the heatmap‖ / ‖change of the input‖, in their own units
    relative_change: float  # ‖change of the heatmap‖ / ‖heatmap‖, which compares across methods


def robustness(
    explainer: Explainer,
    image: Any,
    method: AnyMethod = "shap",
    *,
    noise: float = 0.01,
    repeats: int = 4,
    seed: int = 0,
    **options: Any,
) -> Robustness:
    """Alvarez-Melis and Jaakkola's local Lipschitz estimate, from random changes of the model's input.

    Args:
        noise: the standard deviation of the changes, as a share of the input's range.
        repeats: the changed inputs to try.
        options: go to `explain`. Every explanation uses the same masks, so sampling adds little.
    """
    noise = number_above("noise", noise, 0)
    repeats = whole_number("repeats", repeats, 1)
    generator = torch.Generator().manual_seed(whole_number("seed", seed, 0))
    model_input, heatmap_of = _heatmap_function("robustness", explainer, image, method, options)
    if not model_input.is_floating_point():
        raise TypeError("Small changes need a model whose input is floating point. Give a float image, or preprocess=.")

    original = heatmap_of(model_input, seed)
    input_range = float(model_input.max() - model_input.min()) or 1
    changes = []
    ratios = []
    for _ in range(repeats):
        perturbation = torch.randn(model_input.shape, generator=generator) * (noise * input_range)
        perturbed = heatmap_of(model_input + perturbation.to(model_input), seed)
        change = float((perturbed - original).norm())
        changes.append(change)
        ratios.append(change / float(perturbation.norm()))
    original_size = float(original.norm()) or 1
    return Robustness(lipschitz=max(ratios), relative_change=max(changes) / original_size)


def _heatmap_function(
    check: str, explainer: Explainer, image: Any, method: Any, options: dict[str, Any]
) -> tuple[Tensor, Callable[[Tensor, int], Tensor]]:
    """The model's input, and a function from a tensor like it and a seed to a heatmap `[H, W]`.

    The regions, fill and target stay those of the first heatmap, so that only the values can differ between two.
    """
    factory = image_factory(explainer, check)
    preprocessed = options.pop("preprocessed", False)
    masker = factory(image, segments=options.get("segments"), preprocessed=preprocessed)
    masker = settled_masker(explainer, masker, options.get("target"))
    explainer = with_fill_of(explainer, masker)
    model_input = from_planes(masker.planes, masker.channel_position).to(masker.device)

    # A Method's class is callable too, and `resolve` says what is wrong with that.
    if callable(method) and not isinstance(method, Method | type):
        if options:
            raise TypeError(f"{', '.join(options)} cannot be passed on to a function. Set them inside it.")
        # The function gets a copy, as it may overwrite its input or ask for its gradient.
        return model_input, lambda tensor, seed: per_pixel(method(tensor.clone()), masker.planes)

    resolved = resolve(method)
    if not resolved.requirements().grid_cells:  # a grid is the same for every image anyway
        options["segments"] = masker.segments

    def heatmap_of(tensor: Tensor, seed: int) -> Tensor:
        explanation = explainer.explain(tensor, resolved, seed=seed, preprocessed=True, **options)
        options["target"] = Column(explanation.targets[0])
        return per_pixel(explanation, masker.planes)

    return model_input, heatmap_of
