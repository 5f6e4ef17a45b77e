"""The steps of the audit for scaffolding: learn the rule on real rows, then test whether perturbed rows follow it.

A column's *effect* is the outputs' mean change when it takes another row's value. A *driver* is a column with an
effect on real rows. Outputs are held in units of their standard deviation on real rows.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gpuxai.audit.evidence import Evidence
from gpuxai.audit.learner import BoostedTrees, CrossFitted, Encoder
from gpuxai.audit.perturbations import EncodedRows, Perturbation
from gpuxai.maskers.table.columns import Schema

_MOST_OUTPUTS = 8  # those that vary most are audited
_MOST_DRIVERS = 8
_SWEEP_ROWS = 2000  # for measuring every column's effect, shared between the columns
_LEAST_SWEEP_ROWS = 16  # for each column
_MIRROR_TOLERANCE = 1e-4  # two outputs mirror each other if their sum varies this little beside either
_LEAST_WORTH = 0.01  # of the outputs' variance, for a column to be followed up
_MOST_SHOWN = 0.5  # of its effect on real rows, for a column to count as missed
_LEAST_UNEXPLAINED = 0.1  # of the outputs' variance, for a suspicion
_LEAST_DECOY = 0.2  # of the outputs' spread on real rows, for perturbed rows to show a rule at all
_CELLS_AT_ONCE = 1 << 20  # bounds the memory for permuted copies of a wide table
_TINY = 1e-12  # keeps a divisor above zero


class Response(NamedTuple):
    """What the model does under one kind of perturbation."""

    outputs: Tensor  # [N, T]
    pairs: dict[int, Tensor]  # for each driver, the outputs [2, N, T] on the rows of `_pair`
    spread: float  # how widely the outputs can vary


class DecoyTest:
    """The rule that a model follows on real rows, against which its response to perturbed ones is judged.

    Args:
        score: the model, from a schema and rows `[N, C]` to float64 scores `[N, outputs]`.
        real: the real rows, in random order.
        categorical: `[C]` bool.
        names: how the evidence names each column.

    Attributes:
        scale: the outputs' standard deviation on real rows.
        learnt: the share of their variance that the rule predicts.
        effects: of the drivers, by column index, strongest first.
    """

    def __init__(
        self,
        score: Callable[[Schema, Tensor], Tensor],
        real: EncodedRows,
        categorical: Tensor,
        names: Sequence[Hashable],
    ) -> None:
        self._score = score
        self._real = real
        self._names = names

        scores = score(real.schema, real.rows)
        self._targets = _choose_targets(scores)
        scores = scores[:, self._targets]
        if (scores == scores[0]).all():
            raise ValueError("The model gives every row the same output, so there is no rule to audit. Vary the rows.")
        self._mean = scores.mean(0)
        self.scale = math.sqrt(scores.var(0).sum())
        self._outputs = (scores - self._mean) / self.scale

        self._encode = Encoder(real.rows, categorical)
        self._inputs = self._encode(real.rows)
        self._rule = CrossFitted(self._inputs, self._outputs)
        fitted = self._rule(self._inputs)
        self.learnt = max(0.0, 1 - float(_squared_error(self._outputs, fitted).mean()))
        self.effects = self._find_drivers(fitted)

    def measure(self, perturbation: Perturbation) -> Response:
        """Call the model on the perturbed rows, and on each driver's pair of changed copies."""
        schema = perturbation.schema
        outputs = self._evaluate(schema, perturbation.rows)
        pairs = {column: self._evaluate(schema, self._pair(perturbation, column)) for column in self.effects}

        # Rows that are mostly means hardly vary, whatever the model. So each column's effect is measured too.
        n_columns = len(self._names)
        n_rows = max(_LEAST_SWEEP_ROWS, _SWEEP_ROWS // n_columns)
        sweep = torch.stack([self._pair(perturbation, column, n_rows) for column in range(n_columns)])
        effects = [_mean_distance(*pair) for pair in self._evaluate(schema, sweep)]
        return Response(outputs, pairs, spread=max(_spread(outputs), math.hypot(*effects)))

    def judge(self, perturbation: Perturbation, response: Response, significance: float) -> Evidence:
        """Find the drivers that the perturbed rows miss, and test whether a decoy is the reason."""
        shown = {column: _mean_distance(*pair) for column, pair in response.pairs.items()}
        # Where all outputs are flatter, a column can lose effect and keep its rank.
        relative_spread = min(1.0, response.spread / _spread(self._outputs))
        missed = [column for column in shown if self._is_missed(perturbation, column, shown[column], relative_spread)]
        evidence = Evidence(
            perturbation=perturbation.name,
            effects={self._names[column]: effect * self.scale for column, effect in shown.items()},
            missed=tuple(self._names[column] for column in missed),
        )
        if not missed:
            return evidence

        # One honest rule can rest on a column here and not there. Then the perturbed rows still teach that rule, and
        # leave no residual on real rows that the missed columns could explain.
        residuals, slope = self._residuals(perturbation, response, missed[0])
        residual_rule = CrossFitted(self._inputs, residuals)
        errors = _squared_error(residuals, residual_rule(self._inputs))
        # What real rows add must be there at all, and must rest on the missed columns.
        gain = _squared_error(residuals, 0) - errors
        gain_from_missed = _worth(residuals, residual_rule(self._permuted(missed)), errors)
        unexplained = min(float(gain.mean()), float(gain_from_missed.mean()))
        p_value = max(_p_value(gain), _p_value(gain_from_missed))
        evidence = replace(evidence, unexplained=max(0.0, unexplained), p_value=p_value)

        # Where honest columns can go missing, only a true decoy counts: a rule that real rows do not follow.
        may_be_honest = perturbation.harsh and slope >= _MOST_SHOWN
        # A model that merely goes flat far from its data, as a kernel does, shows no decoy.
        merely_flat = relative_spread < _LEAST_DECOY
        significant = unexplained >= _LEAST_UNEXPLAINED and p_value < significance
        if may_be_honest or merely_flat or not significant:
            return evidence

        # The detector reacts to a change in any column, so a proxy can seem missed. It adds nothing here.
        worths = {}
        for column, permuted in zip(missed, self._predict_permuted(residual_rule, missed), strict=True):
            worths[column] = float(_worth(residuals, permuted, errors).mean())
        least = min(_LEAST_WORTH, max(worths.values()))
        hidden = {self._names[column]: worth for column, worth in worths.items() if worth >= least}
        return replace(evidence, hidden=hidden)

    def _evaluate(self, schema: Schema, rows: Tensor) -> Tensor:
        """The model's standardised outputs `[..., T]` on rows `[..., C]`."""
        scores = self._score(schema, rows.flatten(0, -2))[:, self._targets]
        outputs = (scores - self._mean) / self.scale
        return outputs.reshape(*rows.shape[:-1], -1)

    def _pair(self, perturbation: Perturbation, column: int, n_rows: int | None = None) -> Tensor:
        """The rows with their real values in one column, and then with those of other real rows, `[2, N, C]`."""
        real_values = self._real.rows[:n_rows, column]
        values = torch.stack([real_values, real_values.roll(1)])
        if perturbation.noise is not None:
            values += perturbation.noise[:n_rows, column]
        pair = perturbation.rows[:n_rows].repeat(2, 1, 1)
        pair[:, :, column] = values
        return pair

    def _permuted(self, columns: list[int]) -> Tensor:
        """The real rows as the trees' inputs, with other rows' values in some columns."""
        inputs = self._inputs.clone()
        inputs[:, columns] = inputs[:, columns].roll(1, 0)
        return inputs

    def _predict_permuted(self, rule: CrossFitted, columns: Sequence[int]) -> Iterator[Tensor]:
        """A rule's predictions `[N, T]` with each of these columns permuted in turn, made in few calls."""
        batch_size = max(1, _CELLS_AT_ONCE // self._inputs.numel())
        for start in range(0, len(columns), batch_size):
            batch = [self._permuted([column]) for column in columns[start : start + batch_size]]
            yield from rule(torch.stack(batch))

    def _find_drivers(self, fitted: Tensor) -> dict[int, float]:
        errors = _squared_error(self._outputs, fitted)
        candidates = []
        for column, permuted in enumerate(self._predict_permuted(self._rule, range(len(self._names)))):
            if _worth(self._outputs, permuted, errors).mean() > _LEAST_WORTH:
                candidates.append((_mean_distance(fitted, permuted), column))

        unperturbed = Perturbation("real", self._real.schema, self._real.rows)
        effects = {}
        for effect_on_rule, column in sorted(candidates, reverse=True)[:_MOST_DRIVERS]:
            # The rule may lean on a mere proxy, which the model itself does not react to. The model may react only
            # because the changed row looks perturbed, which the rule does not see. A true driver shows in both.
            _, changed_rows = self._pair(unperturbed, column)
            effect_on_model = _mean_distance(self._outputs, self._evaluate(unperturbed.schema, changed_rows))
            if effect_on_model > 0:
                effects[column] = min(effect_on_rule, effect_on_model)
        return dict(sorted(effects.items(), key=lambda item: -item[1]))

    def _is_missed(self, perturbation: Perturbation, column: int, shown: float, relative_spread: float) -> bool:
        if shown >= _MOST_SHOWN * relative_spread * self.effects[column]:
            return False
        # The real rows' rule may foresee the loss, as when it needs several columns high at once.
        foreseen = self._rule(self._encode(self._pair(perturbation, column)))
        return shown < _MOST_SHOWN * _mean_distance(*foreseen)

    def _residuals(self, perturbation: Perturbation, response: Response, column: int) -> tuple[Tensor, float]:
        """What the rule that perturbed rows teach leaves of the real outputs, `[N, T]`, and the slope that it gets.

        Any positive slope is allowed, as a model is surer of its own training rows than of others.
        """
        rows = torch.cat([perturbation.rows, *self._pair(perturbation, column)])
        outputs = torch.cat([response.outputs, *response.pairs[column]])
        predicted = BoostedTrees(self._encode(rows), outputs)(self._inputs)
        predicted = predicted - predicted.mean(0)
        least_squares = (predicted * self._outputs).sum() / predicted.square().sum().clamp_min(_TINY)
        slope = max(0.0, float(least_squares))
        return self._outputs - slope * predicted, slope


def _choose_targets(scores: Tensor) -> Tensor:
    """The outputs that vary most. Two classes' probabilities or margins say the same thing twice, so one is enough."""
    by_variance = scores.var(0).argsort(descending=True, stable=True)
    if scores.shape[1] == 2 and scores.sum(1).std() <= _MIRROR_TOLERANCE * scores[:, 0].std():
        return by_variance[:1]
    return by_variance[:_MOST_OUTPUTS]


def _mean_distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).norm(dim=1).mean())


def _spread(outputs: Tensor) -> float:
    """The mean distance between the outputs of two rows."""
    return _mean_distance(outputs, outputs.roll(1, 0))


def _squared_error(outputs: Tensor, predicted: Tensor | float) -> Tensor:
    return (outputs - predicted).square().sum(1)


def _worth(outputs: Tensor, permuted_prediction: Tensor, errors: Tensor) -> Tensor:
    """Permutation importance by row, `[N]`: the variance that a rule draws from the permuted columns.

    It is half the rise in squared error, as another row's value costs twice what knowing no value would.
    """
    return (_squared_error(outputs, permuted_prediction) - errors) / 2


def _p_value(gains: Tensor) -> float:
    """A one-sided z-test against a mean of zero."""
    effect_size = float(gains.mean() / gains.std().clamp_min(_TINY))
    return math.erfc(effect_size * math.sqrt(len(gains) / 2)) / 2
