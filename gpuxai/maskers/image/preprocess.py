"""Running the user's preprocessing, on the form of image that it expects."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gpuxai.core.random_state import seeded_generator
from gpuxai.io.arrays import as_tensor
from gpuxai.io.images import PictureTransform, as_viewed, check_inversion, is_deep_grey, usual_white
from gpuxai.maskers.image import modes
from gpuxai.maskers.image.chart import colour_chart, read_chart
from gpuxai.maskers.image.layout import ChannelPosition, from_planes, to_planes
from gpuxai.maskers.image.library_steps import is_timms, library_steps, needs_colours, normalises_unit_range
from gpuxai.maskers.image.normalisation import UNIT_RANGE_SLACK, Normalisation

# A learned normalisation is trusted only if it takes an image back to within this of the range from 0 to 1.
_CHART_SLACK = 0.3
# Raw floats run up to 1, 255 or 65535. One whose brightest value is under these limits is of the first or second kind.
_UNIT_PEAK_LIMIT = 4
_BYTE_PEAK_LIMIT = 300
_BYTE_WHITE = 255
_MOST_CLIPPED = 0.5  # of a picture's pixels; a pipeline that turns more of them white cannot take that picture


class ModelInput(NamedTuple):
    """One image as the model reads it, on the CPU."""

    planes: Tensor  # [C, H, W]
    channel_position: ChannelPosition  # where the channels were, before they were moved first
    normalisation: Normalisation


class _RawImage(NamedTuple):
    """An array or tensor that has not been preprocessed."""

    planes: Tensor  # [C, H, W]
    channel_position: ChannelPosition
    white: int  # the value of a fully lit channel: 1, 255 or 65535
    is_tensor: bool  # and not a NumPy array

    @property
    def scaling(self) -> Normalisation:
        black = torch.zeros(len(self.planes), dtype=torch.float32, device="cpu")
        return Normalisation.between(black, black + self.white)

    def arrange(self, planes: Tensor) -> Any:
        """A copy of these planes in this image's dtype, layout and class. The transform may overwrite it."""
        array = from_planes(planes.to(self.planes.dtype, copy=True), self.channel_position)
        return array if self.is_tensor else array.contiguous().numpy()

    def as_picture(self) -> Image.Image:
        """In the mode that a file of these pixels would have: grey of 8 or 16 bits, RGB or RGBA."""
        if len(self.planes) == 1 and self.planes.dtype == torch.uint16:
            return Image.fromarray(self.planes[0].numpy())
        pixels = (self.scaling.undo(self.planes) * 255).round_().clamp_(0, 255).byte()
        return Image.fromarray(pixels.movedim(0, -1).squeeze(-1).contiguous().numpy())


