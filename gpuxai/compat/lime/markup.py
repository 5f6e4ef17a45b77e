"""The parts of a result's page. Every name and value is escaped here."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from gpuxai.core.explanation import Explanation
from gpuxai.plots.highlight import AGAINST, FOR, pieces

_NEUTRAL = (150, 150, 150)
_CELL = "padding: 2px 6px; background: #fff; color: #111; text-align: right"


def page(panels: Iterable[str]) -> str:
    style = "display: flex; flex-wrap: wrap; gap: 12px 40px; padding: 12px; background: #fff; color: #111"
    # The two classes keep a notebook from reading dollar signs as mathematics.
    return (
        '<!DOCTYPE html><html><head><meta charset="utf-8"></head><body><div class="tex2jax_ignore mathjax_ignore" '
        f'style="{style}; font: 14px system-ui, sans-serif">{"".join(panels)}</div></body></html>'
    )


def _panel(title: str, body: str) -> str:
    return f'<div style="max-width: 60em"><p style="margin: 0 0 6px"><b>{html.escape(title)}</b></p>{body}</div>'


def _table(rows: Iterable[Iterable[str]]) -> str:
    lines = ("".join(f'<td style="{_CELL}">{cell}</td>' for cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _marked(text: Any, colour: tuple[int, ...] | None) -> str:
    safe = html.escape(str(text))
    return safe if colour is None else f'<span style="background: rgb{colour}; border-radius: 3px">{safe}</span>'


def _colour(weight: float) -> tuple[int, ...] | None:
    return FOR if weight > 0 else AGAINST if weight < 0 else None


def bars(title: str, values: Sequence[tuple[Any, float]], signed: bool) -> str:
    limit, rows = max(abs(value) for _, value in values) or 1, []
    for name, value in values:
        colour = (signed and _colour(value)) or _NEUTRAL
        bar = f'<div style="width: {120 * abs(value) / limit:.0f}px; height: 14px; background: rgb{colour}"></div>'
        rows.append([html.escape(str(name)), f"{value:{'+.3g' if signed else '.4g'}}", bar])
    legend = f"{_marked('for', FOR)} {_marked('against', AGAINST)}" if signed else ""
    return _panel(title, _table(rows) + legend)


def text(native: Explanation, row: int, opacity: bool) -> str:
    """Without `opacity`, a word's colour shows only its sign."""
    shown = pieces(native if opacity else replace(native, values=native.values.sign()), row)
    body = "".join(_marked(piece.text, piece.colour) for piece in shown)
    return _panel("Text", f'<p dir="auto" style="white-space: pre-wrap; line-height: 1.7; margin: 0">{body}</p>')


def row(cells: Iterable[tuple[str, str, float]]) -> str:
    """From each column's name, value and weight."""
    return _panel("Row", _table([_marked(name, _colour(weight)), html.escape(value)] for name, value, weight in cells))
