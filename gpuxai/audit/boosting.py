"""A small learner of boosted trees, by which an audit finds what a model's outputs follow."""

from dataclasses import dataclass

import torch
from torch import Tensor

_N_CUTS = 31
_N_LEVELS = 64
_N_TREES = 40
_DEPTH = 3
_RATE = 0.25
_PULL = 5.0  # rows' worth of shrinkage in each leaf
_N_FOLDS = 4


class Questions:
    """What a tree may ask of a row: is this column above a cut, at this level, or missing?"""

    def __init__(self, rows: Tensor, coded: Tensor) -> None:
        asked: list[tuple[int, float, bool]] = []
        for place, column in enumerate(rows.nan_to_num(torch.inf).T):
            values, counts = column.unique(return_counts=True)
            if coded[place]:
                cuts = values[counts.argsort(descending=True, stable=True)[:_N_LEVELS]]
            else:  # missing values sort last, so the cut below them sets them apart
                ends = torch.arange(len(values))
                if len(values) > _N_CUTS:
                    ends = torch.searchsorted(
                        counts.cumsum(0), torch.arange(1, _N_CUTS + 1) * len(rows) // (_N_CUTS + 1)
                    )
                    ends = torch.cat([ends, torch.tensor([len(values) - 2])]).unique()
                low, high = values[ends], values[(ends + 1).clamp_max(len(values) - 1)]
                cuts = torch.where(high.isfinite(), low / 2 + high / 2, low)
            asked += [(place, cut, bool(coded[place])) for cut in cuts.tolist()]
        places, limits, equal = zip(*asked, strict=True)
        self.columns, self._equal = torch.tensor(places), torch.tensor(equal)
        self._cuts = torch.tensor(limits, dtype=torch.float64)

    def __call__(self, rows: Tensor) -> Tensor:
        """The answers, `[N, Q]` bool."""
        blocks = (block[:, self.columns] for block in rows.nan_to_num(torch.inf).split(256))
        return torch.cat([torch.where(self._equal, block == self._cuts, block > self._cuts) for block in blocks])


@dataclass(frozen=True)
class Trees:
    mean: Tensor  # [T]
    splits: Tensor  # [trees, 2^depth]: each node's question; node n has the children 2n and 2n + 1
    leaves: Tensor  # [trees, 2^depth, T]

    @staticmethod
    def fit(answers: Tensor, outputs: Tensor) -> "Trees":
        """By least squares, from answers `[N, Q]` to outputs `[N, T]` of about unit size."""
        yes, mean = answers.float(), outputs.mean(0)
        state = torch.cat([torch.ones(len(yes), 1), (outputs - mean).float()], 1)  # a count, then the residuals
        splits = torch.zeros((_N_TREES, 1 << _DEPTH), dtype=torch.long)
        leaves = torch.zeros((_N_TREES, 1 << _DEPTH, outputs.shape[1]))

        def worth(sums: Tensor) -> Tensor:
            return sums[:, 1:].square().sum(1) / (sums[:, 0] + _PULL)

        for tree in range(_N_TREES):
            nodes = torch.zeros(len(yes), dtype=torch.long)
            for width in (1 << level for level in range(_DEPTH)):
                by_node = ((nodes == torch.arange(width)[:, None])[:, None] * state.T).flatten(0, 1)
                above = (by_node @ yes).view(width, state.shape[1], -1)
                best = (worth(above) + worth(by_node.sum(1).view(width, -1, 1) - above)).argmax(1)
                splits[tree, width : 2 * width] = best
                nodes = 2 * nodes + answers.gather(1, best[nodes, None])[:, 0]
            sums = state.new_zeros(1 << _DEPTH, state.shape[1]).index_add_(0, nodes, state)
            leaves[tree] = _RATE * sums[:, 1:] / (sums[:, :1] + _PULL)
            state[:, 1:] -= leaves[tree, nodes]
        return Trees(mean, splits, leaves)

    def __call__(self, answers: Tensor) -> Tensor:
        nodes, trees = torch.ones((len(answers), _N_TREES), dtype=torch.long), torch.arange(_N_TREES)
        for _ in range(_DEPTH):
            nodes = 2 * nodes + answers.gather(1, self.splits[trees, nodes])
        return self.mean + self.leaves[trees, nodes - (1 << _DEPTH)].sum(1)


class HeldOut:
    """Predicts each row by trees that never saw it. The rows must be in random order."""

    def __init__(self, answers: Tensor, outputs: Tensor) -> None:
        folds = torch.arange(len(answers)) * _N_FOLDS // len(answers)
        self._sizes = folds.bincount().tolist()
        self._trees = [Trees.fit(answers[folds != fold], outputs[folds != fold]) for fold in range(_N_FOLDS)]

    def __call__(self, answers: Tensor) -> Tensor:
        """For the rows that it was given, or changed copies of them in the same order."""
        return torch.cat([trees(part) for trees, part in zip(self._trees, answers.split(self._sizes), strict=True)])
