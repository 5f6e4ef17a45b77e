"""The parts of a result's page. Every name and value is escaped here."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from gpuxai.core.explanation import Explanation
from gpuxai.plots.highlight import AGAINST, FOR, pieces

Colour = tuple[int, ...]

_NEUTRAL = (150, 150, 150)
_LONGEST_BAR_PIXELS = 120
_PAGE_STYLE = (
    "display: flex; flex-wrap: wrap; gap: 12px 40px; padding: 12px; background: #fff; color: #111; "
    "font: 14px system-ui, sans-serif"
)
_CELL_STYLE = "padding: 2px 6px; background: #fff; color: #111; text-align: right"


def page(panels: Iterable[str]) -> str:
    """A whole document, with the panels side by side."""
    # The two classes keep a notebook from reading dollar signs as mathematics.
    body = f'<div class="tex2jax_ignore mathjax_ignore" style="{_PAGE_STYLE}">{"".join(panels)}</div>'
    return f'<!DOCTYPE html><html><head><meta charset="utf-8"></head><body>{body}</body></html>'


def bars(title: str, values: Sequence[tuple[Any, float]], signed: bool) -> str:
    """A panel with a bar for each (name, value). `signed` values are weights, and are coloured by their sign."""
    greatest = max(abs(value) for _, value in values) or 1
    number_format = "+.3g" if signed else ".4g"
    rows = []
    for name, value in values:
        colour = _sign_colour(value) if signed else None
        width = _LONGEST_BAR_PIXELS * abs(value) / greatest
        bar = f'<div style="width: {width:.0f}px; height: 14px; background: rgb{colour or _NEUTRAL}"></div>'
        rows.append([html.escape(str(name)), format(value, number_format), bar])
    body = _table(rows)
    if signed:
        body += f"{_marked('for', FOR)} {_marked('against', AGAINST)}"
    return _panel(title, body)


def text(native: Explanation, row: int, opacity: bool) -> str:
    """A panel with the text, coloured by one row of the values. Without `opacity`, a colour shows only the sign."""
    if not opacity:
        native = replace(native, values=native.values.sign())
    body = "".join(_marked(piece.text, piece.colour) for piece in pieces(native, row))
    return _panel("Text", f'<p dir="auto" style="white-space: pre-wrap; line-height: 1.7; margin: 0">{body}</p>')


def row(cells: Iterable[tuple[str, str, float]]) -> str:
    """A panel with a table of the explained row, from each column's name, value and weight."""
    rows = [[_marked(name, _sign_colour(weight)), html.escape(value)] for name, value, weight in cells]
    return _panel("Row", _table(rows))


def _panel(title: str, body: str) -> str:
    return f'<div style="max-width: 60em"><p style="margin: 0 0 6px"><b>{html.escape(title)}</b></p>{body}</div>'


def _table(rows: Iterable[Iterable[str]]) -> str:
    """From cells that are HTML already."""
    lines = []
    for cells in rows:
        line = "".join(f'<td style="{_CELL_STYLE}">{cell}</td>' for cell in cells)
        lines.append(f"<tr>{line}</tr>")
    return f"<table>{''.join(lines)}</table>"


def _marked(content: Any, colour: Colour | None) -> str:
    escaped = html.escape(str(content))
    if colour is None:
        return escaped
    return f'<span style="background: rgb{colour}; border-radius: 3px">{escaped}</span>'


def _sign_colour(weight: float) -> Colour | None:
    if weight > 0:
        return FOR
    if weight < 0:
        return AGAINST
    return None
