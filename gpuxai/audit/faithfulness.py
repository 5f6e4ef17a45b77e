"""Deletion and insertion curves: does the output follow the pixels that a heatmap ranks first?"""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gpuxai.audit.heatmaps import per_pixel
from gpuxai.audit.images import image_factory, settled_masker
from gpuxai.core.checks import whole_number
from gpuxai.core.explanation import Explanation
from gpuxai.core.features import MAX_FEATURES
from gpuxai.core.targets import Column
from gpuxai.explainers.explainer import Explainer
from gpuxai.maskers.image.paint import ImageMasker

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Curves:
    """The output as pixels are hidden (deletion) or shown (insertion), most important first, each `[steps + 1]`."""

    shares: Tensor  # of the pixels, from 0 to 1
    deletion: Tensor
    insertion: Tensor
    random_deletion: Tensor | None  # the mean over random orders of the explainer's regions
    random_insertion: Tensor | None
    output: str  # the curves' units

    def _area(self, curve: Tensor) -> float:
        return float(torch.trapezoid(curve, self.shares))

    @property
    def deletion_area(self) -> float:
        """Lower is better."""
        return self._area(self.deletion)

    @property
    def insertion_area(self) -> float:
        """Higher is better."""
        return self._area(self.insertion)

    @property
    def random_area(self) -> float | None:
        """What either area is by chance: a random order read backwards is another, so the two are equal."""
        if self.random_deletion is None:
            return None
        return self._area(self.random_deletion)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw both curves, each beside that of a random order. With `path` the figure is written there."""
        from gpuxai.plots.judging import plot_curves

        pairs = {
            "deletion": (self.deletion, self.random_deletion),
            "insertion": (self.insertion, self.random_insertion),
        }
        return plot_curves(self.shares, pairs, self.output, path)

    def __repr__(self) -> str:
        areas = f"deletion {self.deletion_area:.3g}, insertion {self.insertion_area:.3g}"
        if self.random_area is not None:
            areas += f", random order {self.random_area:.3g}"
        return f"Curves(areas: {areas})"


def curves(
    explainer: Explainer,
    image: Any,
    heatmap: Any,
    *,
    target: int | str | None = None,
    steps: int = 25,
    n_random: int = 2,
    seed: int = 0,
    preprocessed: bool = False,
) -> Curves:
    """Judge a heatmap with the explainer's model, fill and output. Under `fill="auto"`, an explanation keeps its fill.

    Args:
        explainer: an `ImageExplainer`, or any `Explainer` whose masker is a `gpuxai.maskers.Image`.
        heatmap: an `Explanation`, or any array over the model's input, with or without channels, or coarser.
        target: by default the explanation's first, or for an array the predicted class.
        steps: each curve hides or shows the pixels in this many equal parts.
        n_random: the random orders to average for comparison.
        seed: chooses those orders.
        preprocessed: the image is already the model's input.
    """
    factory = image_factory(explainer, "curves")
    target = _single_target(heatmap, target)
    explanation = heatmap if isinstance(heatmap, Explanation) else None
    masker = settled_masker(explainer, factory(image, preprocessed=preprocessed), target, explanation)
    steps = min(whole_number("steps", steps, 1, MAX_FEATURES), masker.segments.numel())
    generator = torch.Generator().manual_seed(whole_number("seed", seed, 0))

    importances = [per_pixel(heatmap, masker.planes, target if isinstance(target, int) else None)]
    for _ in range(whole_number("n_random", n_random, 0)):
        # Random regions, not pixels: scattered pixels are noise that wrecks any prediction, and would flatter chance.
        importances.append(torch.randperm(masker.n_regions, generator=generator)[masker.segments])
    deletion, insertion = _evaluate_curves(explainer, masker, importances, steps, target)

    random_deletion = None
    random_insertion = None
    if n_random:
        # An insertion curve read backwards is the deletion curve of the reverse order, which is as random as any.
        random_deletion = (deletion[1:] + insertion[1:].flip(1)).mean(0) / 2
        random_insertion = random_deletion.flip(0)
    shares = torch.linspace(0, 1, steps + 1, dtype=torch.float64)
    return Curves(shares, deletion[0], insertion[0], random_deletion, random_insertion, explainer.output)


def _single_target(heatmap: Any, target: Any) -> int | str | None:
    if hasattr(target, "item"):  # a tensor or NumPy number, as argmax returns
        target = target.item()
    if isinstance(heatmap, Explanation):
        return Column(heatmap.targets[heatmap.row(target)])
    if not isinstance(target, int | str | None):
        raise TypeError(f"Curves judge one target: give a class index or name, not {target!r}.")
    return target


def _evaluate_curves(
    explainer: Explainer, masker: ImageMasker, importances: list[Tensor], steps: int, target: int | str | None
) -> tuple[Tensor, Tensor]:
    """The deletion and insertion curves of N maps of importance `[H, W]`, each as `[N, steps + 1]`.

    Each map regroups the pixels into `steps` features, by rank. The points of the curves are then ordinary masks.
    """
    maskers = [masker.regrouped(_rank_groups(importance, steps), steps) for importance in importances]
    masks = _curve_masks(steps, n_properties=masker.features.count - masker.n_regions)
    outputs = torch.stack(explainer.evaluate(maskers, [masks] * len(maskers), target))[:, :, 0]

    deletion = outputs[:, : steps + 1]
    all_shown, all_hidden = deletion[:, :1], deletion[:, -1:]
    insertion = torch.cat([all_hidden, outputs[:, steps + 1 :], all_shown], 1)
    return deletion, insertion


def _rank_groups(importance: Tensor, n_groups: int) -> Tensor:
    """A map of `n_groups` equal groups of pixels, in which group 0 is the most important."""
    order = importance.flatten().argsort(descending=True, stable=True)
    ranks = order.argsort().view(importance.shape)
    return ranks * n_groups // importance.numel()


def _curve_masks(steps: int, n_properties: int) -> Tensor:
    """The `steps + 1` masks of deletion, and then those of insertion without its two ends, which are the same."""
    first_groups = torch.arange(steps) < torch.arange(steps + 1)[:, None]  # row i marks the first i groups
    groups = torch.cat([~first_groups, first_groups[1:-1]])
    properties = torch.ones(len(groups), n_properties, dtype=torch.bool)  # those of the whole image always stay
    return torch.cat([groups, properties], 1)
