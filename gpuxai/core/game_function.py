"""One game as a plain function of masks, which is all that a user's own method sees."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.attribution import Attribution
from gpuxai.core.evaluator import Evaluator, OutputName, Outputs

CUSTOM_ESTIMATOR = "custom"  # what the record says of values that a user's own method gave


class SingleGame(Evaluator):
    """One game of another evaluator, as game 0."""

    def __init__(self, evaluator: Evaluator, index: int) -> None:
        self._evaluator = evaluator
        self._index = index
        self.games = [evaluator.games[index]]

    def evaluate(
        self,
        masks: Mapping[int, Tensor],
        *,
        outputs: Sequence[OutputName] = ("values",),
        backgrounds: Mapping[int, Tensor] | None = None,
    ) -> dict[int, Outputs]:
        chosen = {self._index: backgrounds[0]} if backgrounds else None
        evaluated = self._evaluator.evaluate({self._index: masks[0]}, outputs=outputs, backgrounds=chosen)
        return {0: evaluated[self._index]}

    def end_logits(self, index: int) -> Tensor:
        return self._evaluator.end_logits(self._index)


class GameFunction:
    """The `game` that `Method.attribute` is given. Call it with masks.

    Attributes:
        n_features: D, the length of a mask.
        n_targets: T, the number of outputs being explained.
        budget: the masks that the caller wants spent, or by default as many as SHAP would use.
        seed: the caller's seed, for a method that draws its masks at random.
    """

    def __init__(self, evaluator: Evaluator, budget: int, seed: int) -> None:
        self.evaluator = evaluator
        self.n_features = evaluator.games[0].n_features
        self.n_targets = evaluator.games[0].n_targets
        self.budget = budget
        self.seed = seed

    def __call__(self, masks: Any) -> Tensor:
        """From boolean masks `[M, D]`, in which true means kept, to float64 outputs `[M, T]` on the CPU.

        Ask for many masks at once: they are cut into batches for you.
        """
        masks = _as_tensor(masks)
        if masks.dtype != torch.bool:
            raise TypeError(f"game() takes boolean masks, in which true means kept, not {masks.dtype}. Use .bool().")
        if masks.ndim != 2 or masks.shape[1] != self.n_features:
            raise ValueError(
                f"game() takes masks of shape [M, {self.n_features}], not {list(masks.shape)}. "
                "Give a row for each mask, with game.n_features entries."
            )
        with torch.no_grad():
            return self.evaluator.values({0: masks.contiguous()})[0].cpu()

    def as_attribution(self, returned: Any, method_name: str) -> Attribution:
        """Check what a method's `attribute` returned for this game."""
        stderr = None
        if isinstance(returned, tuple) and len(returned) == 2:
            returned, errors = returned
            stderr = self._checked(errors, f"{method_name}.attribute returned standard errors")
            if (stderr < 0).any():
                raise ValueError(f"{method_name}.attribute returned negative standard errors. Return (values, stderr).")
        return Attribution(
            values=self._checked(returned, f"{method_name}.attribute returned values"),
            stderr=stderr,
            base=self.evaluator.games[0].ends[1].cpu(),
            constant=torch.zeros(self.n_targets, dtype=torch.bool),
            estimator=CUSTOM_ESTIMATOR,
            stop="budget",
        )

    def _checked(self, returned: Any, subject: str) -> Tensor:
        shape = [self.n_targets, self.n_features]
        remedy = f"Return a tensor of shape [targets, features], which is {shape} here."
        if not isinstance(returned, Tensor | np.ndarray):
            raise TypeError(f"{subject} of type {type(returned).__name__}. {remedy}")
        if list(returned.shape) != shape:
            hint = " Did you forget .T?" if list(returned.shape) == shape[::-1] else ""
            raise ValueError(f"{subject} of shape {list(returned.shape)}. {remedy}{hint}")
        numbers = _as_tensor(returned).to(torch.float64, copy=True)
        if not numbers.isfinite().all():
            raise ValueError(f"{subject} that hold NaN or infinity. Look for a division by zero, or a mean of nothing.")
        return numbers


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    return torch.from_numpy(np.array(values))
