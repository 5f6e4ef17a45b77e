"""The commands that explain one image."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from gpuxai.atomic import check_destination
from gpuxai.cli import options as opt

DEMO_MODEL = "timm/resnet18.a1_in1k"


def explain(
    context: Context,
    image: Annotated[Path, Argument(metavar="IMAGE", help="An image file.")],
    model: opt.Model,
    method: opt.Method = "shap",
    target: opt.Target = None,
    budget: opt.Budget = None,
    tolerance: opt.Tolerance = None,
    seed: opt.Seed = 0,
    device: opt.Device = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The figure to write. Default: IMAGE-METHOD.png in this folder.")
    ] = None,
    save: Annotated[Path | None, Option(metavar="FILE", help="Also save the explanation, for gpuxai.load.")] = None,
    segments: opt.Segments = None,
    n_segments: opt.NSegments = None,
    fill: opt.Fill = None,
    output: opt.Output = None,
    precision: opt.Precision = None,
    batch_size: opt.BatchSize = None,
    compile: opt.Compile = False,
) -> None:
    """Explain one image: print the top regions, and write a figure."""
    from gpuxai.explainers.request import Request
    from gpuxai.maskers.files import read_image
    from gpuxai.plots.canvas import check_figure_path

    # Everything that can be wrong without the model is checked before it is fetched.
    request = Request.of(method, budget, tolerance, seed)
    picture = read_image(image)
    out = out or Path(f"{image.stem}-{request.method.name}.png")
    check_figure_path(out)
    opt.check_distinct([image], [out] if save is None else [out, save])
    if save is not None:
        check_destination(save)
    explainer = opt.explainer_for(context)
    start = time.perf_counter()
    explanation = explainer.explain(
        picture, method, target=opt.parse_targets(target), budget=budget, tolerance=tolerance, seed=seed
    )
    print(f"{explanation}\nExplained in {time.perf_counter() - start:.1f} s.")
    if save is not None:
        explanation.save(save)
    explanation.plot(path=out)
    print(f"Wrote {out}")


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
    explain(context, Path(skimage.data.data_dir) / "chelsea.png", DEMO_MODEL, method, budget=budget, out=out)
