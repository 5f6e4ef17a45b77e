"""Backgrounds with heavy tails or rare rows, and models on them whose Shapley values are known exactly."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from benchmarks.accuracy.known_games import KnownGame, all_masks

COLUMNS_PER_PART = 4
Shape = tuple[int, int]


def _rare_category(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """The first column of each part is 30 in one row of 2,000, and else 0."""
    table = rng.normal(size=shape)
    table[:, ::COLUMNS_PER_PART] = 30 * (rng.random(shape) < 1 / 2000)[:, ::COLUMNS_PER_PART]
    return table


COLUMNS: dict[str, Callable[[np.random.Generator, Shape], np.ndarray]] = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "lognormal, sigma 1": lambda rng, shape: rng.lognormal(0, 1, shape),
    "lognormal, sigma 2": lambda rng, shape: rng.lognormal(0, 2, shape),
    "Pareto, index 1.5": lambda rng, shape: rng.pareto(1.5, shape),
    "rare category": _rare_category,
}

# From a part's columns `[..., 4]` to its output.
PARTS: dict[str, Callable[[Tensor], Tensor]] = {
    "squares": lambda x: x.square().sum(-1),
    "mixed additive": lambda x: x[..., 0] ** 2 + x[..., 1].abs().sqrt() + x[..., 2].sin() + 5 * (x[..., 3] > 3),
    "products": lambda x: x[..., :3].prod(-1) + x[..., 3],
    "bounded": lambda x: torch.tanh(x[..., 0] * x[..., 1] / 4 + x[..., 2] - x[..., 3]),
    "max": lambda x: x.amax(-1),
}


@dataclass(frozen=True)
class KnownTable:
    """A model that sums one function over each four columns, with its background."""

    part: Callable[[Tensor], Tensor]
    background: np.ndarray  # [rows, D]
    weights: np.ndarray | None = None

    def __call__(self, rows: np.ndarray) -> Tensor:
        return self.part(torch.as_tensor(rows).unflatten(1, (-1, COLUMNS_PER_PART))).sum(1)

    def shapley_values(self, row: np.ndarray) -> Tensor:
        """`[D]`, by enumerating each part against every background row."""
        kept = all_masks(COLUMNS_PER_PART).bool()[:, None]
        parts = []
        for columns in torch.arange(len(row)).split(COLUMNS_PER_PART):
            rows = torch.where(kept, torch.as_tensor(row)[columns], torch.as_tensor(self.background)[:, columns])
            parts.append((columns, torch.from_numpy(np.average(self.part(rows), 1, self.weights))))
        return KnownGame(len(row), parts).shapley_values()


def known_table(part: str, columns: str, shape: Shape, seed: int, weighted: bool = False) -> KnownTable:
    """One of the `PARTS` on a random background of one of the `COLUMNS`. Any weights are lognormal."""
    rng = np.random.default_rng(seed)
    background = COLUMNS[columns](rng, shape)
    return KnownTable(PARTS[part], background, rng.lognormal(size=shape[0]) if weighted else None)
