"""The few logits of a softmax that the surrogate learns from, as a classifier is nearly additive in its logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.core.evaluator import distinct_targets

_N_RIVALS = 16  # more were no better
_PROBABILITY_FLOOR = 1e-20  # stands in for a probability of zero, which has no logarithm


@dataclass(frozen=True)
class TopLogits:
    """From scores `[B, C]` to the log-probabilities of the targets, their chief rivals, and all others as one."""

    classes: Tensor  # the distinct targets, then the rivals
    from_probabilities: bool  # the scores are probabilities, and not logits

    @staticmethod
    def choose(scores: Tensor, targets: Sequence[int], from_probabilities: bool, device: torch.device) -> "TopLogits":
        """The rivals are the classes that lead once the targets are left out, over a few rows of scores on the CPU."""
        distinct = distinct_targets(targets)
        logits = as_logits(scores, from_probabilities).index_fill(1, torch.tensor(distinct), -math.inf)
        mean_shares = logits.softmax(1).nan_to_num(0).mean(0)
        leading = mean_shares.argsort(descending=True, stable=True)[: _N_RIVALS + len(distinct)].tolist()
        rivals = [index for index in leading if index not in distinct][:_N_RIVALS]
        return TopLogits(torch.tensor(distinct + rivals, device=device), from_probabilities)

    def __call__(self, scores: Tensor) -> Tensor:
        logits = as_logits(scores, self.from_probabilities)
        columns = logits.index_select(1, self.classes)
        if len(self.classes) < scores.shape[1]:
            all_others = logits.index_fill(1, self.classes, -math.inf).logsumexp(1, keepdim=True)
            columns = torch.cat([columns, all_others], 1)
        return columns.log_softmax(1).clamp_min(math.log(_PROBABILITY_FLOOR))


def as_logits(scores: Tensor, from_probabilities: bool, floor: float = _PROBABILITY_FLOOR) -> Tensor:
    """Scores on the scale of logits, in float64."""
    if from_probabilities:
        return scores.double().clamp_min(floor).log()
    return scores.double()
