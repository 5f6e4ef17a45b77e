"""Explaining text models."""

import functools
import os
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from gpuxai.core.checks import one_of, whole_number
from gpuxai.core.explanation import Text
from gpuxai.engine.devices import best_device
from gpuxai.engine.model import Model, predict_function
from gpuxai.engine.outputs import Output, Target, to_scores
from gpuxai.explainers.base import ClassNames, Explainer
from gpuxai.explainers.pipeline import Item
from gpuxai.explainers.request import Request
from gpuxai.io.documents import read_text
from gpuxai.maskers.text.ids import IdReader, Tokenising
from gpuxai.maskers.text.strings import StringMasker, TextMasker
from gpuxai.maskers.text.words import SPLITTERS, Split, Splitter, as_features, find_spans
from gpuxai.models.pretrained import class_names_of, load_text_classifier

MAX_CHARACTERS = 10_000_000


def _pipeline_output(pipeline: Any) -> str:
    """The output that equals a Hugging Face pipeline's scores."""
    if type(pipeline).__name__ != "TextClassificationPipeline":
        raise TypeError(
            f"A {type(pipeline).__name__} gives no fixed row of scores. Wrap it in a function from a list of strings "
            "to the scores that you want explained."
        )
    config = pipeline.model.config
    chosen = pipeline._postprocess_params.get("function_to_apply") or getattr(config, "function_to_apply", None)
    if chosen is None and config.problem_type != "regression":
        return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"
    name = str(getattr(chosen, "value", chosen)).lower()
    return name if name in ("sigmoid", "softmax") else "raw"


def _reduced(output: Callable[[Any], Any], returned: Any, n_rows: int) -> Tensor:
    return to_scores(output(returned), n_rows)


class _Applied:
    """Stands for a function of the model's output that the reader of ids has already applied."""

    def __init__(self, output: Callable[[Any], Any]) -> None:
        self.__name__ = getattr(output, "__name__", type(output).__name__)

    def __call__(self, scores: Tensor) -> Tensor:
        return scores


class TextExplainer(Explainer):
    """Explains a model's predictions by the words of a text: a string, or a `Path` to a UTF-8 file.

    Args:
        model: a Hugging Face model or pipeline, a scikit-learn pipeline, or any function from a list of strings to
            scores.
        tokenizer: the model's own. The text is then tokenised once, and the model is called with `input_ids` and
            `attention_mask`.
        features: "words" by position, "tokens", "sentences", "bag" for one feature per distinct word, or a function
            from a text to (start, stop) offsets.
        fill: "delete" removes a hidden word; "mask" puts `mask_token` in its place.
        mask_token: by default the tokenizer's, or "UNKWORDZ" without one.
        max_length: what the model reads of a text, in tokens, or in words without a tokenizer. The rest is cut off
            first. By default it is the tokenizer's own limit.
        output, class_names, device, precision, batch_size, compile: as for `ImageExplainer`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        features: Splitter = "words",
        fill: str = "delete",
        mask_token: str | None = None,
        max_length: int | None = None,
        output: Output = "raw",
        class_names: ClassNames | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        compile: bool = False,
    ) -> None:
        given = model
        if type(model).__module__.startswith("transformers.pipelines"):
            output = _pipeline_output(model) if output == "raw" else output
            max_length = max_length or model._preprocess_params.get("max_length")
            model, tokenizer = model.model, tokenizer or model.tokenizer
        config = getattr(model, "config", None)
        if output == "probability" and getattr(config, "problem_type", None) == "multi_label_classification":
            output = "sigmoid"
        if not callable(features):
            one_of("features", features, SPLITTERS)
        one_of("fill", fill, ("delete", "mask"))
        if mask_token is not None and fill != "mask":
            raise ValueError("mask_token has no use while words are deleted. Pass fill='mask' with it.")
        if tokenizer is None and (features == "tokens" or hasattr(config, "vocab_size")):
            raise TypeError("A Hugging Face model, and features='tokens', need the tokenizer. Pass it after the model.")
        if fill == "mask" and mask_token is None:
            mask_token = "UNKWORDZ" if tokenizer is None else tokenizer.mask_token or tokenizer.unk_token or "[MASK]"
        self._max_length = None if max_length is None else whole_number("max_length", max_length, 1)
        self._splitter, self._mask_token = features, mask_token

        if tokenizer is None:
            self._tokenising = None
            function, classes = predict_function(model), None
            precision = "full" if precision == "auto" else precision  # a function of strings may hold no tensor at all
        else:
            self._tokenising = Tokenising(tokenizer, model, self._max_length, mask_token)
            classifies = type(model).__name__.endswith("ForSequenceClassification")
            classes = class_names_of(config) if classifies and not callable(output) else None
            if classifies and getattr(config, "pad_token_id", 0) is None:  # a decoder then refuses any larger batch
                batch_size = 1
            reduce = functools.partial(_reduced, output) if callable(output) else None
            function = IdReader(model, self._tokenising.keywords, reduce)
            output = _Applied(output) if callable(output) else output
        options: dict[str, Any] = {"device": device, "precision": precision, "batch_size": batch_size}
        running = Model(function, output=output, compile=compile, **options)
        running.gives_logits |= tokenizer is not None and classes is not None
        super().__init__(given, running, classes if class_names is None else class_names)
        self._masking = {
            "features": features if isinstance(features, str) else getattr(features, "__name__", "custom"),
            "fill": fill if mask_token is None else mask_token,
            "max_length": self._tokenising.max_length if self._tokenising else self._max_length,
        }

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], **options: Any) -> Self:
        """Load a Hugging Face classifier, by its id or folder, to explain its probabilities.

        `options` are the constructor's. `device` is CUDA where there is one.
        """
        device = best_device(options.pop("device", None))
        trial: dict[str, Any] = options | {"features": "words"}
        cls(len, **trial)  # report a bad option before a long download
        loaded = load_text_classifier(os.fspath(name))
        return cls(loaded.model.eval().to(device), loaded.preprocess, **loaded.options(options))

    def _witness(self) -> str:
        return "The first 2 hours were not bad, but we would never pay for it again!"

    def _prepare(self, text: Any, target: Target, request: Request) -> Item:
        text = read_text(text) if isinstance(text, os.PathLike) else text
        if not isinstance(text, str):
            remedy = "Use explain_many for several." if isinstance(text, list | tuple) else "Give a string."
            raise TypeError(f"A text to explain is a string, not a {type(text).__name__}. {remedy}")
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"The text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it.")
        masker, read = self._read(text := str(text))
        return Item(
            masker=masker,
            budget=request.budget_for(masker),
            feature_names=masker.split.names,
            target=target,
            masking=self._masking,
            input=Text(text, masker.split.spans, read),
        )

    def _read(self, text: str) -> tuple[TextMasker, tuple[int, int]]:
        if self._tokenising is not None:
            return self._tokenising.read(text, self._splitter, fixed_length=self._model.compile)
        if self._max_length is not None and len(words := find_spans(text, "words")) > self._max_length:
            text = text[: words[self._max_length - 1][1]]
        masker = StringMasker(
            split=self._split(text),
            text=text,
            stand_in=self._mask_token,
            tidy=not callable(self._splitter),
            # An unknown function may hold a transformer, whose memory grows with every word in the batch.
            words_per_batch=1 << (17 if hasattr(self._model.estimator, "get_params") else 13),
        )
        return masker, (0, len(text))

    def _split(self, text: str) -> Split:
        return as_features(text, find_spans(text, self._splitter), self._splitter == "bag")
