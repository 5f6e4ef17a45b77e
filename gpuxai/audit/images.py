"""What the checks on heatmaps need of an explainer."""

import copy
from dataclasses import replace

from gpuxai.core.explanation import Explanation
from gpuxai.core.method import Needs
from gpuxai.core.targets import Target, plain_target
from gpuxai.engine.probe import Query
from gpuxai.explainers.explainer import Explainer
from gpuxai.maskers.image.factory import Image
from gpuxai.maskers.image.paint import ImageMasker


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


def settled_masker(
    explainer: Explainer, masker: ImageMasker, target: Target, explanation: Explanation | None = None
) -> ImageMasker:
    """The masker with the choices made that it leaves to the model: the picture's mode, and the fill of "auto".

    The fill is the `explanation`'s, if that is one of the choices.
    """
    if not masker.other_modes and masker.open_fill is None:
        return masker
    query = Query(masker, plain_target(target))
    with explainer.engine.open([query], Needs(), class_names=explainer.class_names) as ((probe,), _):
        chosen = probe.masker
    assert isinstance(chosen, ImageMasker)
    masker = next(each for each in masker.in_each_mode() if each.planes.shape == chosen.planes.shape)

    choices = [replace(masker, open_fill=None), *masker.other_fills()]
    names = [choice.masking["fill"] for choice in choices]
    name = chosen.masking["fill"]
    if explanation is not None and explanation.record.masking.get("fill") in names:
        name = explanation.record.masking["fill"]
    return choices[names.index(name)]


def with_fill_of(explainer: Explainer, masker: ImageMasker) -> Explainer:
    """A copy of an explainer of images, which hides every image with the fill of a settled masker."""
    assert isinstance(explainer.masker, Image)
    settled = copy.copy(explainer)
    settled.masker = explainer.masker.with_fill_of(masker)
    return settled
