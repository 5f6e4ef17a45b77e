"""Cutting a text into features."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import regex

from gpuxai.core.explanation import Span
from gpuxai.core.features import MAX_FEATURES

Offsets = tuple[int, int]  # the start and stop of a part of a text, in characters
SpanFinder = Callable[[str], Iterable[Offsets]]
Splitter = str | SpanFinder  # one of SPLITTERS, or the user's function
SPLITTERS = ("words", "tokens", "sentences", "bag")
# The words or tokens that the model may read. Few features can hold many, in a bag of words or in sentences.
MAX_PIECES = 200_000

_WORD_BOUNDARY = regex.compile(r"\b", regex.WORD | regex.V1)  # Unicode's default word boundaries
# To find the boundary between two flags, the search above counts all those before it. So a long run is cut first.
_MANY_FLAGS = regex.compile(r"(?:\p{RI}[\p{WB=Extend}\p{WB=Format}\p{WB=ZWJ}]*+){64}(?=\p{RI})")
_BLANK = regex.compile(r"[\s\ufeff\u200b]*")  # spaces, byte-order marks and zero-width spaces
_SENTENCE = regex.compile(
    # A sentence runs from a character that is not a space to the first of these:
    r"\S.*?(?:"
    # a mark such as ? or !, with any further marks, closing brackets and quotation marks;
    r"\p{SB=STerm}[\p{SB=STerm}\p{SB=ATerm}\p{Pe}\p{Pf}\"']*"
    # a full stop before a space, unless the next word starts in lower case, as after an abbreviation;
    r"|\p{SB=ATerm}[\p{Pe}\p{Pf}\"']*(?=\s++\P{Ll})"
    # the end of the text, or a blank line. Looking only from the start of a run of spaces keeps the time linear.
    r"|(?<=\S)(?=\s*+\Z|[^\S\n]*\n[^\S\n]*\n))",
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


def find_spans(text: str, splitter: Splitter) -> Iterator[Offsets]:
    """Where the text's words, its sentences or a function's pieces are. For tokens, see `token_spans`.

    They are found as they are asked for, so that a caller who stops early pays nothing for the rest of the text.
    """
    if callable(splitter):
        spans = _checked_spans(text, splitter)
    elif splitter == "sentences":
        spans = (match.span() for match in _SENTENCE.finditer(text))
    else:
        spans = _words(text)
    yield from itertools.islice(spans, MAX_PIECES)
    if next(spans, None) is not None:
        raise too_long("words")


def too_long(pieces: str) -> ValueError:
    return ValueError(
        f"The model would read too many {pieces} of this text: the limit is {MAX_PIECES:,}, in up to "
        f"{MAX_FEATURES:,} features. Set max_length to what the model reads, or split the text."
    )


def _words(text: str) -> Iterator[Offsets]:
    cuts = itertools.chain([0], (match.end() for match in _MANY_FLAGS.finditer(text)), [len(text)])
    for start, stop in itertools.pairwise(cuts):
        boundaries = (start + match.start() for match in _WORD_BOUNDARY.finditer(text[start:stop]))
        for span in itertools.pairwise(boundaries):
            if not _BLANK.fullmatch(text, *span):
                yield span


def _checked_spans(text: str, finder: SpanFinder) -> Iterator[Offsets]:
    previous_stop = 0
    for start, stop in finder(text):
        if not previous_stop <= int(start) < int(stop) <= len(text):
            raise ValueError("features= must return (start, stop) offsets into the text, in order and not overlapping.")
        previous_stop = int(stop)
        yield int(start), int(stop)


def as_features(text: str, spans: Iterable[Offsets], splitter: Splitter) -> Split:
    """Make a feature of each span, or in a bag of words, of each distinct piece of text."""
    is_bag = splitter == "bag" or isinstance(splitter, Bag)
    numbered = []
    names: list[str] = []
    feature_of: dict[str, int] = {}
    for start, stop in spans:
        piece = text[start:stop]
        if not (is_bag and piece in feature_of):
            feature_of[piece] = len(names)
            names.append(piece)
        numbered.append(Span(start, stop, feature_of[piece]))
        if len(names) > MAX_FEATURES:
            raise ValueError(
                f"The text has too many features: the limit is {MAX_FEATURES:,}. Use larger ones, such as "
                "features='sentences'; set max_length to what the model reads; or split the text."
            )
    if not names:
        raise ValueError("The text is empty, or holds nothing that the model reads. Give it at least one word.")
    return Split(tuple(numbered), tuple(names))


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
