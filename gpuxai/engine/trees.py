"""The model's answers that a method which reads trees checks its sums against."""

import torch

from gpuxai.core.model import ModelAdapter
from gpuxai.core.trees import TreeContext
from gpuxai.engine.batches import Batcher
from gpuxai.engine.probe import Probe
from gpuxai.engine.variants import Variant


def tree_context(model: ModelAdapter, probe: Probe, batcher: Batcher, as_given: Variant) -> TreeContext:
    return TreeContext(
        ensemble=model.given if model.estimator is None else model.estimator,
        scores=probe.scores[0].to("cpu", torch.float64),
        score_units="probability" if model.gives_probabilities else "raw",
        output=model.output,
        predicted=probe.predicted.target,
    )
