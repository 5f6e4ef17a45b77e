"""Cutting a text into features."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import regex

from gpuxai.core.explanation import Span

Splitter = str | Callable[[str], Iterable[tuple[int, int]]]
SPLITTERS = ("words", "tokens", "sentences", "bag")

_BOUNDARY = regex.compile(r"\b", regex.WORD | regex.V1)  # Unicode's default word boundaries
_SENTENCE = regex.compile(
    r"\S.*?(?:\p{SB=STerm}[\p{SB=STerm}\p{SB=ATerm}\p{Pe}\p{Pf}\"']*"
    r"|\p{SB=ATerm}[\p{Pe}\p{Pf}\"']*(?=\s++\P{Ll})|(?=\s*+\Z|[^\S\n]*\n[^\S\n]*\n))",
    regex.DOTALL,
)
_BLANK = regex.compile(r"[\s\ufeff\u200b]*")


@dataclass(frozen=True)
class Split:
    """A text's spans in order. Several may belong to one feature, and what lies between them is never hidden."""

    spans: tuple[Span, ...]
    names: tuple[str, ...]  # one per feature


def joins_a_word(piece: str) -> bool:
    """Whether this would become part of a word that stood just before it."""
    return len(_BOUNDARY.findall("a" + piece[:1])) == 2


def find_spans(text: str, splitter: Splitter) -> list[tuple[int, int]]:
    if callable(splitter):
        spans = [(int(start), int(stop)) for start, stop in splitter(text)]
        edges = [0, *(edge for span in spans for edge in span), len(text)]
        if edges != sorted(edges) or any(start == stop for start, stop in spans):
            raise ValueError("features= must return (start, stop) offsets into the text, in order and not overlapping.")
        return spans
    if splitter == "sentences":
        return [match.span() for match in _SENTENCE.finditer(text)]
    edges = [match.start() for match in _BOUNDARY.finditer(text)]
    return [span for span in itertools.pairwise(edges) if not _BLANK.fullmatch(text, *span)]


def as_features(text: str, spans: Sequence[tuple[int, int]], bag: bool) -> Split:
    """A feature for each span, or in a bag for each distinct piece of text."""
    if not spans:
        raise ValueError("The text is empty, or holds nothing that the model reads. Give it at least one word.")
    pieces = [text[start:stop] for start, stop in spans]
    names = tuple(dict.fromkeys(pieces) if bag else pieces)
    places = {name: place for place, name in enumerate(names)}
    owners = [places[piece] for piece in pieces] if bag else range(len(pieces))
    return Split(tuple(Span(*span, owner) for span, owner in zip(spans, owners, strict=True)), names)


def fit_to_tokens(
    spans: Sequence[tuple[int, int]], tokens: Sequence[tuple[int, int]]
) -> tuple[list[tuple[int, int]], list[int]]:
    """The spans that whole tokens can hide, and each token's span, or -1.

    Spans that share a token become one, and those that the tokenizer dropped are left out.
    """
    starts, stops = np.array(spans, int).reshape(-1, 2).T
    fitted: list[tuple[int, int]] = []
    places = []
    for start, stop in tokens:
        first, last = int(stops.searchsorted(start, "right")), int(starts.searchsorted(stop, "left")) - 1
        if start == stop or first > last:
            places.append(-1)
            continue
        shared = fitted and spans[first][0] < fitted[-1][1]
        fitted.append((fitted.pop()[0] if shared else spans[first][0], spans[last][1]))
        places.append(len(fitted) - 1)
    return fitted, places


def token_spans(text: str, tokens: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """The tokens' own spans, without spaces. The bytes of one character are several tokens, but one span."""
    spans: list[tuple[int, int]] = []
    for start, stop in tokens:
        start = max(stop - len(text[start:stop].lstrip()), spans[-1][1] if spans else 0)
        spans += [(start, stop)] * (start < stop)
    return spans
