"""The probe: a few masks of each input, run on the model as it was given.

It settles the targets, checks that the model has one answer to explain, and is the reference that faster arithmetic
is measured against.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.evaluator import N_ENDS, Game
from gpuxai.core.explanation import Predicted
from gpuxai.core.masker import DeviceMasker
from gpuxai.core.model import ScoreKind
from gpuxai.core.targets import Target
from gpuxai.engine.batches import Reader
from gpuxai.engine.decision import Decision
from gpuxai.engine.map_reader import MapReader
from gpuxai.engine.readout import Mirror, Readout
from gpuxai.engine.top_logits import TopLogits
from gpuxai.engine.variants import Tuning

MINIMAL_BUDGET = N_ENDS  # for a caller that brings its own masks; its probe has only the ends

_KEPT_SHARES = (0.4, 0.9)  # the probe's masks keep from this share of the features to that, where a classifier wavers
# These keep all probes together, tuning included, within 5% of the budget plus 40 calls.
_LEAST_PARTIAL_MASKS = 2
_MOST_PARTIAL_MASKS = 10
_BUDGET_PER_EXTRA_MASK = 200
FULL_PROBE_BUDGET = _MOST_PARTIAL_MASKS * _BUDGET_PER_EXTRA_MASK  # at which a probe has all of its masks


@dataclass(frozen=True)
class Query:
    """One input to explain."""

    masker: DeviceMasker
    target: Target = None
    budget: int = MINIMAL_BUDGET


@dataclass(frozen=True, kw_only=True, eq=False)
class Probe:
    """What the engine has learnt of one input, before any method runs."""

    masker: DeviceMasker  # in the form that the model accepted
    budget: int
    game: Game  # the part that a method may know

    masks: Tensor  # [P, D]; the first keeps every feature, and the second none
    scores: Tensor  # [P, C], as the model gave them with the first background
    outputs: Tensor  # [P, T], the targets' outputs from those
    # [T] bool: true where all those masks gave one output. None if no target is constant, or the scores are integers.
    constant_targets: Tensor | None
    n_evals: int  # the model calls that all this took

    readout: Readout  # from scores to the targets' outputs
    units: str  # the name of those outputs
    decision: Decision | None  # from scores to whether the model's decision stands, if the method needs that
    target_names: tuple[str, ...]
    predicted: Predicted
    mirror: Mirror | None
    map_reader: MapReader | None = None  # if the method can use the model's feature map, and it has one
    class_labels: tuple[float, ...] | None = None  # as in `Record`

    is_too_light_to_tune: bool  # the model does so little that a faster variant would gain nothing
    own_half: torch.dtype | None = None  # the 16-bit type that the model computes in as given, if any
    tuning: Tuning | None = None  # None runs the model as given

    @property
    def precision(self) -> str:
        """The arithmetic of the method's forward passes, as the record names it."""
        half = self.own_half
        if self.tuning is not None and self.tuning.half is not None:
            half = self.tuning.half
        return "full" if half is None else str(half).removeprefix("torch.")

    def logit_reader(self) -> Reader:
        """The reader of the "logits" output, which has no columns unless the game's outputs are one softmax's."""
        readout = self.readout
        if readout.kind is ScoreKind.LOGITS:
            is_softmax = readout.output in ("probability", "softmax") and self.scores.shape[1] > 1
        else:
            is_softmax = readout.kind is ScoreKind.PROBABILITIES and readout.output not in ("sigmoid", "log_odds")
        # A mean of softmaxes over several backgrounds is not the softmax of anything.
        if not is_softmax or self.game.features.backgrounds.count > 1:
            return lambda scores: scores[:, :0].double()
        return TopLogits.choose(self.scores.cpu(), self.game.targets, readout.kind.is_probability, self.scores.device)


@functools.lru_cache(maxsize=256)
def probe_masks(n_features: int, budget: int) -> Tensor:
    """All kept, none kept, and a few fixed random masks, `[P, D]`. Callers share the result, and must not change it."""
    n_partial = 0
    if budget >= N_ENDS + _LEAST_PARTIAL_MASKS:
        n_partial = min(_LEAST_PARTIAL_MASKS + budget // _BUDGET_PER_EXTRA_MASK, _MOST_PARTIAL_MASKS)
    kept_shares = np.linspace(*_KEPT_SHARES, n_partial)
    partial = np.random.default_rng(0).random((n_partial, n_features)) < kept_shares[:, None]
    ends = np.array([[True], [False]]).repeat(n_features, 1)
    return torch.from_numpy(np.concatenate([ends, partial]))


def without_empty_mask(rows: Tensor) -> Tensor:
    """A probe's rows without that of the wholly hidden input, unless the two ends are all there is."""
    return torch.cat([rows[:1], rows[2:]]) if len(rows) > N_ENDS else rows
