"""Games built to defeat a surrogate, small enough to enumerate."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import gpuxai
from benchmarks.harness import Setting, Table

N_FEATURES = 16
_GENERATOR = torch.Generator().manual_seed(0)
_NOISE = torch.randn(1 << N_FEATURES, dtype=torch.float64, generator=_GENERATOR)
_WEIGHTS = torch.randn(N_FEATURES, dtype=torch.float64, generator=_GENERATOR)
_PAIRS = torch.randn(N_FEATURES, N_FEATURES, dtype=torch.float64, generator=_GENERATOR)


def _noise(masks: Tensor) -> Tensor:
    return _NOISE[(masks * 2 ** torch.arange(N_FEATURES)).sum(1)]


GAMES: dict[str, Callable[[Tensor], Tensor]] = {
    "parity of 5": lambda masks: 2.0 * (masks[:, :5].sum(1) % 2) - 1,
    "parity of all": lambda masks: 0.2 + 0.6 * (masks.sum(1) % 2).double(),
    "pure noise": _noise,
    "noisy sum": lambda masks: masks.double() @ _WEIGHTS + _noise(masks),
    "step": lambda masks: 5.0 * (masks.double() @ _WEIGHTS.abs() > 0.6 * _WEIGHTS.abs().sum()),
    "AND of 6": lambda masks: 0.1 + 0.8 * masks[:, :6].all(1).double(),
    "AND of 12": lambda masks: 3.0 * masks[:, :12].all(1),
    "all pairs, slightly noisy": lambda masks: (masks.double() @ _PAIRS * masks).sum(1) + 0.1 * _noise(masks),
    "exponential": lambda masks: (masks.double() @ _WEIGHTS).exp(),
}


def error_over_plain(game: Callable[[Tensor], Tensor], method: Any, budget: int, seeds: int) -> float:
    """The surrogate's squared error over that of plain regression, each summed over seeds; 1 where both are exact."""
    truth = gpuxai.explain_game(game, N_FEATURES, method(), 1 << N_FEATURES).values

    def error(estimator: str) -> float:
        runs = (
            gpuxai.explain_game(game, N_FEATURES, method(estimator=estimator), budget, seed) for seed in range(seeds)
        )
        return sum(float((run.values - truth).square().sum()) for run in runs) + 1e-18

    return error("surrogate") / error("regression")


def hostile(setting: Setting) -> Iterator[Table]:
    cases = [(method, budget) for method in (gpuxai.Shap, gpuxai.Lime) for budget in (256, 1000)]
    rows = [
        {"game": name} | {f"{method.name}, {n:,}": error_over_plain(game, method, n, 16) for method, n in cases}
        for name, game in GAMES.items()
    ]
    yield Table("The surrogate's squared error over that of plain regression, on hostile games", rows)
