"""The scale on which the surrogate learns a game: its link function, as in a generalised linear model.

A classifier's probability saturates, and is far from additive in the features. Its logits are much closer. So the
Gaussian process predicts logits where it can, and the link turns those back into probabilities. A target is modelled

* through the class logits, if it is a softmax's probability and the evaluator gave them;
* through its own log-odds, if it is any other output that stayed from 0 to 1;
* as it is, otherwise.

One batch may mix these cases, so each is computed for all, and `torch.where` chooses.

The package's docstring has the key to the shapes. The K logits are those of the distinct targets, then of their chief
rivals, and last of all other classes as one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpuxai.core.evaluator import distinct_targets
from gpuxai.estimation.evaluated import EvaluatedSample
from gpuxai.estimation.regression import pad, valid_flags
from gpuxai.estimation.uncertainty import TINY

_LEAST_PROBABILITY = 1e-7  # outputs are clipped to this far from 0 and 1, so that their log-odds are finite
_LEAST_COMPLEMENT = 1e-15  # the same for 1 - p, where p comes from a softmax
_MINUS_INFINITY = -1e30  # as a logit; it is finite, so that a softmax over nothing but padding is not NaN
_LEAST_SENSITIVITY = 1e-30  # keeps their mean above zero

# A target is saturated if its sensitivity, p(1 - p), is below this on every row.
_SATURATED_SENSITIVITY = 1e-6
# It is also saturated if all but fewer than this many rows have the very output of one of the two ends.
_LEAST_INFORMATIVE_ROWS = 8

# A row's noise is 1 + _NOISE_GAIN / (its relative sensitivity + _NOISE_SOFTENING): from about 1, up to 21.
_NOISE_GAIN = 0.2
_NOISE_SOFTENING = 0.01

# When the covariance is learnt, the rivals' margins have this share of the importance, and the targets have the rest.
_RIVALS_SHARE = 0.6


class Link:
    """Turns G games' training outputs into columns for the process, and its predictions back into outputs.

    Args:
        outputs: `[G, N, T]`, the first N outputs of each sample in `batch`, padded.
        valid_rows: `[G, N]`, false for padding.

    Attributes:
        saturated: `[G, T]` bool, true where the outputs hold too little to learn from.
    """

    def __init__(self, batch: Sequence[EvaluatedSample], outputs: Tensor, valid_rows: Tensor) -> None:
        device = outputs.device
        n_rows = outputs.shape[1]
        self._outputs = outputs
        self._logits = pad([evaluated.logits[:n_rows] for evaluated in batch])  # [G, N, K]
        self._has_logits = self._logits.shape[2] > 0  # some game in the batch does

        self.n_gradients = self._logits.shape[2] or outputs.shape[2]  # in the "map" output of one game
        self._valid_rows = valid_rows[:, :, None]  # [G, N, 1]
        n_targets = [evaluated.game.n_targets for evaluated in batch]
        n_logits = [evaluated.logits.shape[1] for evaluated in batch]
        self._valid_targets = valid_flags(n_targets, device)[:, None]  # [G, 1, T]
        self._valid_logits = valid_flags(n_logits, device)[:, None]  # [G, 1, K]
        self._target_columns = pad([_logit_columns(evaluated) for evaluated in batch]).to(device)[:, None]  # [G, 1, T]

        self._is_softmax = self._valid_logits.any(2, keepdim=True)  # [G, 1, 1]
        self._is_probability = ((outputs >= 0) & (outputs <= 1)).all(1, keepdim=True)  # [G, 1, T]
        # The log-odds of a probability, and any other output as it is.
        self._log_odds = torch.where(self._is_probability, outputs.logit(_LEAST_PROBABILITY), outputs)

        # A row's sensitivity is how far its output moves with its log-odds: p(1 - p), the slope of the sigmoid.
        sensitivity = torch.where(self._is_probability, outputs * (1 - outputs), 1.0) + _LEAST_SENSITIVITY
        self.saturated = self._is_saturated(sensitivity)
        relative = sensitivity / self._mean_over_rows(sensitivity)
        summed = (relative * self._valid_targets).sum(2, keepdim=True)
        self._sensitivity = summed / self._valid_targets.sum(2, keepdim=True)  # [G, N, 1]; 1 for an average row

    def noise(self) -> Tensor:
        """Each row's relative noise variance, `[G, N]`.

        An error in the logits hardly moves a probability that is near 0 or 1. Such rows are given more noise, so that
        the process spends its effort on the others.
        """
        noise: Tensor = 1 + _NOISE_GAIN / (self._sensitivity[:, :, 0] + _NOISE_SOFTENING)
        return noise

    def columns(self) -> Tensor:
        """What the process is to predict, `[G, N, P]`: the T outputs, their T log-odds, and the K class logits."""
        return torch.cat([self._outputs, self._log_odds, self._logits], 2)

    def evidence(self, maps: Tensor) -> Tensor:
        """From one game's map `[C, N, R]` to each cell's evidence for each target, `[C, N, T]`.

        For a softmax that is the cell's part of the target's logit, less that of the mean rival. How the rivals differ
        among themselves matters much less, and is left to the process that learns what the map does not explain.
        """
        gradients = maps[:, :, : self.n_gradients]
        if not self._has_logits:
            return gradients
        rival_shares = self._rival_shares(self._valid_logits.scatter(2, self._target_columns, False))
        mean_rival = gradients @ (rival_shares / rival_shares.sum().clamp_min(TINY)).mT
        return gradients.take_along_dim(self._target_columns, 2) - mean_rival

    def evidence_to_columns(self, evidence: Tensor) -> Tensor:
        """How far one game's `columns()` move with each target's centred evidence `[1, N, T]`, as `[T, P]`."""
        squares = evidence.square().sum(1).clamp_min(TINY)
        to_outputs = torch.diag_embed((evidence * self._outputs).sum(1) / squares)[0]
        to_log_odds = torch.diag_embed((evidence * self._log_odds).sum(1) / squares)[0]
        is_own_logit = torch.arange(self._logits.shape[2], device=evidence.device) == self._target_columns[0].T
        to_logits = is_own_logit / is_own_logit.sum(0).clamp_min(1)  # a repeated target has only one
        return torch.cat([to_outputs, to_log_odds, to_logits], 1)

    def fit_targets(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """From the `columns` that a process is to predict to its fit targets `[G, N, F]` and their importance `[G, F]`.

        The covariance's hyperparameters are fitted to these. They are the T targets' log-odds and, for a softmax, each
        class's margin over the first target, so F is T + K. Every class responds to the same regions, so those margins
        are free evidence of which features matter.
        """
        _, _, logits = self._split(columns)
        target_importance = self._valid_targets.double() / self._valid_targets.sum(2, keepdim=True)  # [G, 1, T]
        if not self._has_logits:
            return self.log_odds(columns), target_importance[:, 0]

        first_target = self._target_columns[:, :, :1]
        margins = logits - logits.take_along_dim(first_target, 2)  # [G, N, K]
        rival_importance = self._rival_shares(self._valid_logits.scatter(2, first_target, False))

        fit_targets = torch.cat([self.log_odds(columns), margins], 2)
        importance = torch.cat([(1 - _RIVALS_SHARE) * target_importance, _RIVALS_SHARE * rival_importance], 2)
        return fit_targets, importance[:, 0]

    def output_terms(self, predicted: Tensor) -> Tensor:
        """From predictions of `columns()`, `[G, B, P]`, to four terms for each output, `[G, B, T, 4]`.

        The first term is the output as the link gives it. The others are adjustments, which calibration adds in the
        amounts that fit best. They move it towards the prediction that used no link; and, to first order, they shift
        and stretch its log-odds. All three are zero for an output that is no probability.
        """
        unlinked, _, _ = self._split(predicted)
        log_odds = self.log_odds(predicted)
        probability = log_odds.sigmoid()

        linked = torch.where(self._is_probability, probability, unlinked)
        towards_unlinked = unlinked - linked
        shift = probability * (1 - probability) * self._is_probability
        stretch = shift * log_odds
        return torch.stack([linked, towards_unlinked, shift, stretch], 3)

    def _split(self, columns: Tensor) -> tuple[Tensor, ...]:
        """The outputs, log-odds and logits of `[G, B, P]`."""
        n_targets = self._outputs.shape[2]
        return columns.tensor_split([n_targets, 2 * n_targets], 2)

    def _rival_shares(self, is_rival: Tensor) -> Tensor:
        """Each rival's share of all the rivals' probability, `[G, 1, K]`, with more weight on the sensitive rows."""
        shares = self._logits.masked_fill(~is_rival, _MINUS_INFINITY).softmax(2)
        return self._mean_over_rows(shares * self._sensitivity) * is_rival

    def log_odds(self, columns: Tensor) -> Tensor:
        """The targets' own, `[G, B, T]`: from the softmax of the logits in `columns`, for a game that has them."""
        _, log_odds, logits = self._split(columns)
        if not self._has_logits:
            return log_odds
        log_probabilities = logits.masked_fill(~self._valid_logits, _MINUS_INFINITY).log_softmax(2)
        log_p = log_probabilities.take_along_dim(self._target_columns, 2)
        complement = (-log_p.expm1()).clamp_min(_LEAST_COMPLEMENT)  # 1 - p, exact even where p is nearly 1
        return torch.where(self._is_softmax, log_p - complement.log(), log_odds)

    def _is_saturated(self, sensitivity: Tensor) -> Tensor:
        """`[G, T]`: no probability is measurably away from 0 or 1, or nearly every output equals one of the ends."""

        def n_rows_unlike(end: int) -> Tensor:
            return ((self._outputs != self._outputs[:, end, None]) & self._valid_rows).sum(1)

        n_informative = torch.minimum(n_rows_unlike(0), n_rows_unlike(1))
        return (sensitivity < _SATURATED_SENSITIVITY).all(1) | (n_informative < _LEAST_INFORMATIVE_ROWS)

    def _mean_over_rows(self, columns: Tensor) -> Tensor:
        """From `[G, N, ...]` to `[G, 1, ...]`, without the padding."""
        return (columns * self._valid_rows).sum(1, keepdim=True) / self._valid_rows.sum(1, keepdim=True)


def _logit_columns(evaluated: EvaluatedSample) -> Tensor:
    """Each target's column in a game's logits, `[T]`; zeros if it has none. A repeated target has only one."""
    targets = evaluated.game.targets
    if not evaluated.logits.shape[1]:
        return torch.zeros(len(targets), dtype=torch.long)
    columns = {target: column for column, target in enumerate(distinct_targets(targets))}
    return torch.tensor([columns[target] for target in targets], dtype=torch.long)
