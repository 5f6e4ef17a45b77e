"""From whatever image the user has to the model's input. All of it runs on the CPU."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from gpuxai.io.arrays import as_tensor
from gpuxai.io.images import as_viewed, read_image
from gpuxai.maskers.image.layout import to_planes
from gpuxai.maskers.image.normalisation import Normalisation
from gpuxai.maskers.image.preprocess import ModelInput, Preprocessor


class ImageReader:
    """Turns a path, PIL image, array or tensor into the model's input.

    Args:
        preprocess, layout, volume: the options of `Image`.
        grey: the model is known to read one channel, so files and PIL images are given to it in grey.
        needs_floats: the model is known to compute in floating point.
    """

    def __init__(
        self,
        preprocess: Callable[..., Any] | None,
        *,
        layout: str | None,
        volume: bool,
        grey: bool,
        needs_floats: bool,
    ) -> None:
        self._layout = layout
        self._volume = volume
        self._mode = "L" if grey else "RGB"
        self._needs_floats = needs_floats
        self._preprocessor: Preprocessor | None = None
        if preprocess is not None:
            self._preprocessor = Preprocessor(preprocess, layout, self._mode)

    @property
    def preprocesses(self) -> bool:
        return self._preprocessor is not None

    def read(self, image: Any, preprocessed: bool) -> ModelInput:
        """The model's input, which may share memory with `image`. A `preprocessed` image is that input already."""
        if isinstance(image, str | os.PathLike | Image.Image):
            model_input = self._read_picture(image, preprocessed)
        elif isinstance(image, Tensor | np.ndarray):
            model_input = self._read_array(image, preprocessed)
        else:
            message = f"An image is a path, PIL image, array or tensor, not a {type(image).__name__}."
            if isinstance(image, list | tuple):
                message += " Use explain_many for several images."
            raise TypeError(message)

        if self._needs_floats and not model_input.planes.is_floating_point():
            raise TypeError(
                "The model computes in floating point, and how it wants pixels scaled cannot be guessed from a file, "
                "PIL image or integer array. Give preprocess= a transform that ends in floats, use from_pretrained, "
                "or pass the model's own float input."
            )
        return model_input

    def _read_picture(self, image: str | os.PathLike[str] | Image.Image, preprocessed: bool) -> ModelInput:
        if self._volume:
            raise TypeError("With volume=True, give a tensor or array.")
        if preprocessed:
            raise TypeError("With preprocessed=True, give a tensor or array.")
        picture = as_viewed(image) if isinstance(image, Image.Image) else read_image(image)
        if picture.mode != self._mode:
            picture = picture.convert(self._mode)

        if self._preprocessor is not None:
            return self._preprocessor.picture(picture)
        planes, position = to_planes(as_tensor(picture), "channels_last")
        return ModelInput(planes, position, Normalisation.guess(planes))

    def _read_array(self, array: Any, preprocessed: bool) -> ModelInput:
        if self._preprocessor is not None and not preprocessed:
            if self._volume:
                return self._preprocessor.volume(array)
            return self._preprocessor.array(array)

        planes, position = to_planes(as_tensor(array), self._layout, self._volume)
        if self._preprocessor is None or self._volume:
            return ModelInput(planes, position, Normalisation.guess(planes))
        return ModelInput(planes, position, self._preprocessor.picture_normalisation(planes, self._mode))
