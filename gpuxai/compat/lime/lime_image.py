"""lime's image explainer."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpuxai.compat.lime.base import Array, Fitted, LimeBase, Predict, choose_labels, class_scores
from gpuxai.compat.lime.quickshift import quickshift
from gpuxai.compat.lime.wrappers.scikit_image import SegmentationAlgorithm
from gpuxai.core.checks import whole_number
from gpuxai.explainers.image import ImageExplainer

__all__ = ["ImageExplanation", "LimeImageExplainer", "SegmentationAlgorithm"]


class ImageExplanation(Fitted):
    """The weights of an image's segments. Each id in `local_exp` is the one that its segment has in `segments`."""

    def __init__(self, image: Array, segments: Array) -> None:
        super().__init__()
        self.image, self.segments = image, segments

    def get_image_and_mask(
        self,
        label: int,
        positive_only: bool = True,
        negative_only: bool = False,
        hide_rest: bool = False,
        num_features: int = 5,
        min_weight: float = 0.0,
    ) -> tuple[Array, Array]:
        """A picture, and a mask that is 1 on the greatest segments of one sign.

        With neither flag, the mask has each segment's sign, and the picture is tinted green for and red against.
        `hide_rest` blacks out all other segments.
        """
        weights = self._weights(label)
        if positive_only and negative_only:
            raise ValueError("positive_only and negative_only exclude each other. Pass positive_only=False as well.")
        signed = not (positive_only or negative_only)
        if signed:
            large = [(id_, weight) for id_, weight in weights[:num_features] if abs(weight) >= min_weight]
            marks = {id_: -1 if weight < 0 else 1 for id_, weight in large}
        else:
            sign = 1 if positive_only else -1
            ids = [id_ for id_, weight in weights if sign * weight > max(min_weight, 0)]
            marks = dict.fromkeys(ids[:num_features], 1)
        mask = np.zeros(self.segments.shape, self.segments.dtype if self.segments.dtype.kind in "if" else int)
        for id_, mark in marks.items():
            mask[self.segments == id_] = mark

        picture = self.image.copy()
        if hide_rest:
            picture = np.where(mask[:, :, None] != 0, picture, 0).astype(float)
        if signed:
            red, green = 0, min(1, picture.shape[2] - 1)
            picture[mask < 0, red] = picture[mask > 0, green] = self.image.max()
        return picture, mask


class LimeImageExplainer(LimeBase):
    """`lime.lime_image.LimeImageExplainer`, on `gpuxai.ImageExplainer`."""

    def __init__(
        self,
        kernel_width: float = 0.25,
        kernel: Any = None,
        verbose: bool = False,
        feature_selection: str = "auto",
        random_state: Any = None,
    ) -> None:
        super().__init__(kernel_width, kernel, verbose, feature_selection, random_state)

    def explain_instance(
        self,
        image: Any,
        classifier_fn: Predict,
        labels: Iterable[int] = (1,),
        hide_color: Any = None,
        top_labels: int | None = 5,
        num_features: int = 100_000,
        num_samples: int = 1000,
        batch_size: int = 10,
        segmentation_fn: Callable[[Array], Any] | None = None,
        distance_metric: str = "cosine",
        model_regressor: Any = None,
        random_seed: int | None = None,
        progress_bar: bool = True,
    ) -> ImageExplanation:
        """Explain an `[H, W, C]` array, or a grey one as RGB. `classifier_fn` gets `[N, H, W, C]` in its dtype.

        `top_labels` overrides `labels`. A hidden segment gets `hide_color`, or else its own mean colour.
        `random_seed` takes the place of `random_state` for this call.
        """
        method = self._method(num_features, distance_metric, model_regressor)
        budget = whole_number("num_samples", num_samples, 1)
        seed = self.seed if random_seed is None else whole_number("random_seed", random_seed, 0)
        image = _as_picture(image)
        fill: Any = "segment_mean"
        if hide_color is not None:
            fill = np.empty_like(image)
            fill[:] = hide_color
        explainer = ImageExplainer(
            lambda batch: classifier_fn(batch.numpy()), fill=fill, batch_size=batch_size, layout="channels_last"
        )
        # lime's contract fixes the form of a batch, so no calls go on trying other layouts or types.
        explainer = explainer.with_options(try_forms=False, tune=False)
        result = ImageExplanation(image, np.asarray((segmentation_fn or _default_segments)(image)))
        scores = class_scores(classifier_fn, image[None].copy())[0]
        native = explainer.explain(
            image,
            method,
            target=choose_labels(scores, labels, top_labels),
            budget=budget,
            seed=seed,
            segments=result.segments,
            progress=None if progress_bar else False,
        )
        self._fill(result, native, bool(top_labels), np.array(native.feature_names, int))
        return result


def _as_picture(image: Any) -> Array:
    array = np.asarray(image)
    if array.ndim not in (2, 3) or array.dtype.kind not in "biuf":
        raise ValueError(f"An image is an array of numbers, [H, W, C] or [H, W], not of shape {list(array.shape)}.")
    if array.ndim == 3 and len(array) <= 4 < min(array.shape[1:]) and array.shape[2] > 16:
        raise ValueError(f"Shape {list(array.shape)} has its channels first. Give image.transpose(1, 2, 0).")
    return np.stack([array] * 3, 2) if array.ndim == 2 else array


def _default_segments(image: Array) -> Any:
    segments = quickshift(image)
    if segments.max() < 3:
        warnings.warn(
            f"The default segmentation cuts this image into only {segments.max() + 1}, so the explanation is coarse. "
            "Pass segmentation_fn=SegmentationAlgorithm('slic', n_segments=50).",
            stacklevel=3,
        )
    return segments
