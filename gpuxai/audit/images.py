"""What the checks on heatmaps need of an explainer."""

from gpuxai.explainers.explainer import Explainer
from gpuxai.maskers.image.factory import Image


def image_factory(explainer: Explainer, check: str) -> Image:
    """The explainer's `gpuxai.maskers.Image`. If it has none, the error names the `check` that was asked for."""
    if not isinstance(explainer, Explainer):
        raise TypeError(
            f"{check} takes an explainer of images as its first argument, not a {type(explainer).__name__}."
        )
    if not isinstance(explainer.masker, Image):
        raise TypeError(
            f"{check} judges heatmaps, and this explainer's inputs are not images. "
            "Give it an ImageExplainer, or an Explainer whose masker is a gpuxai.maskers.Image."
        )
    return explainer.masker
