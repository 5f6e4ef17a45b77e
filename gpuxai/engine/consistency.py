"""Checks that a model gives one input one answer. Otherwise it has no one prediction to explain."""

import torch
from torch import Tensor

from gpuxai.core.masker import DeviceMasker
from gpuxai.engine.batches import Batcher, Runner

# Two answers may differ by this share of the scores' spread over the probe's masks, plus what rounding explains.
_SHARE_OF_SPREAD = 0.05
_ROUNDING = {"cpu": 1e-5, "cuda": 2e-3}  # a GPU picks its kernels by batch size, and some of them use TensorFloat-32
_ROUNDING_EPSILONS = 8  # or this many times the machine epsilon of the scores' dtype, if that is more

BATCH_INDEPENDENCE_CALLS = 4


def check_repeats(scores: Tensor, repeats: Tensor, device: torch.device) -> None:
    """Refuse a model whose `repeats` `[R, C]` differ from row 0 of a probe's `scores`. Both are on the CPU."""
    epsilon = torch.finfo(scores.dtype).eps if scores.is_floating_point() else 0.0
    rounding = max(_ROUNDING_EPSILONS * epsilon, _ROUNDING[device.type])
    scores, repeats = _finite(scores), _finite(repeats)
    allowed = _SHARE_OF_SPREAD * scores.std(0).norm() + rounding * scores[0].norm()
    if ((repeats - scores[0]).norm(dim=1) > allowed).any():
        raise ValueError(
            "The model gave two different answers for one input, so it has no one prediction to explain. "
            "Call .eval() on any module inside it, and turn off whatever else is random or depends on the batch."
        )


def check_batch_independence(batcher: Batcher, runner: Runner, masker: DeviceMasker, probe_scores: Tensor) -> int:
    """Refuse a model whose scores for a row depend on the other rows, as when it scales a batch by `x.max()`.

    A mask and its complement run together and then alone. One of the two hides whatever such a model looks for.
    Returns the calls that this took.
    """
    every_other = torch.arange(masker.features.count) % 2 == 0
    masks = torch.stack([every_other, ~every_other])
    together = batcher.scores(runner, [masker], [masks])[0].cpu()
    for mask, in_company in zip(masks.split(1), together.split(1), strict=True):
        alone = batcher.scores(runner, [masker], [mask])[0].cpu()
        check_repeats(torch.cat([in_company, probe_scores.cpu()]), alone, runner.format.device)
    return BATCH_INDEPENDENCE_CALLS


def _finite(scores: Tensor) -> Tensor:
    """NaN and infinity are reported elsewhere, and a class that is not a target may well have a logit of -inf."""
    return scores.double().nan_to_num(nan=0, posinf=0, neginf=0)
