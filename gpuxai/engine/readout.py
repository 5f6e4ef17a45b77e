"""From a model's scores to the outputs being explained, as the `output` option asks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from gpuxai.core.model import ScoreKind
from gpuxai.core.probabilities import out_of_unit_range

_LOG_ODDS_CLIP = 2.0**-24  # the gap below 1 in float32; with it, 0 and 1 get log-odds of equal size
_LEAST_VECTORISED_ROW = 16  # a CPU vectorises a softmax along its axis, which gains nothing on fewer classes
# How far from a whole number the sum of two mirrored outputs may be.
_FLOAT32_ROUNDING = 1e-4
_FLOAT64_ROUNDING = 1e-9


@dataclass(frozen=True)
class Readout:
    """One explanation's map from scores `[B, C]` to its targets' outputs `[B, T]`, in float64."""

    output: str
    kind: ScoreKind
    targets: Tensor  # [T], on the device of the scores

    def for_columns(self, columns: Sequence[int]) -> "Readout":
        """The same readout of other columns, for scores on the CPU."""
        return replace(self, targets=torch.tensor(columns))

    def __call__(self, scores: Tensor) -> Tensor:
        if self.output == "raw":
            return self._chosen(scores)
        if self.kind.is_probability:
            return self._from_probabilities(scores)
        shares_softmax = self.kind is ScoreKind.LOGITS and scores.shape[1] > 1
        if self.output == "log_odds":
            return self._softmax_log_odds(scores) if shares_softmax else self._chosen(scores)
        if self.output == "sigmoid" or not shares_softmax:
            return self._chosen(scores).sigmoid()
        return self._softmax(scores)

    def _chosen(self, scores: Tensor) -> Tensor:
        return scores.index_select(1, self.targets).double()

    def _from_probabilities(self, scores: Tensor) -> Tensor:
        outputs = self._chosen(scores)
        if self.output == "log_odds":
            outputs = outputs.logit(_LOG_ODDS_CLIP)
        # A score outside 0 to 1 shows that these are no probabilities after all. Raising here would make every batch
        # wait for the device, so the row becomes NaN, which `check_finite` reports at the end.
        is_out_of_range = out_of_unit_range(scores).any(1, keepdim=True)
        return outputs.masked_fill(is_out_of_range, math.nan)

    def _softmax(self, scores: Tensor) -> Tensor:
        if scores.shape[1] < _LEAST_VECTORISED_ROW:
            return scores.T.softmax(0, torch.float64).index_select(0, self.targets).T
        return scores.softmax(1, torch.float64).index_select(1, self.targets)

    def _softmax_log_odds(self, scores: Tensor) -> Tensor:
        """log(p / (1 - p)) of each target's softmax probability p."""
        chosen, scores = self._chosen(scores), scores.double()
        best_score, best_class = scores.max(1, keepdim=True)
        others = scores.scatter(1, best_class, -math.inf).logsumexp(1, keepdim=True)
        log_p = chosen - torch.logaddexp(best_score, others)
        # For the leading class 1 - p could round to zero, so it is compared with the other classes directly.
        return torch.where(best_class == self.targets, chosen - others, log_p - (-log_p.exp()).log1p())

    def check_finite(self, outputs: Tensor) -> Tensor:
        """Give back outputs `[M, T]` that this readout made, or raise if any is NaN or infinite."""
        if outputs.isfinite().all():
            return outputs
        broken = f"{int((~outputs.isfinite()).any(1).sum())} of {len(outputs)} masks"
        if self.output != "raw" and self.kind.is_probability:
            raise ValueError(
                f"The model's scores should be probabilities, but on {broken} they were NaN or outside 0 to 1. "
                "If they are logits, pass scores='logits' or output='softmax'."
            )
        raise ValueError(
            f"The model returned NaN or infinity on {broken}. Check that it copes with this input, and with it partly "
            "and wholly hidden, or hide it in another way."
        )


class Mirror(NamedTuple):
    """A model's only two classes, whose outputs have a constant sum. One's values are then the other's, negated."""

    names: tuple[str, str]
    total: int  # 1 for probabilities, and 0 for margins or log-odds


def find_mirror(readout: Readout, scores: Tensor, names: Sequence[str]) -> Mirror | None:
    """From a probe's scores on the CPU."""
    if len(names) != 2:
        return None
    sums = readout.for_columns([0, 1])(scores).sum(1)
    if (sums - 1).abs().max() < _FLOAT32_ROUNDING:
        return Mirror((names[0], names[1]), 1)
    # Raw scores may be tiny, and then have a tiny sum by chance. So theirs must be zero to float64's precision.
    tolerance = _FLOAT32_ROUNDING if readout.output == "log_odds" else _FLOAT64_ROUNDING
    if sums.abs().max() < tolerance:
        return Mirror((names[0], names[1]), 0)
    return None
