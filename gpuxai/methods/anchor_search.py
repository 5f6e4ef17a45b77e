"""The beam search for one input's anchor.

A rule is a set of features that are kept while the rest vary, and its *precision* is how often the model's decision
then stands, which is a *hit*. The search lengthens its best few rules by one feature at a time, and finds the best
extensions by a race: it goes on sampling only those whose rank is still in doubt. A rule that looks precise enough is
then tested on fresh samples, since those that chose it flatter it.

Whatever needs the model is a generator. It yields a `MaskRequest`, and is sent the "decision" output of those masks,
`[M, 2]`: 1 for a hit, and the decision's margin.
"""

import math
from collections.abc import Generator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpuxai.core.features import Bins, Features
from gpuxai.core.findings import Rule

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Candidate = tuple[int, ...]  # a rule's features, in the order in which they were added

# The budget is paced to allow rules of about this length. Half of a level's masks open its race, and each later round
# of the race gets an equal part of the other half.
_LEVELS = 12
_LEAST_LEVEL_BUDGET = 16
_RACE_ROUNDS = 3
_LEAST_MASKS_PER_RULE = 4  # in a round
_DOUBTFUL_STDERRS = 2  # a candidate this near the edge of the beam is sampled again
_MARGIN_WEIGHT = 0.5  # the most that its margin adds to a mask's score, where a hit adds 1
_PRIOR_VARIANCE = 0.25  # of a score; it is the most that a hit can vary

_TESTS_PER_LEVEL = 2
_LOOKS = (1, 2.5, 6)  # a test looks at these multiples of the least sample that could pass it
_FUTILITY_RISK = 0.2  # a test is given up if even a bound as lax as this would fail at the last look

# Should no rule pass, the best one is measured. This many masks are held back for that, and it may use the second.
_MOST_RESERVE = 200
_MOST_RESERVES_SPENT = 5


class MaskRequest(NamedTuple):
    masks: Tensor  # [M, D] bool
    backgrounds: Tensor  # [M]


T = TypeVar("T")
Steps = Generator[MaskRequest, Floats, T]


class SearchResult(NamedTuple):
    rule: Rule
    precisions: list[float]  # of each prefix of the rule, from the empty one to the whole


class _Draws(NamedTuple):
    """Everything that was sampled under one rule."""

    masks: Bools  # [M, D], or [M, 0] for a table, whose masks are all the rule itself
    decisions: Floats  # [M, 2]


def lower_bound(hits: int, count: int, risk: float) -> float:
    """Clopper and Pearson's one-sided bound: the true share of hits is below it with a chance of at most `risk`."""
    from scipy.special import betaincinv

    if not hits:
        return 0.0
    return float(betaincinv(hits, count - hits + 1, risk))


