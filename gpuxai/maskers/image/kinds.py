"""Choosing the kind of masker for an image."""

from typing import Any

import torch

from gpuxai.maskers.image.blended import BlendedMasker, make_variants
from gpuxai.maskers.image.fills import Filler
from gpuxai.maskers.image.paint import ImageMasker
from gpuxai.maskers.image.preprocess import ModelInput
from gpuxai.maskers.image.segments import Regions
from gpuxai.maskers.image.tokens import TokenMasker, snap_to_patches


def make_masker(
    image: ModelInput,
    regions: Regions,
    filler: Filler,
    properties: tuple[str, ...],
    patch_size: tuple[int, int] | None,
    **fields: Any,
) -> ImageMasker:
    """The simplest kind of masker that can hide these regions. `fields` are any others of `ImageMasker`."""
    # A copy, as results are made a few inputs at a time, and the caller may reuse its buffer meanwhile.
    image = image._replace(planes=image.planes.clone(memory_format=torch.contiguous_format))
    if patch_size is not None:
        regions, patch_regions = snap_to_patches(regions, patch_size)
        fields |= _shared_fields(image._replace(channel_position="first"), regions)
        return TokenMasker(**fields, fill=image.planes, patch_size=patch_size, patch_regions=patch_regions)

    fields |= _shared_fields(image, regions)
    if image.planes.dtype != torch.float64:  # fills are worked out in float32 or better, even for integers
        image = image._replace(planes=image.planes.float())
    fills = filler.pixels(image, regions.segments)
    if filler.is_named("auto"):
        fields["open_fill"] = image.normalisation
    inpaints = filler.is_named("inpaint")
    if len(fills) == 1 and not properties and not inpaints:
        return ImageMasker(**fields, fill=fills[0])

    # A hidden property is taken from the fill as well as from the image.
    planes, _, normalisation = image
    if properties:
        fills = torch.stack([make_variants(f.expand_as(planes), properties, normalisation) for f in fills])
    else:
        fills = fills[:, None]
    variants = make_variants(planes, properties, normalisation)
    return BlendedMasker(**fields, fill=fills, properties=properties, variants=variants, inpaints=inpaints)


def _shared_fields(image: ModelInput, regions: Regions) -> dict[str, Any]:
    return {
        "planes": image.planes,
        "channel_position": image.channel_position,
        "segments": regions.segments,
        "region_ids": regions.ids,
        "grid": regions.grid,
    }
