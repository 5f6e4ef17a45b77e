"""The options that several commands share."""

import importlib
import os
import re
import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import gpuxai

if TYPE_CHECKING:
    from gpuxai.explainers.image import ImageExplainer

Model = Annotated[
    str,
    Option(
        metavar="NAME",
        help="timm/resnet50.a1_in1k, torchvision/resnet50, a Hugging Face id, a saved folder, or "
        "package.module:factory for a function that returns an ImageExplainer, (model, preprocess), or a model.",
    ),
]
Method = Annotated[str, Option(metavar="NAME", help="shap or lime.")]
Target = Annotated[
    list[str] | None, Option(metavar="CLASS", help="A class index or name; repeat for several. Default: the predicted.")
]
Budget = Annotated[int | None, Option(metavar="N", help="Masks to evaluate. Default: 20 per region, at least 512.")]
Tolerance = Annotated[float | None, Option(metavar="X", help="Stop early at this relative error, such as 0.1.")]
Seed = Annotated[int, Option(metavar="N", help="Chooses the masks.")]
Device = Annotated[str | None, Option(metavar="NAME", help="cpu, cuda or cuda:N. Default: CUDA where there is one.")]
Segments = Annotated[str | None, Option(metavar="NAME", help="slic (default), quickshift, felzenszwalb or grid.")]
NSegments = Annotated[int | None, Option(metavar="N", help="About how many regions to make. Default: 50.")]
Fill = Annotated[str | None, Option(metavar="NAME", help="mean (default), segment_mean, blur, or a CSS colour.")]
Output = Annotated[str | None, Option(metavar="NAME", help="probability (default), raw, sigmoid or log_odds.")]
Precision = Annotated[str | None, Option(metavar="NAME", help="auto (default), full, bfloat16 or float16.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="Images per forward pass. Default: chosen for you.")]
Compile = Annotated[bool, Option("--compile", help="Use torch.compile: slow to start, then faster.")]


def parse_targets(targets: list[str] | None) -> list[int | str] | None:
    return [int(target) if re.fullmatch(r"-?[0-9]+", target) else target for target in targets] if targets else None


def load_explainer(model: str, **options: Any) -> "ImageExplainer":
    """The explainer for a --model, with the options that were given."""
    options = {name: value for name, value in options.items() if value is not None and value is not False}
    if not re.fullmatch(r"[\w.]+:\w+", model) or os.path.isdir(model):
        return gpuxai.ImageExplainer.from_pretrained(model, **options)

    module, name = model.split(":")
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    factory = getattr(importlib.import_module(module), name, None)
    if not callable(factory):
        raise ValueError(f"The module {module} has no function {name!r}. Give --model as package.module:factory.")
    made = factory()
    if isinstance(made, gpuxai.ImageExplainer):
        if options:
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in options)
            raise ValueError(
                f"{model} returns an explainer, which has its own options. Set them there, not by {flags}."
            )
        return made

    import torch

    network, *rest = made if isinstance(made, tuple) else (made,)
    if isinstance(network, torch.nn.Module):
        from gpuxai.engine.model import best_device

        network.to(best_device(options.pop("device", None)))
    options.setdefault("output", "probability")
    return gpuxai.ImageExplainer(network, *rest, **options)
