"""From whatever image the user has to its masker and the picture to show. All of it runs on the CPU."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gpuxai.maskers.files import as_viewed, read_image
from gpuxai.maskers.fills import COMPUTED_FILLS, Fill, as_tensor, named_colour
from gpuxai.maskers.image import ImageMasker
from gpuxai.maskers.layout import to_planes
from gpuxai.maskers.palette import Palette, as_channels, to_rgb
from gpuxai.maskers.preprocess import Preprocessor
from gpuxai.maskers.segments import Segmenter, rank_segments, segment


@dataclass(frozen=True)
class ImageReader:
    preprocessor: Preprocessor | None
    segmenter: Segmenter
    n_segments: int
    fill: Fill
    layout: str | None
    needs_floats: bool  # the model is known to compute in floating point
    mode: str  # the PIL mode that files are given in: "L" for a model known to read one channel, else "RGB"

    def read(self, image: Any, labels: Any, preprocessed: bool) -> tuple[ImageMasker, Tensor, list[int]]:
        """The masker, the picture `[H, W, 3]` uint8, and each feature's id. `labels` is the user's map, or None."""
        planes, axes, palette = self._model_input(image, preprocessed)
        if self.needs_floats and not planes.is_floating_point():
            raise TypeError(
                "The model computes in floating point, and how it wants pixels scaled cannot be guessed from a file, "
                "PIL image or integer array. Give preprocess= a transform that ends in floats, use from_pretrained, "
                "or pass the model's own float input."
            )
        # A copy: results are made a few inputs at a time, and the caller may reuse its buffer meanwhile.
        planes = planes.clone(memory_format=torch.contiguous_format)
        shown = palette.show(planes).clamp_(0, 1)
        if labels is None:
            segments, ids = segment(shown, self.segmenter, self.n_segments)
        else:
            segments, ids = rank_segments(labels, (planes.shape[1], planes.shape[2]))
        device = image.device if isinstance(image, Tensor) else torch.device("cpu")
        fill = self._fill(planes if planes.dtype == torch.float64 else planes.float(), axes, segments, palette)
        return ImageMasker(planes, fill, segments, len(ids), axes, device), to_rgb(shown), ids

    def _model_input(self, image: Any, preprocessed: bool) -> tuple[Tensor, str, Palette]:
        if isinstance(image, str | os.PathLike | Image.Image):
            if preprocessed:
                raise TypeError("preprocessed=True is for a tensor or array that is already the model's input.")
            picture = as_viewed(image) if isinstance(image, Image.Image) else read_image(image)
            image = picture if picture.mode == self.mode else picture.convert(self.mode)
            if self.preprocessor is not None:
                return self.preprocessor.picture(image)
        elif not isinstance(image, Tensor | np.ndarray):
            hint = " Use explain_many for several images." if isinstance(image, list | tuple) else ""
            raise TypeError(f"An image is a path, PIL image, array or tensor, not a {type(image).__name__}.{hint}")
        elif self.preprocessor is not None and not preprocessed:
            return self.preprocessor.array(image)
        planes, axes = to_planes(as_tensor(image), "channels_last" if isinstance(image, Image.Image) else self.layout)
        return (
            planes,
            axes,
            self.preprocessor.palette(planes, self.mode) if self.preprocessor else Palette.guess(planes),
        )

    def _fill(self, planes: Tensor, axes: str, segments: Tensor, palette: Palette) -> Tensor:
        fill = self.fill
        if isinstance(fill, str):
            if fill in COMPUTED_FILLS:
                return COMPUTED_FILLS[fill](planes, segments)
            return palette.paint(as_channels(named_colour(fill), len(planes)))
        values = as_tensor(fill).to(planes.dtype)
        if values.ndim > 1:
            values = values[0] if values.ndim == 4 and len(values) == 1 else values
            values = values.permute(2, 0, 1) if axes == "HWC" and values.ndim == 3 else values
            if values.ndim > 3 or any(
                n not in (1, m) for n, m in zip(values.shape[::-1], planes.shape[::-1], strict=False)
            ):
                raise ValueError(
                    f"The fill has shape {list(np.shape(fill))}, but the model's input has {len(planes)} channels of "
                    f"{planes.shape[1]} by {planes.shape[2]} pixels. Give a tensor of the input's shape, or a colour."
                )
            return values
        values = as_channels(values.reshape(-1), len(planes))
        if self.preprocessor is None or isinstance(fill, Tensor | np.ndarray):
            return values
        if values.min() < 0 or values.max() > 255:
            raise ValueError(
                f"The fill {fill!r} is not a colour. Use 0 to 1 or 0 to 255, or a tensor in the model's units."
            )
        return palette.paint(values.float() / (255 if values.max() > 1 else 1))
