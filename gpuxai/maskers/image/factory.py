"""`gpuxai.maskers.Image`: the options for hiding parts of images, and the masker that they give for each image."""

import copy
import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from gpuxai.core.checks import one_of, whole_number
from gpuxai.core.features import MAX_FEATURES
from gpuxai.core.masker import DeviceMasker
from gpuxai.core.method import Method
from gpuxai.core.model import ModelAdapter
from gpuxai.io.sources import Source
from gpuxai.maskers.factory import MaskerFactory
from gpuxai.maskers.image.blended import PROPERTIES, BlendedMasker, make_variants
from gpuxai.maskers.image.fills import Fill, Filler, check_fill
from gpuxai.maskers.image.layout import LAYOUTS, looks_like_one_image
from gpuxai.maskers.image.normalisation import to_rgb
from gpuxai.maskers.image.paint import ImageMasker
from gpuxai.maskers.image.preprocess import ModelInput
from gpuxai.maskers.image.reader import ImageReader
from gpuxai.maskers.image.segments import Regions, Segmenter, check_segmenter, regions_from_map, segment, square_cells
from gpuxai.maskers.image.tokens import TokenMasker, snap_to_patches

_DROP_CONFLICT = "fill='drop' works without compile, properties and volume. Leave those out, or use another fill."
_FINGERPRINT_VALUES = 101  # of the reference input's numbers, a run keeps this many, evenly spaced


