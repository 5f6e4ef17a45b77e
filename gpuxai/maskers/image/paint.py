"""Hiding the regions of one image or volume by painting over them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from gpuxai.core.features import Backgrounds, Features, usual_budget
from gpuxai.core.masker import Description, DeviceMasker, Format, Rows
from gpuxai.core.model import ModelAdapter
from gpuxai.maskers.image.fills import neutral_fills
from gpuxai.maskers.image.layout import ChannelPosition, channel_axis_at, from_planes
from gpuxai.maskers.image.normalisation import Normalisation
from gpuxai.maskers.image.regions import RegionGeometry
from gpuxai.maskers.image.selector import PixelSelector

# Where to put the channels, in order of preference, for an input that has them at each position. A convolution would
# take a batch [B, H, W] for one image of B channels and raise no error, so a grey image is given a channel axis first.
_POSITIONS_TO_TRY: dict[ChannelPosition, tuple[ChannelPosition, ...]] = {
    "first": ("first",),
    "second": ("second",),
    "last": ("last", "first"),
    "none": ("first", "none"),
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ImageMasker(DeviceMasker):
    """One image, whose hidden regions show a fill. Its tensors are on the CPU until a renderer copies them."""

    planes: Tensor  # [C, H, W]: the model's input
    fill: Tensor  # broadcasts to the planes
    segments: Tensor  # [H, W]: each pixel's region, from 0
    region_ids: Sequence[int]  # what each region is called
    grid: tuple[int, ...] | None = None  # the grid that the regions form, if they do
    channel_position: ChannelPosition = "first"  # in the batches that it renders
    input_device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    other_modes: tuple[Self, ...] = ()  # the same picture with other channels, for a model that cannot take these
    # While `fill="auto"` may still choose another fill: what it takes to paint one.
    open_fill: Normalisation | None = None
    # The rest is only passed on to the explanation.
    picture: Tensor | None = None  # [H, W, 3] uint8
    masking: dict[str, Any] = field(default_factory=dict)

    @property
    def n_regions(self) -> int:
        return len(self.region_ids)

    @property
    def fill_colour(self) -> Tensor:
        """The first pixel of the fill, `[C]`."""
        return self.fill.flatten(1 - self.planes.ndim)[..., 0].reshape(-1, len(self.planes))[0]

    @functools.cached_property
    def features(self) -> Features:
        count = self.n_regions + len(self._property_names)
        return Features(
            count=count,
            default_budget=usual_budget(count),
            geometry=RegionGeometry(self.planes, self.segments, count, self.grid),
            backgrounds=Backgrounds(self._n_backgrounds),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(from_planes(self.planes, self.channel_position).shape)

    @property
    def device(self) -> torch.device:
        return self.input_device

    @property
    def batch_key(self) -> object:
        other_keys = tuple(other.batch_key for other in self.other_modes)
        return self.planes.shape, self.planes.dtype, self.channel_position, self.input_device, other_keys

    @property
    def channel_axis(self) -> int | None:
        if self.channel_position == "none":
            return None
        return channel_axis_at(self.channel_position, 1)

    def describe(self) -> Description:
        names = (*map(str, self.region_ids), *self._property_names)
        return Description(feature_names=names, masking=self.masking, input=self.picture, segments=self.segments)

    def batch_note(self, device: torch.device) -> str:
        note = super().batch_note(device).removesuffix(".")
        return f"{note}, and preprocess= if it wants another size, scaling or number of channels."

    def forms(self, model: ModelAdapter) -> Sequence[Self]:
        if self.other_modes:
            maskers = self.in_each_mode()
            # If the model takes none, the user sees its error on the last, which should be one that might have run.
            expected = next((masker for masker in maskers if len(masker.planes) == model.in_channels), maskers[0])
            if expected is not maskers[-1]:
                maskers.append(expected)
            return [form for masker in maskers for form in masker.forms(model)]
        forms = [self._with_channels(position) for position in _POSITIONS_TO_TRY[self.channel_position]]
        # float64 is NumPy's default, but few models take it. A model that shows its dtype is simply given that.
        if self.planes.dtype == torch.float64 and model.dtype is None:
            planes = self.planes.float()
            forms += [replace(form, planes=planes) for form in forms]
        return forms

    def in_each_mode(self) -> list[Self]:
        """Maskers without `other_modes`, in the order in which the model is to try them."""
        return [replace(self, other_modes=()), *self.other_modes]

    def other_fills(self) -> Sequence[Self]:
        if self.open_fill is None:
            return []
        maskers = []
        for name, colour in neutral_fills(self.planes, self.open_fill):
            fill = colour.to(self.fill.dtype).expand_as(self.fill)
            maskers.append(replace(self, fill=fill, masking=self.masking | {"fill": name}, open_fill=None))
        return maskers

    def regrouped(self, segments: Tensor, n_regions: int) -> Self:
        """The same image and fill, with other regions."""
        return replace(self, segments=segments, region_ids=range(n_regions), grid=None, other_modes=())

    def renderer(self, format: Format) -> Callable[[Rows], Any]:
        select = self._select(self._convert(self.planes, format), self._convert(self.fill, format), format)
        if self.channel_position == "second":  # a model of frames often views its batch as [B * Z, C, H, W]
            return lambda rows: from_planes(select(rows.masks), "second", channel_axis=1).contiguous()
        return lambda rows: from_planes(select(rows.masks), self.channel_position, channel_axis=1)

    def __getstate__(self) -> dict[str, Any]:
        """A worker process sends only the fields. What is cached is quickly made again."""
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}

    @property
    def _property_names(self) -> tuple[str, ...]:
        """The features that follow the regions."""
        return ()

    @property
    def _n_backgrounds(self) -> int:
        return 1

    @functools.cached_property
    def _selector(self) -> PixelSelector:
        return PixelSelector(self.segments)

    def _select(self, kept: Tensor, hidden: Tensor, format: Format) -> Callable[[Tensor], Tensor]:
        """A function from masks to `[B, C, H, W]`, whose memory is in the order that the model reads."""
        channels_last = self.channel_position == "last" or format.channels_last
        return self._selector.renderer(kept, hidden, channels_last)

    def _convert(self, pixels: Tensor, format: Format) -> Tensor:
        """Pixels on the model's device and in its dtype. For a model that takes integers they are rounded, not cut."""
        dtype = format.dtype or self.planes.dtype
        if pixels.is_floating_point() and not dtype.is_floating_point:
            pixels = pixels.round()
        return pixels.to(format.device).to(dtype)

    def _with_channels(self, position: ChannelPosition) -> Self:
        if position == self.channel_position:
            return self
        return replace(self, channel_position=position)
