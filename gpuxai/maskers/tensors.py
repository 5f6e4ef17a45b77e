"""Hiding groups of the elements of several tensors, which a function takes as separate arguments."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gpuxai.core.game import Format, Masker, Rows, default_batch_size
from gpuxai.maskers.image import regions
from gpuxai.maskers.image.paint import ImageMasker

_TOKENS_PER_BATCH = {"cpu": 1 << 10, "cuda": 1 << 16}
_MOST_REGIONS = 512  # more are single pixels, too many for a surrogate to learn


@dataclass(frozen=True)
class Arguments:
    """A batch: what to call the function with, and where each row's output lies in what it returns."""

    values: tuple[Any, ...]
    n_rows: int
    index: Any

    def __len__(self) -> int:
        return self.n_rows


@dataclass(frozen=True)
class Part:
    """One argument whose elements can be hidden. All three have one number of axes, the first being the batch's."""

    kept: Tensor
    hidden: Tensor  # broadcasts to `kept`, and has its dtype and device
    ids: Tensor  # broadcasts to `kept`: each element's feature, on the host

    @staticmethod
    def of(kept: Tensor, hidden: Tensor, ids: Tensor) -> "Part":
        hidden, ids = (one[(None,) * (kept.ndim - one.ndim)] for one in (hidden.to(kept.device), ids.cpu().long()))
        if not kept.is_floating_point() and (hidden.to(kept.dtype) != hidden).any():
            kept = kept.float() if hidden.is_floating_point() else kept.long()
        if kept.ndim >= 4 and ids.shape[1] > 1 and (ids == ids[:, :1]).all():
            ids = ids[:, :1]
        return Part(kept.detach(), hidden.detach().to(kept.dtype), ids)

    @property
    def is_image(self) -> bool:
        """One picture or volume, whose channels share their features."""
        return self.kept.ndim >= 4 and len(self.kept) == 1 and self.ids.shape[1] == 1

    def moments(self, n_ids: int) -> Tensor:
        """Each feature's sums of kept², kept · hidden, hidden² and (kept - hidden)², `[4, n_ids]` float64."""
        kept, hidden = (one.cpu().double() for one in torch.broadcast_tensors(self.kept, self.hidden))
        products = (kept * kept, kept * hidden, hidden * hidden, (kept - hidden).square())
        sums = torch.stack([product.sum_to_size(self.ids.shape).flatten() for product in products])
        return sums.new_zeros(4, n_ids).index_add_(1, self.ids.flatten(), sums)

    def as_image(self, places: Tensor, n_features: int) -> ImageMasker:
        """Anything but an image is one line of pixels. `places` gives each id's column in a mask."""
        shape, features = self.kept.shape, places[self.ids]
        if self.is_image:
            planes, fill, segments = self.kept[0], self.hidden[0], features[0, 0].expand(shape[2:]).contiguous()
        else:
            planes, fill, line = (one.expand(shape).reshape(1, 1, -1) for one in (self.kept, self.hidden, features))
            segments = line[0].contiguous()
        return ImageMasker(planes, fill, segments, n_features, "first", self.kept.device)


