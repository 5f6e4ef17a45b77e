"""Running the user's preprocessing, and learning what it does to colours."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from gpuxai.io.arrays import as_tensor
from gpuxai.io.images import PictureTransform
from gpuxai.maskers.image.layout import from_planes, to_planes
from gpuxai.maskers.image.palette import Palette, to_rgb

_CHART_SIDE = 256


class Preprocessor:
    """Gives `(planes, axes, palette)`: the model's input as `[C, H, W]`, its own order of axes, and its colours."""

    def __init__(self, transform: Callable[..., Any], layout: str | None, mode: str = "RGB") -> None:
        if not callable(transform):
            raise TypeError(f"preprocess must be a transform, processor or function, not a {type(transform).__name__}.")
        self._transform = transform
        self._layout = layout
        self._mode = mode  # of the PIL images that the model is known to want
        self._is_processor = any(kind.__module__.startswith("transformers.") for kind in type(transform).__mro__)
        self._palettes: dict[Hashable, Palette | None] = {}

    def volume(self, array: Any) -> tuple[Tensor, str, Palette]:
        planes, axes = to_planes(as_tensor(self._transform(array)), self._layout, volume=True)
        return planes, axes, Palette.guess(planes)

    def picture(self, image: Image.Image) -> tuple[Tensor, str, Palette]:
        planes, axes = self._run(image)
        return planes, axes, self.palette(planes, image.mode)

    def array(self, array: Any) -> tuple[Tensor, str, Palette]:
        """Offer the array in the forms that this transform may want, the most certain first.

        torchvision passes an array through Resize untouched, and normalises 0 to 255 as if it were 0 to 1; a Hugging
        Face processor divides 0 to 1 by 255 again. None raises an error, so their conventions are followed for them.
        """
        given, axes = to_planes(as_tensor(array), self._layout)
        units = _raw_units(given)
        steps, white = _library_steps(self._transform), float(units.matrix[0, 0])

        def as_given() -> tuple[Tensor, str, Palette]:
            return self._planes(given, axes, units, isinstance(array, Tensor))

        def as_tensor_for_library() -> tuple[Tensor, str, Palette]:
            if white == 255 and _normalises_unit_range(steps):
                return self._planes(
                    units.show(given), "first", _raw_units(torch.zeros_like(given[:, :1, :1]).float()), True
                )
            return self._planes(given.float() if given.dtype == torch.float64 else given, "first", units, True)

        def as_picture(mode: str) -> tuple[Tensor, str, Palette]:
            shown = units.show(given)
            picture = Image.fromarray(to_rgb(shown[:3] * shown[3] + 1 - shown[3] if len(given) == 4 else shown).numpy())
            return self.picture(picture.convert(mode))

        modes = dict.fromkeys([self._mode, "L" if len(given) == 1 else "RGB"] if len(given) in (1, 3, 4) else [])
        pictures: list[Callable[[], tuple[Tensor, str, Palette]]] = [functools.partial(as_picture, m) for m in modes]
        if self._is_processor or isinstance(self._transform, PictureTransform):
            forms = pictures or [as_given]
        elif not steps:
            forms = [as_given, *pictures]
        elif given.is_floating_point() or white > 255 or len(given) != (1 if self._mode == "L" else 3):
            forms = [as_tensor_for_library, as_given, *pictures]  # a picture would lose depth or channels
        else:
            forms = [*pictures, as_tensor_for_library, as_given]
        for form in forms[:-1]:
            with contextlib.suppress(TypeError, AttributeError, RuntimeError, ValueError):
                return form()
        return forms[-1]()

    def _planes(self, planes: Tensor, axes: str, units: Palette, tensor: bool) -> tuple[Tensor, str, Palette]:
        def arranged(values: Tensor) -> Any:
            values = from_planes(values.to(planes.dtype, copy=True), axes)
            return values if tensor else values.contiguous().numpy()

        result, result_axes = self._run(arranged(planes))
        key = (tensor, planes.dtype, axes, len(planes), float(units.matrix[0, 0]))
        return result, result_axes, self._learn(result, key, lambda: arranged(units.paint(_chart(len(planes)))))

    def palette(self, planes: Tensor, mode: str) -> Palette:
        """The colours of `planes`, supposing that they came from a PIL image of this mode."""
        chart = _chart(1 if mode == "L" else 3)
        return self._learn(planes, mode, lambda: Image.fromarray(to_rgb(chart).numpy()).convert(mode))

    def _run(self, image: Any) -> tuple[Tensor, str]:
        with torch.random.fork_rng(devices=[]):  # a random transform gives one answer, and disturbs no one else's
            torch.default_generator.manual_seed(0)
            result = (
                self._transform(images=image, return_tensors="pt") if self._is_processor else self._transform(image)
            )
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


def _library_steps(transform: Any) -> list[Any]:
    """The steps of a torchvision or timm transform; none for any other."""
    if not type(transform).__module__.startswith(("torchvision.", "timm.")) and type(transform) is not nn.Sequential:
        return []
    parts = transform if type(transform) is nn.Sequential else getattr(transform, "transforms", None)
    return [transform] if parts is None else [step for part in parts for step in _library_steps(part) or [part]]


def _normalises_unit_range(steps: list[Any]) -> bool:
    """Whether they take off a mean from 0 to 1, with no step of the user's own that might scale the image first."""
    own = any(not _library_steps(step) or type(step).__name__ == "Lambda" for step in steps)
    means = [torch.as_tensor(step.mean).max() for step in steps if hasattr(step, "mean") and hasattr(step, "std")]
    return not own and bool(means) and bool(means[0] < 2)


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
