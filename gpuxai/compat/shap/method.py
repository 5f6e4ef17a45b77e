"""Shapley values with shap's options: its count of samples, its link, and its cut to a few features."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpuxai.core.game import Attribution, Budgets, Effort, Features, Game, Player
from gpuxai.engine.cost import budget_within
from gpuxai.engine.outputs import Readout, Rivalry
from gpuxai.estimation.distributions import ShapleyLaw
from gpuxai.estimation.estimators import wants_surrogate
from gpuxai.estimation.penalties import least_angle
from gpuxai.estimation.rounds import estimate
from gpuxai.methods import Shap

_LEAST_PROBABILITY = 1e-15  # where shap clips
_MOST_REFINED = 5  # shap explains all of a model's outputs, and the surrogate's cost grows with each


@dataclass(frozen=True, kw_only=True)
class KernelShap(Shap):
    nsamples: int | None
    logit: bool
    top_k: int | None

    def budgets(self, features: Features) -> Budgets:
        least, own, most = super().budgets(features)
        if self.nsamples is not None:
            if self.nsamples + 2 < least:
                raise ValueError(
                    f"nsamples={self.nsamples} is too small for {features.n_features} features: "
                    f"the least is {least - 2}. Raise it, or leave it out."
                )
            rows = self.nsamples + 2
            return Budgets(
                least, rows if features.n_backgrounds > 1 else budget_within(rows, features.n_features), most
            )
        # Fewer masks than shap's suffice only where each background row has its own, and shap is not exact.
        theirs = 2 * features.n_features + 2050
        folded = not self.logit and features.n_backgrounds > 1 and theirs < most
        return Budgets(least, own if folded else theirs, most)

    def attribute(self, player: Player, effort: Effort) -> list[Attribution]:
        played = _Linked(player, log_odds if self.logit else lambda outputs: outputs)
        # Selecting everything keeps the backgrounds together, as the log-odds of their mean needs.
        found = estimate(ShapleyLaw(), "regression", played, effort, (lambda _, v, s: (v, s)) if self.logit else None)
        for index, (game, budget) in enumerate(zip(player.games, effort.budgets, strict=True)):
            if wants_surrogate(self.estimator, game, budget):
                replay = _Replay(game, played.link, played.last[index])
                (refined,) = super().attribute(replay, replace(effort, budgets=[budget]))
                values = found[index].values.index_copy(0, replay.leading.cpu(), refined.values)
                found[index] = replace(found[index], values=values, stderr=None, estimator=refined.estimator)
        if self.top_k is None:
            return found
        return [replace(one, values=least_angle(one.values, self.top_k), stderr=None) for one in found]


def log_odds(outputs: Tensor) -> Tensor:
    if ((outputs < -1e-6) | (outputs > 1 + 1e-6)).any():
        raise ValueError("link='logit' needs probabilities, and the model's outputs leave 0 to 1. Use 'identity'.")
    return outputs.logit(_LEAST_PROBABILITY)


class _View:
    """A game with other outputs."""

    def __init__(self, game: Game, ends: Tensor, end_logits: Tensor | None = None) -> None:
        self.n_features, self.features, self.neighbours = game.n_features, game.features, game.neighbours
        self.spread, self.precision_error, self.cheap = game.spread, game.precision_error, game.cheap
        self.ends, self.end_logits = ends, ends[:, :0] if end_logits is None else end_logits
        self.logit_places = [0 if end_logits is None else place for place in range(ends.shape[1])]


class _Linked:
    """Applies a link, and keeps the outputs of the last play as they were before it."""

    def __init__(self, player: Player, link: Callable[[Tensor], Tensor]) -> None:
        self._player, self.link = player, link
        self.games: Sequence[Game] = [_View(game, link(game.ends)) for game in player.games]
        self.last: dict[int, Tensor] = {}

    def play(
        self, masks: dict[int, Tensor], logits: bool = False, backgrounds: Mapping[int, Tensor] | None = None
    ) -> dict[int, Tensor]:
        self.last = self._player.play(masks, False, backgrounds)
        return {index: self.link(outputs) for index, outputs in self.last.items()}


class _Replay:
    """One game's greatest outputs, on masks already played: one law, seed and budget draw the same ones again."""

    def __init__(self, game: Game, link: Callable[[Tensor], Tensor], outputs: Tensor) -> None:
        self.leading = game.ends[0].argsort(descending=True, stable=True)[:_MOST_REFINED]
        self._outputs = link(outputs[:, self.leading])
        end_logits, ends = None, link(game.ends[:, self.leading])
        rivalry = Rivalry.choose(Readout("raw", self.leading, False), self.leading.tolist(), outputs.cpu())
        if rivalry is not None and link is not log_odds:
            end_logits, self._outputs = rivalry(game.ends), torch.cat([self._outputs, rivalry(outputs)], 1)
        self.games: Sequence[Game] = [_View(game, ends, end_logits)]

    def play(
        self, masks: dict[int, Tensor], logits: bool = False, backgrounds: Mapping[int, Tensor] | None = None
    ) -> dict[int, Tensor]:
        return {0: self._outputs}
