"""Choosing a fill that hides, for a masker that offers several.

A class's *lead* is how far the model favours it: its output, less what a model with no opinion would give. A fill hides
well if the wholly hidden input keeps little of that lead.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gpuxai.core.masker import DeviceMasker
from gpuxai.core.model import ScoreKind
from gpuxai.engine.batches import Batcher, Runner
from gpuxai.engine.probe import Probe
from gpuxai.engine.readout import Readout

_MOST_KEPT = 0.5  # of a lead or a probability; with more, other fills are tried
_AT_CHANCE = 0.1  # of a lead; with no more, the model has lost its opinion, though of two classes each keeps a half
_LEAST_LEAD = 0.25  # of the best class's lead; a target with less has too little to lose to judge a fill by
_LEAST_LOSS = 0.01  # of a probability; a smaller one says nothing of the fill
_ROUNDING = 1e-4  # of a lead; a fill that gains no more than this is no better
_SEPARATE_COLUMNS = (ScoreKind.INDEPENDENT_LOGITS, ScoreKind.INDEPENDENT_PROBABILITIES, ScoreKind.AMOUNTS)


def better_fill(probe: Probe, batcher: Batcher, runner: Runner) -> tuple[DeviceMasker | None, int]:
    """One of the masker's `other_fills` to use in its place, if any, and the model calls that it took to tell."""
    others = probe.masker.other_fills()
    if not others:
        return None, 0
    whole, hidden = _leads(probe.readout, probe.scores[:2])
    classes = _favoured_targets(whole, probe.game.targets)
    if _is_amount(probe) or (_stands_alone(probe.readout, len(whole)) and not classes):
        return _fill_that_moves_most(probe, others, batcher, runner)
    if not classes:
        if _loses_its_probability(probe):
            return None, 0
        # An unlikely class stays unlikely. What speaks against it is the evidence for the best, so that must be hidden.
        classes = [int(whole.argmax())]
    kept = _kept_share(whole[classes], hidden[classes])
    keeps_probability = kept > _AT_CHANCE and _kept_probability(probe, classes) > _MOST_KEPT
    if kept <= _MOST_KEPT and not keeps_probability:
        return None, 0

    none_kept = probe.masks[1:2]
    scores = batcher.scores(runner, others, [none_kept] * len(others))
    best = None
    for masker, hidden in zip(others, _leads(probe.readout, torch.cat(scores)), strict=True):
        share = _kept_share(whole[classes], hidden[classes])
        if share < kept - _ROUNDING:
            best, kept = masker, share
    return best, len(others)


def _fill_that_moves_most(
    probe: Probe, others: Sequence[DeviceMasker], batcher: Batcher, runner: Runner
) -> tuple[DeviceMasker | None, int]:
    """For outputs with no lead to lose, such as an age. The other fills show how far hiding can move them."""
    whole, hidden = probe.outputs[:2].cpu()
    size = _leads(probe.readout, probe.scores[:1])[0, list(probe.game.targets)].abs()
    if ((whole - hidden).abs() >= _MOST_KEPT * size).all():
        return None, 0

    scores = batcher.scores(runner, others, [probe.masks[1:2]] * len(others))
    outputs = torch.cat([hidden[None], probe.readout(torch.cat(scores)).cpu()])
    moves = (outputs - whole).abs().nan_to_num(nan=0, posinf=0)  # [fills, T], with the present fill first
    furthest = moves.amax(0)
    shares = torch.where(furthest > _ROUNDING * size, moves / furthest, 1.0).amin(1)
    if shares[0] >= _MOST_KEPT:
        return None, len(others)
    best = int((shares >= shares.max() - _ROUNDING).int().argmax())
    return (others[best - 1] if best else None), len(others)


def _is_amount(probe: Probe) -> bool:
    """Whether zero means nothing in particular. One raw score may be a logit, but could as well be a price."""
    readout = probe.readout
    is_lone_number = probe.scores.shape[1] == 1 and not readout.kind.is_probability
    return readout.output == "raw" and (is_lone_number or readout.kind is ScoreKind.AMOUNTS)


def _stands_alone(readout: Readout, n_columns: int) -> bool:
    return n_columns == 1 or readout.output == "sigmoid" or readout.kind in _SEPARATE_COLUMNS


def _leads(readout: Readout, scores: Tensor) -> Tensor:
    """Every class's lead `[B, C]`, on the scale of the outputs being explained.

    Classes that compete are measured from their mean, which for probabilities is chance. So a picture that leaves two
    classes at one half each has kept nothing. A probability that stands alone is measured from one half, and any other
    lone number, such as a logit or an amount, from zero.
    """
    n_columns = scores.shape[1]
    outputs = readout.for_columns(range(n_columns))(scores.cpu())
    if not _stands_alone(readout, n_columns):
        return outputs - outputs.mean(1, keepdim=True)
    if _gives_probabilities(readout):
        return outputs - 0.5
    return outputs


def _gives_probabilities(readout: Readout) -> bool:
    if readout.output == "raw":
        return readout.kind.is_probability
    return readout.output != "log_odds"


def _favoured_targets(leads: Tensor, targets: tuple[int, ...]) -> list[int]:
    """The targets that the whole input speaks for, given its leads `[C]`."""
    least = max(0.0, _LEAST_LEAD * float(leads.max()))
    is_favoured = (leads > least).tolist()
    return [target for target in targets if is_favoured[target]]


def _loses_its_probability(probe: Probe) -> bool:
    """Whether the present fill takes most of some target's probability away, small as that is."""
    if not _gives_probabilities(probe.readout):
        return False
    whole, hidden = probe.outputs[:2]
    return bool(((hidden <= _MOST_KEPT * whole) & (whole - hidden > _LEAST_LOSS)).any())


def _kept_probability(probe: Probe, classes: list[int]) -> float:
    """The greatest share of its probability that any of these classes keeps, or 0 for outputs of another kind."""
    if not _gives_probabilities(probe.readout):
        return 0.0
    whole, hidden = probe.readout.for_columns(classes)(probe.scores[:2].cpu())
    return _kept_share(whole, hidden)


def _kept_share(whole: Tensor, hidden: Tensor) -> float:
    """The greatest share of its lead that any class keeps. It is infinite where that cannot be told."""
    shares = hidden / whole
    if not shares.isfinite().all():
        return math.inf
    return float(shares.max())
