"""A text with each word coloured by its value."""

import html
from collections.abc import Iterator
from typing import NamedTuple

from gpuxai.core.explanation import Z95, Explanation, Text
from gpuxai.plots import text as words

FOR, AGAINST = (214, 96, 77), (67, 147, 195)  # the figures' red and blue, light enough to read black on
_UNREAD_SHOWN = 300
_MOST_TARGETS = 6


class Piece(NamedTuple):
    text: str
    feature: int | None = None
    colour: tuple[int, ...] | None = None
    unread: bool = False


def pieces(explanation: Explanation, row: int) -> Iterator[Piece]:
    """The whole text in order, but for most of a long unread part."""
    if not isinstance(shown := explanation.input, Text):
        raise ValueError("Only a text has words to highlight. Use plot() for this explanation.")
    values = explanation.values[row].tolist()
    limit = max(map(abs, values)) or 1.0
    end, last = shown.read
    if end:
        yield Piece("…" * (end > _UNREAD_SHOWN) + shown.text[:end][-_UNREAD_SHOWN:], unread=True)
    for start, stop, feature in shown.spans:
        share = values[feature] / limit
        colour = tuple(round(255 + abs(share) * (part - 255)) for part in (FOR if share > 0 else AGAINST))
        yield Piece(shown.text[end:start])
        yield Piece(shown.text[start:stop], feature, colour)
        end = stop
    yield Piece(shown.text[end:last])
    if rest := shown.text[last:]:
        yield Piece(rest[:_UNREAD_SHOWN] + "…" * (len(rest) > _UNREAD_SHOWN), unread=True)


def for_terminal(explanation: Explanation, row: int) -> str:
    parts = []
    for piece in pieces(explanation, row):
        style = "2;9" if piece.unread else piece.colour and "38;2;0;0;0;48;2;{};{};{}".format(*piece.colour)
        lines = (
            words.printable(line.replace("\t", " "), 1 << 62) for line in piece.text.replace("\r\n", "\n").split("\n")
        )
        parts.append("\n".join(f"\x1b[{style}m{line}\x1b[0m" if style else line for line in lines))
    return "".join(parts)


def _piece_html(explanation: Explanation, row: int, piece: Piece) -> str:
    safe = html.escape(piece.text)
    if piece.unread:
        return f'<s style="color: #888" title="unread: past what the model reads">{safe}</s>'
    if piece.feature is None:
        return safe
    value = f"{float(explanation.values[row, piece.feature]):+.3g}"
    if explanation.stderr is not None and (error := float(explanation.stderr[row, piece.feature])):
        value += f" ± {Z95 * error:.2g}"
    return f'<span style="background: rgb{piece.colour}; border-radius: 3px" title="{value}">{safe}</span>'


def to_html(explanation: Explanation) -> str:
    blocks = []
    for row in range(min(len(explanation.targets), _MOST_TARGETS)):
        limit = f"{float(explanation.values[row].abs().max()):.3g}"
        scale = (
            f'<span style="background: rgb{AGAINST}; color: #000">&nbsp;-{limit} against&nbsp;</span> '
            f'<span style="background: rgb{FOR}; color: #000">&nbsp;+{limit} for&nbsp;</span>'
        )
        notes = "; ".join(filter(None, [words.provenance(explanation), words.quality(explanation, row)]))
        body = "".join(_piece_html(explanation, row, piece) for piece in pieces(explanation, row))
        lines = filter(None, [words.caution(explanation, row), *words.findings(explanation, row)])
        blocks.append(
            f'<p style="margin: 0"><b>{html.escape(words.headline(explanation, row))}</b></p>'
            f'<p dir="auto" style="white-space: pre-wrap; font-size: 115%; line-height: 1.7; margin: 6px 0">{body}</p>'
            f'<pre style="white-space: pre-wrap; margin: 0 0 6px">{html.escape(chr(10).join(lines))}</pre>'
            f'<p style="color: #555; font-size: 0.85em; margin: 0 0 10px">{scale} {html.escape(notes)}</p>'
        )
    style = "font-family: system-ui, sans-serif; background: #fff; color: #111; padding: 10px; max-width: 60em"
    # The two classes keep a notebook from reading dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(blocks)}</div>'
