"""A run as one HTML page that needs no network or server. report.html draws one page of its data at a time."""

import base64
import io
import json
import math
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from gpuxai.core.explanation import Explanation, Text
from gpuxai.explainers.progress import progress_bar
from gpuxai.io.atomic import atomic_file, check_destination
from gpuxai.plots import text
from gpuxai.plots.highlight import pieces
from gpuxai.plots.overlay import View, view
from gpuxai.runs.summary import Row
from gpuxai.summary import summarise

if TYPE_CHECKING:
    from gpuxai.runs.reader import Run

_SHOWN_SETTINGS = ("method", "output", "budget", "tolerance", "segments", "n_segments", "features", "fill", "seed")


def _thumbnail(shown: View) -> str:
    """The picture beside its overlay, as base64 WebP."""
    pair = np.concatenate([shown.picture, shown.overlay], 1)
    buffer = io.BytesIO()
    Image.fromarray(pair).save(buffer, "WEBP", quality=60, method=1)
    return base64.b64encode(buffer.getvalue()).decode()


def _depict(explanation: Explanation, side: int) -> dict[str, Any]:
    """A picture, coloured words, or bars."""
    if explanation.segments is not None:
        shown = view(explanation, 0, side)
        return {"limit": shown.limit, "picture": _thumbnail(shown)}
    limit = float(explanation.values[0].abs().max())
    if isinstance(explanation.input, Text):
        return {"limit": limit, "words": [[p.text, p.colour, p.unread] for p in pieces(explanation, 0) if p.text]}
    return {"limit": limit, "bars": [[explanation.labels[one.feature], one.value] for one in explanation.top(6)]}


def _data(kind: str, content: Any) -> bytes:
    """JSON in an inert element. With no "<" in it, no name can close the element or open another."""
    escaped = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script type="application/json" class="{kind}">{escaped}</script>\n'.encode()


def write_report(run: "Run", path: Path) -> None:
    check_destination(path)
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"The report is a web page, so {str(path)!r} must end in .html.")
    head, tail = resources.files(__package__).joinpath("report.html").read_bytes().split(b"<!-- data -->")
    side = 224 if len(run) <= 2000 else 112  # keeps the page of a large run under 5 kB an item
    settings = {key: run.settings[key] for key in _SHOWN_SETTINGS if run.settings.get(key) is not None}
    about = {"name": run.folder.resolve().name, "settings": settings, "failures": list(run.failures.items())}
    with atomic_file(path) as file, progress_bar(None, len(run), "item") as advance:
        file.write(head + _data("run", about))
        for name, explanation in run.items():
            row = Row.of(name, explanation)._asdict()
            row = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
            row |= {key: f"class {row[key]}" for key in ("predicted", "target") if row[key].lstrip("-").isdigit()}
            row |= {"group": explanation.predicted.target, "units": text.units(explanation)}
            row["notes"] = list(filter(None, [text.caution(explanation, 0), *text.findings(explanation, 0)]))
            file.write(_data("item", row | _depict(explanation, side)))
            advance(1)
        if len(run) > 1 and "segments" not in run.settings:
            summary = summarise(run)
            top = [[one.name, one.importance] for one in summary.top()]
            file.write(_data("overall", {"units": summary.units, "bars": top}))
        file.write(tail)