@dataclass(frozen=True)
class TensorsMasker(Masker):
    """Only the features in `played`, whose hiding changes something, have a place in a mask."""

    parts: tuple[Part, ...]
    n_ids: int
    extras: tuple[Any, ...]  # further arguments: tensors are repeated for each row, and others passed as they are
    index: Any

    @functools.cached_property
    def _moments(self) -> Tensor:
        return torch.stack([part.moments(self.n_ids) for part in self.parts]).sum(0)

    @functools.cached_property
    def played(self) -> Tensor:
        varies = self._moments[3].nonzero()[:, 0]
        return varies if len(varies) else torch.zeros(1, dtype=torch.long)

    @functools.cached_property
    def _images(self) -> list[ImageMasker]:
        # What is not played is the same either way, so it may follow any feature.
        places = torch.searchsorted(self.played, torch.arange(self.n_ids)).clamp_max(self.n_features - 1)
        return [part.as_image(places, self.n_features) for part in self.parts]

    @property
    def n_features(self) -> int:
        return len(self.played)

    @property
    def shape(self) -> tuple[int, ...]:
        return max((tuple(part.kept.shape[1:]) for part in self.parts), key=math.prod)

    @property
    def device(self) -> torch.device:
        return self.parts[0].kept.device

    @functools.cached_property
    def kind(self) -> Hashable:
        values = (*(part.kept for part in self.parts), *self.extras)
        return repr(self.index), *((one.shape, one.dtype) if _repeats(one) else id(one) for one in values)

    def batch_size(self, device: torch.device) -> int:
        """Integers are likely to be token ids, each of which becomes thousands of activations."""
        values = (*(part.kept for part in self.parts), *self.extras)
        size = default_batch_size([max(1, sum(one.numel() for one in values if _repeats(one)))], device)
        tokens = [part.kept.numel() for part in self.parts if part.kept.dtype in (torch.int32, torch.int64)]
        return min(size, max(1, _TOKENS_PER_BATCH[device.type] // max([1, *tokens])))

    def neighbours(self) -> Tensor | None:
        pictures = [image.segments for part, image in zip(self.parts, self._images, strict=True) if part.is_image]
        if not pictures or self.n_features > _MOST_REGIONS:
            return None
        return torch.cat([regions.neighbours(segments, self.n_features) for segments in pictures])

    def distances(self, masks: Tensor, metric: str) -> Tensor:
        """The "cosine" or "euclidean" distance of each masked input from the whole one, without rendering it, `[M]`."""
        square, cross, hidden_square, gap = self._moments[:, self.played]
        changes = torch.stack([cross - square, hidden_square - square, gap], 1)
        dot, length, apart = torch.cat([(~block).double() @ changes for block in masks.split(4096)]).T
        if metric == "euclidean":
            return apart.sqrt()  # type: ignore[no-any-return]
        whole = self._moments[0].sum()
        blank = whole + length <= 1e-12 * whole  # it has no direction, and rounding must not give it one
        return torch.rsub(
            ((whole + dot) / (whole * (whole + length)).sqrt()).nan_to_num(0, 0, 0).masked_fill(blank, 0), 1
        )

    def renderer(self, format: Format) -> Callable[[Rows], Arguments]:
        def dtype(tensor: Tensor) -> torch.dtype:
            """Arguments keep their own types, unless the model has been made 16-bit."""
            narrow = format.dtype is not None and format.dtype.itemsize == 2 and tensor.dtype == torch.float32
            return format.dtype if narrow and format.dtype else tensor.dtype

        renderers = [
            image.renderer(replace(format, dtype=dtype(part.kept), channels_last=format.channels_last and flat))
            for part, image in zip(self.parts, self._images, strict=True)
            for flat in [part.is_image and part.kept.ndim == 4]
        ]
        extras = [one.to(dtype(one)) if _repeats(one) else one for one in self.extras]

        def render(rows: Rows) -> Arguments:
            n_rows = len(rows.masks)
            masked = (
                make(rows).reshape(n_rows * len(part.kept), *part.kept.shape[1:])
                for part, make in zip(self.parts, renderers, strict=True)
            )
            repeated = (one.repeat(n_rows, *[1] * (one.ndim - 1)) if _repeats(one) else one for one in extras)
            return Arguments((*masked, *repeated), n_rows, self.index)

        return render

    def join(self, parts: Sequence[Arguments]) -> Arguments:
        if len(parts) == 1:
            return parts[0]
        columns = zip(*(part.values for part in parts), strict=True)
        values = tuple(torch.cat(column) if _repeats(column[0]) else column[0] for column in columns)
        return Arguments(values, sum(map(len, parts)), self.index)


def _repeats(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0
