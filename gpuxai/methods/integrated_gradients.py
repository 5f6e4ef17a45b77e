"""Integrated gradients, through captum."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.core.game import Budgets, Exposed, Features, GradientMethod


@dataclass(frozen=True, kw_only=True)
class IntegratedGradients(GradientMethod):
    """The gradient summed along the line from the fill to the image. The budget is the steps along it."""

    name = "integrated_gradients"

    def budgets(self, features: Features) -> Budgets:
        return Budgets(least=2, default=50, most=4096)

    def pixels(self, exposed: Exposed, budget: int) -> Tensor:
        from captum.attr import IntegratedGradients

        method = IntegratedGradients(lambda batch: exposed.outputs(exposed.scores(batch)))
        options = {"n_steps": budget, "internal_batch_size": exposed.batch_size}

        def attribute(row: int) -> Tensor:
            paths = (method.attribute(exposed.image, fill[None], row, **options) for fill in exposed.baselines)
            return exposed.per_pixel(sum(paths, torch.zeros_like(exposed.image)) / len(exposed.baselines))

        return torch.cat([attribute(row) for row in range(len(exposed.targets))])