class AnchorSearch:
    """One game's search. The options are those of `Anchors`.

    Outside a rule, a table's columns all come from one real row. Any other features are each kept by a fair coin, and
    a mask that was drawn for one rule then also counts for every longer rule whose features it happened to keep.
    """

    def __init__(
        self, features: Features, budget: int, seed: int, *, precision: float, confidence: float, beam: int
    ) -> None:
        self._features = features
        self._is_table = isinstance(features.neighbourhood, Bins)
        self._wanted_precision = precision
        self._confidence = confidence
        self._beam_width = beam
        self._rng = np.random.default_rng(seed)

        self._budget_left = budget
        self._level_budget = max(budget // _LEVELS, _LEAST_LEVEL_BUDGET)
        self._reserve = min(budget // 4, _MOST_RESERVE)
        self._draws: dict[frozenset[int], _Draws] = {}
        self._n_tests = 0
        self._margin_scale = 1.0

    def run(self) -> Steps[SearchResult]:
        """Stop at the first rule that passes its test, or else give the best that the budget found."""
        decisions = yield from self._sample({(): self._level_budget // 2})
        self._margin_scale = float(np.abs(decisions[:, 1]).mean()) or 1.0
        leaders: dict[Candidate, float] = {(): float(decisions[:, 0].mean())}  # best first, with their precisions
        precisions = dict(leaders)  # of the leaders of every length so far
        while True:
            rule = yield from self._test_promising(leaders)
            beam = list(leaders)[: self._beam_width]
            is_spent = self._affordable(self._level_budget) < self._level_budget // 4
            if rule is not None or is_spent or len(beam[0]) == self._features.count:
                break
            leaders = yield from self._race(beam)
            precisions.update(leaders)

        if rule is None:
            best = max(reversed(precisions), key=lambda candidate: precisions[candidate])  # the longest, of equals
            rule = yield from self._measure(best)
        prefixes = [rule.features[:length] for length in range(len(rule.features))]
        return SearchResult(rule, [*(precisions[prefix] for prefix in prefixes), rule.precision])

    # Sampling.

    def _affordable(self, n_masks: int) -> int:
        return max(0, min(n_masks, self._budget_left - self._reserve))

    def _sample(self, counts: Mapping[Candidate, int]) -> Steps[Floats]:
        """Draw so many masks under each rule, evaluate them in one batch, and keep them. Gives their decisions."""
        n_masks = sum(counts.values())
        shape = (n_masks, self._features.count)
        if self._is_table:  # the masker draws a row, and values in the kept bins, from each mask's key
            masks = np.zeros(shape, bool)
            backgrounds = self._rng.integers(1 << 62, size=n_masks)
        else:
            masks = self._rng.integers(2, size=shape, dtype=bool)
            backgrounds = self._rng.integers(self._features.backgrounds.count, size=n_masks)
        boundaries = np.cumsum(list(counts.values()))[:-1]
        masks_by_rule = np.split(masks, boundaries)  # views
        for candidate, rule_masks in zip(counts, masks_by_rule, strict=True):
            rule_masks[:, list(candidate)] = True

        decisions = yield MaskRequest(torch.from_numpy(masks), torch.from_numpy(backgrounds))
        self._budget_left -= n_masks
        for candidate, *draws in zip(counts, masks_by_rule, np.split(decisions, boundaries), strict=True):
            self._keep(frozenset(candidate), *draws)
        return decisions

    def _keep(self, rule: frozenset[int], masks: Bools, decisions: Floats) -> None:
        if self._is_table:
            masks = masks[:, :0].copy()
        if rule in self._draws:
            earlier = self._draws[rule]
            masks = np.concatenate([earlier.masks, masks])
            decisions = np.concatenate([earlier.decisions, decisions])
        self._draws[rule] = _Draws(masks, decisions)

    # Finding the best extensions of the beam.

    def _race(self, beam: list[Candidate]) -> Steps[dict[Candidate, float]]:
        """The next beam and one runner-up, best first, each with its precision so far."""
        candidates, _ = self._extensions(beam)
        # With coins, the masks of the beam's own rules cover all their extensions.
        openers = candidates if self._is_table else beam
        n_masks = self._affordable(max(self._level_budget // 2, _LEAST_MASKS_PER_RULE * len(openers)))
        if n_masks >= len(openers):
            yield from self._sample(dict.fromkeys(openers, n_masks // len(openers)))

        candidates, sums = self._extensions(beam)
        for _ in range(_RACE_ROUNDS):
            n_masks = self._affordable(self._level_budget // (2 * _RACE_ROUNDS))
            doubtful = _in_doubt(sums, self._beam_width, most=n_masks // _LEAST_MASKS_PER_RULE)
            if not doubtful:
                break
            yield from self._sample({candidates[index]: n_masks // len(doubtful) for index in doubtful})
            candidates, sums = self._extensions(beam)

        counts, hits, _, _ = sums.T
        ranking = np.argsort(-_mean_scores(sums), kind="stable")
        return {candidates[index]: hits[index] / max(counts[index], 1) for index in ranking[: self._beam_width + 1]}

    def _extensions(self, beam: list[Candidate]) -> tuple[list[Candidate], Floats]:
        """The C distinct rules that add a feature to one of the beam's, and their summed `_statistics`, `[C, 4]`."""
        seen = set()
        candidates = []
        sums = []
        for parent in beam:
            for feature, feature_sums in enumerate(self._sums_with_each_feature(frozenset(parent))):
                candidate = (*parent, feature)
                rule = frozenset(candidate)
                if feature not in parent and rule not in seen:
                    seen.add(rule)
                    candidates.append(candidate)
                    sums.append(feature_sums)
        return candidates, np.stack(sums)

    def _sums_with_each_feature(self, parent: frozenset[int]) -> Floats:
        """For `parent` with each feature added, `[D, 4]`: the summed `_statistics` of all masks that count for it."""
        sums = np.zeros((self._features.count, 4))
        for rule, (masks, decisions) in self._draws.items():
            # Masks count for an extension only if their rule forced no feature beyond it.
            beyond_parent = list(rule - parent)
            if len(beyond_parent) > 1:
                continue
            if not self._is_table:
                keeps_parent = masks[:, list(parent)].all(1)
                added = beyond_parent or slice(None)
                sums[added] += masks[keeps_parent][:, added].T @ self._statistics(decisions[keeps_parent])
            elif beyond_parent and len(rule) > len(parent):  # a table's count only for their very own rule
                sums[beyond_parent] += self._statistics(decisions).sum(0)
        return sums

    def _statistics(self, decisions: Floats) -> Floats:
        """`[M, 4]`: one, the hit, a score, and its square. The margin in the score guides a search that never hits."""
        hits, margins = decisions.T
        scores = hits + _MARGIN_WEIGHT * np.tanh(margins / self._margin_scale)
        return np.stack([np.ones(len(scores)), hits, scores, scores**2], 1)

    # Proving a rule's precision.

    def _test_promising(self, leaders: Mapping[Candidate, float]) -> Steps[Rule | None]:
        """Test the leaders that look precise enough, those of greatest coverage first, until one passes."""
        promising = [candidate for candidate, precision in leaders.items() if precision > self._wanted_precision]
        promising.sort(key=lambda candidate: -self._features.neighbourhood.coverage(candidate))
        for candidate in promising[:_TESTS_PER_LEVEL]:
            rule = yield from self._test(candidate)
            if rule is not None:
                return rule
        return None

    def _test(self, candidate: Candidate) -> Steps[Rule | None]:
        """A sequential test on fresh samples. Gives the rule if they prove its precision, or else None."""
        risk = self._next_risk_per_look()
        hits = count = 0
        for look in _LOOKS:
            # n hits of n prove the precision p once pⁿ is under the risk, so that is the least sample.
            n_more = math.ceil(look * math.log(risk) / math.log(self._wanted_precision)) - count
            if self._affordable(n_more) < n_more:
                return None
            decisions = yield from self._sample({candidate: n_more})
            hits += int(decisions[:, 0].sum())
            count += n_more
            rule = self._rule(candidate, hits, count, risk)
            if rule.found:
                return rule
            final_count = math.ceil(count / look * _LOOKS[-1])
            final_hits = round(rule.precision * final_count)
            if lower_bound(final_hits, final_count, _FUTILITY_RISK) < self._wanted_precision:
                return None
        return None

    def _measure(self, candidate: Candidate) -> Steps[Rule]:
        """Spend the reserve on a single look, which bears the risk of a whole test."""
        count = min(self._budget_left, _MOST_RESERVES_SPENT * self._reserve)
        decisions = yield from self._sample({candidate: count})
        return self._rule(candidate, int(decisions[:, 0].sum()), count, self._next_risk_per_look() * len(_LOOKS))

    def _next_risk_per_look(self) -> float:
        """Start a test. The n-th gets 1 / n(n + 1) of the risk that was asked for, and these shares sum to 1."""
        self._n_tests += 1
        return (1 - self._confidence) / (self._n_tests * (self._n_tests + 1) * len(_LOOKS))

    def _rule(self, candidate: Candidate, hits: int, count: int, risk: float) -> Rule:
        return Rule(
            features=candidate,
            precision=hits / count,
            bound=lower_bound(hits, count, risk),
            coverage=self._features.neighbourhood.coverage(candidate),
            wanted=self._wanted_precision,
        )


def _mean_scores(sums: Floats) -> Floats:
    """Each candidate's mean score, `[C]`, as if it had one more mask, with the mean score of them all."""
    counts, _, scores, _ = sums.T
    overall_mean = scores.sum() / max(counts.sum(), 1)
    means: Floats = (scores + overall_mean) / (counts + 1)
    return means


def _in_doubt(sums: Floats, beam_width: int, most: int) -> list[int]:
    """Up to `most` candidates that could still be in the beam or out of it, the most doubtful first."""
    if len(sums) <= beam_width:
        return []
    counts, _, scores, squared_scores = sums.T
    means = _mean_scores(sums)
    squared_deviations = squared_scores - scores**2 / counts.clip(1) + _PRIOR_VARIANCE
    stderrs = np.sqrt(squared_deviations / (counts + 1) / (counts + 1))

    ranking = np.argsort(-means, kind="stable")
    edge = means[ranking[beam_width - 1 : beam_width + 1]].mean()  # between the last in the beam and the first out
    distances = np.abs(means - edge) / stderrs
    return [index for index in np.argsort(distances)[:most].tolist() if distances[index] < _DOUBTFUL_STDERRS]
