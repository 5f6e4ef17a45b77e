"""The commands that explain one input."""

import os
import sys
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from gpuxai.cli import options as opt
from gpuxai.cli.kinds import kind_of, possible_kinds
from gpuxai.cli.models import explainer_for
from gpuxai.core.checks import whole_number
from gpuxai.io.atomic import check_destination

DEMO_MODEL = "timm/resnet18.a1_in1k"
_NO_ROWS = "--row chooses a row of a CSV or JSON Lines file. Leave it out here."


def explain(
    context: Context,
    model: opt.Model,
    source: Annotated[Path | None, Argument(metavar="[INPUT]", help="An image, .txt, CSV or .jsonl file.")] = None,
    text: Annotated[str | None, Option(metavar="WORDS", help="A text to explain, in place of a file.")] = None,
    row: Annotated[int | None, Option(metavar="N", help="Of a CSV or .jsonl, counting from 0. Default: 0.")] = None,
    method: opt.Method = "shap",
    target: opt.Target = None,
    budget: opt.Budget = None,
    tolerance: opt.Tolerance = None,
    seed: opt.Seed = 0,
    device: opt.Device = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="The figure or .html page to write. Default: INPUT-METHOD.png, or .html for text."),
    ] = None,
    save: Annotated[Path | None, Option(metavar="FILE", help="Also save the explanation, for gpuxai.load.")] = None,
    segments: opt.Segments = None,
    n_segments: opt.NSegments = None,
    fill: opt.Fill = None,
    features: opt.Features = None,
    column: opt.Column = None,
    background: opt.Background = None,
    n_background: opt.NBackground = None,
    drop: opt.Drop = None,
    output: opt.Output = None,
    scores: opt.Scores = None,
    precision: opt.Precision = None,
    batch_size: opt.BatchSize = None,
    compile: opt.Compile = False,
) -> None:
    """Explain one image, text or row: print the top features, and write a figure."""
    from gpuxai.explainers.request import Request
    from gpuxai.io.documents import JSON_SUFFIXES, TABLE_SUFFIXES
    from gpuxai.io.images import open_image

    # Everything that can be wrong without the model is checked before it is fetched.
    request = Request.of(method, budget, tolerance, seed)
    if (source is None) == (text is None):
        raise ValueError("Give either a file to explain or --text.")
    kinds = ["text"] if source is None else possible_kinds(source, column)
    in_table = source is not None and (source.suffix.lower() in TABLE_SUFFIXES | JSON_SUFFIXES or column is not None)
    if row is not None and not (in_table or "table" in kinds):
        raise ValueError(_NO_ROWS)
    if source is not None and kinds == ["image"]:
        open_image(source)
    read = list(filter(None, [source, background]))
    _check_outputs(read, out, save)

    explainer = explainer_for(context.params, kinds)
    kind = kind_of(explainer)
    in_table = in_table or kind == "table"
    if row is not None and not in_table:
        raise ValueError(_NO_ROWS)
    out = out or _default_out(source, (row or 0) if in_table else None, request.method.name, kind)
    _check_outputs(read, out, save)
    input: Any = text if source is None else source
    if in_table:
        from gpuxai.runs.inputs import inputs_for

        inputs = inputs_for(explainer, source, column)
        input = inputs.fetch(str(whole_number("--row", row or 0, 0, len(inputs.names()) - 1)))
    start = time.perf_counter()
    explanation = explainer.explain(
        input, method, target=opt.parse_targets(target, explainer), budget=budget, tolerance=tolerance, seed=seed
    )
    if kind == "text" and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        print(explanation.highlight())
    print(f"{explanation}\nExplained in {time.perf_counter() - start:.1f} s.")
    if save is not None:
        explanation.save(save)
    if _is_page(out):
        page = f'<!DOCTYPE html>\n<meta charset="utf-8">\n<title>gpuxai</title>\n{explanation.to_html()}\n'
        out.write_text(page, "utf-8", "replace")
    elif kind == "table" and len(explanation.targets) == 1 and explanation.rule is None:
        explanation.waterfall(path=out)
    else:
        explanation.plot(path=out)
    print(f"Wrote {out}")


def _is_page(out: Path) -> bool:
    return out.suffix.lower() == ".html"


def _check_outputs(inputs: list[Path], out: Path | None, save: Path | None) -> None:
    from gpuxai.plots.canvas import check_figure_path

    outputs = [path for path in (out, save) if path is not None]
    if out is not None and not _is_page(out):
        check_figure_path(out)
    opt.check_distinct(inputs, outputs)
    for path in outputs:
        check_destination(path)


def _default_out(source: Path | None, row: int | None, method: str, kind: str) -> Path:
    stem = "text" if source is None else source.stem
    if row is not None:
        stem += f"-{row}"
    suffix = "html" if kind == "text" else "png"
    return Path(f"{stem}-{method}.{suffix}")


def demo(
    context: Context,
    method: opt.Method = "shap",
    budget: opt.Budget = None,
    device: opt.Device = None,
    out: Annotated[Path, Option(metavar="FILE", help="The figure to write.")] = Path("gpuxai-demo.png"),
) -> None:
    """Explain a photo of a cat, and write a figure.

    The photo is scikit-image's, and the model a pretrained ResNet-18 (a 47 MB download).
    """
    import skimage.data

    context.params["model"] = DEMO_MODEL
    explain(context, DEMO_MODEL, Path(skimage.data.data_dir) / "chelsea.png", method=method, budget=budget, out=out)
