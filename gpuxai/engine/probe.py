"""A few masks at the model's own precision: they fix the targets, and are the yardstick for faster arithmetic."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.game import Masker
from gpuxai.engine.outputs import Readout, Rivalry

LEAST_TUNED_BUDGET = 64  # below it, a probe costs more than tuning saves
SHARE_FOR_16_BITS = 0.1  # of the outputs' spread; errors add in squares, so this is 1% of their variance
SHARE_FOR_ROUNDING = 1e-3
_SHARE_FOR_REPEATS = 0.05


@dataclass
class ProbedGame:
    """One input's game, with what the engine has learnt and spent on it."""

    masker: Masker
    readout: Readout
    targets: list[int]
    target_names: list[str]
    predicted: tuple[int, str, float]  # the leading output: its index, name and value
    probe_masks: Tensor  # [P, D]; the first two are all kept and none kept
    probe_outputs: Tensor  # [P, T], with the first background
    ends: Tensor  # [2, T], over all of them
    probe_scores: Tensor  # [P, C], as the model gave them
    n_evals: int
    mirrored: tuple[str, str] | None = None  # the names of two classes whose outputs have a constant sum
    mirror_sum: int = 1
    outcome: str = ""  # the decision in words, where `readout` reads one
    exact: bool = False  # the answer is enumerated, so it deserves the model's own precision
    tunable: bool = False
    cheap: bool = False
    precision: str = "full"
    precision_error: float = 0.0

    @property
    def n_features(self) -> int:
        return self.masker.n_features

    @property
    def features(self) -> Masker:
        return self.masker

    @property
    def spread(self) -> Tensor:
        return _partly_kept(self.probe_outputs).std(0)

    @functools.cached_property
    def may_be_constant(self) -> bool:
        """Whether some output, in floating point, was the same on every probe."""
        return self.probe_scores.is_floating_point() and bool((self.probe_outputs == self.ends[0]).all(0).any())

    @functools.cached_property
    def _rivalry(self) -> Rivalry | None:
        if self.masker.n_backgrounds > 1:  # a mean of softmaxes is not the softmax of a mean
            return None
        return Rivalry.choose(self.readout, self.targets, self.probe_scores.cpu())

    @functools.cached_property
    def end_logits(self) -> Tensor:
        return self.ends[:, :0] if self._rivalry is None else self._rivalry(self.probe_scores[:2])

    @property
    def logit_places(self) -> Sequence[int]:
        places = {target: place for place, target in enumerate(dict.fromkeys(self.targets))}
        return [places[target] if self._rivalry else 0 for target in self.targets]

    def reader(self, logits: bool) -> Callable[[Tensor], Tensor]:
        """From the model's scores to the outputs, followed by the logits if wanted."""
        if not logits or (rivalry := self._rivalry) is None:
            return self.readout
        return lambda scores: torch.cat([self.readout(scores), rivalry(scores)], 1)

    @functools.cached_property
    def neighbours(self) -> Tensor | None:
        return self.masker.neighbours()


@functools.lru_cache(maxsize=256)
def probe_masks(n_features: int, budget: int) -> Tensor:
    """All kept, none kept, and masks that keep 40% to 90%, where a classifier changes its mind.

    Their number keeps all probes together within 5% of the budget plus 20.
    """
    count = 0 if budget < 4 else 2 + min(budget // 200, 8)
    inner = np.random.default_rng(0).random((count, n_features)) < np.linspace(0.4, 0.9, count)[:, None]
    return torch.from_numpy(np.concatenate([np.ones((1, n_features), bool), np.zeros((1, n_features), bool), inner]))


def error_share(outputs: Tensor, reference: Tensor, with_base: bool) -> Tensor:
    """The worst target's root-mean-square error over its spread; infinite if an output is not finite.

    The wholly hidden input often lies far from all others. It widens the spread only `with_base`: for a method
    whose values account for that whole gap.
    """
    if not with_base:
        outputs, reference = _partly_kept(outputs), _partly_kept(reference)
    error = (outputs - reference).square().mean(0).sqrt()
    return torch.where(error == 0, 0.0, error / reference.std(0)).nan_to_num(torch.inf, torch.inf).max()


def _partly_kept(rows: Tensor) -> Tensor:
    return torch.cat([rows[:1], rows[2:]]) if len(rows) > 2 else rows


def check_repeats(scores: Tensor, repeats: Sequence[Tensor], on_gpu: bool) -> None:
    """Refuse a model that gave the whole input, row 0 of `scores`, other scores when asked again."""
    unit = torch.finfo(scores.dtype).eps if scores.is_floating_point() else 0.0
    scores = scores.double().nan_to_num(0, 0, 0)
    rounding = max(8 * unit, 2e-3 if on_gpu else 1e-5)  # GPUs pick kernels by batch size, some of them TensorFloat-32
    allowed = _SHARE_FOR_REPEATS * scores.std(0).norm() + rounding * scores[0].norm()
    if any((repeat.double().nan_to_num(0, 0, 0) - scores[0]).norm() > allowed for repeat in repeats):
        raise ValueError(
            "The model gave two different answers for one input, so it has no one prediction to explain. "
            "Call .eval() on any module inside it, and turn off whatever else is random or depends on the batch."
        )
