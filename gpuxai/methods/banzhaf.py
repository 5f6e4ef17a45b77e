"""Banzhaf values."""

import math
from dataclasses import dataclass

from gpuxai.core.game import Attribution, Effort, Player
from gpuxai.estimation.distributions import CoinLaw
from gpuxai.estimation.rounds import estimate
from gpuxai.methods.least_squares import LeastSquares


@dataclass(frozen=True, kw_only=True)
class Banzhaf(LeastSquares):
    """Each feature's mean effect when every other is kept by a fair coin: LIME with no kernel.

    Args:
        estimator: "regression", "surrogate", or "auto" to choose by the kind of input.
    """

    name = "banzhaf"

    def attribute(self, player: Player, effort: Effort) -> list[Attribution]:
        return estimate(CoinLaw(math.inf), self.estimator, player, effort)
