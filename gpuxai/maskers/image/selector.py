"""Choosing each pixel of a batch from one of two images, by whether a mask keeps the pixel's region."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpuxai_kernels import make_renderer


class PixelSelector:
    """A segment map `[H, W]` or `[Z, H, W]`, in the form that the render kernel reads.

    Regions are found on a smaller copy of the image, so each line of the map often comes two, four or more times in
    a row. Only one line of each such run is kept, which spares the kernel that share of its look-ups.
    """

    def __init__(self, segments: Tensor) -> None:
        lines = segments.flatten(0, -2).numpy()
        repeats = 1
        while len(lines) % 2 == 0 and (lines[::2] == lines[1::2]).all():
            lines = lines[::2]
            repeats *= 2
        self._shape = segments.shape
        self._lines = torch.from_numpy(lines)
        self._repeats = repeats

    def renderer(self, kept: Tensor, hidden: Tensor, channels_last: bool) -> Callable[[Tensor], Tensor]:
        """A function from masks `[B, D]` to a new batch `[B, C, H, W]`.

        Args:
            kept, hidden: the two images, which broadcast to `[C, H, W]`, in the batch's dtype and on its device.
            channels_last: write each pixel's channels side by side in memory. The batch's shape is the same.
        """
        n_channels = len(kept)
        kept = kept.expand(n_channels, *self._shape)
        hidden = hidden.expand(n_channels, *self._shape)
        if channels_last and n_channels > 1:
            return self._interleaved_renderer(kept, hidden)
        return self._planar_renderer(kept, hidden)

    def _planar_renderer(self, kept: Tensor, hidden: Tensor) -> Callable[[Tensor], Tensor]:
        image_shape = kept.shape
        kernel_shape = (len(kept), len(self._lines), self._repeats, -1)
        features = self._lines.to(kept.device)
        render = make_renderer(kept.reshape(kernel_shape), hidden.reshape(kernel_shape), features)
        return lambda masks: render(masks).view(-1, *image_shape)

    def _interleaved_renderer(self, kept: Tensor, hidden: Tensor) -> Callable[[Tensor], Tensor]:
        """The kernel sees a single plane, whose lines are C times as long."""
        n_channels = len(kept)
        kernel_shape = (1, len(self._lines), self._repeats, -1)
        kept = kept.movedim(0, -1).reshape(kernel_shape)
        hidden = hidden.movedim(0, -1).reshape(kernel_shape)
        features = self._lines.to(kept.device)[:, :, None].expand(-1, -1, n_channels).flatten(1)
        render = make_renderer(kept, hidden, features)
        return lambda masks: render(masks).view(-1, *self._shape, n_channels).movedim(-1, 1)
