"""Sampling and fitting, in growing rounds when there is a tolerance to meet."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gpuxai.estimation.regression import Design, Fit, Regression, pad
from gpuxai.estimation.sampling import Law, Sample, draw, safe_budget
from gpuxai.explanation import relative_error
from gpuxai.game import Attribution, Effort, Game, Player

ESTIMATORS = ("auto", "regression")

# From one input's values and variance, [T, D] each, to those of a fit on fewer features.
Select = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def estimate(
    law: Law, estimator: str, player: Player, effort: Effort, select: Select | None = None
) -> list[Attribution]:
    """Estimate the fit that `law` defines for each of the player's games. Later rounds reuse every earlier call."""
    games, tolerance = player.games, effort.tolerance
    outputs = [game.ends for game in games]
    spend = {
        index: budget if tolerance is None else min(budget, safe_budget(games[index].n_features))
        for index, budget in enumerate(effort.budgets)
    }
    results: dict[int, Attribution] = {}
    while spend:
        samples = {index: draw(law, games[index].n_features, n, effort.seed) for index, n in spend.items()}
        for index, fresh in player.play({i: sample.masks[len(outputs[i]) :] for i, sample in samples.items()}).items():
            outputs[index] = torch.cat([outputs[index], fresh])
        found = _attribute(
            law, estimator, [games[i] for i in spend], list(samples.values()), [outputs[i] for i in spend], select
        )
        results.update(zip(spend, found, strict=True))
        for index, spent in list(spend.items()):
            result = results[index]
            del spend[index]
            if tolerance is None or result.stop == "enumerated":
                continue
            # A constant sample shows no error, yet a rare mask may still change the output.
            error = math.inf if result.constant.all() else float(relative_error(result.values, result.stderr).max())
            if error <= tolerance:
                results[index] = replace(result, stop="tolerance")
            elif spent < effort.budgets[index]:
                # Error falls as one over the root of the calls. Aim just past the tolerance, in bounded steps.
                growth = min(3.0, max(1.3, 1.1 * min(error / tolerance, 3.0) ** 2))
                spend[index] = min(effort.budgets[index], math.ceil(spent * growth))
    return [results[index] for index in range(len(games))]


def _attribute(
    law: Law,
    estimator: str,
    games: Sequence[Game],
    samples: Sequence[Sample],
    played: Sequence[Tensor],
    select: Select | None,
) -> list[Attribution]:
    outputs = pad(played)
    regression = Regression(Design.of(samples, law.anchored, outputs.device))
    fit = regression.fit(outputs)
    if select is not None:
        fit = _narrow(regression, fit, games, select)
    constant = ((outputs == outputs[:, :1]) | ~regression.design.rows[:, :, None]).all(1).cpu()
    fidelity = regression.fidelity(outputs, fit.residuals).cpu().masked_fill(constant, 0)
    values, base, variance = fit.values.cpu(), fit.base.cpu(), fit.variance.cpu()

    results = []
    for index, (game, sample) in enumerate(zip(games, samples, strict=True)):
        targets, features = slice(game.ends.shape[1]), slice(game.n_features)
        own = values[index, targets, features]
        # Rounded weights shift every output the same way, which the residuals cannot show.
        rounding = game.precision_error**2 * own.square().mean(1, keepdim=True) * (own != 0)
        results.append(
            Attribution(
                values=own.clone(),
                stderr=(variance[index, targets, features] + rounding).sqrt(),
                base=base[index, targets].clone(),
                fidelity=fidelity[index, targets].clone(),
                constant=constant[index, targets],
                estimator="regression",
                stop="enumerated" if sample.complete else "budget",
            )
        )
    return results


def _narrow(regression: Regression, fit: Fit, games: Sequence[Game], select: Select) -> Fit:
    """Refit each input on its selected features, keeping the fitted mean."""
    parts = [
        select(fit.values[index, :, : game.n_features], fit.variance[index, :, : game.n_features])
        for index, game in enumerate(games)
    ]
    values, variance = (pad(tensors) for tensors in zip(*parts, strict=True))
    dropped = regression.change(fit.values - values)
    return Fit(values, fit.base - dropped[:, 1], variance, fit.residuals + dropped)
