"""Does a model follow one rule on real rows, and show another to explainers (Slack et al., 2020)?"""

import warnings
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.audit.decoys import DecoyTest
from gpuxai.audit.evidence import Evidence, Scaffolding
from gpuxai.audit.perturbations import EncodedRows, Perturbation, kmeans_centres, perturbations
from gpuxai.core.checks import one_line, whole_number
from gpuxai.core.method import Needs
from gpuxai.core.model import Output
from gpuxai.core.targets import AllColumns
from gpuxai.engine.probe import Query
from gpuxai.explainers.table import TabularExplainer
from gpuxai.io.arrays import as_array, collected, column_names, is_frame, records
from gpuxai.maskers.table.background import Background
from gpuxai.maskers.table.columns import Schema

LEAST_ROWS = 100
_MOST_ROWS = 2000
_SIGNIFICANCE = 0.01  # shared between the perturbations (Bonferroni)


def scaffolding(
    model: Any,
    rows: Any,
    *,
    background: Any = None,
    feature_names: Sequence[str] | None = None,
    categorical: Iterable[Any] = (),
    output: Output = "raw",
    scores: str | None = None,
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
        feature_names, output, scores, device, batch_size: as for `TabularExplainer`.
    """
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    rows = collected(rows)
    _check_size(rows)
    explainer = TabularExplainer(
        model,
        rows,
        feature_names=feature_names,
        categorical=categorical,
        output=output,
        scores=scores,
        device=device,
        batch_size=batch_size,
    )
    audited = _AuditedModel(explainer)
    schema, all_rows = audited.table
    sample = rng.permutation(len(all_rows))[:_MOST_ROWS]
    real = EncodedRows(schema, all_rows[sample])
    names = _column_names(schema)
    test = DecoyTest(audited.score, real, audited.categorical, names)

    centres = kmeans_centres(all_rows[np.sort(sample)])  # in the user's order, on which shap's centres depend
    known_background = None if background is None else _encode_background(schema, background)
    kinds = list(perturbations(real, audited.categorical, centres, known_background, rng))
    evidence, skipped = _gather_evidence(test, kinds)

    effects = {names[column]: effect * test.scale for column, effect in test.effects.items()}
    hidden = _hidden_columns(effects, evidence)
    return Scaffolding(
        suspicious=bool(hidden),
        hidden_features=hidden,
        effects=effects,
        evidence=tuple(evidence),
        skipped=skipped,
        learnt=test.learnt,
        n_rows=len(sample),
        n_evals=audited.n_evals,
    )


class _AuditedModel:
    """All that the audit needs of an explainer: its table, and its model's outputs on whole rows.

    Attributes:
        table: the real rows.
        categorical: `[C]` bool, the columns of text or codes.
        n_evals: the rows scored so far.
    """

    def __init__(self, explainer: TabularExplainer) -> None:
        self._explainer = explainer
        self.n_evals = 0
        background = explainer.masker.background
        self.table = EncodedRows(background.schema, background.data)
        self.categorical = torch.tensor([column.levels is not None for column in background.schema.columns])
        self.categorical[list(explainer.masker.categorical)] = True

    def score(self, schema: Schema, rows: Tensor) -> Tensor:
        """From rows `[N, C]` to outputs `[N, outputs]`, in float64 on the CPU."""
        # Each row is a background, and a probe evaluates each background behind the mask that keeps nothing.
        masker = self._explainer.masker.whole_rows(Background(schema, rows, None, None, None))
        with self._explainer.engine.open([Query(masker, AllColumns())], Needs()) as ((probe,), _):
            self.n_evals += probe.n_evals
        if probe.game.background_outputs is None:  # there is only one row
            return probe.game.ends[1:].cpu()
        return probe.game.background_outputs


def _check_size(rows: Any) -> None:
    shape = [len(rows), len(column_names(rows))] if is_frame(rows) else list(as_array(rows).shape)
    if len(shape) != 2 or shape[0] < LEAST_ROWS:
        raise ValueError(
            f"An audit needs a table of at least {LEAST_ROWS} real rows to tell a rule from chance, and this has "
            f"shape {shape}. Give more rows; 1,000 is a good number."
        )


def _column_names(schema: Schema) -> list[Hashable]:
    """A table without names has its columns' indices."""
    if schema.named:
        return [column.name for column in schema.columns]
    return list(range(len(schema.columns)))


def _encode_background(schema: Schema, background: Any) -> EncodedRows:
    """The schema is widened to hold any value that the real rows lack."""
    rows = records(background) if is_frame(background) else np.atleast_2d(as_array(background))
    encoded = []
    for row in rows:
        schema, numbers = schema.encode(row)
        encoded.append(numbers)
    if not encoded:
        raise ValueError("background is empty. Give at least one row, or leave it out.")
    return EncodedRows(schema, torch.stack(encoded))


def _gather_evidence(test: DecoyTest, kinds: Sequence[Perturbation]) -> tuple[list[Evidence], dict[str, str]]:
    """The evidence from each kind of perturbation that the model takes, and by name why it took no other."""
    evidence = []
    skipped = {}
    for kind in kinds:
        try:
            # The model may warn of fractions and zeros that the user never passed.
            with warnings.catch_warnings(action="ignore"):
                response = test.measure(kind)
        except Exception as error:  # it took the real rows, so these hold values that it does not allow
            skipped[kind.name] = one_line(error)
        else:
            evidence.append(test.judge(kind, response, _SIGNIFICANCE / len(kinds)))
    if not evidence:
        raise ValueError(f"The model failed on every kind of perturbed row. The first: {skipped[kinds[0].name]}")
    return evidence, skipped


def _hidden_columns(drivers: Iterable[Hashable], evidence: Sequence[Evidence]) -> list[Hashable]:
    """The drivers that any perturbation hides, by their total worth."""
    worths = {name: sum(finding.hidden.get(name, 0) for finding in evidence) for name in drivers}
    hidden = [name for name, worth in worths.items() if worth > 0]
    return sorted(hidden, key=lambda name: -worths[name])
