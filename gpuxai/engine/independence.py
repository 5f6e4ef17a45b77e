"""Checking that a row's scores depend on that row alone, and not on its batch, its padding or chance.

A few rows run among the probe's others, and then without them. They are chosen so that whatever a model takes from its
whole batch, such as the greatest value, a column's median or the longest text, some of them lack.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpuxai.core.evaluator import N_ENDS
from gpuxai.core.masker import DeviceMasker
from gpuxai.core.probabilities import in_unit_range
from gpuxai.engine.batches import CHANGING_COLUMNS, Batcher, Batching, Runner

USUAL_CALLS = 4  # what the check adds to a probe that has partial masks and one background

# Two answers may differ by this share of a score's spread over the probe's masks, plus what rounding explains.
_SHARE_OF_SPREAD = 1e-3
_ROUNDING = {"cpu": 1e-5, "cuda": 2e-3}  # a GPU picks its kernels by batch size, and some of them use TensorFloat-32
_USUAL_LOGIT = 10  # a probability's relative error is its logit's absolute one
_LAST_PLACES = 4  # the scores themselves are rounded too, by so many times their dtype's epsilon at most
_FLOAT64_SHARE = 0.01  # of the spread: the most that is put down to float32 arithmetic behind float64 scores


class Trial(NamedTuple):
    """One input's probe, with the rows that the check adds to it."""

    masker: DeviceMasker
    masks: Tensor  # [P + added, D]
    backgrounds: Tensor | None  # [P + added], if the masker has several
    checked: list[int]  # the rows that also run apart

    @staticmethod
    def of(masker: DeviceMasker, masks: Tensor, is_trusted: bool) -> "Trial":
        """The checked rows keep some features, the other features, and none. The last two show other backgrounds.

        Of a model that `is_trusted` to score each row by itself, only the last is checked.
        """
        backgrounds = masker.features.backgrounds
        first, second = backgrounds.contrasting or (backgrounds.count // 2, backgrounds.count - 1)
        added: list[tuple[Tensor, int]] = []
        checked = [0]
        if len(masks) > N_ENDS:
            checked = [N_ENDS]
            # Padding matters most to the shortest text, and an empty one may be nothing but padding.
            only_one_kept = torch.arange(masks.shape[1]) == 0
            added.append((only_one_kept if masker.pads_rows else ~masks[N_ENDS], first))
        if backgrounds.count > 1:
            added.append((masks[1], second))
        else:
            checked.append(1)

        checked += range(len(masks), len(masks) + len(added))
        named = torch.tensor([0] * len(masks) + [background for _, background in added])
        all_masks = torch.cat([masks, *(mask[None] for mask, _ in added)])
        if is_trusted:
            checked = checked[-1:]
        return Trial(masker, all_masks, named if backgrounds.count > 1 else None, checked)

    def only(self, rows: list[int]) -> "Trial":
        backgrounds = None if self.backgrounds is None else self.backgrounds[rows]
        return Trial(self.masker, self.masks[rows], backgrounds, [])


def run_together(batcher: Batcher, runner: Runner, trials: Sequence[Trial]) -> list[Tensor]:
    """The scores of every row of each trial."""
    maskers = [trial.masker for trial in trials]
    return batcher.scores(runner, maskers, [trial.masks for trial in trials], [trial.backgrounds for trial in trials])


def run_apart(batcher: Batcher, runner: Runner, trials: Sequence[Trial], copies: int = 1) -> list[Tensor]:
    """The scores of each trial's checked rows, with no padding, and in other company than in the probe.

    The first input's rows run alone, or in so many `copies`. A call for each row of every other input would cost a
    small model more than its explanations do, so those share their batches.
    """
    first = trials[0].only([row for row in trials[0].checked for _ in range(copies)])
    (alone,) = run_together(Batcher(copies, batching=Batching.UNPADDED), runner, [first])
    others = [trial.only(trial.checked) for trial in trials[1:]]
    return [alone[::copies], *run_together(Batcher(batcher.size, batching=Batching.UNPADDED), runner, others)]


def all_agree(
    trials: Sequence[Trial], together: Sequence[Tensor], apart: Sequence[Tensor], rounding: float = 0.0
) -> bool:
    """Whether every checked row gave the same scores both times.

    Args:
        rounding: the relative error of the model's arithmetic, if that is coarser than float32's.
    """
    comparisons = zip(trials, together, apart, strict=True)
    return all(_agree(scores, trial.checked, rows, rounding) for trial, scores, rows in comparisons)


def _agree(scores: Tensor, checked: list[int], apart: Tensor, rounding: float) -> bool:
    if apart.shape[1] != scores.shape[1]:
        raise ValueError(CHANGING_COLUMNS)
    if torch.equal(apart, scores[checked]):
        return True
    rounding = max(rounding, _ROUNDING[scores.device.type])
    is_float64 = scores.dtype == torch.float64
    epsilon = torch.finfo(scores.dtype).eps if scores.is_floating_point() else 0.0
    scores, apart_scores = _finite(scores), _finite(apart)

    spread = scores.std(0)
    # A small probability matters as much as a large one, as its class may be the target.
    size = _USUAL_LOGIT * scores[checked] if in_unit_range(scores) else scores.abs().max()
    from_arithmetic = rounding * size
    if is_float64:  # or a large offset would hide everything
        from_arithmetic = from_arithmetic.clamp_max(_FLOAT64_SHARE * spread.max())
    allowed = _SHARE_OF_SPREAD * spread + from_arithmetic + _LAST_PLACES * epsilon * scores[checked].abs()
    return bool(((apart_scores - scores[checked]).abs() <= allowed).all())


def _finite(scores: Tensor) -> Tensor:
    """NaN and infinity are reported elsewhere, and a class that is not a target may well have a logit of -inf."""
    return scores.to("cpu", torch.float64).nan_to_num(nan=0, posinf=0, neginf=0)