class Image(MaskerFactory):
    """Cuts each image into regions, which are its features, and hides a region by painting over it.

        masker = gpuxai.maskers.Image(transform, n_segments=100, fill="blur")
        explanation = gpuxai.Explainer(model, masker, output="probability").explain("cat.jpg")

    Call it on an image to see what the model will be given:

        cat = masker("cat.jpg")
        masks = torch.rand(8, len(cat.feature_names)) < 0.5  # true means kept
        batch = cat.render(masks)  # [8, C, H, W]

    Args:
        preprocess: the transform or Hugging Face processor that makes the model's input. Masks apply to its result.
            Without it, a float tensor or array is the model's input as it is.
        segments: "slic", "quickshift", "felzenszwalb", "grid", or a function from an `[H, W, C]` array with
            values from 0 to 1 to an integer map `[H, W]`.
        n_segments: about how many regions to make.
        fill: what a hidden region becomes.

            - "mean": the whole image's mean colour; "segment_mean": the region's own.
            - "blur": the image under a Gaussian blur.
            - "inpaint": a smooth continuation of the regions that are kept.
            - "drop": nothing at all, as a vision transformer is not given its patch tokens.
            - A CSS colour, such as "black".
            - A number or tuple: with `preprocess`, a colour from 0 to 1 or 0 to 255; without, the input's units.
            - A tensor or array: values in the model's units, for each channel or pixel.
            - A list of images, or `[N, C, H, W]`: each in turn, with the outputs averaged. A mask then costs N calls.
        layout: "channels_first" or "channels_last", for arrays whose shape does not tell.
        properties: "colour", "sharpness" or both: properties of the whole image, as features after its regions.
        volume: the inputs are 3-D volumes, `[C, Z, H, W]`.
    """

    input_options = ("segments", "preprocessed")
    is_slow = True

    def __init__(
        self,
        preprocess: Callable[..., Any] | None = None,
        *,
        segments: Segmenter = "slic",
        n_segments: int = 50,
        fill: Fill = "mean",
        layout: str | None = None,
        properties: Sequence[str] = (),
        volume: bool = False,
    ) -> None:
        if isinstance(preprocess, MaskerFactory):
            raise TypeError("preprocess is a transform, and this is a masker. Use gpuxai.Explainer(model, masker).")
        if preprocess is not None and not callable(preprocess):
            raise TypeError(
                f"preprocess must be a transform, processor or function, not a {type(preprocess).__name__}."
            )
        check_segmenter(segments)
        check_fill(fill)
        if layout is not None:
            one_of("layout", layout, LAYOUTS)

        self._preprocess = preprocess
        self._segmenter = segments
        self._n_segments = whole_number("n_segments", n_segments, 1, MAX_FEATURES)
        self._fill = fill
        self._layout = layout
        self._properties = _checked_properties(properties)
        self._volume = volume
        if self._fill_is("drop") and (self._properties or volume):
            raise ValueError(_DROP_CONFLICT)
        self._set_up(grey=False, needs_floats=False, patch_size=None)

    def __call__(
        self, image: Any, method: Method | None = None, /, *, segments: Any = None, preprocessed: bool = False
    ) -> ImageMasker:
        """One image's masker.

        Args:
            image: a path, PIL image, array or tensor.
            method: one that slides over a grid, as occlusion does, gets that grid's cells as the regions.
            segments: this image's own map of integer ids, at the size of the model's input.
            preprocessed: this tensor or array is already the model's input.
        """
        if self._fill_is("drop") and self._patch_size is None:
            raise ValueError(
                "fill='drop' needs the size of the model's patches. Give this masker to gpuxai.Explainer with the "
                "model, and call explainer.masker; or use another fill."
            )
        model_input = self._reader.read(image, preprocessed)
        # A copy, as results are made a few inputs at a time, and the caller may reuse its buffer meanwhile.
        model_input = model_input._replace(planes=model_input.planes.clone(memory_format=torch.contiguous_format))
        displayed = model_input.normalisation.undo(model_input.planes).clamp_(0, 1)
        regions, origin = self._regions(displayed, method, segments)
        input_device = image.device if isinstance(image, Tensor) else torch.device("cpu")
        return self._masker(
            model_input, regions, input_device=input_device, picture=to_rgb(displayed), masking=self._masking(origin)
        )

    def bind(self, model: ModelAdapter, *, compiled: bool) -> Self:
        patch_size = None
        if self._fill_is("drop"):
            patch_size = model.patch_size()
            if compiled:  # the number of tokens changes from batch to batch
                raise ValueError(_DROP_CONFLICT)
        bound: Self = copy.copy(self)
        bound._set_up(grey=model.in_channels == 1, needs_floats=model.dtype is not None, patch_size=patch_size)
        # This reads any list of backgrounds now, so that a bad one is reported at once, and workers share them.
        bound._filler.describe()
        return bound

    def objection(self, method: Method) -> str | None:
        needs = method.requirements()
        if needs.reads == "trees":
            return super().objection(method)
        reads_gradients = needs.reads == "gradients"
        if self._properties and (reads_gradients or needs.grid_cells):
            return f"The method {method.name!r} has no place for properties. Use 'shap', 'lime' or 'partition'."
        if reads_gradients and self._fill_is("drop"):
            return f"The method {method.name!r} hides nothing, so it cannot drop tokens. Use another method or fill."
        return None

    def source(
        self,
        inputs: Any,
        targets: Any,
        shareable: bool,
        /,
        *,
        segments: Iterable[Any] | None = None,
        preprocessed: bool = False,
    ) -> Source:
        """The inputs of `explain_many`. `segments` has a map for each image, and `preprocessed` applies to all."""
        self.check_several(inputs)
        if segments is None:
            segments = itertools.repeat(None)
        options = {"segments": segments, "preprocessed": itertools.repeat(preprocessed)}
        batch_ndim = 5 if self._volume else 4
        return Source(inputs, targets, options=options, batch_ndim=batch_ndim, shareable=shareable)

    def check_several(self, images: Any) -> None:
        """Raise if what should be several images is one, whose rows or channels would each be explained."""
        if not isinstance(images, Tensor | np.ndarray):
            return
        shape = tuple(images.shape)
        if self._volume:
            shape = shape[1:]
        if looks_like_one_image(shape):
            raise ValueError(f"Shape {list(shape)} looks like one image. Use explain, or give a batch [N, C, H, W].")

    def reference_input(self) -> PIL.Image.Image:
        """Coloured waves with a fine grain, so that a change of crop, resampling or channel order shows.

        Saved runs hold numbers that were made from this picture, so it must never change.
        """
        y, x = np.mgrid[:256, :320]
        red = np.sin(x / 9 + y / 31)
        green = np.sin(y / 5) * np.cos(x / 43)
        blue = np.sin(np.hypot(x - 90, y - 70) / 13)
        grain = np.sin(x * y + x**2)[:, :, None]
        pixels = 127.5 + 90 * np.stack([red, green, blue], 2) + 37 * grain
        return PIL.Image.fromarray(np.rint(pixels).astype(np.uint8))

    def fingerprint(self, reference: DeviceMasker) -> dict[str, Any]:
        assert isinstance(reference, ImageMasker)
        values = reference.planes.flatten()
        sampled = np.linspace(0, len(values) - 1, _FINGERPRINT_VALUES).astype(int)
        fingerprint: dict[str, Any] = {"input_shape": reference.shape, "input": values[sampled].tolist()}
        if callable(self._segmenter):  # a function's name says too little
            fingerprint["segmenter"] = hashlib.sha256(reference.segments.numpy().tobytes()).hexdigest()[:16]
        return fingerprint

    def _set_up(self, *, grey: bool, needs_floats: bool, patch_size: tuple[int, int] | None) -> None:
        """Make everything that depends on the model."""
        self._reader = ImageReader(
            self._preprocess, layout=self._layout, volume=self._volume, grey=grey, needs_floats=needs_floats
        )
        self._filler = Filler(self._fill, self._reader)
        self._patch_size = patch_size

    def _fill_is(self, name: str) -> bool:
        return isinstance(self._fill, str) and self._fill == name

    def _regions(self, displayed: Tensor, method: Method | None, segments: Any) -> tuple[Regions, str]:
        """An image's regions, and the record's name for where they came from."""
        shape = tuple(displayed.shape[1:])
        if segments is not None:
            return regions_from_map(segments, shape), "given"
        if method is not None:
            cells = method.requirements().grid_cells
            if cells:
                return square_cells(shape, cells, self._patch_size), "cells"
        return segment(displayed, self._segmenter, self._n_segments), _segmenter_name(self._segmenter)

    def _masking(self, origin: str) -> dict[str, Any]:
        """The options as JSON, for an explanation's record and a run's settings."""
        return {
            "segments": origin,
            "n_segments": self._n_segments,
            "fill": self._filler.describe(),
            "properties": list(self._properties),
        }

    def _masker(self, image: ModelInput, regions: Regions, **fields: Any) -> ImageMasker:
        """The simplest kind of masker that can hide these regions. `fields` are any others of `ImageMasker`."""
        if self._patch_size is not None:
            regions, patch_regions = snap_to_patches(regions, self._patch_size)
            fields |= _shared_fields(image._replace(channel_position="first"), regions)
            return TokenMasker(**fields, fill=image.planes, patch_size=self._patch_size, patch_regions=patch_regions)

        fields |= _shared_fields(image, regions)
        if image.planes.dtype != torch.float64:  # fills are worked out in float32 or better, even for integers
            image = image._replace(planes=image.planes.float())
        fills = self._filler.pixels(image, regions.segments)
        inpaints = self._fill_is("inpaint")
        if len(fills) == 1 and not self._properties and not inpaints:
            return ImageMasker(**fields, fill=fills[0])

        # A hidden property is taken from the fill as well as from the image.
        planes, _, normalisation = image
        if self._properties:
            fills = torch.stack([make_variants(f.expand_as(planes), self._properties, normalisation) for f in fills])
        else:
            fills = fills[:, None]
        variants = make_variants(planes, self._properties, normalisation)
        return BlendedMasker(**fields, fill=fills, properties=self._properties, variants=variants, inpaints=inpaints)


def _shared_fields(image: ModelInput, regions: Regions) -> dict[str, Any]:
    return {
        "planes": image.planes,
        "channel_position": image.channel_position,
        "segments": regions.segments,
        "region_ids": regions.ids,
        "grid": regions.grid,
    }


def _checked_properties(properties: Sequence[str]) -> tuple[str, ...]:
    """One name or several, as a tuple without repeats."""
    if isinstance(properties, str):
        properties = [properties]
    names = tuple(dict.fromkeys(properties))
    for name in names:
        one_of("Each of properties", name, PROPERTIES)
    return names


def _segmenter_name(segmenter: Segmenter) -> str:
    if isinstance(segmenter, str):
        return segmenter
    return getattr(segmenter, "__name__", type(segmenter).__name__)
