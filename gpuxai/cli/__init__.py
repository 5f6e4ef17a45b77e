"""The `gpuxai` command. Its modules import torch only once a command runs, so that --help is quick."""

import os
import sys
import warnings
from typing import Annotated

import typer

import gpuxai
from gpuxai.cli import compare, explain, run
from gpuxai.core.checks import one_line

app = typer.Typer(
    help="Explain why a PyTorch model made a prediction, with SHAP and LIME.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(explain.explain)
app.command()(run.run)
app.command()(run.report)
app.command()(compare.compare)
app.command()(explain.demo)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gpuxai {gpuxai.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    """Any error is one line and exit status 1. GPUXAI_TRACEBACK=1 shows where it came from."""
    if hasattr(sys.stdout, "reconfigure"):  # a class name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="replace")
    warnings.formatwarning = lambda message, *args, **kwargs: f"warning: {message}\n"
    try:
        app(prog_name="gpuxai")
    except Exception as error:
        if os.environ.get("GPUXAI_TRACEBACK"):
            raise
        sys.exit(f"error: {one_line(error)}")
