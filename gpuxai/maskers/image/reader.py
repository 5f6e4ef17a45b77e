"""From whatever image the user has to the model's input. All of it runs on the CPU."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from gpuxai.io.arrays import as_tensor
from gpuxai.io.images import as_viewed, open_image, upright
from gpuxai.maskers.image.layout import to_planes
from gpuxai.maskers.image.modes import AnyMode
from gpuxai.maskers.image.normalisation import Normalisation
from gpuxai.maskers.image.preprocess import ModelInput, Preprocessor


class ImageReader:
    """Turns a path, PIL image, array or tensor into the model's input.

    Args:
        preprocess, layout, volume: the options of `Image`.
        in_channels: those that the model's first convolution reads, if that is known.
        needs_floats: the model is known to compute in floating point.
    """

    def __init__(
        self,
        preprocess: Callable[..., Any] | None,
        *,
        layout: str | None,
        volume: bool,
        in_channels: int | None,
        needs_floats: bool,
    ) -> None:
        self.layout = layout
        self.volume = volume
        self._in_channels = in_channels
        self._mode = "L" if in_channels == 1 else "RGB"
        self._needs_floats = needs_floats
        self._preprocessor: Preprocessor | None = None
        if preprocess is not None:
            self._preprocessor = Preprocessor(preprocess, layout, self._mode)

    @property
    def preprocesses(self) -> bool:
        return self._preprocessor is not None

    def read(self, image: Any, preprocessed: bool) -> list[ModelInput]:
        """The model's input, which may share memory with `image`. A `preprocessed` image is that input already.

        Where the transform takes a picture in several modes there are several, and the first that the model takes is
        the one meant.
        """
        if isinstance(image, str | os.PathLike | Image.Image | AnyMode):
            forms = self._read_picture(image, preprocessed)
        elif isinstance(image, Tensor | np.ndarray):
            forms = self._read_array(image, preprocessed)
        else:
            message = f"An image is a path, PIL image, array or tensor, not a {type(image).__name__}."
            if isinstance(image, list | tuple):
                message += " Use explain_many for several images."
            raise TypeError(message)

        if self._needs_floats:
            forms = [form for form in forms if form.planes.is_floating_point()]
        if not forms:
            raise TypeError(
                "The model computes in floating point, and how it wants pixels scaled cannot be guessed from a file, "
                "PIL image or integer array. Give preprocess= a transform that ends in floats, use from_pretrained, "
                "or pass the model's own float input."
            )
        return forms

    def likeliest(self, forms: Sequence[Tensor]) -> int:
        """Which of one image's forms, given as planes, the model is expected to take, before it can be asked."""
        channels = [len(planes) for planes in forms]
        if self._in_channels in (1, 3) and self._in_channels in channels:
            return channels.index(self._in_channels)
        return 0

    def _read_picture(
        self, image: str | os.PathLike[str] | Image.Image | AnyMode, preprocessed: bool
    ) -> list[ModelInput]:
        if self.volume:
            raise TypeError("With volume=True, give a tensor or array.")
        if preprocessed:
            raise TypeError("With preprocessed=True, give a tensor or array.")
        other_modes = []
        if isinstance(image, AnyMode):
            picture, other_modes = image.picture, image.in_other_modes()
        elif isinstance(image, Image.Image):
            picture = upright(image)
        else:
            picture = open_image(image)

        if self._preprocessor is not None:
            return self._preprocessor.picture(picture, other_modes)
        planes, position = to_planes(as_tensor(as_viewed(picture).convert(self._mode)), "channels_last")
        return [ModelInput(planes, position, Normalisation.guess(planes))]

    def _read_array(self, array: Any, preprocessed: bool) -> list[ModelInput]:
        if self._preprocessor is not None and not preprocessed:
            if self.volume:
                return [self._preprocessor.volume(array)]
            return self._preprocessor.array(array)

        planes, position = to_planes(as_tensor(array), self.layout, self.volume)
        if self._preprocessor is None or self.volume:
            return [ModelInput(planes, position, Normalisation.guess(planes))]
        return [ModelInput(planes, position, self._preprocessor.picture_normalisation(planes, self._mode))]
