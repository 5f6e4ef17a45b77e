"""Reading a model's scores as a decision that stands or falls."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpuxai.engine.outputs import Readout
from gpuxai.engine.probe import ProbedGame


@dataclass(frozen=True)
class Decision(Readout):
    """From scores to `[B, 2]`: 1 where the decision on the whole input stands, and the margin by which it does."""

    low: float | None = None  # the output must lie between these, or with None its class must lead
    high: float = math.inf

    def __call__(self, scores: Tensor) -> Tensor:
        if self.low is None:
            own = scores.double().clamp_min(1e-300).log() if self.from_probabilities else scores.double()
            margin = own.index_select(1, self.targets) - own.index_fill(1, self.targets, -math.inf).amax(
                1, keepdim=True
            )
            stands = scores.argmax(1, keepdim=True) == self.targets
        else:
            outputs = super().__call__(scores)
            margin = torch.minimum(outputs - self.low, self.high - outputs)
            stands = (outputs > self.low) & (outputs <= self.high)
        return torch.cat([stands.double(), margin], 1)


def decide(game: ProbedGame, margin: float | None, estimator: Any) -> tuple[Decision, str]:
    """The decision that the model takes on the whole input, and the same in words."""
    readout, scores, name = game.readout, game.probe_scores, game.target_names[0]
    if len(game.targets) > 1:
        raise ValueError("A rule explains one decision. Give one target, or none.")
    prediction, bounded = float(game.ends[0]), bool(((scores >= 0) & (scores <= 1)).all())
    if margin is None and scores.shape[1] == 1 and readout.output == "raw":
        if not scores.is_floating_point() or hasattr(estimator, "classes_"):  # these are labels
            return Decision(
                "raw", readout.targets, False, prediction - 0.5, prediction + 0.5
            ), f"{name} = {prediction:g}"
        if hasattr(estimator, "predict"):
            raise ValueError("A regressor takes no decision. Say how near its output must stay: Anchors(margin=...).")
    given = bounded and (readout.output == "raw" or readout.from_probabilities)
    independent = readout.output == "sigmoid" or (given and bool(((scores.sum(1) - 1).abs() > 0.02).any()))
    if margin is None and scores.shape[1] > 1 and not independent:
        if game.targets[0] != game.predicted[0]:
            raise ValueError(f"A rule explains the model's own decision, {game.predicted[1]!r}. Leave target out.")
        return Decision(readout.output, readout.targets, given), name
    if margin is None:
        cut = 0.0 if readout.output == "log_odds" or (readout.output == "raw" and not bounded) else 0.5
        limits = (cut, math.inf) if prediction > cut else (-math.inf, cut)
        words = f"{name} {'>' if prediction > cut else '<='} {cut:g}"
    else:
        limits, words = (prediction - margin, prediction + margin), f"{name} is {prediction:.4g} ± {margin:g}"
    return Decision(readout.output, readout.targets, readout.from_probabilities, *limits), words
