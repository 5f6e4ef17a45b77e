"""Does a model follow one rule on real rows, and show another to explainers (Slack et al., 2020)?"""

import itertools
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.audit.boosting import HeldOut, Questions, Trees
from gpuxai.audit.evidence import Evidence, Scaffolding
from gpuxai.audit.perturbations import Perturbation, perturbations
from gpuxai.core.checks import one_line, whole_number
from gpuxai.core.model import Output
from gpuxai.explainers.table import TabularExplainer
from gpuxai.io.arrays import as_array, is_frame, records
from gpuxai.maskers.table.background import Background
from gpuxai.maskers.table.columns import Schema

LEAST_ROWS = 100
_MOST_ROWS = 2000
_MOST_OUTPUTS = 8
_MOST_DRIVERS = 8
_SWEEP_ROWS = 2000  # shared between all columns
_LEAST_DRIVE = 0.01  # of the outputs' variance, for a column to be followed up
_MOST_SHOWN = 0.5  # of its effect on real rows, for a column to count as missed
_LEAST_UNEXPLAINED = 0.1
_LEAST_DECOY = 0.2  # of the outputs' spread on real rows
_LEVEL = 0.01  # shared between the perturbations


def scaffolding(
    model: Any,
    rows: Any,
    *,
    background: Any = None,
    feature_names: Sequence[str] | None = None,
    categorical: Iterable[Any] = (),
    output: Output = "raw",
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Scaffolding:
    """Test whether a model recognises the rows that LIME and SHAP make, and answers them with a decoy.

    It is suspicious if, under some kind of perturbation, a column that drives the outputs on real rows loses most of
    its effect, and the rule that the perturbed rows teach fails on the real ones.

    Args:
        model: a predict function that gives scores or numeric labels, an estimator, or a module.
        rows: at least 100 real rows, as a DataFrame, array or tensor. Of more than 2,000, a sample is used.
        background: the rows that the model's SHAP explanations use, if known. They are tried beside the usual kinds.
        categorical: columns whose numbers are codes, which are never given values in between.
        feature_names, output, device, batch_size: as for `TabularExplainer`.
    """
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    shape = list(rows.shape if is_frame(rows) else as_array(rows).shape)
    if len(shape) != 2 or shape[0] < LEAST_ROWS:
        raise ValueError(
            f"An audit needs a table of at least {LEAST_ROWS} real rows to tell a rule from chance, and this has "
            f"shape {shape}. Give more rows; 1,000 is a good number."
        )
    explainer = TabularExplainer(
        model,
        rows,
        feature_names=feature_names,
        categorical=categorical,
        output=output,
        device=device,
        batch_size=batch_size,
    )
    audit, evidence, skipped = _Audit(explainer, rng), [], {}
    given = None if background is None else _encoded(audit.real.schema, background)
    kinds = list(perturbations(audit.real, audit.coded, given, rng))
    for kind in kinds:
        try:
            with warnings.catch_warnings(action="ignore"):  # of fractions and zeros that the user never passed
                outputs, spread = audit.play(kind)
        except Exception as error:  # it took the real rows, so these hold values that it does not allow
            skipped[kind.name] = one_line(error)
        else:
            evidence.append(audit.judge(kind, outputs, spread, _LEVEL / len(kinds)))
    if not evidence:
        raise ValueError(f"The model failed on every kind of perturbed row. The first: {skipped[kinds[0].name]}")
    effects = {audit.names[place]: effect * audit.scale for place, effect in audit.effects.items()}
    strength = {name: sum(one.hidden.get(name, 0) for one in evidence) for name in effects}
    hidden = sorted((name for name in effects if strength[name] > 0), key=lambda name: -strength[name])
    return Scaffolding(
        suspicious=bool(hidden),
        hidden_features=hidden,
        effects=effects,
        evidence=tuple(evidence),
        skipped=skipped,
        learnt=audit.learnt,
        n_rows=len(audit.real.data),
        n_evals=audit.n_evals,
    )


def _encoded(schema: Schema, table: Any) -> Background:
    rows = []
    for row in records(table) if is_frame(table) else np.atleast_2d(as_array(table)):
        schema, numbers = schema.encode(row)
        rows.append(numbers)
    if not rows:
        raise ValueError("background is empty. Give at least one row, or leave it out.")
    return Background(schema, torch.stack(rows), None, None, None)


def _size(changes: Tensor) -> float:
    return float(changes.norm(dim=1).mean())


def _spread(outputs: Tensor) -> float:
    return _size(outputs - outputs.roll(1, 0))


def _error(outputs: Tensor, predicted: Tensor | float) -> Tensor:
    return (outputs - predicted).square().sum(1)


def _p_value(gains: Tensor) -> float:
    """One-sided, against a mean of zero."""
    return math.erfc(float(gains.mean() / gains.std().clamp_min(1e-12)) * math.sqrt(len(gains) / 2)) / 2


class _Audit:
    """The rule that the model follows on real rows. Outputs are held in units of their spread there."""

    def __init__(self, explainer: TabularExplainer, rng: np.random.Generator) -> None:
        self._explainer, self.n_evals = explainer, 0
        schema, data = explainer.masker.background.schema, explainer.masker.background.data
        self.real = Background(schema, data[rng.permutation(len(data))[:_MOST_ROWS]], None, None, None)
        columns, rows = list(enumerate(schema.columns)), self.real.data
        self.names = [column.name if schema.named else place for place, column in columns]
        self.coded = torch.tensor(
            [c.levels is not None or place in explainer.masker.categorical for place, c in columns]
        )
        scores = self._scores(schema, rows)
        # Two classes' probabilities or margins say the same thing twice.
        mirrored = scores.shape[1] == 2 and bool(scores.sum(1).std() <= 1e-4 * scores[:, 0].std())
        self._targets = scores.var(0).argsort(descending=True, stable=True)[: 1 if mirrored else _MOST_OUTPUTS]
        scores = scores[:, self._targets]
        if (scores == scores[0]).all():
            raise ValueError("The model gives every row the same output, so there is no rule to audit. Vary the rows.")
        self._mean, self.scale = scores.mean(0), math.sqrt(scores.var(0).sum())
        self._outputs = (scores - self._mean) / self.scale
        self._questions = Questions(rows, self.coded)
        self._answers = self._questions(rows)
        self._rule = HeldOut(self._answers, self._outputs)
        self.learnt, self.effects = self._drivers()

    def _scores(self, schema: Schema, rows: Tensor) -> Tensor:
        """The model's scores on whole rows: each is a background, behind a mask that keeps nothing."""
        masker = self._explainer.masker.whole_rows(Background(schema, rows, None, None, None))
        scores = self._explainer.scores(masker, torch.zeros(rows.shape, dtype=torch.bool), torch.arange(len(rows)))
        self.n_evals += len(rows)
        if not scores.isfinite().all():
            raise ValueError("The model returned NaN or infinity. Leave out the rows that it cannot score.")
        return scores.to("cpu", torch.float64)

    def _read(self, schema: Schema, rows: Tensor) -> Tensor:
        return (self._scores(schema, rows)[:, self._targets] - self._mean) / self.scale

    def _pair(self, kind: Perturbation, place: int, count: int | None = None) -> Tensor:
        """The rows with their real values in one column, and then with those of other real rows, `[2, N, C]`."""
        pair, own = kind.rows[:count].repeat(2, 1, 1), self.real.data[:count, place]
        pair[:, :, place] = torch.stack([own, own.roll(1)]) + (0 if kind.blur is None else kind.blur[:count, place])
        return pair

    def _swapped(self, places: Sequence[int]) -> Tensor:
        """The real rows' answers, with those of other rows in some columns."""
        where = torch.isin(self._questions.columns, torch.tensor(places))
        return torch.where(where, self._answers.roll(1, 0), self._answers)

    def _drivers(self) -> tuple[float, dict[int, float]]:
        """How well the real outputs can be predicted, and the effects of the columns that this rests on."""
        rule, real = self._rule, Perturbation("real", self.real.schema, self.real.data)
        fitted, found = rule(self._answers), []
        error = float(_error(self._outputs, fitted).mean())
        for place in range(len(self.names)):
            swapped = rule(self._swapped([place]))
            if float(_error(self._outputs, swapped).mean()) - error > 2 * _LEAST_DRIVE:
                found.append((_size(fitted - swapped), place))
        effects = {}
        for effect, place in sorted(found, reverse=True)[:_MOST_DRIVERS]:
            # The rule may lean on a mere proxy, which the model itself does not react to. The model may react only
            # because the changed row looks perturbed, which the rule does not see. A true driver shows in both.
            direct = _size(self._outputs - self._read(real.schema, self._pair(real, place)[1]))
            if direct > 0:
                effects[place] = min(effect, direct)
        return max(0.0, 1 - error), dict(sorted(effects.items(), key=lambda item: -item[1]))

    def play(self, kind: Perturbation) -> tuple[Tensor, float]:
        """The outputs on the perturbed rows and each driver's pair, `[1 + 2K, N, T]`, and how widely they can vary."""
        rows = itertools.chain([kind.rows], (self._pair(kind, place).flatten(0, 1) for place in self.effects))
        outputs = torch.cat([self._read(kind.schema, part) for part in rows]).view(-1, *self._outputs.shape)
        # Rows that are mostly means hardly vary, whatever the model. So each column's effect is measured too.
        n_columns, count = len(self.names), min(len(kind.rows), max(16, _SWEEP_ROWS // len(self.names)))
        sweep = torch.stack([self._pair(kind, place, count) for place in range(n_columns)]).flatten(0, 2)
        pairs = self._read(kind.schema, sweep).view(n_columns, 2, count, -1)
        return outputs, max(_spread(outputs[0]), math.hypot(*(_size(one - other) for one, other in pairs)))

    def _is_missed(self, kind: Perturbation, place: int, shown: float, flattening: float) -> bool:
        if shown >= _MOST_SHOWN * flattening * self.effects[place]:
            return False
        # The real rows' own rule may foresee the loss, as when it needs several columns high at once.
        one, other = (self._rule(self._questions(rows)) for rows in self._pair(kind, place))
        return shown < _MOST_SHOWN * _size(one - other)

    def judge(self, kind: Perturbation, outputs: Tensor, spread: float, level: float) -> Evidence:
        pairs = dict(zip(self.effects, outputs[1:].unflatten(0, (len(self.effects), 2)), strict=True))
        shown = {place: _size(pair[0] - pair[1]) for place, pair in pairs.items()}
        # Where all outputs are flatter, a column can lose effect and keep its rank.
        flattening = min(1.0, spread / _spread(self._outputs))
        missed = [place for place in self.effects if self._is_missed(kind, place, shown[place], flattening)]
        evidence = Evidence(
            perturbation=kind.name,
            effects={self.names[place]: effect * self.scale for place, effect in shown.items()},
            missed=tuple(self.names[place] for place in missed),
        )
        if not missed:
            return evidence

        # One honest rule can rest on a column here and not there. Then the perturbed rows still teach that rule.
        rows = torch.cat([kind.rows, *self._pair(kind, missed[0])])
        taught = Trees.fit(self._questions(rows), torch.cat([outputs[0], *pairs[missed[0]]]))(self._answers)
        taught = taught - taught.mean(0)
        slope = max(0.0, float((taught * self._outputs).sum() / taught.square().sum().clamp_min(1e-12)))
        left = self._outputs - slope * taught  # any slope is allowed, as a model is surer of its own training rows
        rule = HeldOut(self._answers, left)
        error = _error(left, rule(self._answers))
        # What real rows add must be there at all, and must rest on the missed columns. A swap costs twice their worth.
        gains = _error(left, 0) - error, (_error(left, rule(self._swapped(missed))) - error) / 2
        unexplained, p_value = min(float(gain.mean()) for gain in gains), max(map(_p_value, gains))
        # Where honest columns can go missing, only a true decoy counts: a rule that real rows do not follow.
        decisive = not kind.harsh or slope < _MOST_SHOWN
        # A model that merely goes flat far from its data, as a kernel does, shows no decoy.
        decisive &= flattening >= _LEAST_DECOY
        suspicious = decisive and unexplained >= _LEAST_UNEXPLAINED and p_value < level
        # The detector reacts to a change in any column, so a proxy can seem missed. It adds nothing here.
        worth = {place: float((_error(left, rule(self._swapped([place]))) - error).mean()) / 2 for place in missed}
        least = min(_LEAST_DRIVE, max(worth.values()))
        hidden = {self.names[place]: worth[place] for place in missed if suspicious and worth[place] >= least}
        return replace(evidence, unexplained=max(0.0, unexplained), p_value=p_value, hidden=hidden)
