"""Images in which what is kept, or what hides it, changes from row to row."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuxai.core.game import Format, Rows
from gpuxai.maskers.image.fills import blur
from gpuxai.maskers.image.layout import from_planes
from gpuxai.maskers.image.paint import ImageMasker
from gpuxai.maskers.image.palette import Palette, to_grey
from gpuxai.maskers.image.segments import resize

# How each whole-image property is taken away.
PROPERTIES: dict[str, Callable[[Tensor, Palette], Tensor]] = {
    "colour": lambda planes, palette: palette.paint(to_grey(palette.show(planes))),
    "sharpness": lambda planes, palette: blur(planes, 1 / 80),
}


def variants(planes: Tensor, properties: tuple[str, ...], palette: Palette) -> Tensor:
    """`[2^P, C, H, W]`: variant v lacks the properties whose bits are set in v."""
    found = [planes]
    for name in properties:
        found += [PROPERTIES[name](variant, palette).to(planes.dtype) for variant in found]
    return torch.stack(found)


@dataclass(frozen=True, kw_only=True)
class BlendedMasker(ImageMasker):
    """Its last features are properties of the whole image, and `fill` is `[backgrounds, variants, C, H, W]`."""

    kept: Tensor  # [variants, C, H, W]
    inpaints: bool  # then the fill is only what remains when all is hidden

    @property
    def n_features(self) -> int:
        return self.n_regions + len(self.kept).bit_length() - 1

    @property
    def n_backgrounds(self) -> int:
        return len(self.fill)

    def renderer(self, format: Format) -> Callable[[Rows], Tensor]:
        kept, fills = (values.to(format.device) for values in (self.kept, self.fill.flatten(0, 1)))
        one = kept.new_ones([1] * self.planes.ndim)
        select = self._select(one, 0 * one, format)
        bits = 2 ** torch.arange(self.n_features - self.n_regions, device=format.device)
        last = format.channels_last and self.axes == "first" and self.planes.ndim == 3

        def render(rows: Rows) -> Tensor:
            variant = (~rows.masks[:, self.n_regions :] * bits).sum(1)
            keep, shown = select(rows.masks), kept[variant] if len(kept) > 1 else kept
            hidden = fills[variant if rows.backgrounds is None else rows.backgrounds * len(kept) + variant]
            batch = torch.lerp(inpaint(shown, keep, hidden) if self.inpaints else hidden, shown, keep)
            batch = from_planes(self._placed(batch, format), self.axes, 1)
            return batch.contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)

        return render


def inpaint(images: Tensor, keep: Tensor, fallback: Tensor) -> Tensor:
    """Spread the kept pixels into the holes, by push and pull through a pyramid. No hidden pixel has any effect."""
    pool = F.avg_pool2d if images.ndim == 4 else F.avg_pool3d
    levels = [(images * keep, keep)]
    while max(shape := levels[-1][1].shape[2:]) > 1:
        window = [min(2, length) for length in shape]
        total, weight = levels[-1]
        levels.append((pool(total, window, ceil_mode=True), pool(weight, window, ceil_mode=True)))
    total, weight = levels.pop()
    estimate = torch.where(weight > 0, total / weight.clamp_min(1e-12), fallback.flatten(2).mean(2).view_as(total))
    for total, weight in reversed(levels[1:]):
        estimate = resize(estimate, total.shape[2:]).lerp_(total / weight.clamp_min(1e-12), (2 * weight).clamp_max(1))
    return resize(estimate, images.shape[2:])
