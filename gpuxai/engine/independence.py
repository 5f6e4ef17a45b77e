"""Checking that a row's scores depend on that row alone, and not on its batch, its padding or chance.

A mask and its complement run among the probe's other masks, and then without them. Whatever a model takes from its
whole batch, such as the greatest value or the longest text, one of the two lacks.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpuxai.core.evaluator import N_ENDS
from gpuxai.core.masker import DeviceMasker
from gpuxai.core.probabilities import in_unit_range
from gpuxai.engine.batches import Batcher, Batching, Runner

N_CHECKED = 2  # the masks that run twice

# Two answers may differ by this share of a score's spread over the probe's masks, plus what rounding explains.
_SHARE_OF_SPREAD = 1e-3
_ROUNDING = {"cpu": 1e-5, "cuda": 2e-3}  # a GPU picks its kernels by batch size, and some of them use TensorFloat-32
_ROUNDING_EPSILONS = 8  # or this many times the machine epsilon of the model's arithmetic, if that is more
_USUAL_LOGIT = 10  # a probability's relative error is its logit's absolute one

CALL_EVAL = "Call .eval() on any module inside it"


def with_complement(masks: Tensor) -> tuple[Tensor, list[int]]:
    """A probe's masks, extended if need be so that two are each other's complement, and the rows of those two."""
    if len(masks) == N_ENDS:
        return masks, [0, 1]
    return torch.cat([masks, ~masks[N_ENDS, None]]), [N_ENDS, len(masks)]


def scores_apart(
    batcher: Batcher, runner: Runner, maskers: Sequence[DeviceMasker], pairs: Sequence[Tensor], copies: int = 1
) -> list[Tensor]:
    """The scores `[2, C]` of each input's pair of masks, with no padding, and in other company than in the probe.

    The first input's rows run alone, or beside `copies` of themselves. A call for each row of every other input would
    cost a small model more than its explanations do, so those share a batch.
    """
    apart = Batcher(batcher.size, batching=max(batcher.batching, Batching.UNPADDED))
    by_mask = []
    for index in range(N_CHECKED):
        masks = [pair[index, None] for pair in pairs]
        (first,) = apart.scores(runner, maskers[:1], [masks[0].repeat(copies, 1)])
        by_mask.append([first[:1], *apart.scores(runner, maskers[1:], masks[1:])])
    return [torch.cat(rows) for rows in zip(*by_mask, strict=True)]


def agree(scores: Tensor, rows: list[int], apart: Tensor, arithmetic: torch.dtype | None) -> bool:
    """Whether some rows of a probe's `scores` `[P, C]` equal, up to rounding, what their masks gave `apart`.

    Args:
        arithmetic: the model's, if that is known to be coarser than its scores' dtype.
    """
    rounding = _ROUNDING[scores.device.type]
    for dtype in (scores.dtype, arithmetic):
        if dtype is not None and dtype.is_floating_point:
            rounding = max(rounding, _ROUNDING_EPSILONS * torch.finfo(dtype).eps)

    scores, apart = _finite(scores), _finite(apart)
    if scores[rows].shape != apart.shape:
        return False
    # A small probability matters as much as a large one, as its class may be the target.
    size = _USUAL_LOGIT * scores[rows] if in_unit_range(scores) else scores.abs().max()
    allowed = _SHARE_OF_SPREAD * scores.std(0) + rounding * size
    return bool(((apart - scores[rows]).abs() <= allowed).all())


def _finite(scores: Tensor) -> Tensor:
    """NaN and infinity are reported elsewhere, and a class that is not a target may well have a logit of -inf."""
    return scores.to("cpu", torch.float64).nan_to_num(nan=0, posinf=0, neginf=0)
