"""Anchors (Ribeiro, Singh and Guestrin, 2018): a rule under which the model's decision almost always stands."""

import math
from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuxai.core.attribution import Attribution
from gpuxai.core.checks import number_above, whole_number
from gpuxai.core.evaluator import Evaluator
from gpuxai.core.features import Bins, Features
from gpuxai.core.findings import Rule
from gpuxai.core.method import BatchedMethod, Budgets, Needs, SamplingOptions

Kept = frozenset[int]
# Yields masks and their backgrounds, and is sent the outputs [M, 2]: whether the decision stood, and by what margin.
Steps = Generator[tuple[Tensor, Tensor], Any, Any]

_LEVELS = 12  # the budget is paced to allow rules of about this length
_LOOKS = (1, 2.5, 6)  # a rule is put to the test at these multiples of the least sample that could pass it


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
        for name in ("precision", "confidence"):
            if number_above(name, getattr(self, name), 0) >= 1:
                raise ValueError(f"{name} must be below 1, which no sample can prove. Try 0.95.")
        object.__setattr__(self, "beam", whole_number("beam", self.beam, 1, 100))
        if self.margin is not None:
            object.__setattr__(self, "margin", number_above("margin", self.margin, 0))

    def requirements(self) -> Needs:
        return Needs(table_fill="real rows", decision=True, margin=self.margin, own_precision=True)

    def budgets(self, features: Features) -> Budgets:
        usual = (
            max(40_000, 400 * features.count)
            if isinstance(features.neighbourhood, Bins)
            else 4 * features.default_budget
        )
        return Budgets(least=32, default=min(usual, 100_000 if features.cheap else 3000), most=1 << 62)

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        searches = {
            index: _Search(self, game.features, budget, options.seed).run()
            for index, (game, budget) in enumerate(zip(evaluator.games, options.budgets, strict=True))
        }
        asked, results = {index: next(search) for index, search in searches.items()}, {}
        while asked:
            masks, backgrounds = ({index: pair[part] for index, pair in asked.items()} for part in (0, 1))
            for index, outputs in evaluator.evaluate(masks, outputs=("decision",), backgrounds=backgrounds).items():
                try:
                    asked[index] = searches[index].send(outputs["decision"].cpu().numpy())
                except StopIteration as end:
                    rule = end.value.rule._replace(outcome=evaluator.games[index].decision)
                    results[index] = replace(end.value, rule=rule)
                    del asked[index]
        return [results[index] for index in searches]


def lower_bound(hits: int, count: int, risk: float) -> float:
    """Clopper and Pearson's, on one side."""
    from scipy.special import betaincinv

    return float(betaincinv(hits, count - hits + 1, risk)) if hits else 0.0


