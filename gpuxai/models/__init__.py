"""Model adapters. They alone say what a model is given and what its scores mean."""

from typing import Any

from torch import nn

from gpuxai.core.checks import one_of
from gpuxai.core.model import OUTPUTS, ModelAdapter, Output
from gpuxai.models import hugging_face
from gpuxai.models.function import FunctionModel
from gpuxai.models.pretrained import Pretrained
from gpuxai.models.scikit_learn import EstimatorModel, EstimatorModule, scoring_method
from gpuxai.models.torch_module import TorchModel, owner_of

__all__ = ["adapt"]


def adapt(model: Any, output: Output = "raw") -> ModelAdapter:
    """The adapter for whatever a user passes as the model."""
    if not callable(output):
        one_of("output", output, OUTPUTS)
    if isinstance(model, Pretrained):
        adapter = _adapter(model.model, output)
        adapter.gives_logits = True  # the classifiers that can be loaded by name all end before their softmax
        return adapter
    return _adapter(model, output)


def _adapter(model: Any, output: Output) -> FunctionModel:
    if hugging_face.is_pipeline(model):
        return hugging_face.HuggingFacePipeline(model, output)

    function = model if callable(model) else scoring_method(model)
    if function is None:
        remedy = "To load one by name, use from_pretrained." if isinstance(model, str) else "Pass its predict function."
        raise TypeError(f"The model must be a module or a callable, not a {type(model).__name__}. {remedy}")

    owner = owner_of(function)
    if hugging_face.has_config(function):
        kind = hugging_face.HuggingFaceModule if isinstance(owner, nn.Module) else hugging_face.HuggingFaceModel
        return kind(model, function, output)
    if isinstance(owner, nn.Module):
        is_estimator = owner is not function and hasattr(owner, "classes_")
        return EstimatorModule(model, function, output) if is_estimator else TorchModel(model, function, output)
    if owner is not function:
        return EstimatorModel(model, function, output)
    return FunctionModel(model, function, output)
