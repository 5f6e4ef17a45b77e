"""The options that several commands share."""

import importlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

import gpuxai

if TYPE_CHECKING:
    from gpuxai.explainers.image import ImageExplainer

Model = Annotated[
    str,
    Option(
        metavar="NAME",
        help="timm/resnet50.a1_in1k, torchvision/resnet50, a Hugging Face id, a saved folder, or "
        "package.module:factory for a function that returns (model, preprocess) or an ImageExplainer.",
    ),
]
Method = Annotated[
    str,
    Option(
        metavar="NAME", help="shap, lime, banzhaf, partition, occlusion, rise, integrated_gradients, gradcam or lrp."
    ),
]
Target = Annotated[
    list[str] | None, Option(metavar="CLASS", help="A class index or name; repeat for several. Default: the predicted.")
]
Budget = Annotated[int | None, Option(metavar="N", help="Masks to evaluate. Default: the method's own.")]
Tolerance = Annotated[float | None, Option(metavar="X", help="Stop early at this relative error, such as 0.1.")]
Seed = Annotated[int, Option(metavar="N", help="Chooses the masks.")]
Device = Annotated[str | None, Option(metavar="NAME", help="cpu, cuda or cuda:N. Default: CUDA where there is one.")]
Segments = Annotated[str | None, Option(metavar="NAME", help="slic (default), quickshift, felzenszwalb or grid.")]
NSegments = Annotated[int | None, Option(metavar="N", help="About how many regions to make. Default: 50.")]
Fill = Annotated[
    str | None, Option(metavar="NAME", help="mean (default), segment_mean, blur, inpaint, drop, or a CSS colour.")
]
Output = Annotated[str | None, Option(metavar="NAME", help="probability (default), raw, sigmoid or log_odds.")]
Precision = Annotated[str | None, Option(metavar="NAME", help="auto (default), full, bfloat16 or float16.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="Images per forward pass. Default: chosen for you.")]
Compile = Annotated[bool, Option("--compile", help="Use torch.compile: slow to start, then faster.")]


def check_distinct(inputs: Sequence[Path], outputs: Sequence[Path]) -> None:
    taken = {path.resolve() for path in inputs}
    for path in outputs:
        if path.resolve() in taken:
            raise ValueError(f"Writing {str(path)!r} would overwrite an input or another result. Choose another file.")
        taken.add(path.resolve())


def parse_targets(targets: list[str] | None) -> list[int | str] | None:
    return [int(target) if re.fullmatch(r"-?[0-9]+", target) else target for target in targets] if targets else None


def explainer_for(context: Context) -> "ImageExplainer":
    """The explainer that a command's options describe."""
    names = ("model", "device", "segments", "n_segments", "fill", "output", "precision", "batch_size", "compile")
    return load_explainer(**{name: context.params[name] for name in names if name in context.params})


def load_explainer(model: str, **options: Any) -> "ImageExplainer":
    """The explainer for a --model, with the options that were given."""
    options = {name: value for name, value in options.items() if value is not None and value is not False}
    if not re.fullmatch(r"[\w.]+:\w+", model) or os.path.isdir(model):
        return gpuxai.ImageExplainer.from_pretrained(model, **options)

    import torch

    from gpuxai.engine.model import best_device
    from gpuxai.engine.replica import is_sharded

    module, name = model.replace(".py:", ":").split(":")
    device = best_device(options.get("device"))  # before the factory, which may itself call .cuda()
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
    if not (isinstance(made, tuple) and len(made) == 2):
        raise TypeError(f"{model} must return (model, preprocess), or for more options a gpuxai.ImageExplainer.")
    if isinstance(made[0], torch.nn.Module) and not is_sharded(made[0]):
        made[0].to(device)
    options.setdefault("output", "probability")
    return gpuxai.ImageExplainer(*made, **options)
