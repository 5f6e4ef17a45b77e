"""Integrated gradients, through captum."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.core.evaluator import GradientContext
from gpuxai.core.features import Features
from gpuxai.core.method import Budgets
from gpuxai.methods.gradient import GradientMethod


@dataclass(frozen=True, kw_only=True)
class IntegratedGradients(GradientMethod):
    """The gradient summed along the line from the fill to the image. The budget is the steps along it."""

    name = "integrated_gradients"

    def budgets(self, features: Features) -> Budgets:
        return Budgets(least=2, default=50, most=4096)

    def pixel_values(self, context: GradientContext, budget: int) -> Tensor:
        from captum.attr import IntegratedGradients

        integrator = IntegratedGradients(lambda batch: context.outputs(context.scores(batch)))
        maps = []
        for target in range(len(context.targets)):  # `outputs` has only the targets' columns
            total = torch.zeros_like(context.image)
            for baseline in context.baselines:
                total = total + integrator.attribute(
                    context.image, baseline[None], target, n_steps=budget, internal_batch_size=context.batch_size
                )
            maps.append(context.per_pixel(total / len(context.baselines)))
        return torch.cat(maps)
