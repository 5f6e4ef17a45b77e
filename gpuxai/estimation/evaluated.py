"""What an estimator reads, a sample of masks with the model's outputs on them, and what it returns."""

from dataclasses import dataclass

from torch import Tensor

from gpuxai.core.attribution import Attribution
from gpuxai.core.evaluator import Game
from gpuxai.estimation.sampling import Floats, Sample
from gpuxai.estimation.uncertainty import Uncertainty


@dataclass(frozen=True)
class EvaluatedSample:
    """One game's M masks and their outputs. Rows 0 and 1 are the game's ends: all kept, and none kept."""

    game: Game
    sample: Sample
    outputs: Tensor  # [M, T] float64
    logits: Tensor  # [M, K] float64: the evaluator's "logits" output. K is 0 if there are none, or none were read.
    maps: Tensor | None = None  # [N, cells, R]: its "map" output on the first masks, if that was read
    spread: Floats | None = None  # [D + 1]: of the output at each size, if the masks were drawn by that
    seed: int = 0

    @property
    def n_masks(self) -> int:
        return len(self.outputs)


@dataclass(frozen=True, kw_only=True)
class FittedAttribution(Attribution):
    """An attribution that keeps what its error bars were made from, so that several can be averaged."""

    uncertainty: Uncertainty  # [T, D]
