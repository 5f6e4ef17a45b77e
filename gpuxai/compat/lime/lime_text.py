"""lime's text explainer."""

import itertools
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
from gpuxai.maskers.text.words import Bag, Offsets

# The default words are lime's, which are runs of letters, digits and underscores, with two changes. Combining marks
# and joiners stay on their letters. An emoji, or a character of a script without spaces, is a word by itself.
_STANDS_ALONE = r"[[\p{Han}\p{Hiragana}\p{Line_Break=SA}\p{Extended_Pictographic}\p{Regional_Indicator}]--[©®™]]"
_LETTER_WITH_MARKS = r"[\p{L}\p{N}_][\p{M}\u200c\u200d]*"
_WORD = regex.compile(rf"(?={_STANDS_ALONE})\X|(?:(?!{_STANDS_ALONE}){_LETTER_WITH_MARKS})+", regex.V1)

_DISTANCE_SCALE = 100  # lime multiplies a text's cosine distances by this, so its kernel widths are as much greater
_LEAST_KERNEL_WIDTH = 3  # on that scale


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
    """One text's words."""

    indexed_string: IndexedString

    def map_exp_ids(self, exp: Weights, positions: bool = False) -> list[tuple[str, float]]:
        """With `positions`, each word is followed by its offsets, as in "film_4-27"."""
        named = []
        for id_, weight in exp:
            name = self.indexed_string.word(id_)
            if positions:
                name += "_" + "-".join(map(str, self.indexed_string.string_position(id_)))
            named.append((name, weight))
        return named

    def html(self, native: Native, row: int, exp: Weights, text: bool = True, opacity: bool = True) -> str:
        return markup.text(native, row, opacity) if text else ""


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
        width = number_above("kernel_width", kernel_width, _LEAST_KERNEL_WIDTH) / _DISTANCE_SCALE
        super().__init__(width, kernel, verbose, feature_selection, random_state)
        if bow and mask_string is not None:
            warnings.warn("mask_string has no effect while words are deleted. Pass bow=False with it.", stacklevel=2)
        if char_level and split_expression is not None:
            warnings.warn("split_expression has no effect with char_level=True. Leave one out.", stacklevel=2)
        self.class_names = class_names
        self.split_expression = split_expression
        self.char_level = char_level
        self.bow = bow
        self.mask_string = mask_string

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
        return self.explain_instances([text_instance], classifier_fn, *options)[0]

    def explain_instances(
        self,
        texts: Sequence[str],
        classifier_fn: Predict,
        labels: Iterable[int] = (1,),
        top_labels: int | None = None,
        num_features: int = 10,
        num_samples: int = 5000,
        distance_metric: str = "cosine",
        model_regressor: Any = None,
    ) -> list[Explanation]:
        """`explain_instance` for several texts, which share the model's batches. lime has no such method."""
        method = self._method(num_features, distance_metric, model_regressor)
        for text in texts:
            if not isinstance(text, str):
                raise TypeError(f"A text to explain is a string, not a {type(text).__name__}. Give one string.")

        explainer = self._explainer(classifier_fn)
        scores = class_scores(classifier_fn, list(texts))
        class_names = name_classes(explainer, self.class_names, scores.shape[1])
        targets = [choose_labels(text_scores, labels, top_labels) for text_scores in scores]
        natives = explain_all(explainer, texts, targets, method, num_samples, self.seed)

        results = []
        for text_scores, native in zip(scores, natives, strict=True):
            words = IndexedString(cast(Text, native.input), native.feature_names)
            result = Explanation(TextDomainMapper(words), "classification", class_names)
            self._fill(result, native, ranked=bool(top_labels))
            result.predict_proba = text_scores
            results.append(result)
        return results

    def _explainer(self, classifier_fn: Predict) -> TextExplainer:
        if self.bow:
            return TextExplainer(classifier_fn, features=Bag(self._spans))
        mask_token = self.mask_string
        if mask_token is None and self.char_level:
            mask_token = "\0"  # lime's default for a hidden character
        return TextExplainer(classifier_fn, features=self._spans, fill="mask", mask_token=mask_token)

    def _spans(self, text: str) -> list[Offsets]:
        if self.char_level:
            return list(itertools.pairwise(range(len(text) + 1)))
        if self.split_expression is None:
            return [match.span() for match in _WORD.finditer(text)]
        if callable(self.split_expression):
            return _spans_of_tokens(text, self.split_expression(text))
        return _spans_between(text, self.split_expression)


def _spans_between(text: str, separator: str) -> list[Offsets]:
    """The parts of a text that lie between the matches of a regular expression."""
    gaps = [match.span() for match in re.finditer(separator, text)]
    starts = [0, *(gap_stop for _, gap_stop in gaps)]
    stops = [*(gap_start for gap_start, _ in gaps), len(text)]
    return [(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]


def _spans_of_tokens(text: str, tokens: Iterable[str]) -> list[Offsets]:
    """Find each token in the text, after the one before it. Empty tokens are passed over."""
    spans = []
    stop = 0
    for token in filter(None, tokens):
        start = text.find(token, stop)
        if start < 0:
            raise ValueError(
                f"split_expression gave the token {token!r}, which does not come next in the text. "
                "Return the text's own pieces, unchanged and in order."
            )
        stop = start + len(token)
        spans.append((start, stop))
    return spans
