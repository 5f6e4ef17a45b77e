"""A sample of masks together with the model's outputs on them, which is all that an estimator reads."""

from dataclasses import dataclass

from torch import Tensor

from gpuxai.core.evaluator import Game
from gpuxai.estimation.sampling import Sample


@dataclass(frozen=True)
class EvaluatedSample:
    """One game's M masks and their outputs. Rows 0 and 1 are the game's ends: all kept, and none kept."""

    game: Game
    sample: Sample
    outputs: Tensor  # [M, T] float64
    logits: Tensor  # [M, K] float64: the evaluator's "logits" output. K is 0 if there are none, or none were read.

    @property
    def n_masks(self) -> int:
        return len(self.outputs)
