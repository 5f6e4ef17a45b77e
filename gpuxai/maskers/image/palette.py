"""The link between the numbers that a model reads and the colours that a person sees."""

from dataclasses import dataclass

import torch
from torch import Tensor

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_LUMINANCE = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Palette:
    """An affine map from channels that run from 0 to 1, as displayed, to the model's numbers."""

    matrix: Tensor  # [C, C]
    black: Tensor  # [C]
    certain: bool = True  # and so fit to make model inputs with, not only pictures

    @staticmethod
    def between(black: Tensor, white: Tensor, certain: bool = True) -> "Palette":
        return Palette(torch.where(white != black, white - black, 1.0).diag(), black, certain)

    @staticmethod
    def guess(planes: Tensor) -> "Palette":
        """From the range of an image `[C, H, W]`. Only 0 to 1 and 0 to 255 are taken as certain."""
        values = planes.float().flatten(1)
        lows, highs = values.amin(1), values.amax(1)
        low, high, ones = float(lows.min()), float(highs.max()), torch.ones_like(lows)
        if planes.dtype == torch.uint8 or (low >= 0 and 64 <= high <= 255):
            return Palette.between(0 * ones, 255 * ones)
        if low >= -0.1 and high <= 1.1:  # resampling overshoots a little
            return Palette.between(0 * ones, ones)
        if low >= -1.01 and high <= 1.01:
            return Palette.between(-ones, ones, certain=False)
        if len(planes) == 3:
            mean, std = ones.new_tensor(_IMAGENET_MEAN), ones.new_tensor(_IMAGENET_STD)
            if (lows * std + mean).min() > -0.05 and (highs * std + mean).max() < 1.05:
                return Palette.between(-mean / std, (1 - mean) / std, certain=False)
            return Palette.between(min(low, 0) * ones, high * ones, certain=False)
        return Palette.between(lows, highs, certain=False)

    def show(self, planes: Tensor) -> Tensor:
        """The model's numbers `[C, H, W]` as displayed channels."""
        inverse = self.matrix.inverse()
        return torch.addmm(-inverse @ self.black[:, None], inverse, planes.float().flatten(1)).view(planes.shape)

    def paint(self, shown: Tensor) -> Tensor:
        """Displayed channels `[C, H, W]` as the model's numbers."""
        if not self.certain:
            raise ValueError(
                "How this input was normalised is unknown, so no colour can be painted on it or taken from it. "
                "Give the explainer preprocess=, or for a fill give numbers in the model's own units."
            )
        return torch.addmm(self.black[:, None], self.matrix, shown.flatten(1)).view(shown.shape)


def as_channels(colour: Tensor, planes: Tensor) -> Tensor:
    """A grey, an RGB colour, or one number per channel, shaped to broadcast to `planes`."""
    n_channels = len(planes)
    if len(colour) not in (1, n_channels) and (colour == colour[0]).all():
        colour = colour[:1]
    elif len(colour) == 3 and n_channels == 1:
        colour = colour[None] @ colour.new_tensor(_LUMINANCE)
    if len(colour) not in (1, n_channels):
        raise ValueError(f"The fill has {len(colour)} channels and the image {n_channels}. Give one number for each.")
    return colour.expand(n_channels).reshape(-1, *[1] * (planes.ndim - 1))


def to_grey(shown: Tensor) -> Tensor:
    """Displayed channels without their colour."""
    weights = shown.new_tensor(_LUMINANCE) if len(shown) == 3 else shown.new_full((len(shown),), 1 / len(shown))
    return (weights @ shown.flatten(1)).view(shown.shape[1:]).expand_as(shown)


def to_rgb(shown: Tensor) -> Tensor:
    """Displayed channels as a picture, `[H, W, 3]` uint8. Bands that are not colours are averaged to a grey."""
    rgb = shown[:3] if len(shown) in (3, 4) else shown.mean(0, keepdim=True).expand(3, *shown.shape[1:])
    return (rgb * 255).round_().clamp_(0, 255).byte().movedim(0, -1).contiguous()
