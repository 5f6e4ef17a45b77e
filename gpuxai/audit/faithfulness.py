"""Deletion and insertion curves: does the output follow the pixels that a heatmap ranks first?"""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from gpuxai.audit.heatmaps import per_pixel
from gpuxai.core.checks import whole_number
from gpuxai.core.explanation import Explanation
from gpuxai.explainers.image import ImageExplainer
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
    output: str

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
        return None if self.random_deletion is None else self._area(self.random_deletion)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        from gpuxai.plots.judging import plot_curves

        pairs = {
            "deletion": (self.deletion, self.random_deletion),
            "insertion": (self.insertion, self.random_insertion),
        }
        return plot_curves(self.shares, pairs, self.output, path)

    def __repr__(self) -> str:
        chance = "" if self.random_area is None else f", random order {self.random_area:.3g}"
        return f"Curves(areas: deletion {self.deletion_area:.3g}, insertion {self.insertion_area:.3g}{chance})"


def curves(
    explainer: ImageExplainer,
    image: Any,
    heatmap: Any,
    *,
    target: int | str | None = None,
    steps: int = 25,
    n_random: int = 2,
    seed: int = 0,
    preprocessed: bool = False,
) -> Curves:
    """Judge a heatmap with the explainer's model, fill and output.

    Args:
        heatmap: an `Explanation`, or any array over the model's input, with or without channels, or coarser.
        target: by default the explanation's first, or for an array the predicted class.
        steps: each curve hides or shows the pixels in this many equal parts.
        n_random: the random orders to average for comparison.
    """
    target = target.item() if target is not None and hasattr(target, "item") else target  # what argmax returns
    if isinstance(heatmap, Explanation):
        target = heatmap.targets[heatmap.row(target)]
    elif not isinstance(target, int | str | None):
        raise TypeError(f"Curves judge one target: give a class index or name, not {target!r}.")
    item = explainer._item(image, target, None, preprocessed)
    masker = cast(ImageMasker, item.masker)
    shape, n_pixels = tuple(masker.segments.shape), masker.segments.numel()
    steps = min(whole_number("steps", steps, 1, 10_000), n_pixels)
    generator = torch.Generator().manual_seed(whole_number("seed", seed, 0))
    # Random regions, not pixels: scattered pixels are noise that wrecks any prediction, and would flatter chance.
    rankings = [per_pixel(heatmap, masker.planes, target if isinstance(target, int) else None)]
    rankings += [
        torch.randperm(masker.n_regions, generator=generator)[masker.segments]
        for _ in range(whole_number("n_random", n_random, 0))
    ]

    shown = torch.ones(steps + 1, steps + masker.n_features - masker.n_regions, dtype=torch.bool)
    hidden = shown.clone()  # properties of the whole image stay, in both
    shown[:, :steps] = torch.arange(steps) < torch.arange(steps + 1)[:, None]
    hidden[:, :steps] = ~shown[:, :steps]
    masks = [torch.cat([hidden, shown[1:-1]])] * len(rankings)
    items = []
    for ranking in rankings:
        place = ranking.flatten().argsort(descending=True, stable=True).argsort().view(shape)
        # This budget asks for the least probe, and for no fast arithmetic, whose error would enter every area.
        items.append(replace(item, masker=masker.regrouped(place * steps // n_pixels, steps), budget=2))
    outputs = torch.stack(explainer._play(items, masks))[:, :, 0]
    deletion = outputs[:, : steps + 1]
    insertion = torch.cat([deletion[:, -1:], outputs[:, steps + 1 :], deletion[:, :1]], 1)
    chance = (deletion[1:] + insertion[1:].flip(1)).mean(0) / 2 if n_random else None
    shares = torch.linspace(0, 1, steps + 1, dtype=torch.float64)
    return Curves(
        shares, deletion[0], insertion[0], chance, None if chance is None else chance.flip(0), explainer.output
    )
