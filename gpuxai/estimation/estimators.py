"""From played masks to attributions, by plain regression or through the surrogate."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuxai.core.game import Attribution, Bins, Features, Game
from gpuxai.estimation import surrogate
from gpuxai.estimation.distributions import BinLaw
from gpuxai.estimation.regression import Design, Fit, Regression, pad
from gpuxai.estimation.sampling import Law, Sample

ESTIMATORS = ("auto", "regression", "surrogate")

# From one input's features, values and variance, [T, D] each, to those of a fit on fewer features.
Select = Callable[[Features, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Played:
    game: Game
    sample: Sample
    columns: Tensor  # [M, T] outputs, followed by [M, K] logits where the surrogate will read them

    @property
    def n_targets(self) -> int:
        return self.game.ends.shape[1]


def wants_surrogate(estimator: str, game: Game, n_masks: int) -> bool:
    """Images and words have neighbours, and their models are slow enough for arithmetic to be worth a saved call."""
    if estimator == "surrogate" and isinstance(game.features.law, Bins):
        raise ValueError("LIME on a table draws new values for each mask, which no surrogate can copy. Use 'auto'.")
    if n_masks >= 1 << game.n_features:
        return False
    if estimator == "auto":
        return n_masks < surrogate.MOST_FREE_MASKS and not game.cheap and game.neighbours is not None
    return estimator == "surrogate"


def attribute(law: Law | BinLaw, estimator: str, played: Sequence[Played], select: Select | None) -> list[Attribution]:
    wanted = [wants_surrogate(estimator, one.game, len(one.sample.masks)) for one in played]
    found: dict[int, Attribution] = {}
    for refine in set(wanted):
        indices = [index for index, wish in enumerate(wanted) if wish == refine]
        longest = max(len(played[index].columns) for index in indices)
        step = surrogate.inputs_at_once(longest, played[0].columns.device) if refine else len(indices)
        for start in range(0, len(indices), step):
            part = indices[start : start + step]
            found.update(zip(part, _attribute(law, [played[index] for index in part], refine, select), strict=True))
    return [found[index] for index in range(len(played))]


def _attribute(law: Law | BinLaw, played: Sequence[Played], refine: bool, select: Select | None) -> list[Attribution]:
    games = [one.game for one in played]
    outputs = pad([one.columns[:, : one.n_targets] for one in played])
    regression = Regression(Design.of([one.sample for one in played], law.anchored, outputs.device))
    fit = regression.fit(outputs)
    refined = None
    if refine and not isinstance(law, BinLaw):
        logits = pad([one.columns[:, one.n_targets :] for one in played])
        with contextlib.suppress(torch.OutOfMemoryError):  # the calls are made, and must not be lost
            refined = surrogate.refine(law, games, [len(o.columns) for o in played], regression, fit, outputs, logits)
            fit = refined.fit
    if select is not None:
        fit = _narrow(regression, fit, games, select)

    constant = ((outputs == outputs[:, :1]) | ~regression.design.rows[:, :, None]).all(1).cpu()
    fidelity = regression.fidelity(outputs, fit.residuals).cpu().masked_fill(constant, 0)
    values, base, variance = fit.values.cpu(), fit.base.cpu(), fit.variance.cpu()
    results = []
    for index, one in enumerate(played):
        targets, features = slice(one.n_targets), slice(one.game.n_features)
        own = values[index, targets, features]
        # Rounded weights shift every output the same way, which the residuals cannot show.
        rounding = one.game.precision_error**2 * own.square().mean(1, keepdim=True) * (own != 0)
        fallback = (
            refined.fallback(index, constant[index, targets]) if refined else "memory ran out" if refine else None
        )
        results.append(
            Attribution(
                values=own.clone(),
                stderr=(variance[index, targets, features] + rounding).sqrt(),
                base=base[index, targets].clone(),
                fidelity=fidelity[index, targets].clone(),
                constant=constant[index, targets],
                estimator="surrogate" if refined and not fallback else "regression",
                stop="enumerated" if one.sample.complete else "budget",
                fallback=fallback,
            )
        )
    return results


def _narrow(regression: Regression, fit: Fit, games: Sequence[Game], select: Select) -> Fit:
    """Refit each input on its selected features, keeping the fitted mean."""
    parts = [
        select(game.features, fit.values[index, :, : game.n_features], fit.variance[index, :, : game.n_features])
        for index, game in enumerate(games)
    ]
    values, variance = (pad(tensors) for tensors in zip(*parts, strict=True))
    dropped = regression.change(fit.values - values)
    return Fit(values, fit.base - dropped[:, 1], variance, fit.residuals + dropped)
