"""`gpuxai.maskers.Text`: the options for hiding words, and the choice between strings and token ids."""

import copy
import functools
import os
from typing import Any, Self

from gpuxai.core.checks import one_of, whole_number
from gpuxai.core.masker import DeviceMasker
from gpuxai.core.method import Method
from gpuxai.core.model import ModelAdapter, TextInput
from gpuxai.io.documents import read_text
from gpuxai.maskers.factory import MaskerFactory
from gpuxai.maskers.text.base import TextMasker
from gpuxai.maskers.text.strings import StringMaskerBuilder
from gpuxai.maskers.text.tokenising import IdMaskerBuilder
from gpuxai.maskers.text.words import SPLITTERS, Splitter

MAX_CHARACTERS = 10_000_000
_UNKNOWN_WORD = "UNKWORDZ"  # the lime package's mask token, which no vocabulary is likely to hold


class Text(MaskerFactory):
    """Cuts a text into words or other pieces, and hides them. A text is a string, or a `Path` to a UTF-8 file.

        explainer = gpuxai.Explainer(model, gpuxai.maskers.Text(tokenizer, features="sentences"))

    Call it on a text to see what the model will be given:

        masker = gpuxai.maskers.Text()("not a bad film")
        masker.render(torch.tensor([[False, True, True, True]]))  # ["a bad film"]

    Args:
        tokenizer: the model's own, which must be one of Hugging Face's fast ones. Each text is then tokenised once,
            and the model is called with `input_ids` and `attention_mask`. A Hugging Face pipeline brings its own.
            Without one, the model is given lists of strings.
        features: "words" by position, "tokens", "sentences", "bag" for one feature per distinct word, or a function
            from a text to (start, stop) offsets.
        fill: "delete" removes a hidden word; "mask" puts `mask_token` in its place.
        mask_token: by default the tokenizer's, or "UNKWORDZ" without one.
        max_length: what the model reads of a text, in tokens, or in words without a tokenizer. The rest is cut off
            before anything is hidden. By default it is the tokenizer's or the model's own limit.
    """

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        features: Splitter = "words",
        fill: str = "delete",
        mask_token: str | None = None,
        max_length: int | None = None,
    ) -> None:
        if not callable(features):
            one_of("features", features, SPLITTERS)
        one_of("fill", fill, ("delete", "mask"))
        if mask_token is not None and fill != "mask":
            raise ValueError("mask_token has no use while words are deleted. Pass fill='mask' with it.")
        if max_length is not None:
            max_length = whole_number("max_length", max_length, 1)
        self._tokenizer = tokenizer
        self._splitter = features
        self._fill = fill
        self._mask_token = mask_token
        self._max_length = max_length

    def __call__(self, text: Any, method: Method | None = None, /) -> TextMasker:
        if isinstance(text, os.PathLike):
            text = read_text(text)
        if not isinstance(text, str):
            remedy = "Use explain_many for several." if isinstance(text, list | tuple) else "Give a string."
            raise TypeError(f"A text to explain is a string, not a {type(text).__name__}. {remedy}")
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"The text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it.")
        return self._builder.build(str(text))  # str() makes a plain string of a subclass, such as NumPy's

    def bind(self, model: ModelAdapter, *, compiled: bool) -> Self:
        builder = self._builder_for(model.text_input, is_scikit_learn=model.is_scikit_learn, compiled=compiled)
        bound = copy.copy(self)
        bound._builder = builder  # noqa: SLF001 (a copy of this object)
        return bound

    @property
    def allows_16_bits(self) -> bool:
        """Only with a tokenizer, as a function of strings may hold no tensor at all."""
        return isinstance(self._builder, IdMaskerBuilder)

    def reference_input(self) -> str:
        return "The first 2 hours were not bad, but we would never pay for it again!"

    def fingerprint(self, reference: DeviceMasker) -> dict[str, Any]:
        """Two tokenizers may agree on every text so far, and differ on the next."""
        if isinstance(self._builder, IdMaskerBuilder):
            return {"vocabulary": self._builder.vocabulary_digest()}
        return {}

    @functools.cached_property
    def _builder(self) -> StringMaskerBuilder | IdMaskerBuilder:
        """That for a model of which nothing is known. `bind` puts the model's own in its place."""
        return self._builder_for(TextInput(), is_scikit_learn=False, compiled=False)

    def _builder_for(
        self, text_input: TextInput, *, is_scikit_learn: bool, compiled: bool
    ) -> StringMaskerBuilder | IdMaskerBuilder:
        tokenizer = text_input.tokenizer if self._tokenizer is None else self._tokenizer
        mask_token = self._mask_token_for(tokenizer)
        max_length = self._max_length or text_input.max_length
        if tokenizer is not None:
            return IdMaskerBuilder(
                self._splitter,
                mask_token,
                max_length,
                tokenizer=tokenizer,
                text_input=text_input,
                fixed_length=compiled,
            )
        if self._splitter == "tokens" or text_input.needs_tokenizer:
            raise TypeError(
                "A Hugging Face model, and features='tokens', need the tokenizer. "
                "Pass it after the model, as in TextExplainer(model, tokenizer), or to maskers.Text."
            )
        return StringMaskerBuilder(self._splitter, mask_token, max_length, is_scikit_learn=is_scikit_learn)

    def _mask_token_for(self, tokenizer: Any) -> str | None:
        """What a hidden word becomes, or None if it is deleted."""
        if self._fill == "delete":
            return None
        if self._mask_token is not None:
            return self._mask_token
        if tokenizer is None:
            return _UNKNOWN_WORD
        return tokenizer.mask_token or tokenizer.unk_token or "[MASK]"
