"""Where a figure is drawn: for a file, or for pyplot."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import matplotlib
from matplotlib import font_manager
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from gpuxai.io.atomic import check_destination

Destination = str | os.PathLike[str] | IO[bytes] | None

_DPI = 110
# Names are users' text, so a dollar sign in one is not mathematics.
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 10}
_FALLBACK_FONTS = ("Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei")  # for scripts that the default lacks


def check_figure_path(path: str | os.PathLike[str]) -> None:
    suffix = os.path.splitext(path)[1].removeprefix(".").lower()
    if suffix not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"Cannot tell a picture format from {os.fspath(path)!r}. End it in .png, .jpg, .svg or .pdf.")
    check_destination(path)


@contextmanager
def canvas(destination: Destination, width: float, height: float, keep_open: bool = False) -> Iterator[Figure]:
    """A figure that is then written to a path, or to a buffer as PNG. With None, it is left to pyplot."""
    file_format: str | None = "png"
    if isinstance(destination, str | os.PathLike):
        check_figure_path(destination)
        file_format = None  # the suffix tells
    with matplotlib.rc_context(_STYLE | {"font.family": _fonts()}):
        if destination is not None:
            figure = Figure((width, height), layout="constrained")
            yield figure
            figure.savefig(destination, dpi=_DPI, format=file_format)
            return
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(width, height), layout="constrained")
        yield figure
    # A notebook would show it twice: as a result, and as an open figure.
    if "inline" in pyplot.get_backend() and not keep_open:
        pyplot.close(figure)


def _fonts() -> list[str]:
    installed = set(font_manager.get_font_names())
    fallbacks = [name for name in _FALLBACK_FONTS if name in installed]
    return [*matplotlib.rcParams["font.family"], *fallbacks]