class _Search:
    """One game's beam search.

    Outside a rule, a table's columns come from a real row; other features are kept by a fair coin. A sample drawn for
    one rule then also counts for every longer rule whose features it happened to keep.
    """

    def __init__(self, method: Anchors, features: Features, budget: int, seed: int) -> None:
        self._method, self._features, self._left = method, features, budget
        self._rng, self._coins = np.random.default_rng(seed), not isinstance(features.neighbourhood, Bins)
        self._level = max(budget // _LEVELS, 16)
        self._reserve = min(budget // 4, 200)  # to measure the best rule, should none pass
        self._drawn: dict[Kept, tuple[Any, ...]] = {}  # by rule: masks, where they differ, and outputs
        self._attempts, self._scale = 0, 1.0

    def _sample(self, counts: Mapping[Kept, int]) -> Steps:
        """Play all of these in one batch, and give the outputs."""
        total, n_features = sum(counts.values()), self._features.count
        masks = (
            self._rng.integers(2, size=(total, n_features), dtype=bool)
            if self._coins
            else np.zeros((total, n_features), bool)
        )
        parts = np.split(masks, edges := np.cumsum(list(counts.values()))[:-1])
        for rule, part in zip(counts, parts, strict=True):
            part[:, list(rule)] = True
        keys = self._rng.integers(self._features.backgrounds.count if self._coins else 1 << 62, size=total)
        outputs = yield torch.from_numpy(masks), torch.from_numpy(keys)
        self._left -= total
        for rule, part, own in zip(counts, parts, np.split(outputs, edges), strict=True):
            new = (part if self._coins else part[:, :0].copy(), own)
            self._drawn[rule] = (
                tuple(map(np.concatenate, zip(self._drawn[rule], new, strict=True))) if rule in self._drawn else new
            )
        return outputs

    def _moments(self, outputs: Any) -> Any:
        """`[M, 4]`: one, the hit, a score and its square. The margin in the score guides a search that never hits."""
        score = outputs[:, 0] + 0.5 * np.tanh(outputs[:, 1] / self._scale)
        return np.stack([np.ones(len(score)), outputs[:, 0], score, score**2], 1)

    def _extensions(self, parent: Kept) -> Any:
        """The summed moments of the parent with each feature added, `[D, 4]`."""
        sums = np.zeros((self._features.count, 4))
        for rule, (masks, outputs) in self._drawn.items():
            if len(extra := rule - parent) > 1:
                continue
            if self._coins:
                rows = masks[:, list(parent)].all(1)
                columns = list(extra) or slice(None)
                sums[columns] += masks[rows][:, columns].T @ self._moments(outputs[rows])
            elif extra and len(rule) > len(parent):
                sums[list(extra)] += self._moments(outputs).sum(0)
        return sums

    def _candidates(self, beam: list[tuple[int, ...]]) -> tuple[list[tuple[int, ...]], Any]:
        rules: dict[Kept, tuple[tuple[int, ...], Any]] = {}
        for parent in beam:
            for feature, sums in enumerate(self._extensions(frozenset(parent))):
                if feature not in parent:
                    rules.setdefault(frozenset((*parent, feature)), ((*parent, feature), sums))
        return [rule for rule, _ in rules.values()], np.stack([sums for _, sums in rules.values()])

    def _affordable(self, wanted: int) -> int:
        return max(0, min(wanted, self._left - self._reserve))

    def _race(self, beam: list[tuple[int, ...]]) -> Steps:
        """The best extensions, each with its precision so far. Every round samples all that are still undecided."""
        width, rules = self._method.beam, self._candidates(beam)[0]
        first = beam if self._coins else rules
        if each := self._affordable(max(self._level // 2, 4 * len(first))) // len(first):
            yield from self._sample(dict.fromkeys(map(frozenset, first), each))
        for later in (3, 2, 1, 0):
            rules, sums = self._candidates(beam)
            count = sums[:, 0]
            mean = (sums[:, 2] + sums[:, 2].sum() / max(count.sum(), 1)) / (count + 1)
            error = np.sqrt((sums[:, 3] - sums[:, 2] ** 2 / count.clip(1) + 0.25) / (count + 1) / (count + 1))
            order = np.argsort(-mean, kind="stable")
            cut = mean[order[width - 1 : width + 1]].mean() if len(rules) > width else -math.inf
            doubt = np.abs(mean - cut) / error
            room = self._affordable(self._level // 6)
            undecided = [place for place in np.argsort(doubt)[: room // 4] if doubt[place] < 2]
            if not (later and undecided):
                break
            yield from self._sample({frozenset(rules[place]): room // len(undecided) for place in undecided})
        return [(rules[place], sums[place, 1] / max(count[place], 1)) for place in order[: width + 1]]

    def _risk(self) -> float:
        """For one look. Those of all attempts sum to the risk that was asked for."""
        self._attempts += 1
        return (1 - self._method.confidence) / (self._attempts * (self._attempts + 1) * len(_LOOKS))

    def _measured(self, rule: tuple[int, ...], hits: int, count: int, risk: float) -> Rule:
        coverage = self._features.neighbourhood.coverage(rule)
        return Rule(rule, hits / count, lower_bound(hits, count, risk), coverage, self._method.precision)

    def _test(self, rule: tuple[int, ...]) -> Steps:
        """The rule if fresh samples prove it, or else None."""
        risk, wanted, hits, count = self._risk(), self._method.precision, 0, 0
        for look in _LOOKS:
            more = math.ceil(look * math.log(risk) / math.log(wanted)) - count
            if self._affordable(more) < more:
                break
            outputs = yield from self._sample({frozenset(rule): more})
            hits, count = hits + int(outputs[:, 0].sum()), count + more
            if (measured := self._measured(rule, hits, count, risk)).found:
                return measured
            final = math.ceil(count / look * _LOOKS[-1])
            if lower_bound(round(measured.precision * final), final, 0.2) < wanted:
                break  # at this rate even the last look would fail
        return None

    def run(self) -> Steps:
        wanted = self._method.precision
        outputs = yield from self._sample({frozenset(): self._level // 2})
        self._scale = float(np.abs(outputs[:, 1]).mean()) or 1.0
        best: list[tuple[tuple[int, ...], float]] = [((), float(outputs[:, 0].mean()))]
        precisions, rule = dict(best), None
        while True:
            ready = [one for one, precision in best if precision > wanted]
            for one in sorted(ready, key=lambda one: -self._features.neighbourhood.coverage(one))[:2]:
                rule = rule or (yield from self._test(one))
            if rule or self._affordable(self._level) < self._level // 4 or len(best[0][0]) == self._features.count:
                break
            best = yield from self._race([one for one, _ in best[: self._method.beam]])
            precisions |= dict(best)
        if rule is None:
            last, count = max(reversed(precisions), key=precisions.__getitem__), min(self._left, 5 * self._reserve)
            outputs = yield from self._sample({frozenset(last): count})
            rule = self._measured(last, int(outputs[:, 0].sum()), count, self._risk() * len(_LOOKS))

        steps = [*(precisions[rule.features[:size]] for size in range(len(rule.features))), rule.precision]
        values = torch.zeros((1, self._features.count), dtype=torch.float64)
        values[0, list(rule.features)] = torch.from_numpy(np.diff(steps))
        return Attribution(
            values=values,
            base=torch.tensor(steps[:1], dtype=torch.float64),
            constant=torch.zeros(1, dtype=torch.bool),
            estimator="beam search",
            stop="tolerance" if rule.found else "budget",
            rule=rule,
        )
