"""Reading a model's scores as a decision that stands or falls, which is what anchors explain."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.core.explanation import Predicted
from gpuxai.core.model import ScoreKind
from gpuxai.engine.readout import Readout
from gpuxai.engine.top_logits import as_logits

_LEAST_FLOAT64 = 1e-300  # a probability is floored only here, as the margin must rank even the surest masks
_COMPETING_KINDS = (ScoreKind.LOGITS, ScoreKind.BINARY_LOGITS, ScoreKind.PROBABILITIES)


@dataclass(frozen=True)
class Decision(ABC):
    """What the model decided about the whole input."""

    readout: Readout
    description: str

    @abstractmethod
    def __call__(self, scores: Tensor) -> Tensor:
        """From scores `[B, C]` to `[B, 2]`: 1 where the decision stands, and the margin by which it does."""


@dataclass(frozen=True)
class ClassLeads(Decision):
    """The target has the greatest score."""

    def __call__(self, scores: Tensor) -> Tensor:
        target = self.readout.targets
        logits = as_logits(scores, self.readout.kind.is_probability, _LEAST_FLOAT64)
        best_other = logits.index_fill(1, target, -math.inf).amax(1, keepdim=True)
        margin = logits.index_select(1, target) - best_other
        stands = scores.argmax(1, keepdim=True) == target
        return torch.cat([stands.double(), margin], 1)


@dataclass(frozen=True)
class OutputInRange(Decision):
    """The target's output is above `low`, and at most `high`."""

    low: float = -math.inf
    high: float = math.inf

    def __call__(self, scores: Tensor) -> Tensor:
        outputs = self.readout(scores)
        margin = torch.minimum(outputs - self.low, self.high - outputs)
        stands = (outputs > self.low) & (outputs <= self.high)
        return torch.cat([stands.double(), margin], 1)


def find_decision(
    readout: Readout,
    targets: Sequence[int],
    names: Sequence[str],
    predicted: Predicted,
    whole_scores: Tensor,
    margin: float | None,
) -> Decision:
    """The decision on the whole input.

    Args:
        names: of every column of the scores.
        whole_scores: `[1, C]`, of the whole input.
        margin: if given, the decision is that the output stays this near the prediction.
    """
    if len(targets) > 1:
        raise ValueError("A rule explains one decision. Give one target, or none.")
    name, prediction, kind = names[targets[0]], float(readout(whole_scores)), readout.kind

    if margin is not None:
        description = f"{name} is {prediction:.4g} ± {margin:g}"
        return OutputInRange(readout, description, prediction - margin, prediction + margin)
    if kind is ScoreKind.AMOUNTS:
        raise ValueError("A regressor takes no decision. Say how near its output must stay: Anchors(margin=...).")
    if kind is ScoreKind.LABELS:
        return OutputInRange(readout, f"{name} = {prediction:g}", prediction - 0.5, prediction + 0.5)

    classes_compete = len(names) > 1 and readout.output != "sigmoid" and kind in _COMPETING_KINDS
    if classes_compete:
        if targets[0] != predicted.target:
            raise ValueError(f"A rule explains the model's own decision, {predicted.name!r}. Leave target out.")
        if int(whole_scores.double().argmax()) != predicted.target:
            raise ValueError(
                f"The model predicts {name!r}, though another class scores higher. To explain that decision, give the "
                "explainer the model's predict method."
            )
        return ClassLeads(readout, name)

    is_logit = readout.output == "log_odds" or (readout.output == "raw" and kind.is_logit)
    threshold = 0.0 if is_logit else 0.5
    if prediction > threshold:
        return OutputInRange(readout, f"{name} > {threshold:g}", low=threshold)
    return OutputInRange(readout, f"{name} <= {threshold:g}", high=threshold)
