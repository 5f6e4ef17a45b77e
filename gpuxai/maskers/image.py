"""Hiding the regions of one image."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.game import Format
from gpuxai.maskers.layout import from_planes
from gpuxai.maskers.segments import neighbours
from gpuxai_kernels import make_renderer


@dataclass(frozen=True)
class ImageMasker:
    planes: Tensor  # [C, H, W], the model's input
    fill: Tensor  # broadcasts to the planes
    segments: Tensor  # [H, W], each pixel's feature
    n_features: int
    axes: str  # the order in which the model reads it: "CHW", "HWC" or "HW"
    device: torch.device

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(from_planes(self.planes, self.axes).shape)

    @property
    def kind(self) -> Hashable:
        return self.planes.shape, self.planes.dtype, self.axes, self.device

    def neighbours(self) -> Tensor:
        return neighbours(self.segments, self.n_features)

    def renderer(self, format: Format) -> Callable[[Tensor], Tensor]:
        channels, height, width = self.planes.shape
        dtype = format.dtype or self.planes.dtype
        fill = self.fill if dtype.is_floating_point else self.fill.round()
        kept, hidden = (t.to(format.device).to(dtype).expand(self.planes.shape) for t in (self.planes, fill))
        feature = self.segments.to(format.device).flatten()
        if channels == 1 or not (self.axes == "HWC" or format.channels_last):
            render = make_renderer(kept.reshape(channels, -1), hidden.reshape(channels, -1), feature)
            shape = self.shape
            return lambda masks: render(masks).view(len(masks), *shape)

        kept, hidden = (t.permute(1, 2, 0).reshape(1, -1) for t in (kept, hidden))
        render = make_renderer(kept, hidden, feature[:, None].expand(-1, channels).flatten())
        order = (0, 1, 2, 3) if self.axes == "HWC" else (0, 3, 1, 2)
        return lambda masks: render(masks).view(len(masks), height, width, channels).permute(order)
