"""Owen values over a hierarchy of the features, refined where the output changes most."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gpuxai.core.attribution import Attribution
from gpuxai.core.evaluator import Evaluator, Game
from gpuxai.core.features import Features
from gpuxai.core.method import BatchedMethod, Budgets, Needs, SamplingOptions


class _Share(NamedTuple):
    """A group's effect in one context, and the weight of that context. Sets of features are the bits of integers."""

    node: int
    context: int
    weight: float


def _balanced(n_features: int) -> list[tuple[int, int]]:
    """Neighbours in order, pair by pair."""
    merges: list[tuple[int, int]] = []

    def join(start: int, stop: int) -> int:
        if stop - start == 1:
            return start
        merges.append((join(start, (start + stop) // 2), join((start + stop) // 2, stop)))
        return n_features + len(merges) - 1

    join(0, n_features)
    return merges


class _Search:
    """One game's open shares, and the outputs seen so far."""

    def __init__(self, game: Game, budget: int) -> None:
        self._n = n = game.n_features
        self._children = dict(enumerate(game.features.geometry.hierarchy or _balanced(n), n))
        self._members = [1 << feature for feature in range(n)]
        for left, right in self._children.values():
            self._members.append(self._members[left] | self._members[right])
        ends = game.ends.cpu().numpy()
        self.outputs: dict[int, NDArray[np.float64]] = {self._members[-1]: ends[0], 0: ends[1]}
        self._budget = budget
        self._splits: dict[int, list[_Share]] = {}  # by node, the shares that have been split
        self._shares = [_Share(len(self._members) - 1, 0, 1.0)]

    def _effect(self, node: int, context: int) -> NDArray[np.float64]:
        return self.outputs[context | self._members[node]] - self.outputs[context]

    def _ranked(self) -> list[_Share]:
        """A group's first split tells most, so its best share counts for more than its weight."""
        shares = sorted(self._open(), key=lambda s: -s.weight * np.abs(self._effect(s.node, s.context)).max())
        seen, priority = set(self._splits), {}
        for share in shares:
            weight = share.weight if share.node in seen else share.weight**0.5
            priority[share] = weight * np.abs(self._effect(share.node, share.context)).max()
            seen.add(share.node)
        return sorted(shares, key=lambda share: -priority[share])

    def _open(self) -> list[_Share]:
        return [share for share in self._shares if share.node in self._children]

    def split(self) -> list[int] | None:
        """Split the shares with the greatest effects. Gives the masks that this needs, or None when it is over."""
        room, chosen = self._budget - len(self.outputs), set()
        wanted: dict[int, None] = {}
        # Rounds grow with what is known: few enough to fill batches, and enough for each to learn from the last.
        for share in self._ranked()[: max(3, len(self.outputs) // 6)]:
            masks = (share.context | self._members[child] for child in self._children[share.node])
            new = {mask: None for mask in masks if mask not in self.outputs and mask not in wanted}
            if len(wanted) + len(new) <= room:
                wanted.update(new)
                chosen.add(share)
        self._shares = [share for share in self._shares if share not in chosen]
        for node, context, weight in sorted(chosen):
            self._splits.setdefault(node, []).append(_Share(node, context, weight))
            left, right = self._children[node]
            for child, sibling in ((left, right), (right, left)):
                self._shares += [_Share(child, context | other, weight / 2) for other in (0, self._members[sibling])]
        return list(wanted) if chosen else None

    def as_masks(self, sets: list[int]) -> torch.Tensor:
        width = (self._n + 7) // 8
        packed = np.frombuffer(b"".join(one.to_bytes(width, "little") for one in sets), np.uint8).reshape(-1, width)
        return torch.from_numpy(np.unpackbits(packed, axis=1, count=self._n, bitorder="little").view(bool))

    def _halves(self, node: int) -> NDArray[np.float64]:
        """The Shapley values of a node's two children, `[2, T]`, averaged over the contexts that were tried."""
        left, right = self._children[node]
        effects = [
            [
                self._effect(one, c) + self._effect(one, c | self._members[other])
                for one, other in ((left, right), (right, left))
            ]
            for _, c, _ in self._splits[node]
        ]
        return np.asarray(np.average(effects, 0, [share.weight for share in self._splits[node]]) / 2)

    def result(self, game: Game) -> Attribution:
        """Credit flows down the hierarchy. What untried contexts add is shared as the tried ones were, or evenly."""
        credit = np.zeros((len(self._members), len(self.outputs[0])))
        credit[-1] = self._effect(len(credit) - 1, 0)
        for node, children in reversed(self._children.items()):
            sizes = np.array([[self._members[child].bit_count()] for child in children])
            halves = self._halves(node) if node in self._splits else np.zeros((2, credit.shape[1]))
            shares = np.where(halves.any(0), np.abs(halves), sizes)
            credit[list(children)] = halves + (credit[node] - halves.sum(0)) * shares / shares.sum(0)
        values, complete = torch.from_numpy(credit[: self._n].T.copy()), not self._open()
        return Attribution(
            values=values,
            stderr=torch.zeros_like(values) if complete and not game.precision_error else None,
            base=game.ends[1].cpu(),
            constant=torch.from_numpy((np.stack(list(self.outputs.values())) == self.outputs[0]).all(0)),
            estimator="hierarchy",
            stop="enumerated" if complete else "budget",
        )


@dataclass(frozen=True, kw_only=True)
class Partition(BatchedMethod):
    """Owen values: the Shapley values of two halves, then of the halves of each, down a hierarchy of the regions.

    It splits where the output changes most, which suits budgets near 100. Values sum to prediction minus base.
    """

    name = "partition"

    def requirements(self) -> Needs:
        return Needs(sums_to_difference=True)

    def budgets(self, features: Features) -> Budgets:
        n = features.count
        return Budgets(least=min(4, 1 << n), default=max(100, 2 * n), most=1 << n)

    def attribute_many(self, evaluator: Evaluator, options: SamplingOptions) -> list[Attribution]:
        searches = [_Search(game, budget) for game, budget in zip(evaluator.games, options.budgets, strict=True)]
        active = dict(enumerate(searches))
        while wanted := {index: sets for index, search in active.items() if (sets := search.split()) is not None}:
            active = {index: searches[index] for index in wanted}
            for index, outputs in evaluator.values(
                {i: searches[i].as_masks(sets) for i, sets in wanted.items()}
            ).items():
                searches[index].outputs.update(zip(wanted[index], outputs.cpu().numpy(), strict=True))
        return [search.result(game) for search, game in zip(searches, evaluator.games, strict=True)]
