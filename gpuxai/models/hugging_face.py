"""Hugging Face's models and pipelines, whose configuration says what they read and what they give."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from gpuxai.core.model import Output, ScoreKind, TextInput
from gpuxai.models.function import FunctionModel
from gpuxai.models.torch_module import TorchModel, owner_of

_MULTI_LABEL = "multi_label_classification"
# The heads that give one row of logits for each input, by the end of their classes' names.
_CLASSIFYING_HEADS = (
    "AudioClassification",
    "ImageClassification",
    "ImageClassificationWithTeacher",
    "SequenceClassification",
    "VideoClassification",
)
_KNOWN_SETTINGS = ("model_type", "vocab_size", "max_position_embeddings", "pad_token_id", "problem_type")


def is_pipeline(model: Any) -> bool:
    return type(model).__module__.startswith("transformers.pipelines")


def has_config(model: Any) -> bool:
    """By the configuration and not by the class, so that a wrapped, compiled or exported model counts too."""
    config = getattr(model, "config", None)
    return any(hasattr(config, name) for name in _KNOWN_SETTINGS)


def class_names_of(config: Any) -> list[str]:
    return [config.id2label[index] for index in range(config.num_labels)]


def pad_token_id_of(config: Any) -> int | None:
    """Some configurations have no such setting, and some write -1 for none."""
    token_id: int | None = getattr(config, "pad_token_id", None)
    return None if token_id is None or token_id < 0 else token_id


def head_in_name(class_name: str) -> str:
    """The part of a name such as BertForSequenceClassification that says what the model gives."""
    return class_name.rpartition("For")[2]


def _head_of(model: Any) -> str | None:
    """The head of the Hugging Face class that this model is, extends, or wraps by compiling or by PEFT."""
    model = getattr(model, "_orig_mod", model)
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    for kind in type(model).__mro__:
        if kind.__module__.startswith(("transformers.models.", "transformers_modules.")):  # the second is hub code
            return head_in_name(kind.__name__)
    return None


def _takes_attention_mask(model: Any) -> bool:
    """A few of Hugging Face's own architectures, such as FNet, have no use for one."""
    if not type(model).__module__.startswith("transformers."):
        return True
    parameters = inspect.signature(model.forward).parameters.values()
    return any(each.name == "attention_mask" or each.kind is each.VAR_KEYWORD for each in parameters)


class HuggingFaceModel(FunctionModel):
    """Any callable with a Hugging Face configuration."""

    def __init__(self, given: Any, function: Any, output: Output) -> None:
        super().__init__(given, function, output)
        model = owner_of(function)
        self._config = model.config
        self.has_independent_columns = self._setting("problem_type") == _MULTI_LABEL
        head = _head_of(model)
        if self._setting("problem_type") == "regression":
            self.known_kind = ScoreKind.AMOUNTS
        elif head in _CLASSIFYING_HEADS:
            self.known_kind = ScoreKind.LOGITS

        classifies_texts = head == "SequenceClassification"
        self._scores_are_classes = classifies_texts and not callable(output)
        pad_token_id = pad_token_id_of(self._config)
        if classifies_texts and pad_token_id is None:
            self.max_batch_size = 1  # a decoder finds each row's last token by the padding, or refuses a larger batch
        self._takes_attention_mask = _takes_attention_mask(model)
        end_token_id = self._setting("eos_token_id")
        self.text_input = TextInput(
            needs_tokenizer=hasattr(self._config, "vocab_size"),
            max_positions=self._max_positions(),
            pad_token_id=pad_token_id,
            end_token_id=end_token_id if isinstance(end_token_id, int) else None,  # some list several
            pads_left=self._setting("summary_type") == "last",
            needs_token_types=self._setting("model_type") == "xlnet",  # in other models, one text has type 0 throughout
        )

    def _setting(self, name: str) -> Any:
        """Each architecture has its own settings, so any may be absent."""
        return getattr(self._config, name, None)

    def _max_positions(self) -> int | None:
        positions: int = self._setting("max_position_embeddings") or 0
        layers = () if self.module is None else self.module.named_modules()
        for name, layer in layers:
            if name.endswith("position_embeddings") and getattr(layer, "padding_idx", None) is not None:
                positions -= layer.padding_idx + 1  # as in RoBERTa, positions start after the padding's
        return positions if positions > 0 else None

    @property
    def units(self) -> str:
        return "sigmoid" if self.output == "probability" and self.has_independent_columns else super().units

    @property
    def class_names(self) -> Sequence[Any] | None:
        return class_names_of(self._config) if self._scores_are_classes else super().class_names

    def call(self, function: Callable[..., Any], batch: Any) -> Any:
        # A mapping is what a tokenizer or a processor makes. Every model of Hugging Face's own has a model_type.
        if isinstance(batch, Mapping) and self._setting("model_type") is not None:
            if not self._takes_attention_mask:  # the probe then finds that it feels padding, and gives it none
                batch = {keyword: value for keyword, value in batch.items() if keyword != "attention_mask"}
            return function(**batch)
        return super().call(function, batch)


class HuggingFaceModule(HuggingFaceModel, TorchModel):
    """The usual case: one that is also a PyTorch module."""


class HuggingFacePipeline(HuggingFaceModule):
    """A text classification pipeline. Its model is called directly, and gives the pipeline's own scores."""

    def __init__(self, pipeline: Any, output: Output) -> None:
        if type(pipeline).__name__ != "TextClassificationPipeline":
            raise TypeError(
                f"A {type(pipeline).__name__} gives no fixed row of scores. Wrap it in a function from a list of "
                "strings to the scores that you want explained."
            )
        super().__init__(pipeline, pipeline.model, _pipeline_output(pipeline) if output == "raw" else output)
        if output == "raw" and self.output != "raw":  # the pipeline takes them for logits, whatever the problem_type
            self.known_kind = ScoreKind.LOGITS
        max_length = pipeline._preprocess_params.get("max_length")  # noqa: SLF001  # a pipeline keeps it nowhere else
        self.text_input = replace(self.text_input, tokenizer=pipeline.tokenizer, max_length=max_length)

    def call(self, function: Callable[..., Any], batch: Any) -> Any:
        """A user's masker may render strings, as the pipeline itself takes them."""
        if isinstance(batch, list):
            max_length = self.text_input.max_length
            options = {"padding": len(batch) > 1, "truncation": True, "max_length": max_length, "return_tensors": "pt"}
            batch = self.text_input.tokenizer(batch, **options).to(cast(Any, function).device)
        return super().call(function, batch)


def _pipeline_output(pipeline: Any) -> str:
    """The `output` that equals the pipeline's scores."""
    config = pipeline.model.config
    chosen = pipeline._postprocess_params.get("function_to_apply")  # noqa: SLF001  # a pipeline keeps it nowhere else
    chosen = chosen or getattr(config, "function_to_apply", None)
    if chosen is not None:
        name = str(getattr(chosen, "value", chosen)).lower()  # it may be a string or an enum
        return name if name in ("sigmoid", "softmax") else "raw"
    if config.problem_type == "regression":
        return "raw"
    if config.problem_type == _MULTI_LABEL or config.num_labels == 1:
        return "sigmoid"
    return "softmax"
