"""A run as one HTML page that needs no network or server. report.html draws one page of its data at a time."""

import base64
import io
import json
import math
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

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

_SHOWN_SETTINGS = ("method", "output", "budget", "tolerance", "segments", "n_segments", "features", "fill", "seed")
_N_BARS = 6  # for a row of a table
# Thumbnails' sides, in pixels. The smaller keeps the page of a large run under 5 kB an item.
_SIDE = 224
_LARGE_RUN_SIDE = 112
_LARGE_RUN = 2000  # items


def write_report(
    path: Path,
    explanations: Mapping[str, Explanation],
    *,
    title: str,
    settings: Mapping[str, Any],
    failures: Mapping[str, str],
) -> None:
    """Write the page item by item, so that only one explanation is in memory at a time."""
    check_destination(path)
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"The report is a web page, so {str(path)!r} must end in .html.")
    template = resources.files(__package__).joinpath("report.html").read_bytes()
    head, tail = template.split(b"<!-- data -->")
    side = _SIDE if len(explanations) <= _LARGE_RUN else _LARGE_RUN_SIDE
    shown_settings = {key: settings[key] for key in _SHOWN_SETTINGS if settings.get(key) is not None}
    about = {"name": title, "settings": shown_settings, "failures": list(failures.items())}
    of_images = "segments" in settings

    with atomic_file(path) as file, progress_bar(None, len(explanations), "item") as advance:
        file.write(head + _json_element("run", about))
        for name, explanation in explanations.items():
            item = _caption(name, explanation) | _illustration(explanation, side)
            file.write(_json_element("item", item))
            advance(1)
        if len(explanations) > 1 and not of_images:
            file.write(_json_element("overall", _overall(explanations)))
        file.write(tail)


def _json_element(kind: str, content: Any) -> bytes:
    """JSON in an inert element. With no "<" in it, no name can close the element or open another."""
    escaped = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script type="application/json" class="{kind}">{escaped}</script>\n'.encode()


def _caption(name: str, explanation: Explanation) -> dict[str, Any]:
    """What the page says of an item, and sorts and groups it by."""
    fields = Row.of(name, explanation)._asdict()
    for key, value in fields.items():
        if isinstance(value, float) and not math.isfinite(value):
            fields[key] = None  # JSON has no NaN or infinity
    for key in ("predicted", "target"):
        if text.is_bare_index(fields[key]):
            fields[key] = text.class_name(fields[key])
    notes = [text.caution(explanation, 0), *text.findings(explanation, 0)]
    return fields | {
        "group": explanation.predicted.target,
        "units": text.units(explanation),
        "notes": [note for note in notes if note],
    }


def _illustration(explanation: Explanation, side: int) -> dict[str, Any]:
    """A picture, coloured words, or bars."""
    if explanation.segments is not None:
        shown = view(explanation, 0, side)
        return {"limit": shown.limit, "unsigned": text.is_unsigned(explanation), "picture": _thumbnail(shown)}
    limit = float(explanation.values[0].abs().max())
    if isinstance(explanation.input, Text):
        words = [[piece.text, piece.colour, piece.unread] for piece in pieces(explanation, 0) if piece.text]
        return {"limit": limit, "words": words}
    bars = [[explanation.labels[entry.feature], entry.value] for entry in explanation.top(_N_BARS)]
    return {"limit": limit, "bars": bars}


def _thumbnail(shown: View) -> str:
    """The picture beside its overlay, as base64 WebP."""
    pair = np.concatenate([shown.picture, shown.overlay], 1)
    buffer = io.BytesIO()
    Image.fromarray(pair).save(buffer, "WEBP", quality=60, method=1)
    return base64.b64encode(buffer.getvalue()).decode()


def _overall(explanations: Mapping[str, Explanation]) -> dict[str, Any]:
    """The most important features of the whole run."""
    summary = summarise(explanations)
    bars = [[ranked.name, ranked.importance] for ranked in summary.top()]
    return {"units": summary.units, "bars": bars}
