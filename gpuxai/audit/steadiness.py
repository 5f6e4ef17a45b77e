"""Does an explanation stay the same under another seed, or a change of the input too small to see?"""

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from gpuxai.audit.heatmaps import per_pixel
from gpuxai.core.checks import number_above, whole_number
from gpuxai.core.game import GridMethod, Method
from gpuxai.explainers.image import ImageExplainer
from gpuxai.maskers.image.layout import from_planes
from gpuxai.maskers.image.paint import ImageMasker
from gpuxai.methods import resolve

# One of our methods, or a function from the model's input, without a batch axis, to any heatmap.
AnyMethod = str | Method | Callable[[Tensor], Any]


def agreement(heatmaps: Sequence[Tensor]) -> float:
    """The mean correlation between two of them. Flat ones agree only with each other."""

    def correlation(one: Tensor, other: Tensor) -> float:
        value = torch.corrcoef(torch.stack([one.flatten(), other.flatten()]))[0, 1]
        return float(value if value.isfinite() else torch.equal(one, other))

    return statistics.fmean(itertools.starmap(correlation, itertools.combinations(heatmaps, 2)))


def _subject(
    explainer: ImageExplainer, image: Any, method: AnyMethod, options: dict[str, Any]
) -> tuple[Tensor, Callable[[Tensor, int], Tensor]]:
    """The model's input, and a function from one like it and a seed to a heatmap. Regions and target stay fixed."""
    preprocessed = options.pop("preprocessed", False)
    masker = cast(ImageMasker, explainer._item(image, None, options.get("segments"), preprocessed).masker)
    model_input = from_planes(masker.planes, masker.axes).to(masker.device)
    if callable(method):
        if options:
            raise TypeError(f"{', '.join(options)} cannot be passed on to a function. Set them inside it.")
        return model_input, lambda x, seed: per_pixel(method(x.clone()), masker.planes)
    if not isinstance(resolve(method), GridMethod):
        options["segments"] = masker.segments

    def heatmap(x: Tensor, seed: int) -> Tensor:
        explanation = explainer.explain(x, method, seed=seed, preprocessed=True, **options)
        options["target"] = explanation.targets[0]
        return per_pixel(explanation, masker.planes)

    return model_input, heatmap


def stability(
    explainer: ImageExplainer,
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
    model_input, heatmap = _subject(explainer, image, method, options)
    return agreement([heatmap(model_input, seed + turn) for turn in range(whole_number("repeats", repeats, 2))])


@dataclass(frozen=True)
class Robustness:
    """The worst case over the changed inputs. Lower is better for both."""

    lipschitz: float  # ‖change of the heatmap‖ / ‖change of the input‖, in their own units
    relative_change: float  # ‖change of the heatmap‖ / ‖heatmap‖, which compares across methods


def robustness(
    explainer: ImageExplainer,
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
        options: go to `explain`. Every explanation uses the same masks, so sampling adds little.
    """
    noise, generator = number_above("noise", noise, 0), torch.Generator().manual_seed(whole_number("seed", seed, 0))
    model_input, heatmap = _subject(explainer, image, method, options)
    if not model_input.is_floating_point():
        raise TypeError("Small changes need a model whose input is floating point. Give a float image, or preprocess=.")
    original, ratios, changes = heatmap(model_input, seed), [], []
    scale = noise * (float(model_input.max() - model_input.min()) or 1)
    for _ in range(whole_number("repeats", repeats, 1)):
        step = torch.randn(model_input.shape, generator=generator) * scale
        changes.append(float((heatmap(model_input + step.to(model_input), seed) - original).norm()))
        ratios.append(changes[-1] / float(step.norm()))
    return Robustness(max(ratios), max(changes) / (float(original.norm()) or 1))
