"""Hiding the words of a text, for a model that takes strings."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpuxai.core.features import Features, usual_budget
from gpuxai.core.masker import Format, Rows
from gpuxai.maskers.text.base import TextMasker, masking_record
from gpuxai.maskers.text.words import Splitter, as_features, find_spans, joins_a_word

# A function of strings is fitted by plain regression, which needs more masks than the surrogate does.
_LEAST_DEFAULT_BUDGET = 2048
# An unknown function may hold a transformer, whose memory grows with every word in the batch.
_WORDS_PER_BATCH = 1 << 13
_WORDS_PER_SCIKIT_LEARN_BATCH = 1 << 17


class _Spellings(NamedTuple):
    """How a span is written, together with the gap before it, in each case that a mask can put it in."""

    hidden: str
    kept: str
    kept_after_hidden: str
    kept_first: str  # every span before it is hidden


_KEPT_FIRST = _Spellings._fields.index("kept_first")


@dataclass(frozen=True, kw_only=True, eq=False)
class StringMasker(TextMasker):
    """Renders each mask as a string.

    Each span's spellings are worked out once, so rendering a batch is a table look-up and one `join` for each row.
    """

    mask_token: str | None  # what a hidden word becomes; None deletes it
    tidy_spaces: bool  # a deleted word takes its space along, and no two words ever run together
    words_per_batch: int

    @functools.cached_property
    def features(self) -> Features:
        budget = usual_budget(len(self.split.names), _LEAST_DEFAULT_BUDGET)
        return self._features(default_budget=budget, cheap=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.split.spans),)

    def batch_size(self, device: torch.device) -> int:
        return max(1, self.words_per_batch // len(self.split.spans))

    def order(self, masks: Tensor) -> Tensor | None:
        """The longest first, since a function that pads its batch then pads little."""
        if self.mask_token is not None:
            return None
        n_kept = np.einsum("md,d->m", masks.numpy(), np.bincount(self._span_features))
        return torch.from_numpy((-n_kept).argsort(kind="stable"))

    def renderer(self, format: Format) -> Callable[[Rows], list[str]]:
        ending = self.text[self.split.spans[-1].stop : self.read[1]]
        every_span = np.arange(len(self.split.spans))

        def render(rows: Rows) -> list[str]:
            kept = rows.host_masks.numpy()[:, self._span_features]  # [B, spans]
            # Each span's case is an index into its _Spellings: 0 if hidden, 1 if kept, 2 if kept after a hidden one.
            cases = kept.astype(np.intp)
            cases[:, 1:] += kept[:, 1:] & ~kept[:, :-1]
            first_kept = kept.argmax(1)
            cases[np.arange(len(kept)), first_kept] = np.where(kept.any(1), _KEPT_FIRST, 0)
            pieces_by_row = self._spellings[cases, every_span].tolist()
            return ["".join(pieces) + ending for pieces in pieces_by_row]

        return render

    def join(self, parts: Sequence[list[str]]) -> list[str]:
        return list(itertools.chain.from_iterable(parts))

    @functools.cached_property
    def _span_features(self) -> NDArray[np.intp]:
        return np.array([span.feature for span in self.split.spans])

    @functools.cached_property
    def _spellings(self) -> NDArray[Any]:
        """The strings of each span's `_Spellings`, as `[4, spans]`."""
        spellings = []
        previous_stop = 0
        for index, (start, stop, _) in enumerate(self.split.spans):
            gap = self.text[previous_stop:start]
            piece = self.text[start:stop]
            previous_stop = stop

            kept = gap + piece
            if self.mask_token is not None:
                hidden = gap + self._spaced(self.mask_token, gap, start, stop)
                spellings.append(_Spellings(hidden, kept, kept, kept))
            elif self.tidy_spaces and gap in ("", " "):
                spellings.append(_deleted_with_its_space(gap, piece, starts_text=index == 0))
            else:  # the gap stays, as it may be a line break or the user's own separator
                spellings.append(_Spellings(gap, kept, kept, kept))
        return np.array(spellings, object).T

    def _spaced(self, mask_token: str, gap: str, start: int, stop: int) -> str:
        """The mask token for a span, with a space on each side where it would become part of the next word."""
        if not (self.tidy_spaces and joins_a_word(mask_token)):
            return mask_token
        if start > 0 and not gap:
            mask_token = " " + mask_token
        if stop < self.read[1] and joins_a_word(self.text[stop]):
            mask_token = mask_token + " "
        return mask_token


def _deleted_with_its_space(gap: str, piece: str, starts_text: bool) -> _Spellings:
    """The spellings of a span whose gap is one space or nothing."""
    kept = gap + piece
    kept_after_hidden = kept
    if joins_a_word(piece):  # deleting the hyphen from "well-made" must not give "wellmade"
        kept_after_hidden = " " + piece
    kept_first = kept if starts_text else piece
    return _Spellings("", kept, kept_after_hidden, kept_first)


class StringMaskerBuilder:
    """Makes each text's `StringMasker`. `max_length` is in words."""

    def __init__(
        self, splitter: Splitter, mask_token: str | None, max_length: int | None, *, is_scikit_learn: bool
    ) -> None:
        self._splitter = splitter
        self._mask_token = mask_token
        self._max_length = max_length
        self._words_per_batch = _WORDS_PER_SCIKIT_LEARN_BATCH if is_scikit_learn else _WORDS_PER_BATCH
        self._masking = masking_record(splitter, mask_token, max_length)

    def build(self, text: str) -> StringMasker:
        read_text = self._truncated(text)
        spans = find_spans(read_text, self._splitter)
        return StringMasker(
            text=text,
            read=(0, len(read_text)),
            split=as_features(read_text, spans, self._splitter),
            masking=self._masking,
            mask_token=self._mask_token,
            tidy_spaces=not callable(self._splitter),  # whatever lies between a user's own spans stays as it is
            words_per_batch=self._words_per_batch,
        )

    def _truncated(self, text: str) -> str:
        if self._max_length is None:
            return text
        words = list(itertools.islice(find_spans(text, "words"), self._max_length + 1))
        if len(words) <= self._max_length:
            return text
        _, stop = words[self._max_length - 1]
        return text[:stop]
