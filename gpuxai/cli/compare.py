"""The command that compares methods."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import gpuxai
from gpuxai.cli import options as opt
from gpuxai.cli.models import explainer_for
from gpuxai.io.atomic import check_destination

_FIGURE = Path("gpuxai-compare.png")


def compare(
    context: Context,
    images: Annotated[list[Path], Argument(metavar="IMAGES...", help="Image files, or folders of them.")],
    model: opt.Model,
    methods: Annotated[str | None, Option(metavar="NAMES", help="Default: shap,lime,partition,rise,gradcam.")] = None,
    target: Annotated[
        str | None, Option(metavar="CLASS", help="A class index or name. Default: the predicted.")
    ] = None,
    budget: Annotated[int | None, Option(metavar="N", help="Masks for each method. Default: each one's own.")] = None,
    seed: opt.Seed = 0,
    device: opt.Device = None,
    out: Annotated[Path, Option(metavar="FILE", help="The figure to write.")] = _FIGURE,
    csv: Annotated[Path | None, Option(metavar="FILE", help="The table to write. Default: beside the figure.")] = None,
    segments: opt.Segments = None,
    n_segments: opt.NSegments = None,
    fill: opt.Fill = None,
    output: opt.Output = None,
    scores: opt.Scores = None,
    precision: opt.Precision = None,
    batch_size: opt.BatchSize = None,
) -> None:
    """Compare methods on your own model and images.

    It reports each one's faithfulness, stability, model calls and time.
    """
    from gpuxai.io.folder import Folder
    from gpuxai.io.images import open_image
    from gpuxai.methods import resolve
    from gpuxai.plots.canvas import check_figure_path

    # Everything that can be wrong without the model is checked first, as a comparison takes minutes.
    chosen = None if methods is None else [resolve(name.strip()) for name in methods.split(",")]
    csv = csv or out.with_suffix(".csv")
    check_figure_path(out)
    check_destination(csv)
    files = []
    for path in images:
        files += [path / name for name in Folder(path).names()] if path.is_dir() else [path]
    files = [file for file in files if file.name != _FIGURE.name]  # left in the folder by an earlier comparison
    opt.check_distinct(files, [out, csv])
    for file in files:
        open_image(file)
    explainer = explainer_for(context.params, ["image"])
    wanted = opt.parse_targets([target] if target else None, explainer)
    comparison = gpuxai.audit.compare(
        explainer, files, chosen, target=wanted[0] if wanted else None, budget=budget, seed=seed
    )
    print(comparison)
    comparison.to_csv(csv)
    comparison.plot(out)
    print(f"Wrote {csv} and {out}")
