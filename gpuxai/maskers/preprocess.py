"""Running the user's preprocessing, and learning what it does to colours."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gpuxai.maskers.fills import as_tensor
from gpuxai.maskers.layout import from_planes, to_planes
from gpuxai.maskers.palette import Palette, to_rgb

_CHART_SIDE = 256


class Preprocessor:
    """Gives `(planes, axes, palette)`: the model's input as `[C, H, W]`, its own order of axes, and its colours."""

    def __init__(self, transform: Callable[..., Any], layout: str | None) -> None:
        if not callable(transform):
            raise TypeError(f"preprocess must be a transform, processor or function, not a {type(transform).__name__}.")
        self._transform = transform
        self._layout = layout
        self._is_processor = any(kind.__module__.startswith("transformers.") for kind in type(transform).__mro__)
        self._palettes: dict[Hashable, Palette | None] = {}

    def picture(self, image: Image.Image) -> tuple[Tensor, str, Palette]:
        planes, axes = self._run(image)
        return planes, axes, self.palette(planes, image.mode)

    def array(self, array: Any) -> tuple[Tensor, str, Palette]:
        """The transform gets the array as the user gave it, or as a PIL image if it cannot take that."""
        given, axes = to_planes(as_tensor(array), self._layout)
        units = _raw_units(given)

        def like_given(planes: Tensor) -> Any:
            tensor = from_planes(planes.to(given.dtype, copy=True), axes)
            return tensor if isinstance(array, Tensor) else tensor.contiguous().numpy()

        def as_picture() -> tuple[Tensor, str, Palette]:
            shown = units.show(given)
            if len(given) == 4:
                shown = shown[:3] * shown[3] + 1 - shown[3]
            picture = Image.fromarray(to_rgb(shown).numpy())
            return self.picture(picture.convert("L") if grey else picture)

        is_picture, grey = len(given) in (1, 3, 4), len(given) == 1 and not self._wants_picture
        # A processor would divide floats from 0 to 1 by 255 again, without a word.
        if self._wants_picture and is_picture:
            return as_picture()
        try:
            planes, out_axes = self._run(like_given(given))
        except (TypeError, AttributeError, RuntimeError, ValueError):
            if not is_picture:
                raise
            return as_picture()
        key = (isinstance(array, Tensor), given.dtype, axes, len(given), float(units.matrix[0, 0]))
        return planes, out_axes, self._learn(planes, key, lambda: like_given(units.paint(_chart(len(given)))))

    @property
    def _wants_picture(self) -> bool:
        return self._is_processor or isinstance(self._transform, PictureTransform)

    def palette(self, planes: Tensor, mode: str) -> Palette:
        """The colours of `planes`, supposing that they came from a PIL image of this mode."""
        chart = _chart(1 if mode == "L" else 3)
        return self._learn(planes, mode, lambda: Image.fromarray(to_rgb(chart).numpy()).convert(mode))

    def _run(self, image: Any) -> tuple[Tensor, str]:
        result = self._transform(images=image, return_tensors="pt") if self._is_processor else self._transform(image)
        if isinstance(result, Mapping):
            if "pixel_values" not in result:
                raise TypeError(f"preprocess returned the keys {list(result)}. Make it return the model's input alone.")
            result = result["pixel_values"]
        return to_planes(as_tensor(result), self._layout)

    def _learn(self, planes: Tensor, key: Hashable, chart: Callable[[], Any]) -> Palette:
        """Pass a colour chart through the transform, once for each kind of input."""
        if key not in self._palettes:
            try:
                self._palettes[key] = _read_chart(self._run(chart())[0].float())
            except Exception:  # a transform need not take a picture of another size; only the display is at stake
                self._palettes[key] = None
        palette = self._palettes[key]
        if palette is not None and len(palette.black) == len(planes):
            shown = palette.show(planes)
            if shown.min() > -0.3 and shown.max() < 1.3:
                return palette
        return Palette.guess(planes)


class PictureTransform:
    """A transform that is to get RGB PIL images, whatever the user passes."""

    def __init__(self, transform: Callable[[Image.Image], Any]) -> None:
        self.transform = transform

    def __call__(self, image: Image.Image) -> Any:
        return self.transform(image)


def _raw_units(planes: Tensor) -> Palette:
    """The range of an image that has not been preprocessed."""
    values = planes.float()
    low, high = float(values.min()), float(values.max())
    if not planes.is_floating_point():
        white = 1 if planes.dtype == torch.bool else 255 if high <= 255 and planes.dtype != torch.uint16 else 65535
    elif low < -0.1 * max(1.0, high / 2) or 1.1 < high < 4:
        raise ValueError(
            f"The image runs from {low:.3g} to {high:.3g}, so it looks normalised, and preprocess would do that again. "
            "Pass preprocessed=True, or give the picture with values from 0 to 1 or 0 to 255."
        )
    else:
        white = 1 if high < 4 else 255 if high < 300 else 65535
    return Palette.between(values.new_zeros(len(planes)), values.new_full((len(planes),), white))


def _chart(n_channels: int) -> Tensor:
    """Four quadrants, which survive resizing and centre crops: black, red, green and blue, or black and white."""
    lit = (
        np.eye(4, dtype=np.float32)[1:]
        if n_channels == 3
        else np.tile(np.array([0, 1, 1, 1], np.float32), (n_channels, 1))
    )
    return torch.from_numpy(np.kron(lit.reshape(-1, 2, 2), np.ones((_CHART_SIDE // 2,) * 2, np.float32)))


def _read_chart(chart: Tensor) -> Palette | None:
    height, width = chart.shape[1:]
    patches = chart[:, [3 * height // 8, 5 * height // 8]][:, :, [3 * width // 8, 5 * width // 8]].flatten(1)
    black, steps = patches[:, 0], patches[:, 1:] - patches[:, :1]
    if len(chart) == 3 and torch.linalg.matrix_rank(steps, rtol=1e-3) == 3:
        return Palette(steps, black)
    from_grey = torch.allclose(steps, steps[:, :1].expand_as(steps))
    span = steps[:, 0] if from_grey else steps.sum(1)
    return Palette.between(black, black + span) if span.all() else None
