"""The photos and models that are explained."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import skimage.data
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torchvision.transforms.functional import normalize, to_tensor

from gpuxai.engine.folding import FoldFinder
from gpuxai.engine.options import EngineOptions
from gpuxai.engine.precision import candidate_tunings
from gpuxai.engine.replica import Replica
from gpuxai.engine.variants import make_variant
from gpuxai.io.images import read_image
from gpuxai.models import adapt

Network = Callable[[Tensor], Tensor]

IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def photo(name: str) -> Image.Image:
    """One of the photos that scikit-image ships."""
    return read_image(Path(skimage.data.data_dir) / name)


def preprocess(picture: Image.Image, side: int, statistics: Any = IMAGENET) -> Tensor:
    image: Tensor = normalize(to_tensor(ImageOps.fit(picture, (side, side))), *statistics)
    return image


class NearFree(nn.Module):
    """Reads one pixel in 256, so that nearly all the time is the explainer's own."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.head = nn.Linear(3 * (side // 16) ** 2, 10)

    def forward(self, batch: Tensor) -> Tensor:
        scores: Tensor = self.head(batch[:, :, 8::16, 8::16].flatten(1))
        return scores


def small_cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 8, 4, stride=4),
        nn.ReLU(),
        nn.Conv2d(8, 16, 2, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Linear(256, 10),
    ).eval()


@torch.no_grad()
def tuned(network: nn.Module, image: Tensor, precision: str) -> Network:
    """The stand-in that gpuxai itself runs at a recorded precision, taking any float batch, to hand to a peer."""
    model = adapt(network)
    with FoldFinder(network) as finder:
        network(image[None])
    tunings = candidate_tunings(model, image.device, tuple(image.shape), EngineOptions(precision=precision), False)
    variant = make_variant(model, image.device, Replica(), next(iter(tunings), None), finder.folds())
    layout = torch.channels_last if variant.format.channels_last else torch.contiguous_format
    return lambda batch: variant.function(batch.to(variant.format.dtype, memory_format=layout))


def pair() -> tuple[nn.Module, Callable[[Image.Image], Tensor]]:
    """A factory for the commands."""
    return small_cnn(), lambda picture: preprocess(picture, 224)
