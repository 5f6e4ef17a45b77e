"""Owen values over a hierarchy of the features, refined where the output changes most.

A node of the hierarchy is a group of features. Its *effect* in a *context* c, which is a set of other features that
are kept, is v(c + group) - v(c). The root has one context, the empty set. Splitting a group into its children A and B
costs two calls, v(c + A) and v(c + B), and gives each child two contexts of half the weight: without its sibling and
with it. A feature's Owen value is the weighted sum of its effects in all the contexts that this leads to.

A set of features is held as the bits of an integer, so that it can key the outputs.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpuxai.core.attribution import Attribution
from gpuxai.core.evaluator import Evaluator, Game
from gpuxai.core.features import Features
from gpuxai.core.method import BatchedMethod, Budgets, Needs, SamplingOptions

Floats = NDArray[np.float64]

# A round makes one split for every few outputs that are known. Rounds then grow geometrically: they are large enough
# to fill batches, and many enough for each to learn from the last.
_OUTPUTS_PER_SPLIT = 6
_LEAST_SPLITS_PER_ROUND = 3


@dataclass(frozen=True, kw_only=True)
class Partition(BatchedMethod):
    """Owen values: the Shapley values of two halves, then of the halves of each, down a hierarchy of the regions.

    It splits where the output changes most, which suits budgets near 100. Values sum to prediction minus base.
    """

    name = "partition"

    def requirements(self) -> Needs:
        return Needs(sums_to_difference=True)

    def budgets(self, features: Features) -> Budgets:
        n_masks = 1 << features.count
        return Budgets(least=min(4, n_masks), default=max(100, 2 * features.count), most=n_masks)

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        searches = [_Search(game, budget) for game, budget in zip(evaluator.games, options.budgets, strict=True)]
        unfinished = list(range(len(searches)))
        while True:
            masks = {}
            for index in unfinished:
                new_masks = searches[index].split()
                if new_masks is not None:
                    masks[index] = new_masks
            if not masks:
                return [search.attribution() for search in searches]
            for index, outputs in evaluator.values(masks).items():
                searches[index].record(outputs)
            unfinished = list(masks)


class _Term(NamedTuple):
    """One term of a node's Owen value: its effect in this context, times this weight."""

    node: int
    context: int
    weight: float


