"""Explaining text models."""

import os
from typing import Any, Self

import torch

from gpuxai.core.model import Output
from gpuxai.engine.devices import best_device
from gpuxai.explainers.explainer import ClassNames, Explainer
from gpuxai.maskers.text.factory import Text
from gpuxai.maskers.text.words import Splitter
from gpuxai.models.pretrained import load_text_classifier


class TextExplainer(Explainer):
    """Explains a model's predictions by the words of a text: `Explainer(model, maskers.Text(...))`.

    A text is a string, or a `Path` to a UTF-8 file.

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
        output, scores, class_names, device, precision, batch_size, compile: as for `Explainer`.
    """

    masker: Text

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
        scores: str | None = None,
        class_names: ClassNames | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__(
            model,
            Text(tokenizer, features=features, fill=fill, mask_token=mask_token, max_length=max_length),
            output=output,
            scores=scores,
            class_names=class_names,
            device=device,
            precision=precision,
            batch_size=batch_size,
            compile=compile,
        )

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], **options: Any) -> Self:
        """Load a Hugging Face classifier, by its id or folder, to explain its probabilities.

        `options` are the constructor's. `device` is CUDA where there is one.
        """
        device = best_device(options.pop("device", None))
        # Report a bad option before a long download. Only features="tokens" needs the real tokenizer.
        cls(len, **{key: value for key, value in options.items() if key != "features" or value != "tokens"})
        loaded = load_text_classifier(os.fspath(name))
        loaded.model.eval().to(device)
        return cls(loaded, loaded.preprocess, **loaded.options(options))
