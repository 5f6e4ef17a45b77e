"""Hiding the regions of one image or volume by painting over them."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from gpuxai.core.game import Format, Masker, Rows
from gpuxai.maskers.image import regions
from gpuxai.maskers.image.layout import from_planes
from gpuxai_kernels import make_renderer


@dataclass(frozen=True)
class ImageMasker(Masker):
    planes: Tensor  # [C, H, W], the model's input
    fill: Tensor  # broadcasts to the planes
    segments: Tensor  # [H, W], each pixel's feature
    n_regions: int
    axes: str  # where the model wants the channels: "first", "last" or "none"
    home: torch.device
    cells: tuple[int, ...] | None = None  # the grid that the regions form, if they do

    @property
    def n_features(self) -> int:
        return self.n_regions

    @property
    def grid(self) -> tuple[int, ...] | None:
        return self.cells

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(from_planes(self.planes, self.axes).shape)

    @property
    def device(self) -> torch.device:
        return self.home

    @property
    def kind(self) -> Hashable:
        return self.planes.shape, self.planes.dtype, self.axes, self.home

    @property
    def channel_axis(self) -> int | None:
        """Of a batch."""
        return {"first": 1, "last": -1}.get(self.axes)

    def neighbours(self) -> Tensor:
        return regions.neighbours(self.segments, self.n_features)

    def hierarchy(self) -> list[tuple[int, int]]:
        return regions.hierarchy(self.planes, self.segments, self.n_features)

    def regrouped(self, segments: Tensor, n_regions: int) -> Self:
        """The same image and fill, with other regions."""
        return replace(self, segments=segments, n_regions=n_regions, cells=None)

    def renderer(self, format: Format) -> Callable[[Rows], Any]:
        render = self._select(self._placed(self.planes, format), self._placed(self.fill, format), format)
        return lambda rows: from_planes(render(rows.masks), self.axes, 1)

    def _placed(self, values: Tensor, format: Format) -> Tensor:
        dtype = format.dtype or self.planes.dtype
        return (
            (values.round() if values.is_floating_point() and not dtype.is_floating_point else values)
            .to(format.device)
            .to(dtype)
        )

    @functools.cached_property
    def _lines(self) -> tuple[Tensor, int]:
        """The map's lines, and how often each repeats. Regions are found on a smaller copy, so they often do."""
        lines, repeats = self.segments.flatten(0, -2).numpy(), 1
        while len(lines) % 2 == 0 and (lines[::2] == lines[1::2]).all():
            lines, repeats = lines[::2], 2 * repeats
        return torch.from_numpy(lines), repeats

    def _select(self, kept: Tensor, hidden: Tensor, format: Format) -> Callable[[Tensor], Tensor]:
        """From masks to `[B, C, H, W]`, whose memory is in the order that the model reads."""
        channels, shape = len(kept), self.segments.shape
        kept, hidden = kept.expand(channels, *shape), hidden.expand(channels, *shape)
        lines, repeats = self._lines
        feature = lines.to(format.device)
        if channels == 1 or not (self.axes == "last" or format.channels_last):
            kept, hidden = (values.reshape(channels, len(lines), repeats, -1) for values in (kept, hidden))
            render = make_renderer(kept, hidden, feature)
            return lambda masks: render(masks).view(-1, channels, *shape)
        kept, hidden = (values.movedim(0, -1).reshape(1, len(lines), repeats, -1) for values in (kept, hidden))
        render = make_renderer(kept, hidden, feature[:, :, None].expand(-1, -1, channels).flatten(1))
        return lambda masks: render(masks).view(-1, *shape, channels).movedim(-1, 1)
