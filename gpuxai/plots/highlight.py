"""A text with each word coloured by its value."""

import html
import sys
from collections.abc import Iterator
from typing import NamedTuple

from gpuxai.core.explanation import Z95, Explanation, Text
from gpuxai.plots import text as wording

# The figures' red and blue, light enough to read black on.
FOR = (214, 96, 77)
AGAINST = (67, 147, 195)
_UNREAD_SHOWN = 300  # characters on either side of what the model reads

# ANSI styles.
_DIM_AND_STRUCK = "2;9"
_BLACK_ON_RGB = "38;2;0;0;0;48;2;{};{};{}"


class Piece(NamedTuple):
    """A stretch of the text: a feature's word, what lies between two, or a part that the model did not read."""

    text: str
    feature: int | None = None
    colour: tuple[int, ...] | None = None
    unread: bool = False


def pieces(explanation: Explanation, row: int) -> Iterator[Piece]:
    """The whole text in order, but for most of a long unread part."""
    if not isinstance(explanation.input, Text):
        raise ValueError("Only a text has words to highlight. Use plot() for this explanation.")
    text, spans, (read_start, read_stop) = explanation.input
    values = explanation.values[row].tolist()
    limit = max(map(abs, values)) or 1.0

    before = text[:read_start]
    if len(before) > _UNREAD_SHOWN:
        before = "…" + before[-_UNREAD_SHOWN:]
    if before:
        yield Piece(before, unread=True)

    position = read_start
    for start, stop, feature in spans:
        yield Piece(text[position:start])
        yield Piece(text[start:stop], feature, _tint(values[feature] / limit))
        position = stop
    yield Piece(text[position:read_stop])

    after = text[read_stop:]
    if len(after) > _UNREAD_SHOWN:
        after = after[:_UNREAD_SHOWN] + "…"
    if after:
        yield Piece(after, unread=True)


def _tint(strength: float) -> tuple[int, ...]:
    """From `AGAINST` at -1, through white, to `FOR` at 1."""
    full = FOR if strength > 0 else AGAINST
    return tuple(round(255 + abs(strength) * (channel - 255)) for channel in full)


def for_terminal(explanation: Explanation, row: int) -> str:
    return "".join(_piece_ansi(piece) for piece in pieces(explanation, row))


def _piece_ansi(piece: Piece) -> str:
    """Each line is styled apart, so that no colour runs on to the terminal's edge."""
    raw_lines = piece.text.replace("\t", " ").replace("\r\n", "\n").split("\n")
    lines = [wording.printable(line, sys.maxsize) for line in raw_lines]
    if piece.unread:
        style = _DIM_AND_STRUCK
    elif piece.colour is not None:
        style = _BLACK_ON_RGB.format(*piece.colour)
    else:
        return "\n".join(lines)
    return "\n".join(f"\x1b[{style}m{line}\x1b[0m" for line in lines)


def to_html(explanation: Explanation) -> str:
    blocks = "".join(_target_html(explanation, row) for row in wording.shown_rows(explanation))
    style = "font-family: system-ui, sans-serif; background: #fff; color: #111; padding: 10px; max-width: 60em"
    # The two classes keep a notebook from reading dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{blocks}</div>'


def _target_html(explanation: Explanation, row: int) -> str:
    headline = html.escape(wording.headline(explanation, row))
    body = "".join(_piece_html(explanation, row, piece) for piece in pieces(explanation, row))
    notes = wording.joined("\n", [wording.caution(explanation, row), *wording.findings(explanation, row)])
    limit = f"{float(explanation.values[row].abs().max()):.3g}"
    scale = (
        f'<span style="background: rgb{AGAINST}; color: #000">&nbsp;-{limit} against&nbsp;</span> '
        f'<span style="background: rgb{FOR}; color: #000">&nbsp;+{limit} for&nbsp;</span>'
    )
    footer = html.escape(wording.footer(explanation, row))
    return (
        f'<p style="margin: 0"><b>{headline}</b></p>'
        f'<p dir="auto" style="white-space: pre-wrap; font-size: 115%; line-height: 1.7; margin: 6px 0">{body}</p>'
        f'<pre style="white-space: pre-wrap; margin: 0 0 6px">{html.escape(notes)}</pre>'
        f'<p style="color: #555; font-size: 0.85em; margin: 0 0 10px">{scale} {footer}</p>'
    )


def _piece_html(explanation: Explanation, row: int, piece: Piece) -> str:
    escaped = html.escape(piece.text)
    if piece.unread:
        return f'<s style="color: #888" title="unread: past what the model reads">{escaped}</s>'
    if piece.feature is None:
        return escaped
    tooltip = f"{float(explanation.values[row, piece.feature]):+.3g}"
    if explanation.stderr is not None and explanation.stderr[row, piece.feature]:
        tooltip += f" ± {Z95 * float(explanation.stderr[row, piece.feature]):.2g}"
    return f'<span style="background: rgb{piece.colour}; border-radius: 3px" title="{tooltip}">{escaped}</span>'
