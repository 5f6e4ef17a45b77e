"""Sampling and fitting, in growing rounds when there is a tolerance to meet."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from gpuxai.core.explanation import relative_error
from gpuxai.core.game import Attribution, Effort, Player
from gpuxai.estimation.distributions import BinLaw, sample_for
from gpuxai.estimation.estimators import Played, Select, attribute, wants_surrogate
from gpuxai.estimation.folds import FoldedGame, FoldPlayer
from gpuxai.estimation.sampling import Law, safe_budget

Extend = Callable[[Played, Attribution], Attribution]  # adds what else the masks that were played show

_LEAST_FIRST_ROUND = 200  # with fewer masks, an error bar is too uncertain to stop on


def estimate(
    law: Law | BinLaw,
    estimator: str,
    player: Player,
    effort: Effort,
    select: Select | None = None,
    extend: Extend | None = None,
) -> list[Attribution]:
    """Estimate the fit that `law` defines for each of the player's games. Later rounds reuse every earlier call."""
    tolerance = effort.tolerance
    spend = {
        index: budget if tolerance is None else min(budget, max(_LEAST_FIRST_ROUND, safe_budget(game.n_features)))
        for index, (game, budget) in enumerate(zip(player.games, effort.budgets, strict=True))
    }
    surrogate = any(wants_surrogate(estimator, player.games[index], budget) for index, budget in spend.items())
    if estimator != "surrogate" and select is None and extend is None:
        player = FoldPlayer(player, effort)
    games = player.games
    outputs = [torch.cat([game.ends, game.end_logits], 1) if surrogate else game.ends for game in games]
    results: dict[int, Attribution] = {}
    last: dict[int, Played] = {}
    while spend:
        samples = {
            index: sample_for(law, games[index].features, budget, effort.seed) for index, budget in spend.items()
        }
        unplayed = {index: sample.masks[len(outputs[index]) :] for index, sample in samples.items()}
        keys = {i: sample.keys[len(outputs[i]) :] for i, sample in samples.items() if sample.keys is not None}
        for index, fresh in player.play(unplayed, surrogate, keys).items():
            outputs[index] = torch.cat([outputs[index], fresh])
        played = [Played(games[index], sample, outputs[index]) for index, sample in samples.items()]
        last |= dict(zip(spend, played, strict=True))
        for index, one, result in zip(spend, played, attribute(law, estimator, played, select), strict=True):
            results[index] = one.game.merge(result, one.columns) if isinstance(one.game, FoldedGame) else result
        for index, spent in list(spend.items()):
            result = results[index]
            del spend[index]
            if tolerance is None or result.stop == "enumerated":
                continue
            blind = _misses_the_action(outputs[index][:, : len(result.values)])
            error = (
                math.inf
                if result.stderr is None or blind
                else float(relative_error(result.values, result.stderr).max())
            )
            if error <= tolerance:
                results[index] = replace(result, stop="tolerance")
            elif spent < effort.budgets[index]:
                # Error falls as one over the root of the calls. Aim just past the tolerance, in bounded steps.
                growth = min(3.0, max(1.3, 1.1 * min(error / tolerance, 3.0) ** 2))
                spend[index] = min(effort.budgets[index], math.ceil(spent * growth))
    return [extend(last[index], results[index]) if extend else results[index] for index in range(len(games))]


def _misses_the_action(outputs: Tensor) -> bool:
    """Whether the sampled masks barely moved an output, beside its two ends. Error bars cannot show what none met."""
    sampled = outputs[2:].amax(0) - outputs[2:].amin(0)
    return bool((sampled < 0.01 * (outputs[0] - outputs[1]).abs()).any() or not sampled.any())