class Preprocessor:
    """A transform, Hugging Face processor or function, and what has been learned of its normalisation.

    Args:
        layout: the explainer's option, for arrays whose shape does not tell.
        mode: of the PIL images that the model is known to want, "L" or "RGB".
    """

    def __init__(self, transform: Callable[..., Any], layout: str | None, mode: str) -> None:
        self._transform = transform
        self._layout = layout
        self._mode = mode
        self._is_processor = any(base.__module__.startswith("transformers.") for base in type(transform).__mro__)
        self._wants_viewed = self._is_processor or isinstance(transform, PictureTransform)
        self._learned: dict[Hashable, Normalisation | None] = {}  # by the form of the transform's input

    def volume(self, array: Any) -> ModelInput:
        """Preprocess a volume, which the transform gets as it is."""
        planes, position = to_planes(as_tensor(self._transform(array)), self._layout, volume=True)
        return ModelInput(planes, position, Normalisation.guess(planes))

    def picture(self, image: Image.Image, also: Sequence[Image.Image] = ()) -> list[ModelInput]:
        """Preprocess an upright PIL image, in each mode that the transform takes. The model will choose among them.

        A user's own transform gets the image's own mode first, so that the prediction is that of their pipeline.

        Args:
            also: the same picture in further modes, to be tried last.
        """
        viewed = as_viewed(image)
        grey = [viewed.convert("L")] if self._mode == "L" else []
        steps = library_steps(self._transform)
        if self._wants_viewed or is_timms(steps) or self._clips(image):
            pictures = [*grey, viewed]
        elif steps and image.mode in modes.OTHER_COLOUR_SPACES:  # a library would take its three bands for RGB
            pictures = [viewed, *grey]
        elif len(image.getbands()) == 1 and needs_colours(steps):
            pictures = [viewed]
        elif image.mode not in modes.PALETTE_MODES or self._reads_palette(image):
            pictures = [image, viewed, *grey, *also]
        elif steps:  # a library would take the indices for grey levels
            pictures = [viewed, *grey]
        else:  # the indices are meant only if the colours will not do
            pictures = [viewed, image, *grey]
        if pictures[0] is image:
            check_inversion(image)
        return self._each_form(list({id(picture): picture for picture in pictures}.values()))

    def array(self, array: Any) -> list[ModelInput]:
        """Preprocess an array or tensor, in the first way that the transform takes it."""
        planes, position = to_planes(as_tensor(array), self._layout)
        raw = _RawImage(planes, position, _raw_white(planes), isinstance(array, Tensor))
        *attempts, last_attempt = self._attempts(raw)
        for attempt in attempts:
            with contextlib.suppress(TypeError, AttributeError, RuntimeError, ValueError):
                return attempt()
        return last_attempt()

    def picture_normalisation(self, planes: Tensor, mode: str, white: float = 255) -> Normalisation:
        """The normalisation of preprocessed `planes`, supposing that they came from a PIL image of this mode."""
        if mode in modes.MODES_WITH_EXTRA_BAND and len(planes) == Image.getmodebands(mode):
            bands = self._normalisation(planes, (mode, "bands"), lambda: modes.band_chart_picture(mode))
            return replace(bands, mode=mode) if bands.certain else bands
        return self._normalisation(planes, (mode, white), lambda: modes.chart_picture(mode, white))

    def _each_form(self, pictures: Sequence[Image.Image]) -> list[ModelInput]:
        """The transform's results, without any that a model could not tell from an earlier one by its shape or type."""
        forms: dict[Hashable, ModelInput] = {}
        for picture in pictures:
            try:
                planes, position = self._run(picture)
            except Exception:  # a user's code may refuse a mode with any error
                if picture is pictures[-1] and not forms:
                    raise
                continue
            key = (planes.shape, planes.dtype, position)
            if key not in forms:
                normalisation = self.picture_normalisation(planes, picture.mode, usual_white(picture))
                forms[key] = ModelInput(planes, position, normalisation)
        return list(forms.values())

    def _clips(self, image: Image.Image) -> bool:
        """Whether the transform turns most of a deep grey image white, as Pillow's conversion to eight bits does."""
        if not is_deep_grey(image):
            return False
        grey = np.asarray(image)
        if (grey > _BYTE_WHITE).mean() < _MOST_CLIPPED:
            return False
        try:
            result, _ = self._run(image.copy())
            clipped, _ = self._run(Image.fromarray(grey.clip(max=_BYTE_WHITE).astype(grey.dtype)))
        except Exception:
            return False
        return torch.equal(result, clipped)

    def _reads_palette(self, image: Image.Image) -> bool:
        """Whether the transform looks a palette image's colours up, and does not just pass its indices on."""
        try:
            result, _ = self._run(image.copy())
            recoloured, _ = self._run(modes.with_other_palette(image))
        except Exception:
            return False
        return not torch.equal(result, recoloured)

    def _attempts(self, raw: _RawImage) -> list[Callable[[], list[ModelInput]]]:
        """The ways to hand an array to the transform, the most certain first.

        The order matters, as a wrong form often raises no error. torchvision passes an array through Resize untouched,
        and normalises 0 to 255 as if it were 0 to 1. A Hugging Face processor divides 0 to 1 by 255 again. So a
        library's transform first gets the form that is that library's convention.
        """
        as_it_is = functools.partial(self._run_raw, raw)
        as_pictures: list[Callable[[], list[ModelInput]]] = []
        if len(raw.planes) in (1, 3, 4):
            as_pictures = [lambda: self.picture(raw.as_picture())]
        if self._wants_viewed:
            return as_pictures or [as_it_is]

        steps = library_steps(self._transform)
        if not steps:
            return [as_it_is, *as_pictures]

        as_library_tensor = functools.partial(self._run_as_library_tensor, raw, steps)
        picture_loses_depth = raw.planes.is_floating_point() or raw.white > 255
        picture_changes_channels = len(raw.planes) != Image.getmodebands(self._mode)
        if picture_loses_depth or picture_changes_channels:
            return [as_library_tensor, as_it_is, *as_pictures]
        return [*as_pictures, as_library_tensor, as_it_is]

    def _run_as_library_tensor(self, raw: _RawImage, steps: list[Any]) -> list[ModelInput]:
        """torchvision and timm take a tensor with its channels first, in the range that their Normalize is for."""
        raw = raw._replace(channel_position="first", is_tensor=True)
        if raw.white == 255 and normalises_unit_range(steps):
            raw = raw._replace(planes=raw.scaling.undo(raw.planes), white=1)
        elif raw.planes.dtype == torch.float64:
            raw = raw._replace(planes=raw.planes.float())
        return self._run_raw(raw)

    def _run_raw(self, raw: _RawImage) -> list[ModelInput]:
        def make_chart() -> Any:
            return raw.arrange(raw.scaling.apply(colour_chart(len(raw.planes))))

        planes, position = self._run(raw.arrange(raw.planes))
        form = (raw.is_tensor, raw.planes.dtype, raw.channel_position, len(raw.planes), raw.white)
        return [ModelInput(planes, position, self._normalisation(planes, form, make_chart))]

    def _run(self, image: Any) -> tuple[Tensor, ChannelPosition]:
        # With a fixed seed a random transform always gives one answer, and the user's random state is left alone.
        with seeded_generator():
            if self._is_processor:
                result = self._transform(images=image, return_tensors="pt")
            else:
                result = self._transform(image)
        if isinstance(result, Mapping):
            if "pixel_values" not in result:
                raise TypeError(f"preprocess returned the keys {list(result)}. Make it return the model's input alone.")
            result = result["pixel_values"]
        return to_planes(as_tensor(result), self._layout)

    def _normalisation(self, planes: Tensor, form: Hashable, make_chart: Callable[[], Any]) -> Normalisation:
        """What a colour chart in this form shows, if that fits the preprocessed `planes`, and otherwise a guess."""
        if form not in self._learned:
            self._learned[form] = self._learn(make_chart)
        learned = self._learned[form]
        if learned is not None and len(learned.black) == len(planes):
            displayed = learned.undo(planes)
            if displayed.min() > -_CHART_SLACK and displayed.max() < 1 + _CHART_SLACK:
                return learned
        return Normalisation.guess(planes)

    def _learn(self, make_chart: Callable[[], Any]) -> Normalisation | None:
        try:
            chart, _ = self._run(make_chart())
            return read_chart(chart.float())
        except Exception:  # a transform need not take a picture of the chart's size, and only the display is at stake
            return None


def _raw_white(planes: Tensor) -> int:
    """The value of a fully lit channel, in an image that has not been preprocessed."""
    if planes.dtype == torch.bool:
        return 1
    if planes.dtype == torch.uint16:
        return 65535
    values = planes.float()
    low, high = float(values.min()), float(values.max())
    if not planes.is_floating_point():
        return 255 if high <= 255 else 65535

    is_too_negative = low < -UNIT_RANGE_SLACK * max(1.0, high / 2)
    peaks_between_ranges = 1 + UNIT_RANGE_SLACK < high < _UNIT_PEAK_LIMIT
    if is_too_negative or peaks_between_ranges:
        raise ValueError(
            f"The image runs from {low:.3g} to {high:.3g}, so it looks normalised, and preprocess would do that again. "
            "Pass preprocessed=True, or give the picture with values from 0 to 1 or 0 to 255."
        )
    if high < _UNIT_PEAK_LIMIT:
        return 1
    if high < _BYTE_PEAK_LIMIT:
        return 255
    return 65535
