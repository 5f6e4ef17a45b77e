"""The scale on which the surrogate is fitted: a classifier is far closer to additive in its logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpuxai.estimation.evaluated import EvaluatedSample
from gpuxai.estimation.regression import pad

_RIVALS_SHARE = 0.6  # of the evidence on which features matter; the targets give the rest
_LEAST_PROBABILITY = 1e-7


class Link:
    """Maps G games' outputs `[G, M, T]` and class logits `[G, M, K]` to columns, and columns back to guesses.

    A target is modelled through its softmax's logits where the game has them, else through its own log-odds
    where it stays from 0 to 1, else as it is.
    """

    def __init__(self, batch: Sequence[EvaluatedSample], outputs: Tensor, logits: Tensor, rows: Tensor) -> None:
        device = outputs.device
        games = [e.game for e in batch]
        self._targets = pad([torch.ones(game.ends.shape[1], dtype=torch.bool) for game in games]).to(device)[:, None]
        classes = [torch.ones(e.logits.shape[1], dtype=torch.bool) for e in batch]
        self._classes = pad(classes).to(device)[:, None]
        self._places = pad(
            [
                torch.tensor(
                    [list(dict.fromkeys(e.game.targets)).index(t) if e.logits.shape[1] else 0 for t in e.game.targets]
                )
                for e in batch
            ]
        ).to(device)[:, None]
        self._softmax = self._classes.any(2, keepdim=True)
        self._bounded = ((outputs >= 0) & (outputs <= 1)).all(1, keepdim=True)
        self._outputs, self._logits, self._rows = outputs, logits, rows[:, :, None]

        self._own = torch.where(self._bounded, outputs.logit(_LEAST_PROBABILITY), outputs)
        slope = torch.where(self._bounded, outputs * (1 - outputs), 1.0) + 1e-30
        # [G, T]: no probability is measurably away from 0 or 1, or too few outputs differ from an end to learn from.
        moved = torch.minimum(*(((outputs != outputs[:, end, None]) & self._rows).sum(1) for end in (0, 1)))
        self.saturated = (slope < 1e-6).all(1) | (moved < 8)
        slope = slope / self._mean(slope)
        self._slope = (slope * self._targets).sum(2, keepdim=True) / self._targets.sum(2, keepdim=True)

    def _mean(self, columns: Tensor) -> Tensor:
        return (columns * self._rows).sum(1, keepdim=True) / self._rows.sum(1, keepdim=True)

    def noise(self) -> Tensor:
        """`[G, M]`. An error in the logits hardly moves a probability near 0 or 1, so such rows count for less."""
        return 1 + 0.2 / (self._slope[:, :, 0] + 0.01)

    def columns(self) -> Tensor:
        return torch.cat([self._outputs, self._own, self._logits], 2)

    def guides(self) -> tuple[Tensor, Tensor]:
        """Columns to learn the covariance on, `[G, M, C]`, and the importance of each, `[G, C]`."""
        importance = self._targets.double() / self._targets.sum(2, keepdim=True)
        if not self._logits.shape[2]:
            return self._own, importance[:, 0]
        # Every class responds to the same regions, so the first target's margins over its rivals are free evidence.
        first = self._places[:, :, :1]
        rivals = self._classes.scatter(2, first, False)
        shares = self._mean(self._logits.masked_fill(~rivals, -1e30).softmax(2) * self._slope) * rivals
        margins = self._logits - self._logits.take_along_dim(first, 2)
        importance = torch.cat([(1 - _RIVALS_SHARE) * importance, _RIVALS_SHARE * shares], 2)
        return torch.cat([self._log_odds(self._own, self._logits), margins], 2), importance[:, 0]

    def _log_odds(self, own: Tensor, logits: Tensor) -> Tensor:
        if not logits.shape[2]:
            return own
        log_p = logits.masked_fill(~self._classes, -1e30).log_softmax(2).take_along_dim(self._places, 2)
        return torch.where(self._softmax, log_p - (-log_p.expm1()).clamp_min(1e-15).log(), own)

    def guesses(self, columns: Tensor) -> Tensor:
        """`[G, B, T, 4]`: the output as the link gives it, and three ways in which that could be corrected.

        They are: towards the fit without a link, a shift of the log-odds, and a stretch of them.
        """
        n_targets = self._outputs.shape[2]
        direct, own, logits = columns.split([n_targets, n_targets, self._logits.shape[2]], 2)
        log_odds = self._log_odds(own, logits)
        probability = log_odds.sigmoid()
        linked = torch.where(self._bounded, probability, direct)
        slope = probability * (1 - probability) * self._bounded
        return torch.stack([linked, direct - linked, slope, slope * log_odds], 3)
