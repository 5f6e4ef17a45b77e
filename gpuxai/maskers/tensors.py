"""Hiding groups of the elements of several tensors, which a function takes as separate arguments.

This is captum's view of an input: each tensor has a baseline, and a map of ids that gives each element's feature.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuxai.core.features import Features, Geometry, Neighbourhood, usual_budget
from gpuxai.core.masker import Description, DeviceMasker, Format, Rows, default_batch_size
from gpuxai.maskers.broadcasting import with_leading_axes
from gpuxai.maskers.image.regions import neighbours
from gpuxai.maskers.image.selector import PixelSelector

# Integers are likely to be token ids, each of which becomes thousands of activations.
_TOKENS_PER_BATCH = {"cpu": 1 << 10, "cuda": 1 << 16}
_MOST_REGIONS = 512  # more are likely to be single pixels, too many for a surrogate to learn
_MASKS_PER_BLOCK = 4096  # bounds the float64 copy of the masks from which distances are found
_BLANK_SHARE = 1e-12  # a masked input with less than this share of the whole one's squared length is all zeros


@dataclass(frozen=True)
class Arguments:
    """A batch: what to call the function with, and where each row's output lies in what it returns."""

    values: tuple[Any, ...]
    n_rows: int
    index: Any  # a tuple that indexes a row's scores, or None to leave them whole

    def __len__(self) -> int:
        return self.n_rows


class _Moments(NamedTuple):
    """For each feature, the sums of these products over its elements, in float64."""

    kept_squared: Tensor
    kept_times_hidden: Tensor
    hidden_squared: Tensor
    difference_squared: Tensor


@dataclass(frozen=True, eq=False)
class Part:
    """One argument whose elements can be hidden. All three tensors have the same axes, the first being the batch's."""

    kept: Tensor
    hidden: Tensor  # broadcasts to `kept`, and has its dtype and device
    ids: Tensor  # broadcasts to `kept`: each element's feature, on the CPU

    @staticmethod
    def of(kept: Tensor, hidden: Tensor, ids: Tensor) -> "Part":
        """A part from captum's input, baseline and feature mask."""
        hidden = with_leading_axes(hidden.to(kept.device), kept.ndim)
        ids = with_leading_axes(ids.cpu().long(), kept.ndim)
        # An integer input is widened if it cannot hold its baseline.
        if not kept.is_floating_point() and (hidden.to(kept.dtype) != hidden).any():
            kept = kept.float() if hidden.is_floating_point() else kept.long()
        # An image's channels need only one map if they all have the same.
        if kept.ndim >= 4 and ids.shape[1] > 1 and (ids == ids[:, :1]).all():
            ids = ids[:, :1]
        return Part(kept.detach(), hidden.detach().to(kept.dtype), ids)

    @property
    def is_image(self) -> bool:
        """Whether it is one picture or volume, whose channels share their features."""
        return self.kept.ndim >= 4 and len(self.kept) == 1 and self.ids.shape[1] == 1

    def moments(self, n_ids: int) -> Tensor:
        """The four sums of `_Moments` for each id, `[4, n_ids]`."""
        kept, hidden = (values.cpu().double() for values in torch.broadcast_tensors(self.kept, self.hidden))
        products = (kept * kept, kept * hidden, hidden * hidden, (kept - hidden).square())
        sums = torch.stack([product.sum_to_size(self.ids.shape).flatten() for product in products])
        return sums.new_zeros(len(products), n_ids).index_add_(1, self.ids.flatten(), sums)


