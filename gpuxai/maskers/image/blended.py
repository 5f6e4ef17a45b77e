"""Images in which what is kept, or what hides it, changes from row to row of a batch.

That is so with several backgrounds, with inpainting, and with properties of the whole image as features.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuxai.core.masker import Format, Rows
from gpuxai.maskers.image.fills import blur
from gpuxai.maskers.image.layout import from_planes
from gpuxai.maskers.image.normalisation import Normalisation, to_grey
from gpuxai.maskers.image.paint import ImageMasker
from gpuxai.maskers.image.resizing import resize

_SHARPNESS_BLUR_SHARE = 1 / 80  # the blur that hides sharpness, as a share of the image's longer side
_LEAST_WEIGHT = 1e-12  # keeps a division by no kept pixels finite
_TRUSTED_SHARE = 0.5  # in inpainting, a block with this share of its pixels kept takes nothing from coarser levels


def _without_colour(planes: Tensor, normalisation: Normalisation) -> Tensor:
    return normalisation.apply(to_grey(normalisation.undo(planes)))


def _without_sharpness(planes: Tensor, normalisation: Normalisation) -> Tensor:
    return blur(planes, _SHARPNESS_BLUR_SHARE)


# How each property of the whole image is taken away.
PROPERTIES = {"colour": _without_colour, "sharpness": _without_sharpness}


def make_variants(planes: Tensor, properties: tuple[str, ...], normalisation: Normalisation) -> Tensor:
    """The image without each subset of P properties, `[2^P, C, H, W]`. Variant v lacks property p if v has bit p."""
    variants = [planes]
    for name in properties:
        take_away = PROPERTIES[name]
        variants += [take_away(variant, normalisation).to(planes.dtype) for variant in variants]
    return torch.stack(variants)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class BlendedMasker(ImageMasker):
    """Its features are the image's regions and then its `properties`. Its `fill` is `[backgrounds, 2^P, C, H, W]`."""

    properties: tuple[str, ...]
    variants: Tensor  # [2^P, C, H, W]: what the kept regions show
    inpaints: bool  # then the fill is only what remains when all is hidden

    @property
    def _property_names(self) -> tuple[str, ...]:
        return self.properties

    @property
    def _n_backgrounds(self) -> int:
        return len(self.fill)

    def renderer(self, format: Format) -> Callable[[Rows], Tensor]:
        variants = self.variants.to(format.device)
        fills = self.fill.flatten(0, 1).to(format.device)  # [backgrounds * 2^P, C, H, W]
        property_bits = 2 ** torch.arange(len(self.properties), device=format.device)
        ones = variants.new_ones((1,) * self.planes.ndim)
        pixel_masks = self._select(ones, torch.zeros_like(ones), format)
        memory_format = torch.contiguous_format
        if format.channels_last and self.channel_position == "first" and self.planes.ndim == 3:
            memory_format = torch.channels_last

        def render(rows: Rows) -> Tensor:
            hidden_properties = ~rows.masks[:, self.n_regions :]
            variant_index = (hidden_properties * property_bits).sum(1)  # [B]
            fill_index = variant_index
            if rows.backgrounds is not None:
                fill_index = rows.backgrounds * len(variants) + variant_index

            keep = pixel_masks(rows.masks)  # [B, 1, H, W]: 1 where a pixel is kept, and 0 where not
            kept = variants[variant_index] if self.properties else variants  # a single variant broadcasts
            hidden = fills[fill_index]
            if self.inpaints:
                hidden = inpaint(kept, keep, hidden)
            batch = self._convert(torch.lerp(hidden, kept, keep), format)
            batch = from_planes(batch, self.channel_position, channel_axis=1)
            return batch.contiguous(memory_format=memory_format)

        return render


def inpaint(images: Tensor, keep: Tensor, fallback: Tensor) -> Tensor:
    """Spread the kept pixels smoothly into the holes, by pull-push interpolation. No hidden pixel has any effect.

    The kept pixels are averaged down a pyramid to a single pixel. On the way back up, each level keeps its own
    average where it has enough kept pixels, and takes the coarser level's where it does not.

    Args:
        images: `[B, C, H, W]`, or one image for all rows. They may be volumes.
        keep: `[B, 1, H, W]`, of ones and zeros.
        fallback: `[B, C, ...]`, whose mean colour fills a row that keeps nothing.
    """
    # At each level, `total / weight` is the mean of a block's kept pixels, and `weight` their share of the block.
    pool = F.avg_pool2d if images.ndim == 4 else F.avg_pool3d
    total, weight = images * keep, keep
    pyramid = []
    while max(weight.shape[2:]) > 1:
        window = [min(2, length) for length in weight.shape[2:]]
        total = pool(total, window, ceil_mode=True)
        weight = pool(weight, window, ceil_mode=True)
        pyramid.append((total, weight))

    fallback_colour = fallback.flatten(2).mean(2).view_as(total)
    estimate = torch.where(weight > 0, total / weight.clamp_min(_LEAST_WEIGHT), fallback_colour)
    for total, weight in reversed(pyramid[:-1]):
        mean = total / weight.clamp_min(_LEAST_WEIGHT)
        trust = (weight / _TRUSTED_SHARE).clamp_max(1)
        estimate = resize(estimate, total.shape[2:]).lerp_(mean, trust)
    return resize(estimate, images.shape[2:])
