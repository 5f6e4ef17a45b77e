"""`gpuxai.maskers.Image`: the options for hiding parts of images, and the masker that they give for each image."""

import copy
import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.checks import one_of, whole_number
from gpuxai.core.features import MAX_FEATURES
from gpuxai.core.masker import DeviceMasker
from gpuxai.core.method import Method
from gpuxai.core.model import ModelAdapter
from gpuxai.core.region import RegionScorer
from gpuxai.io.sources import Source
from gpuxai.maskers.factory import MaskerFactory
from gpuxai.maskers.image.blended import PROPERTIES
from gpuxai.maskers.image.fills import Fill, Filler, check_fill
from gpuxai.maskers.image.frame import check_mask_fits
from gpuxai.maskers.image.kinds import make_masker
from gpuxai.maskers.image.layout import LAYOUTS, looks_like_one_image
from gpuxai.maskers.image.modes import AnyMode, reference_picture
from gpuxai.maskers.image.normalisation import to_rgb
from gpuxai.maskers.image.paint import ImageMasker
from gpuxai.maskers.image.reader import ImageReader
from gpuxai.maskers.image.segments import Regions, Segmenter, check_segmenter, regions_from_map, segment, square_cells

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

            - "auto": as "mean", unless the wholly hidden picture keeps over half of the target's lead. Then it is
              whichever of that, grey, black and white keeps least. The explanation's record names the one used.
            - "mean": the whole image's mean colour; "segment_mean": the region's own.
            - "blur": the image under a Gaussian blur.
            - "inpaint": a smooth continuation of the regions that are kept.
            - "drop": nothing at all, as a vision transformer is not given its patch tokens.
            - A CSS colour, such as "black".
            - A number or tuple: with `preprocess`, a colour from 0 to 1 or 0 to 255; without, the input's units.
            - A tensor or array: values in the model's units, for each channel or pixel.
            - A list of images, or `[N, C, H, W]`: each in turn, with the outputs averaged. A mask then costs N calls.
        layout: "channels_first" or "channels_last", for arrays whose shape does not tell; or for a clip
            `[Z, C, H, W]`, "channels_second".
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
        fill: Fill = "auto",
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
            one_of("layout", layout, tuple(LAYOUTS))
        if layout == "channels_second" and not volume:
            raise ValueError("layout='channels_second' is for a clip [Z, C, H, W]. Pass volume=True with it.")

        self._preprocess = preprocess
        self._segmenter = segments
        self._n_segments = whole_number("n_segments", n_segments, 1, MAX_FEATURES)
        self._fill = fill
        self._layout = layout
        self._properties = _checked_properties(properties)
        self._volume = volume
        self._scored_size: tuple[int, ...] | None = None  # of the mask of a scorer such as Region
        self._set_up(in_channels=None, needs_floats=False, patch_size=None)
        if self._filler.is_named("drop") and (self._properties or volume):
            raise ValueError(_DROP_CONFLICT)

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
        if self._filler.is_named("drop") and self._patch_size is None:
            raise ValueError(
                "fill='drop' needs the size of the model's patches. Give this masker to gpuxai.Explainer with the "
                "model, and call explainer.masker; or use another fill."
            )
        forms = self._reader.read(image, preprocessed)
        likeliest = self._reader.likeliest([form.planes for form in forms])
        size = forms[likeliest].planes.shape[1:]
        if self._scored_size is not None and not isinstance(image, AnyMode):
            check_mask_fits(self._scored_size, tuple(size), self._reader, image, preprocessed)
        input_device = image.device if isinstance(image, Tensor) else torch.device("cpu")
        displayed = [form.normalisation.undo(form.planes).clamp_(0, 1) for form in forms]

        regions_by_size: dict[torch.Size, tuple[Regions, str]] = {}  # shared, so that all modes have one budget
        maskers, errors = [], []
        for form, shown in zip(forms, displayed, strict=True):
            form_size = shown.shape[1:]
            try:
                if form_size not in regions_by_size:
                    to_segment = displayed[likeliest] if form_size == size else shown
                    regions_by_size[form_size] = self._regions(to_segment, method, segments)
                regions, origin = regions_by_size[form_size]
                picture = to_rgb(shown, form.normalisation.mode)
                fields = {"input_device": input_device, "picture": picture, "masking": self._masking(origin)}
                maskers.append(make_masker(form, regions, self._filler, self._properties, self._patch_size, **fields))
            except ValueError as error:  # the user's own fill or segments may suit only some of the modes
                errors.append(error)
        if not maskers:
            raise errors[-1]
        return replace(maskers[0], other_modes=tuple(maskers[1:]))

    def bind(self, model: ModelAdapter, *, compiled: bool) -> Self:
        patch_size = None
        if self._filler.is_named("drop"):
            patch_size = model.patch_size()
            if compiled:  # the number of tokens changes from batch to batch
                raise ValueError(_DROP_CONFLICT)
        bound: Self = copy.copy(self)
        bound._set_up(in_channels=model.in_channels, needs_floats=model.dtype is not None, patch_size=patch_size)
        if isinstance(model.output, RegionScorer) and not model.output.over_input:
            bound._scored_size = tuple(model.output.mask.shape)
        # This reads any list of backgrounds now, so that a bad one is reported at once, and workers share them.
        bound._filler.describe()
        return bound

    def with_fill_of(self, masker: ImageMasker) -> Self:
        """A copy in which `fill="auto"` is settled, as it was for one of this factory's maskers."""
        if not self._filler.is_named("auto"):
            return self
        settled: Self = copy.copy(self)
        name = masker.masking["fill"]
        settled._fill = "mean" if name == "mean" else masker.fill_colour
        settled._filler = Filler(settled._fill, self._reader, name)
        return settled

    @property
    def preprocesses(self) -> bool:
        return self._reader.preprocesses

    def objection(self, method: Method) -> str | None:
        needs = method.requirements()
        if needs.reads == "trees":
            return super().objection(method)
        reads_gradients = needs.reads == "gradients"
        if self._properties and (reads_gradients or needs.grid_cells):
            return f"The method {method.name!r} has no place for properties. Use 'shap', 'lime' or 'partition'."
        if reads_gradients and self._filler.is_named("drop"):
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

    def reference_input(self) -> AnyMode:
        return reference_picture()

    def fingerprint(self, reference: DeviceMasker) -> dict[str, Any]:
        assert isinstance(reference, ImageMasker)
        in_each_mode = reference.in_each_mode()
        reference = in_each_mode[self._reader.likeliest([masker.planes for masker in in_each_mode])]
        values = reference.planes.flatten()
        sampled = np.linspace(0, len(values) - 1, _FINGERPRINT_VALUES).astype(int)
        fingerprint: dict[str, Any] = {"input_shape": reference.shape, "input": values[sampled].tolist()}
        fingerprint["fill"] = self._filler.describe()  # the option, where an image's record has the fill that it got
        if callable(self._segmenter):  # a function's name says too little
            fingerprint["segmenter"] = hashlib.sha256(reference.segments.numpy().tobytes()).hexdigest()[:16]
        return fingerprint

    def _set_up(self, *, in_channels: int | None, needs_floats: bool, patch_size: tuple[int, int] | None) -> None:
        """Make everything that depends on the model."""
        self._reader = ImageReader(
            self._preprocess,
            layout=self._layout,
            volume=self._volume,
            in_channels=in_channels,
            needs_floats=needs_floats,
        )
        self._filler = Filler(self._fill, self._reader)
        self._patch_size = patch_size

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
        # "auto" starts as the mean colour. `ImageMasker.other_fills` renames it if another is chosen.
        fill = "mean" if self._filler.is_named("auto") else self._filler.describe()
        return {
            "segments": origin,
            "n_segments": self._n_segments,
            "fill": fill,
            "properties": list(self._properties),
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