class _PartPixels:
    """A part as the planes and segments of an image, to be rendered like one. Any other tensor is one line of pixels.

    Args:
        columns: `[n_ids]`, each id's column in a mask.
    """

    def __init__(self, part: Part, columns: Tensor) -> None:
        self._shape = part.kept.shape
        self._is_picture = part.is_image and part.kept.ndim == 4  # and not a volume
        features = columns[part.ids]
        if part.is_image:
            self._kept = part.kept[0]
            self._hidden = part.hidden[0]
            self.segments = features[0, 0].expand(self._shape[2:]).contiguous()
        else:
            self._kept = part.kept.reshape(1, 1, -1)
            self._hidden = part.hidden.expand(self._shape).reshape(1, 1, -1)
            self.segments = features.expand(self._shape).reshape(1, -1).contiguous()
        self._selector = PixelSelector(self.segments)

    def renderer(self, format: Format) -> Callable[[Tensor], Tensor]:
        """A function from masks to masked copies of the part, joined along its first axis."""
        dtype = _batch_dtype(self._kept, format)
        kept = self._kept.to(format.device).to(dtype)
        hidden = self._hidden.to(format.device).to(dtype)
        select = self._selector.renderer(kept, hidden, channels_last=format.channels_last and self._is_picture)
        n_examples, *example_shape = self._shape
        return lambda masks: select(masks).reshape(len(masks) * n_examples, *example_shape)


class InputDistances(Neighbourhood):
    """captum's neighbourhood for LIME, in which a mask is weighted by how far it moves the flattened input.

    Hiding a feature changes the input's squared length, and its dot product with the whole input, by fixed amounts.
    So distances are found from one matrix product with the masks, and no input is rendered.

    Args:
        moments: `[4, n_ids]`, the sums of `_Moments`.
        active: the ids that have a column in a mask.
    """

    def __init__(self, moments: Tensor, active: Tensor) -> None:
        self._moments = moments
        self._active = active

    def distances(self, masks: Tensor, metric: str) -> Tensor:
        """The "cosine" or "euclidean" distance of each masked input from the whole one, `[M]` float64."""
        moments = _Moments(*self._moments[:, self._active])
        changes_per_feature = torch.stack(
            [
                moments.kept_times_hidden - moments.kept_squared,
                moments.hidden_squared - moments.kept_squared,
                moments.difference_squared,
            ],
            dim=1,
        )
        changes = torch.cat([(~block).double() @ changes_per_feature for block in masks.split(_MASKS_PER_BLOCK)])
        dot_change, square_change, squared_distance = changes.unbind(1)
        if metric == "euclidean":
            return squared_distance.sqrt()

        whole_square = _Moments(*self._moments).kept_squared.sum()
        masked_square = whole_square + square_change
        cosine = (whole_square + dot_change) / (whole_square * masked_square).sqrt()
        # An input of zeros has no direction, and rounding must not give it one.
        is_blank = masked_square <= _BLANK_SHARE * whole_square
        return torch.rsub(cosine.nan_to_num(0, 0, 0).masked_fill(is_blank, 0), 1)


class _PictureGeometry(Geometry):
    """Features are neighbours if they touch in any of the arguments that are images."""

    def __init__(self, segment_maps: list[Tensor], n_features: int) -> None:
        self._segment_maps = segment_maps
        self._n_features = n_features

    @functools.cached_property
    def neighbour_pairs(self) -> Tensor:
        return torch.cat([neighbours(segments, self._n_features) for segments in self._segment_maps])


