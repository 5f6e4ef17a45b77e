"""Cutting a text into features."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import regex

from gpuxai.core.explanation import Span

Offsets = tuple[int, int]  # the start and stop of a part of a text, in characters
SpanFinder = Callable[[str], Iterable[Offsets]]
Splitter = str | SpanFinder  # one of SPLITTERS, or the user's function
SPLITTERS = ("words", "tokens", "sentences", "bag")

_WORD_BOUNDARY = regex.compile(r"\b", regex.WORD | regex.V1)  # Unicode's default word boundaries
_BLANK = regex.compile(r"[\s\ufeff\u200b]*")  # spaces, byte-order marks and zero-width spaces
_SENTENCE = regex.compile(
    # A sentence runs from a character that is not a space to the first of these:
    r"\S.*?(?:"
    # a mark such as ? or !, with any further marks, closing brackets and quotation marks;
    r"\p{SB=STerm}[\p{SB=STerm}\p{SB=ATerm}\p{Pe}\p{Pf}\"']*"
    # a full stop before a space, unless the next word starts in lower case, as after an abbreviation;
    r"|\p{SB=ATerm}[\p{Pe}\p{Pf}\"']*(?=\s++\P{Ll})"
    # the end of the text, or a blank line.
    r"|(?=\s*+\Z|[^\S\n]*\n[^\S\n]*\n))",
    regex.DOTALL,
)


@dataclass(frozen=True)
class Bag:
    """A splitter that makes a bag of words from any function's spans: equal pieces of text are one feature."""

    find_spans: SpanFinder

    def __call__(self, text: str) -> Iterable[Offsets]:
        return self.find_spans(text)


@dataclass(frozen=True)
class Split:
    """A text's spans in order. Several may belong to one feature, and what lies between them is never hidden."""

    spans: tuple[Span, ...]
    names: tuple[str, ...]  # one per feature


def splitter_name(splitter: Splitter) -> str:
    """What an explanation's record calls the splitter."""
    if isinstance(splitter, str):
        return splitter
    if isinstance(splitter, Bag):
        return splitter_name(splitter.find_spans)
    return getattr(splitter, "__name__", "custom")


def joins_a_word(piece: str) -> bool:
    """Whether this would become part of a word that stood just before it."""
    # If it would, "a" and its first character are one word, with a boundary at either end and none between.
    return len(_WORD_BOUNDARY.findall("a" + piece[:1])) == 2


def find_spans(text: str, splitter: Splitter) -> list[Offsets]:
    """Where the text's words, its sentences or a function's pieces are. For tokens, see `token_spans`."""
    if callable(splitter):
        return _checked_spans(text, splitter)
    if splitter == "sentences":
        return [match.span() for match in _SENTENCE.finditer(text)]
    boundaries = [match.start() for match in _WORD_BOUNDARY.finditer(text)]
    return [span for span in itertools.pairwise(boundaries) if not _BLANK.fullmatch(text, *span)]


def _checked_spans(text: str, finder: SpanFinder) -> list[Offsets]:
    spans = [(int(start), int(stop)) for start, stop in finder(text)]
    edges = [0, *itertools.chain.from_iterable(spans), len(text)]
    if edges != sorted(edges) or any(start == stop for start, stop in spans):
        raise ValueError("features= must return (start, stop) offsets into the text, in order and not overlapping.")
    return spans


def as_features(text: str, spans: Sequence[Offsets], splitter: Splitter) -> Split:
    """Make a feature of each span, or in a bag of words, of each distinct piece of text."""
    if not spans:
        raise ValueError("The text is empty, or holds nothing that the model reads. Give it at least one word.")
    pieces = [text[start:stop] for start, stop in spans]
    if splitter == "bag" or isinstance(splitter, Bag):
        names = tuple(dict.fromkeys(pieces))
        feature_of = {name: feature for feature, name in enumerate(names)}
        features = [feature_of[piece] for piece in pieces]
    else:
        names = tuple(pieces)
        features = list(range(len(pieces)))
    numbered = (Span(*span, feature) for span, feature in zip(spans, features, strict=True))
    return Split(tuple(numbered), names)


def token_spans(text: str, tokens: Sequence[Offsets]) -> list[Offsets]:
    """A span for each token, without its leading spaces.

    A byte-level tokenizer may cut one character into several tokens. Only the first of those gets a span.
    """
    spans = []
    previous_stop = 0
    for start, stop in tokens:
        after_spaces = stop - len(text[start:stop].lstrip())
        start = max(after_spaces, previous_stop)
        if start < stop:
            spans.append((start, stop))
            previous_stop = stop
    return spans


def fit_to_tokens(spans: Sequence[Offsets], tokens: Sequence[Offsets]) -> tuple[list[Offsets], list[int | None]]:
    """Adjust spans so that each can be hidden by hiding whole tokens.

    Spans that share a token become one, and those that the tokenizer dropped are left out.

    Returns:
        The new spans, and for each token the index of its span, or None if it lies in none.
    """
    starts, stops = np.array(spans, int).reshape(-1, 2).T
    fitted: list[Offsets] = []
    span_of_token: list[int | None] = []
    for token_start, token_stop in tokens:
        # The token overlaps the spans from `first` to `last`.
        first = int(stops.searchsorted(token_start, "right"))
        last = int(starts.searchsorted(token_stop, "left")) - 1
        if token_start == token_stop or first > last:
            span_of_token.append(None)
            continue
        start, stop = spans[first][0], spans[last][1]
        if fitted and start < fitted[-1][1]:  # it continues the previous token's span
            start = fitted.pop()[0]
        fitted.append((start, stop))
        span_of_token.append(len(fitted) - 1)
    return fitted, span_of_token
