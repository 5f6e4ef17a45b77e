"""Explaining image models."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import nn

from gpuxai.core.explanation import Explanation
from gpuxai.core.method import Method
from gpuxai.core.model import Output
from gpuxai.core.targets import Target
from gpuxai.engine.devices import best_device
from gpuxai.explainers.explainer import ClassNames, Explainer
from gpuxai.maskers.image.factory import Image
from gpuxai.maskers.image.fills import Fill
from gpuxai.maskers.image.segments import Segmenter
from gpuxai.models.pretrained import load_image_classifier


class ImageExplainer(Explainer):
    """Explains a model's predictions by the regions of an image: `Explainer(model, maskers.Image(...))`.

    Args:
        model: a module, or any callable from a batch of images to scores. It is left as found.
        preprocess: the transform or processor that makes the model's input. Masks apply to its result.
            Without it, a float tensor or array is the model's input as it is.
        segments: "slic", "quickshift", "felzenszwalb", "grid", or a function from an `[H, W, C]` array with
            values from 0 to 1 to an integer map.
        n_segments: about how many regions to make.
        fill: what hides a region: "mean", "segment_mean", "blur", "inpaint", a colour, a tensor like the model's
            input, a list of images to average over, or "drop" to remove a vision transformer's patch tokens.
            "auto" is "mean", or grey, black or white where the mean colour hides too little.
        layout: "channels_first" or "channels_last", for arrays whose shape does not tell; or for a clip
            `[Z, C, H, W]`, "channels_second".
        properties: "colour", "sharpness" or both: properties of the whole image, as features beside its regions.
        volume: the inputs are 3-D volumes, `[C, Z, H, W]`.
        output, scores, class_names, device, precision, batch_size, compile: as for `Explainer`.
    """

    masker: Image

    def __init__(
        self,
        model: Any,
        preprocess: Callable[..., Any] | None = None,
        *,
        segments: Segmenter = "slic",
        n_segments: int = 50,
        fill: Fill = "auto",
        output: Output = "raw",
        scores: str | None = None,
        class_names: ClassNames | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        compile: bool = False,
        layout: str | None = None,
        properties: Sequence[str] = (),
        volume: bool = False,
    ) -> None:
        masker = Image(
            preprocess,
            segments=segments,
            n_segments=n_segments,
            fill=fill,
            layout=layout,
            properties=properties,
            volume=volume,
        )
        super().__init__(
            model,
            masker,
            output=output,
            scores=scores,
            class_names=class_names,
            device=device,
            precision=precision,
            batch_size=batch_size,
            compile=compile,
        )

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], **options: Any) -> Self:
        """Load a classifier with its own preprocessing and class names, to explain its probabilities.

        Args:
            name: "timm/resnet50.a1_in1k", a Hugging Face model such as "google/vit-base-patch16-224",
                "torchvision/resnet50" or "torchvision/resnet50.IMAGENET1K_V1", or a folder that timm or
                transformers saved.
            options: the constructor's. `device` is CUDA where there is one.
        """
        device = best_device(options.pop("device", None))
        # Report a bad option before a long download. Only the fill may need the real model.
        cls(nn.Identity(), **{key: value for key, value in options.items() if key != "fill"})
        loaded = load_image_classifier(os.fspath(name))
        loaded.model.eval().to(device)
        options.setdefault("preprocess", loaded.preprocess)
        return cls(loaded, **loaded.options(options))

    def explain(  # type: ignore[override]  # it names the options that the base class only passes on
        self,
        image: Any,
        method: str | Method = "shap",
        *,
        target: Target = None,
        budget: int | None = None,
        tolerance: float | None = None,
        seed: int = 0,
        segments: Any = None,
        preprocessed: bool = False,
        progress: bool | None = None,
    ) -> Explanation:
        """Explain the model's output on one image.

        Args:
            image: a path, PIL image, array or tensor.
            method: "shap", "lime", "banzhaf", "partition", "occlusion", "rise", "integrated_gradients", "gradcam",
                "lrp", or options such as `gpuxai.Lime(top_k=5)`.
            target: a class index or name, or a list of them; by default the predicted class.
            budget: masks to evaluate; for SHAP and LIME, by default 20 per feature and at least 512.
            tolerance: stop before the budget is spent, once ‖stderr‖ / ‖values‖ is under this.
            seed: chooses the masks.
            segments: this image's own map of integer ids, at the size of the model's input.
            preprocessed: this tensor is already the model's input.
            progress: show a bar; by default on long work in a terminal or notebook.
        """
        return super().explain(
            image,
            method,
            target=target,
            budget=budget,
            tolerance=tolerance,
            seed=seed,
            progress=progress,
            segments=segments,
            preprocessed=preprocessed,
        )

    def explain_many(  # type: ignore[override]
        self,
        images: Any,
        method: str | Method = "shap",
        *,
        targets: Any = None,
        budget: int | None = None,
        tolerance: float | None = None,
        seed: int = 0,
        segments: Iterable[Any] | None = None,
        preprocessed: bool = False,
        workers: int | None = None,
        progress: bool | None = None,
    ) -> Iterator[Explanation]:
        """Explain images lazily and in order. Each answer is that of `explain`, whose options these are, but for:

        Args:
            images: any iterable, Dataset or DataLoader, of images or of (image, label) pairs.
            targets: one target for each image, one class for all, or "label" for the dataset's own labels.
            segments: one map for each image.
            workers: processes that decode and segment ahead of the model; by default, what the cores allow.
        """
        return super().explain_many(
            images,
            method,
            targets=targets,
            budget=budget,
            tolerance=tolerance,
            seed=seed,
            workers=workers,
            progress=progress,
            segments=segments,
            preprocessed=preprocessed,
        )
