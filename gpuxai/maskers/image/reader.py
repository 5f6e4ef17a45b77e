"""From whatever image the user has to its masker and the picture to show. All of it runs on the CPU."""

import functools
import hashlib
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gpuxai.io.arrays import as_tensor
from gpuxai.io.images import as_viewed, read_image
from gpuxai.maskers.image.blended import BlendedMasker, variants
from gpuxai.maskers.image.fills import COMPUTED_FILLS, Fill, is_image_set, named_colour
from gpuxai.maskers.image.layout import to_planes
from gpuxai.maskers.image.paint import ImageMasker
from gpuxai.maskers.image.palette import Palette, as_channels, to_rgb
from gpuxai.maskers.image.preprocess import Preprocessor
from gpuxai.maskers.image.segments import Segmenter, grid_segments, rank_segments, segment, square_grid
from gpuxai.maskers.image.tokens import TokenMasker, from_patches, to_patches


@dataclass(frozen=True)
class Reading:
    masker: ImageMasker
    picture: Tensor  # [H, W, 3] uint8
    feature_names: tuple[str, ...]


@dataclass(frozen=True)
class ImageReader:
    preprocessor: Preprocessor | None
    segmenter: Segmenter
    n_segments: int
    fill: Fill
    layout: str | None = None
    needs_floats: bool = False  # the model is known to compute in floating point
    mode: str = "RGB"  # the PIL mode that files are given in: "L" for a model known to read one channel
    volume: bool = False
    properties: tuple[str, ...] = ()
    patch: tuple[int, int] | None = None  # the size of the patches whose tokens are dropped

    def read(self, image: Any, labels: Any, preprocessed: bool, cells: int | None = None) -> Reading:
        """`labels` is the user's map, or None. Without one, `cells` asks for a grid in place of the segmenter."""
        planes, axes, palette = self._model_input(image, preprocessed)
        # A copy: results are made a few inputs at a time, and the caller may reuse its buffer meanwhile.
        planes = planes.clone(memory_format=torch.contiguous_format)
        shown, shape, grid = palette.show(planes).clamp_(0, 1), tuple(planes.shape[1:]), None
        if labels is not None:
            segments, ids = rank_segments(labels, shape)
        elif cells is not None:
            grid = square_grid(
                shape if self.patch is None else [n // p for n, p in zip(shape, self.patch, strict=True)], cells
            )
            segments, ids = grid_segments(grid, shape), list(range(math.prod(grid)))
        else:
            segments, ids = segment(shown, self.segmenter, self.n_segments)

        home = image.device if isinstance(image, Tensor) else torch.device("cpu")
        floats = planes if planes.dtype == torch.float64 else planes.float()
        masker: ImageMasker
        if self.patch is not None:  # a region becomes the patches that it mostly covers, and vanishes if there is none
            present, patches = to_patches(segments, self.patch).unique(return_inverse=True)
            grid, ids = grid if len(present) == len(ids) else None, [ids[index] for index in present.tolist()]
            common = planes, planes, from_patches(patches, self.patch, shape), len(ids), "first", home, grid
            masker = TokenMasker(*common, patch=self.patch, patches=patches.flatten())
        elif len(fills := self._fills(floats, axes, segments, palette)) > 1 or self.properties or self._inpaints:
            if self.properties:
                fills = torch.stack([variants(fill.expand_as(floats), self.properties, palette) for fill in fills])
            common = planes, fills if self.properties else fills[:, None], segments, len(ids), axes, home, grid
            masker = BlendedMasker(*common, kept=variants(floats, self.properties, palette), inpaints=self._inpaints)
        else:
            masker = ImageMasker(planes, fills[0], segments, len(ids), axes, home, grid)
        return Reading(masker, to_rgb(shown), (*map(str, ids), *self.properties))

    @property
    def _inpaints(self) -> bool:
        return isinstance(self.fill, str) and self.fill == "inpaint"

    def _model_input(self, image: Any, preprocessed: bool) -> tuple[Tensor, str, Palette]:
        planes, axes, palette = self._preprocessed(image, preprocessed)
        if self.needs_floats and not planes.is_floating_point():
            raise TypeError(
                "The model computes in floating point, and how it wants pixels scaled cannot be guessed from a file, "
                "PIL image or integer array. Give preprocess= a transform that ends in floats, use from_pretrained, "
                "or pass the model's own float input."
            )
        return planes, axes, palette

    def _preprocessed(self, image: Any, preprocessed: bool) -> tuple[Tensor, str, Palette]:
        preprocessor, layout = self.preprocessor, self.layout
        if isinstance(image, str | os.PathLike | Image.Image):
            if preprocessed or self.volume:
                raise TypeError(f"With {'volume' if self.volume else 'preprocessed'}=True, give a tensor or array.")
            picture = as_viewed(image) if isinstance(image, Image.Image) else read_image(image)
            image, layout = picture if picture.mode == self.mode else picture.convert(self.mode), "channels_last"
            if preprocessor is not None:
                return preprocessor.picture(image)
        elif not isinstance(image, Tensor | np.ndarray):
            hint = " Use explain_many for several images." if isinstance(image, list | tuple) else ""
            raise TypeError(f"An image is a path, PIL image, array or tensor, not a {type(image).__name__}.{hint}")
        elif preprocessor is not None and not preprocessed:
            return preprocessor.volume(image) if self.volume else preprocessor.array(image)
        planes, axes = to_planes(as_tensor(image), layout, self.volume)
        known = preprocessor is not None and not self.volume
        return (
            planes,
            axes,
            preprocessor.palette(planes, self.mode) if preprocessor and known else Palette.guess(planes),
        )

    @functools.cached_property
    def _backgrounds(self) -> Tensor:
        """A list's images as `[N, C, H, W]`. Float tensors and arrays are in the model's units, like any such fill."""
        images: Any = self.fill
        ready = [isinstance(image, Tensor | np.ndarray) and as_tensor(image).is_floating_point() for image in images]
        planes = [self._model_input(image, is_ready)[0] for image, is_ready in zip(images, ready, strict=True)]
        if len({one.shape for one in planes}) > 1:
            raise ValueError("The background images differ in shape. Give each the shape of the model's input.")
        return torch.stack(planes)

    def describe_fill(self) -> Any:
        """The fill as JSON. A large one is a digest, which is enough to tell whether two are the same."""
        if isinstance(self.fill, str):
            return self.fill
        values = (self._backgrounds if is_image_set(self.fill) else as_tensor(self.fill)).double().numpy()
        if values.ndim > 1 or isinstance(self.fill, Tensor | np.ndarray):
            return f"tensor {list(values.shape)} {hashlib.sha256(values.tobytes()).hexdigest()[:16]}"
        return values.tolist()

    def _fills(self, planes: Tensor, axes: str, segments: Tensor, palette: Palette) -> Tensor:
        """`[backgrounds, C, H, W]`, or what broadcasts to that."""
        fill = "mean" if self._inpaints else self.fill
        if isinstance(fill, str):
            if fill in COMPUTED_FILLS:
                return COMPUTED_FILLS[fill](planes, segments)[None].to(planes.dtype)
            return palette.paint(as_channels(named_colour(fill), planes))[None].to(planes.dtype)
        values = (self._backgrounds if is_image_set(fill) else as_tensor(fill)).to(planes.dtype)
        if values.ndim > 1:
            given = list(values.shape)
            if axes == "none" and values.ndim == planes.ndim and not is_image_set(fill):
                values = values[:, None]
            elif axes == "last" and values.ndim >= planes.ndim and not is_image_set(fill):
                values = values.movedim(-1, -planes.ndim)
            values = values[(None,) * (planes.ndim + 1 - values.ndim)]
            if values.ndim != planes.ndim + 1 or any(
                n not in (1, m) for n, m in zip(values.shape[1:], planes.shape, strict=True)
            ):
                raise ValueError(
                    f"The fill has shape {given}, but the model's input has {len(planes)} channels of "
                    f"{' by '.join(map(str, planes.shape[1:]))} pixels. Give a tensor of that shape, or a colour."
                )
            return values
        values = as_channels(values.reshape(-1), planes)
        if self.preprocessor is None:
            return values[None]
        if isinstance(fill, Tensor | np.ndarray):
            if palette.show(values).abs().max() > 5:
                raise ValueError(
                    "An array fill is in the model's units, and this is far outside them. Give a colour as a tuple."
                )
            return values[None]
        if values.min() < 0 or values.max() > 255:
            raise ValueError(
                f"The fill {fill!r} is not a colour. Use 0 to 1 or 0 to 255, or a tensor in the model's units."
            )
        return palette.paint(values.float() / (255 if values.max() > 1 else 1))[None].to(planes.dtype)
