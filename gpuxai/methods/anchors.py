"""Anchors (Ribeiro, Singh and Guestrin, 2018): a rule under which the model's decision almost always stands."""

from dataclasses import dataclass

import numpy as np
import torch

from gpuxai.core.attribution import Attribution
from gpuxai.core.checks import number_above, whole_number
from gpuxai.core.evaluator import Evaluator, Game
from gpuxai.core.features import Bins, Features
from gpuxai.core.method import UNLIMITED, BatchedMethod, Budgets, Needs, SamplingOptions
from gpuxai.methods.anchor_search import AnchorSearch, SearchResult

_MOST_BEAM = 100
# The default budget.
_TIMES_LEAST_SQUARES = 4  # its multiple of SHAP's
_LEAST_FOR_TABLES = 40_000
_PER_TABLE_FEATURE = 400
_MOST_IF_CHEAP = 100_000
_MOST_IF_COSTLY = 3000


@dataclass(frozen=True, kw_only=True)
class Anchors(BatchedMethod):
    """Searches for the shortest rule, and then tests it on fresh samples. The result's `rule` holds it.

    Args:
        precision: how often the decision must stand where the rule holds.
        confidence: that the true precision is at least the rule's `bound`.
        beam: the rules of each length that are extended.
        margin: for a regressor, the decision stands while the output is within this of the prediction.
    """

    precision: float = 0.95
    confidence: float = 0.95
    beam: int = 2
    margin: float | None = None

    name = "anchors"
    seeded = True

    def __post_init__(self) -> None:
        for name, share in (("precision", self.precision), ("confidence", self.confidence)):
            if number_above(name, share, 0) >= 1:
                raise ValueError(f"{name} must be below 1, which no sample can prove. Try 0.95.")
        object.__setattr__(self, "beam", whole_number("beam", self.beam, 1, _MOST_BEAM))
        if self.margin is not None:
            object.__setattr__(self, "margin", number_above("margin", self.margin, 0))

    def requirements(self) -> Needs:
        """An anchor certifies a precision, so it must run the model in its own arithmetic."""
        return Needs(
            table_fill="real rows",
            decision=True,
            own_decision=self.margin is None,
            margin=self.margin,
            own_precision=True,
        )

    def budgets(self, features: Features) -> Budgets:
        if isinstance(features.neighbourhood, Bins):
            wanted = max(_LEAST_FOR_TABLES, _PER_TABLE_FEATURE * features.count)
        else:
            wanted = _TIMES_LEAST_SQUARES * features.default_budget
        affordable = _MOST_IF_CHEAP if features.cheap else _MOST_IF_COSTLY
        return Budgets(least=32, default=min(wanted, affordable), most=UNLIMITED)

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        """Each game's search pauses whenever it needs the model, so that all their masks share forward passes."""
        searches = []
        for game, budget in zip(evaluator.games, options.budgets, strict=True):
            search = AnchorSearch(
                game.features,
                budget,
                options.seed,
                precision=self.precision,
                confidence=self.confidence,
                beam=self.beam,
            )
            searches.append(search.run())

        requests = {index: next(search) for index, search in enumerate(searches)}
        results: dict[int, SearchResult] = {}
        while requests:
            masks = {index: request.masks for index, request in requests.items()}
            backgrounds = {index: request.backgrounds for index, request in requests.items()}
            for index, outputs in evaluator.evaluate(masks, outputs=("decision",), backgrounds=backgrounds).items():
                try:
                    requests[index] = searches[index].send(outputs["decision"].cpu().numpy())
                except StopIteration as finished:
                    results[index] = finished.value
                    del requests[index]
        return [_attribution(game, results[index]) for index, game in enumerate(evaluator.games)]


def _attribution(game: Game, result: SearchResult) -> Attribution:
    """A feature's value is the precision that the rule gained by it, and the base is the precision with no rule."""
    rule = result.rule
    values = torch.zeros((1, game.n_features), dtype=torch.float64)
    values[0, list(rule.features)] = torch.from_numpy(np.diff(result.precisions))
    return Attribution(
        values=values,
        base=torch.tensor(result.precisions[:1], dtype=torch.float64),
        constant=torch.zeros(1, dtype=torch.bool),
        estimator="beam search",
        stop="tolerance" if rule.found else "budget",
        rule=rule._replace(outcome=game.decision),
    )
