"""Tokenising a text, and finding the tokens of each of its features."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

import torch

from gpuxai.core.model import TextInput
from gpuxai.maskers.text.base import masking_record
from gpuxai.maskers.text.ids import IdMasker
from gpuxai.maskers.text.words import (
    MAX_PIECES,
    Offsets,
    Splitter,
    as_features,
    find_spans,
    fit_to_tokens,
    token_spans,
    too_long,
)

# A tokenizer that has no limit reports one of 1e30, which is too great to pass back to it.
_UNLIMITED_LENGTH = 1 << 30
# A tokenizer works through all of a text before it truncates. So a longer one than this is given to it in part.
_FIRST_WINDOW = 1 << 17  # characters
_NOWHERE = (0, 0)  # the span of a token that is never hidden, such as [CLS]
# In an unspaced script, a cut changes no token that is half of so many characters away. Only a run of one or two
# characters can carry a change further, since how it pairs up depends on its whole length.
_SAFE_WINDOW = 1 << 16
_WORD_EDGE = re.compile(r"\w\W|\W\w")
_NOT_SPACE = re.compile(r"\S")


class IdMaskerBuilder:
    """Makes each text's `IdMasker` with a Hugging Face tokenizer. `max_length` is in tokens."""

    def __init__(
        self,
        splitter: Splitter,
        mask_token: str | None,
        max_length: int | None,
        *,
        tokenizer: Any,
        text_input: TextInput,
        fixed_length: bool,
    ) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise TypeError(
                "The tokenizer must be one of Hugging Face's fast ones, which give each token's offsets. With any "
                "other, give a function from a list of strings to scores as the model, and no tokenizer."
            )
        self._splitter = splitter
        self._tokenizer = tokenizer
        self._end_token_id = text_input.end_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self._fixed_length = fixed_length
        self._pads_left = text_input.pads_left
        self._mask_token_id = _mask_token_id(tokenizer, mask_token)

        limits = (max_length, tokenizer.model_max_length, text_input.max_positions, _UNLIMITED_LENGTH)
        self._max_length = min(limit for limit in limits if limit is not None and limit > 0)
        self._masking = masking_record(splitter, mask_token, self._max_length)

        pad_token_ids = (text_input.pad_token_id, tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        self._pad_token_id = next(token_id for token_id in pad_token_ids if token_id is not None)

        self._keywords: tuple[str, ...] = ("input_ids", "attention_mask")
        # Most models can do without token types, as they give a single text type 0 throughout.
        if text_input.needs_token_types and "token_type_ids" in tokenizer.model_input_names:
            self._keywords += ("token_type_ids",)

    def build(self, text: str) -> IdMasker:
        encoded, tokens = self._tokenise(text)
        read = self._part_read(text, tokens)
        # An end token that is written in the text is never hidden, so that all rows of a batch have equally many.
        is_end = [token_id == self._end_token_id for token_id in encoded["input_ids"]]
        tokens = [_NOWHERE if ends else token for token, ends in zip(tokens, is_end, strict=True)]
        spans, span_of_token = fit_to_tokens(self._spans(text, read, tokens), tokens)
        split = as_features(text, spans, self._splitter)

        never_hidden = len(split.names)
        token_features = [never_hidden if span is None else split.spans[span].feature for span in span_of_token]
        return IdMasker(
            text=text,
            read=read,
            split=split,
            masking=self._masking,
            n_end_tokens=sum(is_end),
            keywords=self._keywords,
            encoding=torch.tensor([encoded[keyword] for keyword in self._keywords]),
            token_features=torch.tensor(token_features),
            mask_token_id=self._mask_token_id,
            pad_token_id=self._pad_token_id,
            pads_left=self._pads_left,
            fixed_length=self._fixed_length,
        )

    def vocabulary_digest(self) -> str:
        vocabulary = json.dumps(self._tokenizer.get_vocab(), sort_keys=True)
        return hashlib.sha256(vocabulary.encode()).hexdigest()[:16]

    def _tokenise(self, text: str) -> tuple[Any, list[Offsets]]:
        """The tokenizer's truncated output for the whole text, and where each of its tokens is.

        It is given a window on the end of the text that it keeps. That doubles until the tokens fill the model within
        one half of it, and a word ends in the other half. The cut is then too far away to change them.
        """
        keeps_end = self._tokenizer.truncation_side == "left"
        size = _FIRST_WINDOW
        while True:
            start = max(0, len(text) - size) if keeps_end else 0
            encoded = self._tokenizer(
                text[start : start + size],
                truncation=True,
                max_length=min(self._max_length, MAX_PIECES + 1),
                return_offsets_mapping=True,
                return_special_tokens_mask=True,
                return_attention_mask=True,
            )
            if len(encoded["input_ids"]) > MAX_PIECES:
                raise too_long("tokens")
            tokens = _token_offsets(encoded, start)
            if size >= len(text):
                return encoded, tokens
            read_start, read_stop = self._part_read(text, tokens)
            spare_start = start if keeps_end else size // 2
            spare = text[spare_start : spare_start + size // 2]
            is_cut_safely = _WORD_EDGE.search(spare) or (size >= _SAFE_WINDOW and len(set(spare)) > 2)
            if read_stop - read_start <= size // 2 and is_cut_safely:
                return encoded, tokens
            size *= 2

    def _part_read(self, text: str, tokens: Sequence[Offsets]) -> Offsets:
        """The part of the text that is left after the tokenizer's truncation."""
        if len(tokens) != self._max_length:
            return 0, len(text)
        text_tokens = [(start, stop) for start, stop in tokens if start < stop] or [_NOWHERE]
        if self._tokenizer.truncation_side == "left":
            return text_tokens[0][0], len(text)
        stop = text_tokens[-1][1]
        if not _NOT_SPACE.search(text, stop):  # the text fitted exactly, but for trailing spaces
            return 0, len(text)
        return 0, stop

    def _spans(self, text: str, read: Offsets, tokens: Sequence[Offsets]) -> list[Offsets]:
        if self._splitter == "tokens":
            return token_spans(text, tokens)
        read_start, read_stop = read
        spans = find_spans(text[read_start:read_stop], self._splitter)
        return [(read_start + start, read_start + stop) for start, stop in spans]


def _token_offsets(encoded: Any, shift: int) -> list[Offsets]:
    """Where each token is in the text, given that the tokenizer saw it from `shift` on."""
    marked = zip(encoded["offset_mapping"], encoded["special_tokens_mask"], strict=True)
    return [_NOWHERE if is_special else (shift + start, shift + stop) for (start, stop), is_special in marked]


def _mask_token_id(tokenizer: Any, mask_token: str | None) -> int | None:
    if mask_token is None:
        return None
    token_id: int | None = tokenizer.get_vocab().get(mask_token)
    if token_id is None:
        raise ValueError(f"mask_token {mask_token!r} is not one token of this tokenizer. Choose one that is.")
    return token_id
