"""Model adapters. They alone say what a model is given and what its scores mean."""

from typing import Any

from torch import nn

from gpuxai.core.checks import one_of
from gpuxai.core.model import OUTPUTS, SCORES, ModelAdapter, Output, ScoreKind
from gpuxai.models import boosters, hugging_face
from gpuxai.models.function import FunctionModel
from gpuxai.models.pretrained import Pretrained
from gpuxai.models.scikit_learn import EstimatorModel, EstimatorModule, scoring_method
from gpuxai.models.torch_module import TorchModel, owner_of

__all__ = ["adapt"]


def adapt(model: Any, output: Output = "raw", scores: str | None = None) -> ModelAdapter:
    """The adapter for whatever a user passes as the model. `output` and `scores` are the explainer's options."""
    if not callable(output):
        one_of("output", output, OUTPUTS)
    if scores is not None:
        one_of("scores", scores, SCORES)
    if output == "softmax" and scores == "probabilities":
        raise ValueError("output='softmax' is for logits. With scores='probabilities', pass output='probability'.")

    if isinstance(model, Pretrained):
        adapter = _adapter(model.model, output)
        adapter.known_kind = adapter.known_kind or ScoreKind.LOGITS  # timm's and torchvision's end before the softmax
        adapter.saved_class_names = model.class_names
    else:
        adapter = _adapter(model, output)

    # What the user says overrides what the adapter knows.
    if callable(output):  # the user's function may make anything of what the model returns
        adapter.known_kind = None
    if callable(output) or output == "softmax":
        adapter.has_independent_columns = False
    if scores == "probabilities":
        adapter.known_kind = ScoreKind.PROBABILITIES
    elif scores == "logits" or output == "softmax":
        adapter.known_kind = ScoreKind.LOGITS
    return adapter


def _adapter(model: Any, output: Output) -> FunctionModel:
    if hugging_face.is_pipeline(model):
        return hugging_face.HuggingFacePipeline(model, output)

    booster_model = boosters.adapter_for(model, output)
    if booster_model is not None:
        return booster_model

    function = model if callable(model) else scoring_method(model)
    if function is None:
        remedy = "To load one by name, use from_pretrained." if isinstance(model, str) else "Pass its predict function."
        raise TypeError(f"The model must be a module or a callable, not a {type(model).__name__}. {remedy}")

    owner = owner_of(function)
    if hugging_face.has_config(function) or (hugging_face.has_config(owner) and function.__name__ == "forward"):
        kind = hugging_face.HuggingFaceModule if isinstance(owner, nn.Module) else hugging_face.HuggingFaceModel
        return kind(model, function, output)
    if isinstance(owner, nn.Module):
        is_estimator = owner is not function and hasattr(owner, "classes_")
        return EstimatorModule(model, function, output) if is_estimator else TorchModel(model, function, output)
    if owner is not function:
        return EstimatorModel(model, function, output)
    return FunctionModel(model, function, output)
