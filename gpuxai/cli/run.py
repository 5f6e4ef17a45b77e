"""The commands for whole datasets."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

import gpuxai
from gpuxai.cli import options as opt
from gpuxai.cli.kinds import possible_kinds
from gpuxai.cli.models import explainer_for

SOME_FAILED = 3  # 1 is an error that stopped the run, and 2 a misused option


def run(
    context: Context,
    source: Annotated[
        Path,
        Argument(
            metavar="INPUTS", help="A folder of images or texts, a file with a text on each line, a CSV or a .jsonl."
        ),
    ],
    model: opt.Model,
    out: Annotated[Path, Option(metavar="DIR", help="Where the results are kept.")],
    method: opt.Method = "shap",
    target: opt.Target = None,
    budget: opt.Budget = None,
    tolerance: opt.Tolerance = None,
    seed: opt.Seed = 0,
    device: opt.Device = None,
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
    workers: Annotated[int | None, Option(metavar="N", help="Processes that decode and segment ahead.")] = None,
    redo_changed: Annotated[bool, Option("--redo-changed", help="Replace the results of changed inputs.")] = False,
) -> None:
    """Explain every image, text or row. The same command resumes.

    The exit status is 3 if some inputs could not be explained. For several GPUs, start it with
    `torchrun --nproc-per-node N -m gpuxai run ...`.
    """
    from gpuxai.explainers.request import Request
    from gpuxai.plots.text import printable

    Request.of(method, budget, tolerance, seed)  # both before the model is fetched
    explainer = explainer_for(context.params, possible_kinds(source, column, several=True))
    result = gpuxai.run(
        explainer,
        source,
        out,
        method,
        target=opt.parse_targets(target, explainer),
        budget=budget,
        tolerance=tolerance,
        seed=seed,
        workers=workers,
        redo_changed=redo_changed,
        column=column,
        progress=True,
    )
    if os.environ.get("RANK", "0") != "0":
        return
    for name, cause in list(result.failures.items())[:10]:
        print(f"failed: {printable(name, 200)}: {printable(cause, 400)}", file=sys.stderr)
    counts = f"{len(result):,} explained, {len(result.failures):,} failed"
    print(f"{counts}. See them with: gpuxai report {shlex.quote(str(out))}")
    if result.failures:
        raise Exit(SOME_FAILED)


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out of a run, finished or not.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="The page to write. Default: DIR/report.html.")] = None,
) -> None:
    """Write a run as one HTML page that needs no server."""
    print(f"Wrote {gpuxai.open_run(folder).report(out)}")
