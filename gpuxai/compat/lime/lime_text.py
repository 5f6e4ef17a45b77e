"""lime's text explainer."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import regex

from gpuxai.compat.lime import markup
from gpuxai.compat.lime.base import (
    Array,
    ByColumn,
    LimeBase,
    Predict,
    Weights,
    choose_labels,
    class_scores,
    explain_all,
    name_classes,
)
from gpuxai.compat.lime.explanation import DomainMapper, Explanation
from gpuxai.core.checks import number_above
from gpuxai.core.explanation import Explanation as Native
from gpuxai.core.explanation import Text
from gpuxai.explainers.text import TextExplainer
from gpuxai.maskers.text.words import Split, as_features, find_spans

Spans = list[tuple[int, int]]

# lime's words, but that marks stay on their letters, and that emoji and the characters of unspaced scripts stand alone.
_ALONE = r"[[\p{Han}\p{Hiragana}\p{Line_Break=SA}\p{Extended_Pictographic}\p{Regional_Indicator}]--[©®™]]"
_WORD = regex.compile(rf"(?={_ALONE})\X|(?:(?!{_ALONE})[\p{{L}}\p{{N}}_][\p{{M}}\u200c\u200d]*)+", regex.V1)


@dataclass(frozen=True)
class IndexedString:
    """An explained text's features, by id."""

    text: Text
    inverse_vocab: Sequence[str]

    def raw_string(self) -> str:
        return self.text.text

    def num_words(self) -> int:
        return len(self.inverse_vocab)

    def word(self, id_: int) -> str:
        return self.inverse_vocab[id_]

    def string_position(self, id_: int) -> Array:
        """Where each of its occurrences starts."""
        return np.array([span.start for span in self.text.spans if span.feature == id_])


@dataclass(frozen=True)
class TextDomainMapper(DomainMapper):
    indexed_string: IndexedString

    def map_exp_ids(self, exp: Weights, positions: bool = False) -> list[tuple[str, float]]:
        words = self.indexed_string
        if positions:
            return [(f"{words.word(id_)}_{'-'.join(map(str, words.string_position(id_)))}", w) for id_, w in exp]
        return [(words.word(id_), weight) for id_, weight in exp]

    def html(self, native: Native, row: int, exp: Weights, text: bool = True, opacity: bool = True) -> str:
        return markup.text(native, row, opacity) if text else ""


class _PlaceExplainer(ByColumn, TextExplainer):
    """One feature for each piece."""


class _BagExplainer(ByColumn, TextExplainer):
    """One feature for each distinct piece, whatever function finds the pieces."""

    def _split(self, text: str) -> Split:
        return as_features(text, find_spans(text, self._splitter), bag=True)


class LimeTextExplainer(LimeBase):
    """`lime.lime_text.LimeTextExplainer`, on `gpuxai.TextExplainer`.

    `split_expression` matches what lies between words, or is a function from a text to its tokens. With `bow`, all
    occurrences of a word are deleted together; without, each is replaced by `mask_string` on its own.
    """

    def __init__(
        self,
        kernel_width: float = 25,
        kernel: Any = None,
        verbose: bool = False,
        class_names: Sequence[Any] | None = None,
        feature_selection: str = "auto",
        split_expression: str | Callable[[str], Iterable[str]] | None = None,
        bow: bool = True,
        mask_string: str | None = None,
        random_state: Any = None,
        char_level: bool = False,
    ) -> None:
        width = number_above("kernel_width", kernel_width, 3) / 100  # lime measures texts in hundredths
        super().__init__(width, kernel, verbose, feature_selection, random_state)
        if bow and mask_string is not None:
            warnings.warn("mask_string has no effect while words are deleted. Pass bow=False with it.", stacklevel=2)
        if char_level and split_expression is not None:
            warnings.warn("split_expression has no effect with char_level=True. Leave one out.", stacklevel=2)
        self.class_names, self.split_expression, self.char_level = class_names, split_expression, char_level
        self.bow, self.mask_string = bow, mask_string

    def explain_instance(
        self,
        text_instance: str,
        classifier_fn: Predict,
        labels: Iterable[int] = (1,),
        top_labels: int | None = None,
        num_features: int = 10,
        num_samples: int = 5000,
        distance_metric: str = "cosine",
        model_regressor: Any = None,
    ) -> Explanation:
        """Explain a text. `classifier_fn` gets lists of strings. `top_labels` overrides `labels`."""
        options = labels, top_labels, num_features, num_samples, distance_metric, model_regressor
        return self._explain_all([text_instance], classifier_fn, *options)[0]

    def _explain_all(
        self,
        texts: Sequence[str],
        predict: Predict,
        labels: Iterable[int] = (1,),
        top_labels: int | None = None,
        num_features: int = 10,
        num_samples: int = 5000,
        distance_metric: str = "cosine",
        model_regressor: Any = None,
    ) -> list[Explanation]:
        method = self._method(num_features, distance_metric, model_regressor)
        if wrong := [text for text in texts if not isinstance(text, str)]:
            raise TypeError(f"A text to explain is a string, not a {type(wrong[0]).__name__}. Give one string.")
        if self.bow:
            explainer: TextExplainer = _BagExplainer(predict, features=self._spans)
        else:
            token = "\0" if self.mask_string is None and self.char_level else self.mask_string
            explainer = _PlaceExplainer(predict, features=self._spans, fill="mask", mask_token=token)
        scores = class_scores(predict, list(texts))
        names = name_classes(explainer, self.class_names, scores.shape[1])
        targets, results = [choose_labels(own, labels, top_labels) for own in scores], []
        for native, own in zip(
            explain_all(explainer, texts, targets, method, num_samples, self.seed), scores, strict=True
        ):
            words = IndexedString(cast(Text, native.input), native.feature_names)
            results.append(result := Explanation(TextDomainMapper(words), "classification", names))
            result.predict_proba = own
            self._fill(result, native, bool(top_labels))
        return results

    def _spans(self, text: str) -> Spans:
        if self.char_level:
            return [(place, place + 1) for place in range(len(text))]
        if self.split_expression is None:
            return [match.span() for match in _WORD.finditer(text)]
        if callable(self.split_expression):
            return _locate(text, self.split_expression(text))
        edges = [0, *(edge for gap in re.finditer(self.split_expression, text) for edge in gap.span()), len(text)]
        return [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]


def _locate(text: str, tokens: Iterable[str]) -> Spans:
    spans, stop = [], 0
    for token in filter(None, tokens):
        if (start := text.find(token, stop)) < 0:
            raise ValueError(
                f"split_expression gave the token {token!r}, which does not come next in the text. "
                "Return the text's own pieces, unchanged and in order."
            )
        spans.append((start, stop := start + len(token)))
    return spans
