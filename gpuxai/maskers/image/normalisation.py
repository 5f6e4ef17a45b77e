"""The link between the numbers that a model reads and the colours that a person sees.

It is needed both ways: to show the model's input as a picture, and to paint a colour such as "black" on that input.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_LUMINANCE = (0.299, 0.587, 0.114)  # the shares of red, green and blue in a grey, by ITU-R BT.601

# For guessing a normalisation from an image's range.
_LEAST_BYTE_PEAK = 64  # floats are taken to run from 0 to 255 only if the brightest reaches this
UNIT_RANGE_SLACK = 0.1  # resampling overshoots a little, so values from 0 to 1 may stray this far
_SIGNED_RANGE_SLACK = 0.01  # the same for values from -1 to 1
_IMAGENET_SLACK = 0.05  # and for values from 0 to 1, once ImageNet's statistics are undone


@dataclass(frozen=True)
class Normalisation:
    """An affine map from *displayed* channels, which run from 0 to 1, to the model's numbers.

    A pixel's numbers are `matrix @ displayed + black`. The matrix is diagonal unless channels are mixed or swapped,
    as from RGB to BGR.
    """

    matrix: Tensor  # [C, C]
    black: Tensor  # [C]
    certain: bool = True  # if not, it is good enough to draw a picture with, but not to make a model's input
    # "LA", "RGBA" or "CMYK", where the channels are known to be that mode's bands. Inks are displayed inverted.
    mode: str = ""

    @staticmethod
    def between(black: Tensor, white: Tensor, certain: bool = True) -> "Normalisation":
        """The map under which each channel runs from `black` to `white`, which are `[C]`."""
        span = torch.where(white != black, white - black, 1.0)
        return Normalisation(span.diag(), black, certain)

    @staticmethod
    def guess(planes: Tensor) -> "Normalisation":
        """From the range of an image `[C, H, W]`. Only 0 to 1 and 0 to 255 are taken as certain."""
        values = planes.float().flatten(1)
        lows, highs = values.amin(1), values.amax(1)
        low, high = float(lows.min()), float(highs.max())
        zeros, ones = torch.zeros_like(lows), torch.ones_like(lows)

        if planes.dtype == torch.uint8 or (low >= 0 and _LEAST_BYTE_PEAK <= high <= 255):
            return Normalisation.between(zeros, 255 * ones)
        if _is_within(low, high, 0, 1, UNIT_RANGE_SLACK):
            return Normalisation.between(zeros, ones)
        if _is_within(low, high, -1, 1, _SIGNED_RANGE_SLACK):
            return Normalisation.between(-ones, ones, certain=False)
        if len(planes) != 3:
            return Normalisation.between(lows, highs, certain=False)

        mean, std = ones.new_tensor(_IMAGENET_MEAN), ones.new_tensor(_IMAGENET_STD)
        darkest, brightest = (lows * std + mean).min(), (highs * std + mean).max()
        if darkest > -_IMAGENET_SLACK and brightest < 1 + _IMAGENET_SLACK:
            return Normalisation.between(-mean / std, (1 - mean) / std, certain=False)
        # One range for all three channels keeps the balance of the colours.
        return Normalisation.between(min(low, 0) * ones, high * ones, certain=False)

    def undo(self, planes: Tensor) -> Tensor:
        """The model's numbers `[C, H, W]` as displayed channels, in a new float32 tensor."""
        inverse = self.matrix.inverse()
        offset = -inverse @ self.black[:, None]
        return torch.addmm(offset, inverse, planes.float().flatten(1)).view(planes.shape)

    def apply(self, displayed: Tensor) -> Tensor:
        """Displayed channels `[C, H, W]` as the model's numbers."""
        if not self.certain:
            raise ValueError(
                "How this input was normalised is unknown, so no colour can be painted on it or taken from it. "
                "Give the explainer preprocess=, or for a fill give numbers in the model's own units."
            )
        return torch.addmm(self.black[:, None], self.matrix, displayed.flatten(1)).view(displayed.shape)


def _is_within(low: float, high: float, least: float, most: float, slack: float) -> bool:
    return low >= least - slack and high <= most + slack


def as_channels(colour: Tensor, planes: Tensor) -> Tensor:
    """A grey, an RGB colour, or one number per channel, as `[C, 1, 1]`, which broadcasts to `planes`."""
    n_channels = len(planes)
    if len(colour) not in (1, n_channels) and (colour == colour[0]).all():
        colour = colour[:1]  # a grey suits any number of channels
    elif len(colour) == 3 and n_channels == 1:
        colour = colour[None] @ colour.new_tensor(_LUMINANCE)
    if len(colour) not in (1, n_channels):
        raise ValueError(f"The fill has {len(colour)} channels and the image {n_channels}. Give one number for each.")
    spatial_shape = (1,) * (planes.ndim - 1)
    return colour.expand(n_channels).reshape(-1, *spatial_shape)


def to_grey(displayed: Tensor) -> Tensor:
    """Displayed channels `[C, H, W]` without their colour, in the same shape."""
    n_channels = len(displayed)
    weights = _LUMINANCE if n_channels == 3 else [1 / n_channels] * n_channels
    grey = (displayed.new_tensor(weights) @ displayed.flatten(1)).view(displayed.shape[1:])
    return grey.expand_as(displayed)


def to_rgb(displayed: Tensor, mode: str = "") -> Tensor:
    """Displayed channels as a picture, `[H, W, 3]` uint8. Bands that are not colours are averaged to a grey.

    Args:
        mode: as in `Normalisation`.
    """
    if mode:
        colours, extra_band = displayed[:-1], displayed[-1]
        displayed = colours * extra_band
        if mode != "CMYK":  # what is transparent lies over white
            displayed += 1 - extra_band
    if len(displayed) in (3, 4):
        rgb = displayed[:3]
    else:
        grey = displayed.mean(0, keepdim=True)
        rgb = grey.expand(3, *displayed.shape[1:])
    return (rgb * 255).round_().clamp_(0, 255).byte().movedim(0, -1).contiguous()