class _SameObject:
    """Equal only to a wrapper of the very same object, as an argument's own `==` may be slow, or give no bool."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SameObject) and other.value is self.value


@dataclass(frozen=True, eq=False, repr=False)
class TensorsMasker(DeviceMasker):
    """One example's arguments. Only the `active` features, whose hiding changes something, have a column in a mask."""

    parts: tuple[Part, ...]
    n_ids: int
    extras: tuple[Any, ...]  # further arguments: tensors are repeated for each row, and others passed as they are
    index: Any  # as in `Arguments`

    @functools.cached_property
    def active(self) -> Tensor:
        """The ids that differ from their baseline, in order, `[D]`. If none does, the first stands in."""
        changing = _Moments(*self._moments).difference_squared.nonzero()[:, 0]
        if len(changing) == 0:
            return torch.zeros(1, dtype=torch.long)
        return changing

    @functools.cached_property
    def features(self) -> Features:
        count = len(self.active)
        return Features(
            count=count,
            default_budget=usual_budget(count),
            geometry=self._geometry(),
            neighbourhood=InputDistances(self._moments, self.active),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the largest part."""
        return max((tuple(part.kept.shape[1:]) for part in self.parts), key=math.prod)

    @property
    def device(self) -> torch.device:
        return self.parts[0].kept.device

    @functools.cached_property
    def batch_key(self) -> object:
        key = [self.index]
        for argument in self._arguments:
            if _has_rows(argument):
                key.append((argument.shape, argument.dtype))
            else:
                key.append(_SameObject(argument))
        return tuple(key)

    def describe(self) -> Description:
        return Description(feature_names=tuple(map(str, self.active.tolist())))

    def batch_size(self, device: torch.device) -> int:
        n_elements = sum(argument.numel() for argument in self._arguments if _has_rows(argument))
        by_elements = default_batch_size([n_elements], device)
        token_counts = [part.kept.numel() for part in self.parts if part.kept.dtype in (torch.int32, torch.int64)]
        by_tokens = _TOKENS_PER_BATCH[device.type] // max([1, *token_counts])
        return min(by_elements, max(1, by_tokens))

    def renderer(self, format: Format) -> Callable[[Rows], Arguments]:
        part_renderers = [pixels.renderer(format) for pixels in self._pixels]
        extras = [_converted(extra, format) for extra in self.extras]

        def render(rows: Rows) -> Arguments:
            n_rows = len(rows.masks)
            masked = [render_part(rows.masks) for render_part in part_renderers]
            repeated = [_repeated(extra, n_rows) for extra in extras]
            return Arguments((*masked, *repeated), n_rows, self.index)

        return render

    def join(self, parts: Sequence[Arguments]) -> Arguments:
        if len(parts) == 1:
            return parts[0]
        values = []
        for pieces in zip(*(part.values for part in parts), strict=True):
            if _has_rows(pieces[0]):
                values.append(torch.cat(pieces))
            else:
                values.append(pieces[0])  # `batch_key` ensures that all are the same object
        return Arguments(tuple(values), sum(part.n_rows for part in parts), self.index)

    @property
    def _arguments(self) -> tuple[Any, ...]:
        return (*(part.kept for part in self.parts), *self.extras)

    @functools.cached_property
    def _moments(self) -> Tensor:
        return torch.stack([part.moments(self.n_ids) for part in self.parts]).sum(0)

    @functools.cached_property
    def _pixels(self) -> list[_PartPixels]:
        # An inactive id looks the same whether kept or hidden, so it may follow any column.
        columns = torch.searchsorted(self.active, torch.arange(self.n_ids)).clamp_max(len(self.active) - 1)
        return [_PartPixels(part, columns) for part in self.parts]

    def _geometry(self) -> Geometry:
        is_mostly_image = len(self.shape) >= 3 and any(part.is_image for part in self.parts)
        if not is_mostly_image or len(self.active) > _MOST_REGIONS:
            return Geometry()
        segment_maps = [pixels.segments for part, pixels in zip(self.parts, self._pixels, strict=True) if part.is_image]
        return _PictureGeometry(segment_maps, len(self.active))


def _has_rows(argument: Any) -> bool:
    """Whether an argument has a batch axis, as captum supposes of every tensor but a scalar."""
    return isinstance(argument, Tensor) and argument.ndim > 0


def _batch_dtype(tensor: Tensor, format: Format) -> torch.dtype:
    """Arguments keep their own dtypes, except that float32 follows a model that has been made 16-bit."""
    if tensor.dtype == torch.float32 and format.dtype is not None and format.dtype.itemsize == 2:
        return format.dtype
    return tensor.dtype


def _converted(extra: Any, format: Format) -> Any:
    if not _has_rows(extra):
        return extra
    return extra.to(_batch_dtype(extra, format))


def _repeated(extra: Any, n_rows: int) -> Any:
    if not _has_rows(extra):
        return extra
    other_axes = (1,) * (extra.ndim - 1)
    return extra.repeat(n_rows, *other_axes)
