"""What the methods that read a model's gradients have in common."""

import sys
import warnings
from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from gpuxai.core.attribution import Attribution
from gpuxai.core.evaluator import Evaluator, GradientContext
from gpuxai.core.method import BatchedMethod, Needs, SamplingOptions


class GradientMethod(BatchedMethod):
    """Gives each pixel of an image a value. A feature's value is the sum over its pixels."""

    @abstractmethod
    def pixel_values(self, context: GradientContext, budget: int) -> Tensor:
        """The value of each pixel for each target, `[T, H, W]`."""

    def settled(self, context: GradientContext) -> Self:
        """This method, with a value for each option that was left to the model. The record holds those."""
        return self

    def requirements(self) -> Needs:
        return Needs(reads="gradients")

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        return [self._attribute_image(evaluator, index, budget) for index, budget in enumerate(options.budgets)]

    def _attribute_image(self, evaluator: Evaluator, index: int, budget: int) -> Attribution:
        game = evaluator.games[index]
        segments = game.features.geometry.segments
        if segments is None:
            raise ValueError(f"The method {self.name!r} works on the pixels of an image. Use 'shap' or 'lime' here.")

        method = self

        def work(context: GradientContext) -> Tensor:
            nonlocal method
            with _eager():
                method = self.settled(context)
                return method.pixel_values(context, budget)

        pixel_values = evaluator.with_gradients(index, work).to("cpu", torch.float64)
        if not pixel_values.isfinite().all():
            raise ValueError(
                "The model's gradients hold NaN or infinity. Use a method that only hides, such as 'shap'."
            )
        flat = pixel_values.flatten(1)  # [T, H * W]
        if (flat.amax(1) == flat.amin(1)).any():
            warnings.warn(
                f"The {self.name} map is flat, so it says nothing. Try another layer or method.", stacklevel=2
            )

        n_targets = len(flat)
        return Attribution(
            values=flat.new_zeros(n_targets, game.n_features).index_add_(1, segments.flatten(), flat),
            base=game.ends[1].cpu(),
            constant=torch.zeros(n_targets, dtype=torch.bool),
            estimator="gradients",
            stop="budget",
            pixel_values=pixel_values,
            options=method.recorded_options(),
        )


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or else the module itself."""
    inner: nn.Module = getattr(module, "_orig_mod", module)
    return inner


def _eager() -> AbstractContextManager[Any]:
    """Run compiled code as it was written, since a compiled graph calls no hooks and shows no layers."""
    if "torch._dynamo" not in sys.modules:  # then nothing is compiled, and importing it takes seconds
        return nullcontext()
    stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance
