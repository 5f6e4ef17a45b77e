"""The options that several commands share."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

Model = Annotated[
    str,
    Option(
        metavar="NAME",
        help="timm/resnet50.a1_in1k, torchvision/resnet50, a Hugging Face id, a saved folder, or "
        "package.module:factory for a function that returns an explainer, or (model, preprocess) for images, "
        "(model, tokenizer) for text, (model, background) for a table, or the model alone for either of those.",
    ),
]
Method = Annotated[
    str,
    Option(
        metavar="NAME",
        help="shap, lime, banzhaf, partition, occlusion, rise, integrated_gradients, gradcam, lrp, tree or anchors.",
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
    str | None,
    Option(
        metavar="NAME",
        help="auto (default: the mean colour, or a neutral one where that hides too little), mean, segment_mean, "
        "blur, inpaint, drop, or a CSS colour. For text, delete (default) or mask.",
    ),
]
Features = Annotated[str | None, Option(metavar="NAME", help="Of a text: words (default), tokens, sentences or bag.")]
Column = Annotated[str | None, Option(metavar="NAME", help="The column of a CSV or .jsonl that holds the texts.")]
Background = Annotated[
    Path | None, Option(metavar="FILE", help="Rows that stand in for hidden columns. Default: the input's own.")
]
NBackground = Annotated[int | None, Option(metavar="N", help="Summarise the background as this many rows.")]
Drop = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="One that the model does not take, such as a label; repeatable.")
]
Output = Annotated[str | None, Option(metavar="NAME", help="probability (default), raw, sigmoid or log_odds.")]
Scores = Annotated[
    str | None, Option(metavar="NAME", help="logits or probabilities: what the model returns, if that cannot be told.")
]
Precision = Annotated[str | None, Option(metavar="NAME", help="auto (default), full, bfloat16 or float16.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="Inputs per forward pass. Default: chosen for you.")]
Compile = Annotated[bool, Option("--compile", help="Use torch.compile: slow to start, then faster.")]


def check_distinct(inputs: Sequence[Path], outputs: Sequence[Path]) -> None:
    taken = {path.resolve() for path in inputs}
    for path in outputs:
        if path.resolve() in taken:
            raise ValueError(f"Writing {str(path)!r} would overwrite an input or another result. Choose another file.")
        taken.add(path.resolve())


def parse_targets(targets: list[str] | None, explainer: Any) -> list[int | str] | None:
    """A number is an index, unless it is the label of a classifier's class."""
    return [_parse_target(target, explainer) for target in targets or ()] or None


def _parse_target(target: str, explainer: Any) -> int | str:
    from gpuxai.core.targets import column_of_number

    labels = explainer.adapter.labels
    if not re.fullmatch(r"-?[0-9]+", target) or (labels and target in explainer.class_names):
        return target
    number = int(target)
    try:
        column_of_number(number, labels)
    except ValueError:  # it is also another class's index, and a command line has no other way to give a label
        return str(explainer.class_names[labels.index(number)])
    return number