class _Search:
    """One game's terms, and the outputs seen so far. Call `split` and `record` in turn until `split` gives None."""

    def __init__(self, game: Game, budget: int) -> None:
        self._game = game
        self._budget = budget
        n_features = game.n_features
        # Nodes below D are the features themselves, and merge i makes node D + i.
        merges = game.features.geometry.hierarchy or _balanced_hierarchy(n_features)
        self._children = dict(enumerate(merges, n_features))
        self._members = [1 << feature for feature in range(n_features)]  # by node
        for left, right in merges:
            self._members.append(self._members[left] | self._members[right])
        self._root = len(self._members) - 1

        all_kept, none_kept = game.ends.cpu().numpy()
        self._outputs: dict[int, Floats] = {self._members[self._root]: all_kept, 0: none_kept}  # [T] for each set
        self._pending: list[int] = []  # the sets whose outputs `record` is to be given
        self._unsplit = [_Term(self._root, context=0, weight=1.0)]
        self._split_by_node: dict[int, list[_Term]] = {}

    def split(self) -> Tensor | None:
        """Split the terms that matter most. Gives the masks `[M, D]` that this needs, or None if the search is over."""
        n_known = len(self._outputs)
        n_splits = max(_LEAST_SPLITS_PER_ROUND, n_known // _OUTPUTS_PER_SPLIT)
        chosen = set()
        needed: dict[int, None] = {}  # an ordered set
        for term in self._by_priority()[:n_splits]:
            with_each_child = [term.context | self._members[child] for child in self._children[term.node]]
            new = [kept for kept in with_each_child if kept not in self._outputs and kept not in needed]
            if n_known + len(needed) + len(new) <= self._budget:
                needed.update(dict.fromkeys(new))
                chosen.add(term)
        if not chosen:
            return None

        self._unsplit = [term for term in self._unsplit if term not in chosen]
        for term in sorted(chosen):
            self._split_by_node.setdefault(term.node, []).append(term)
            left, right = self._children[term.node]
            for child, sibling in ((left, right), (right, left)):
                self._unsplit.append(_Term(child, term.context, term.weight / 2))
                self._unsplit.append(_Term(child, term.context | self._members[sibling], term.weight / 2))
        self._pending = list(needed)
        return _as_masks(self._pending, self._game.n_features)

    def record(self, outputs: Tensor) -> None:
        """Take the outputs `[M, T]` of the masks that `split` last gave."""
        self._outputs.update(zip(self._pending, outputs.cpu().numpy(), strict=True))

    def attribution(self) -> Attribution:
        """Hand the root's effect down the hierarchy, from each node to its children."""
        game = self._game
        credit = np.zeros((len(self._members), game.n_targets))
        credit[self._root] = self._effect(self._root, 0)
        for node, children in reversed(self._children.items()):
            measured = self._child_values(node)  # [2, T]
            # The node's credit also holds contexts that were not split. That part is shared out in proportion to the
            # measured values, or, where there are none, evenly among the features.
            remainder = credit[node] - measured.sum(0)
            sizes = np.array([[self._members[child].bit_count()] for child in children])
            proportions = np.where(measured.any(0), np.abs(measured), sizes)
            credit[list(children)] = measured + remainder * proportions / proportions.sum(0)

        values = torch.from_numpy(credit[: game.n_features].T.copy())
        complete = not self._splittable()
        stderr = None
        if complete and not game.precision_error:
            stderr = torch.zeros_like(values)
        seen = np.stack(list(self._outputs.values()))
        return Attribution(
            values=values,
            stderr=stderr,
            base=game.ends[1].cpu(),
            constant=torch.from_numpy((seen == self._outputs[0]).all(0)),
            estimator="hierarchy",
            stop="enumerated" if complete else "budget",
        )

    def _effect(self, node: int, context: int) -> Floats:
        return self._outputs[context | self._members[node]] - self._outputs[context]

    def _splittable(self) -> list[_Term]:
        return [term for term in self._unsplit if term.node in self._children]

    def _by_priority(self) -> list[_Term]:
        """The splittable terms, by weight times the greatest effect on any target.

        A node's first split tells most, so the best term of a node that was never split gets the root of its weight.
        """
        effects = {term: np.abs(self._effect(term.node, term.context)).max() for term in self._splittable()}
        terms = sorted(effects, key=lambda term: -term.weight * effects[term])
        nodes_seen = set(self._split_by_node)
        priorities = {}
        for term in terms:
            weight = term.weight
            if term.node not in nodes_seen:
                weight = weight**0.5
                nodes_seen.add(term.node)
            priorities[term] = weight * effects[term]
        return sorted(terms, key=lambda term: -priorities[term])

    def _child_values(self, node: int) -> Floats:
        """The Shapley values of a node's two children, `[2, T]`, averaged over the contexts in which it was split."""
        if node not in self._split_by_node:
            return np.zeros((2, self._game.n_targets))
        left, right = self._children[node]
        terms = self._split_by_node[node]

        def both_effects(child: int, sibling: int, context: int) -> Floats:
            return self._effect(child, context) + self._effect(child, context | self._members[sibling])

        sums = [[both_effects(left, right, term.context), both_effects(right, left, term.context)] for term in terms]
        return np.asarray(np.average(sums, 0, [term.weight for term in terms]) / 2)


def _balanced_hierarchy(n_features: int) -> list[tuple[int, int]]:
    """The merges that come of halving the features, in their order, again and again."""
    merges: list[tuple[int, int]] = []

    def node_of(start: int, stop: int) -> int:
        if stop - start == 1:
            return start
        middle = (start + stop) // 2
        merges.append((node_of(start, middle), node_of(middle, stop)))
        return n_features + len(merges) - 1

    node_of(0, n_features)
    return merges


def _as_masks(sets: list[int], n_features: int) -> Tensor:
    """From sets of features, as bits, to masks `[len(sets), D]`."""
    n_bytes = (n_features + 7) // 8
    joined = b"".join(kept.to_bytes(n_bytes, "little") for kept in sets)
    packed = np.frombuffer(joined, np.uint8).reshape(-1, n_bytes)
    return torch.from_numpy(np.unpackbits(packed, axis=1, count=n_features, bitorder="little").view(bool))
