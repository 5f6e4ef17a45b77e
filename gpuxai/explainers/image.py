"""Explaining image models."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from gpuxai.core.checks import one_of, whole_number
from gpuxai.core.explanation import Explanation
from gpuxai.core.game import GradientMethod, GridMethod, Masker, Method
from gpuxai.engine.devices import best_device
from gpuxai.engine.model import Model
from gpuxai.engine.outputs import Output, Target
from gpuxai.explainers.ahead import default_workers
from gpuxai.explainers.base import ClassNames, Explainer
from gpuxai.explainers.pipeline import Item
from gpuxai.explainers.request import MAX_FEATURES, Request
from gpuxai.io.sources import Source, Ticket
from gpuxai.maskers.image.blended import PROPERTIES
from gpuxai.maskers.image.fills import Fill, check_fill
from gpuxai.maskers.image.layout import LAYOUTS
from gpuxai.maskers.image.paint import ImageMasker
from gpuxai.maskers.image.preprocess import Preprocessor
from gpuxai.maskers.image.reader import ImageReader
from gpuxai.maskers.image.segments import Segmenter, check_segmenter
from gpuxai.maskers.image.tokens import TokenDropper
from gpuxai.models.pretrained import load_pretrained


class ImageExplainer(Explainer):
    """Explains a model's predictions by the regions of an image.

    Args:
        model: a module, or any callable from a batch of images to scores. It is left as found.
        preprocess: the transform or processor that makes the model's input. Masks apply to its result.
            Without it, a float tensor or array is the model's input as it is.
        segments: "slic", "quickshift", "felzenszwalb", "grid", or a function from an `[H, W, C]` array with
            values from 0 to 1 to an integer map.
        n_segments: about how many regions to make.
        fill: what hides a region: "mean", "segment_mean", "blur", "inpaint", a colour, a tensor like the model's
            input, a list of images to average over, or "drop" to remove a vision transformer's patch tokens.
        output: what to explain: "raw", "probability", "softmax", "sigmoid", "log_odds", or a function of what
            the model returns.
        class_names: a name for each output.
        device: where to run; by default the module's own device, or else the input's.
        precision: "auto" uses 16 bits where a probe allows; "full" is the model's own; "bfloat16", "float16".
        batch_size: rows per forward pass. It is halved when memory runs out.
        compile: run the model through `torch.compile`, at one batch shape.
        layout: "channels_first" or "channels_last", for arrays whose shape does not tell.
        properties: "colour", "sharpness" or both: properties of the whole image, as features beside its regions.
        volume: the inputs are 3-D volumes, `[C, Z, H, W]`.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        preprocess: Callable[..., Any] | None = None,
        *,
        segments: Segmenter = "slic",
        n_segments: int = 50,
        fill: Fill = "mean",
        output: Output = "raw",
        class_names: ClassNames | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        compile: bool = False,
        layout: str | None = None,
        properties: Sequence[str] = (),
        volume: bool = False,
    ) -> None:
        properties = tuple(dict.fromkeys([properties] if isinstance(properties, str) else properties))
        for name in properties:
            one_of("Each of properties", name, PROPERTIES)
        dropper = TokenDropper(model) if isinstance(fill, str) and fill == "drop" else None
        if dropper is not None and (compile or properties or volume):
            raise ValueError(
                "fill='drop' works without compile, properties and volume. Leave those out, or use another fill."
            )
        super().__init__(
            model,
            Model(
                dropper or model,
                output=output,
                device=device,
                precision=precision,
                batch_size=batch_size,
                compile=compile,
            ),
            class_names,
        )
        check_segmenter(segments)
        check_fill(fill)
        if layout is not None:
            one_of("layout", layout, LAYOUTS)
        parts = () if self._model.module is None else self._model.module.modules()
        channels = next((part.in_channels for part in parts if isinstance(part, nn.Conv2d)), None)
        mode = "L" if channels == 1 else "RGB"
        self._reader = ImageReader(
            preprocessor=None if preprocess is None else Preprocessor(preprocess, layout, mode),
            segmenter=segments,
            n_segments=whole_number("n_segments", n_segments, 1, MAX_FEATURES),
            fill=fill,
            layout=layout,
            needs_floats=self._model.dtype is not None,
            mode=mode,
            volume=volume,
            properties=properties,
            patch=None if dropper is None else dropper.patch,
        )
        segmenter = segments if isinstance(segments, str) else getattr(segments, "__name__", type(segments).__name__)
        self._masking = {
            "segments": segmenter,
            "n_segments": self._reader.n_segments,
            "fill": self._reader.describe_fill(),
            "properties": list(properties),
        }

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
        loaded = load_pretrained(os.fspath(name))
        options.setdefault("preprocess", loaded.preprocess)
        explainer = cls(loaded.model.eval().to(device), **loaded.options(options))
        explainer._model.gives_logits = True
        return explainer

    def explain(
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
        request = Request.of(method, budget, tolerance, seed)
        return self._explain_one(self._prepare(image, target, request, segments, preprocessed), request, progress)

    def explain_many(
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
        self._check_several(images)
        request = Request.of(method, budget, tolerance, seed)
        source = Source(images, targets, segments, 5 if self._reader.volume else 4, shareable=bool(workers))
        prepare = functools.partial(self._prepare_entry, source, preprocessed, request)
        return self._explain_many(source, prepare, request, workers, progress)

    def _check_several(self, images: Any) -> None:
        shape = tuple(getattr(images, "shape", ()))
        shape = shape[1:] if self._reader.volume else shape
        if isinstance(images, Tensor | np.ndarray) and len(shape) in (2, 3) and (len(shape) == 2 or min(shape) <= 4):
            raise ValueError(f"Shape {list(shape)} looks like one image. Use explain, or give a batch [N, C, H, W].")

    def _default_workers(self, n_inputs: int | None) -> int:
        return default_workers(self._model.device(torch.device("cpu")), n_inputs)

    def _witness(self) -> Image.Image:
        """Coloured waves and fine grain, on which preprocessing is told apart too."""
        y, x = np.mgrid[:256, :320]
        waves = [np.sin(x / 9 + y / 31), np.sin(y / 5) * np.cos(x / 43), np.sin(np.hypot(x - 90, y - 70) / 13)]
        grain = 37 * np.sin(x * y + x**2)[:, :, None]
        return Image.fromarray(np.rint(127.5 + 90 * np.stack(waves, 2) + grain).astype(np.uint8))

    def _identity(self, witness: Item) -> dict[str, Any]:
        masker = cast(ImageMasker, witness.masker)
        pixels = masker.planes.flatten()
        identity = {
            "input_shape": masker.shape,
            "input": pixels[np.linspace(0, len(pixels) - 1, 101).astype(int)].tolist(),
        }
        if callable(self._reader.segmenter):  # a function's name says too little
            identity["segmenter"] = hashlib.sha256(masker.segments.numpy().tobytes()).hexdigest()[:16]
        return super()._identity(witness) | identity

    def _prepare_entry(self, source: Source, preprocessed: bool, request: Request, ticket: Ticket) -> Item:
        return self._prepare(*source.fetch(ticket), request, ticket.segments, preprocessed)

    def _prepare(
        self, image: Any, target: Target, request: Request, segments: Any = None, preprocessed: bool = False
    ) -> Item:
        method = request.method
        if objection := self._objection(method):
            raise ValueError(objection)
        item = self._item(
            image, target, segments, preprocessed, method.cells if isinstance(method, GridMethod) else None
        )
        return replace(item, budget=request.budget_for(item.masker))

    def _objection(self, method: Method) -> str | None:
        if isinstance(method, GradientMethod | GridMethod) and self._reader.properties:
            return f"The method {method.name!r} has no place for properties. Use 'shap', 'lime' or 'partition'."
        if isinstance(method, GradientMethod) and self._reader.patch:
            return f"The method {method.name!r} hides nothing, so it cannot drop tokens. Use another method or fill."
        return None

    def _item(self, image: Any, target: Target, segments: Any, preprocessed: bool, cells: int | None = None) -> Item:
        reading = self._reader.read(image, segments, preprocessed, cells)
        origin = "given" if segments is not None else "cells" if cells else self._masking["segments"]
        return Item(
            masker=reading.masker,
            budget=2,
            feature_names=reading.feature_names,
            target=target,
            masking=self._masking | {"segments": origin},
            input=reading.picture,
            segments=reading.masker.segments,
        )

    def _alternatives(self, masker: Masker) -> Sequence[Masker]:
        if not isinstance(masker, ImageMasker):
            return [masker]
        # A convolution takes a batch [N, H, W] for one image of N channels, so there the plane goes first.
        orders = {"first": ["first"], "none": ["first", "none"], "last": ["last", "first"]}[masker.axes]
        forms = [replace(masker, axes=axes) for axes in orders]
        if masker.planes.dtype == torch.float64 and self._model.dtype is None:  # NumPy's default, but few models'
            forms += [replace(form, planes=form.planes.float()) for form in forms]
        return forms
