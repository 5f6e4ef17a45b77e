"""Finding maps of an image among the outputs of a model's layers."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gpuxai.core.hooks import hook_in_this_thread

_LEAST_PATCHES = 4
_MOST_EXTRA_TOKENS = 8  # class, distillation and register tokens, which come before the patches
_MOST_SHAPE_ERROR = 1.5  # in cells of a feature map, by which strides and padding may round its sides
_MOST_STEM_CONVOLUTIONS = 8  # a transformer's stem has up to five or so, and the smallest backbones have a dozen


class FeatureMaps:
    """Reads layers' outputs as maps of one image, by what the model's convolutions have shown of their sizes."""

    def __init__(self, image_size: tuple[int, ...]) -> None:
        self._image_size = image_size
        self._convolved: list[tuple[int, ...]] = []  # the size of each convolution's output so far

    @contextmanager
    def watching(self, module: nn.Module) -> Iterator[None]:
        def note_size(layer: nn.Module, args: Any, output: Tensor) -> None:
            self._convolved.append(tuple(output.shape[-2:]))

        with ExitStack() as hooks:
            for layer in module.modules():
                if isinstance(layer, nn.Conv2d):
                    hooks.enter_context(hook_in_this_thread(layer, note_size))
            yield

    @property
    def has_passed_backbone(self) -> bool:
        """Whether the model has so far run a whole convolutional network, and not only a transformer's stem."""
        return len(self._convolved) > _MOST_STEM_CONVOLUTIONS

    def view(self, output: Tensor) -> Tensor | None:
        """A view `[1, C, h, w]` of a layer's output, or None unless it has the shape of the image, scaled down."""
        if self.are_tokens(output):
            return self._tokens_as_map(output)
        if output.ndim != len(self._image_size) + 2 or len(output) != 1:
            return None
        channels_last = output.movedim(-1, 1)
        view = min(output, channels_last, key=lambda view: _shape_error(view.shape[2:], self._image_size))
        map_size = view.shape[2:]
        if _shape_error(map_size, self._image_size) > _MOST_SHAPE_ERROR or math.prod(map_size) <= 1:
            return None
        return view

    def are_tokens(self, output: Tensor) -> bool:
        return output.ndim == 3 and len(self._image_size) == 2

    def _tokens_as_map(self, tokens: Tensor) -> Tensor | None:
        """From `[1, tokens, C]`, if those can be a few extra tokens and then a grid of patches."""
        possible_grids = []
        for grid in self._patch_grids():
            n_patches = math.prod(grid)
            if n_patches >= _LEAST_PATCHES and 0 <= tokens.shape[1] - n_patches <= _MOST_EXTRA_TOKENS:
                possible_grids.append(grid)
        if not possible_grids:
            return None
        grid = max(possible_grids, key=math.prod)
        patches = tokens[:, -math.prod(grid) :]
        return torch.unflatten(patches, 1, grid).movedim(-1, 1)

    def _patch_grids(self) -> set[tuple[int, ...]]:
        """Those that a convolution made, and their halves, as in Swin. Without one, those of any square patches."""
        if not self._convolved:
            sides = range(2, min(self._image_size) + 1)
            return {tuple(length // side for length in self._image_size) for side in sides}
        grids: set[tuple[int, ...]] = set()
        for grid in set(self._convolved):
            while max(grid) > 1:
                grids.add(grid)
                grid = tuple(math.ceil(length / 2) for length in grid)
        return grids


def _shape_error(map_size: tuple[int, ...], image_size: tuple[int, ...]) -> float:
    """By how many cells a map's sides differ from the image's, scaled to match; infinite if the map is larger."""
    scale = max(map_size) / max(image_size)
    if scale > 1:
        return math.inf
    return max(abs(cells - scale * pixels) for cells, pixels in zip(map_size, image_size, strict=True))
