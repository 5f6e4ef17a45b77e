"""The commands for whole folders."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

import gpuxai
from gpuxai.cli import options as opt

SOME_FAILED = 3  # 1 is an error that stopped the run, and 2 a misused option


def run(
    context: Context,
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Images, at any depth.")],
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
    output: opt.Output = None,
    precision: opt.Precision = None,
    batch_size: opt.BatchSize = None,
    compile: opt.Compile = False,
    workers: Annotated[int | None, Option(metavar="N", help="Processes that decode and segment ahead.")] = None,
    redo_changed: Annotated[bool, Option("--redo-changed", help="Replace the results of changed images.")] = False,
) -> None:
    """Explain every image in a folder. The same command resumes.

    The exit status is 3 if some images could not be explained. For several GPUs, start it with
    `torchrun --nproc-per-node N -m gpuxai run ...`.
    """
    from gpuxai.explainers.request import Request
    from gpuxai.plots.text import printable
    from gpuxai.runs.folder import check_folder

    Request.of(method, budget, tolerance, seed)  # both before the model is fetched
    check_folder(folder)
    explainer = opt.explainer_for(context)
    result = gpuxai.run(
        explainer,
        folder,
        out,
        method,
        target=opt.parse_targets(target),
        budget=budget,
        tolerance=tolerance,
        seed=seed,
        workers=workers,
        redo_changed=redo_changed,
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
