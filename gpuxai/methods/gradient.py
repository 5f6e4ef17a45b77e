"""What the methods that read a model's gradients have in common."""

import functools
import warnings
from abc import abstractmethod

import torch
from torch import Tensor

from gpuxai.core.attribution import Attribution
from gpuxai.core.evaluator import Evaluator, GradientContext
from gpuxai.core.method import BatchedMethod, Needs, SamplingOptions


class GradientMethod(BatchedMethod):
    """Gives each pixel of an image a value. A feature's value is the sum over its pixels."""

    @abstractmethod
    def pixel_values(self, context: GradientContext, budget: int) -> Tensor:
        """The value of each pixel for each target, `[T, H, W]`."""

    def requirements(self) -> Needs:
        return Needs(reads="gradients")

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        return [self._attribute_image(evaluator, index, budget) for index, budget in enumerate(options.budgets)]

    def _attribute_image(self, evaluator: Evaluator, index: int, budget: int) -> Attribution:
        game = evaluator.games[index]
        segments = game.features.geometry.segments
        if segments is None:
            raise ValueError(f"The method {self.name!r} works on the pixels of an image. Use 'shap' or 'lime' here.")

        pixel_values = evaluator.with_gradients(index, functools.partial(self.pixel_values, budget=budget))
        pixel_values = pixel_values.to("cpu", torch.float64)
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
        )
