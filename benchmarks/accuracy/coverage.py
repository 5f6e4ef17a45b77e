"""How often the 95% intervals hold the exact values, from the least budget up, and under heavy tails."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import gpuxai
from benchmarks.accuracy.known_games import FAMILIES, KnownGame, known_game
from benchmarks.accuracy.known_tables import COLUMNS, PARTS, known_table
from benchmarks.harness import Setting, Table
from gpuxai.core.explanation import Z95
from gpuxai.estimation.distributions import CoinDistribution, ShapleyDistribution
from gpuxai.estimation.sampling import MaskDistribution

SIZES = (8, 14, 30, 100)
MULTIPLES = (1, 1.1, 1.25, 1.5, 2, 4, None)  # of the least budget; None is the default budget
N_LARGE = 3  # the features of greatest true value are also counted apart
ROUNDING = 1e-9  # of the greatest value; an exact value may be off by this, with no error bar
TABLE_KERNEL_WIDTH = 3.0
RISE_LEAST_BUDGET = 32
LEAST_SQUARES: dict[str, tuple[Any, MaskDistribution]] = {
    "shap": (gpuxai.Shap, ShapleyDistribution()),
    "lime": (gpuxai.Lime, CoinDistribution(0.25)),
    "banzhaf": (gpuxai.Banzhaf, CoinDistribution(math.inf)),
}


def covered(result: gpuxai.Explanation, truth: Tensor) -> Tensor:
    """1 where an interval holds the `truth` `[T, D]`, and else 0. The greatest true values come first."""
    assert result.stderr is not None
    margin = Z95 * result.stderr + ROUNDING * truth.abs().amax(1, keepdim=True)
    hits = (result.values - truth).abs() <= margin
    return hits.gather(1, truth.abs().argsort(1, descending=True)).double()


def _all_of(games: Sequence[KnownGame]) -> Callable[[Any], Tensor]:
    return lambda masks: torch.stack([game(torch.as_tensor(masks)) for game in games], 1)


def _explain_by_bins(games: Sequence[KnownGame], seed: int, **options: Any) -> Tensor:
    """LIME on a table of 0s and 1s, whose row of 1s is in bins that hold from 5% to 80% of the data."""
    n_features = games[0].n_features
    table = np.random.default_rng(0).random((1000, n_features)) < np.linspace(0.05, 0.8, n_features)
    chances = (torch.from_numpy(table.mean(0)).logit() + 0.5 / TABLE_KERNEL_WIDTH**2).sigmoid()
    explainer = gpuxai.TabularExplainer(_all_of(games), table.astype(float), output="raw")
    method = gpuxai.Lime(kernel_width=TABLE_KERNEL_WIDTH)
    result = explainer.explain(np.ones(n_features), method, target=list(range(len(games))), seed=seed, **options)
    return covered(result, torch.stack([game.mean_effects(chances) for game in games]))


def game_hits(method: str, games: Sequence[KnownGame], seed: int, estimator: str = "auto", **options: Any) -> Tensor:
    """`covered` for one run, `[games, D]`, in which each game is a target. `options` are those of `explain`."""
    n_features = games[0].n_features
    choice: gpuxai.Method
    if method == "lime on a table":
        return _explain_by_bins(games, seed, progress=False, **options)
    if method == "rise":
        choice = gpuxai.Rise()
        truths = [game.mean_effects(torch.full((n_features,), 0.5).double()) / 2 for game in games]
    else:
        method_class, distribution = LEAST_SQUARES[method]
        choice = method_class(estimator=estimator)
        truths = [game.values(distribution) for game in games]
    result = gpuxai.explain_game(_all_of(games), n_features, choice, seed=seed, progress=False, **options)
    return covered(result, torch.stack(truths))


def table_hits(
    part: str, columns: str, shape: tuple[int, int], seeds: range, weighted: bool = False, **options: Any
) -> Tensor:
    """`covered` for SHAP on a new table for each seed, `[seeds, D]`."""
    hits = []
    for seed in seeds:
        table = known_table(part, columns, shape, seed, weighted)
        row = np.random.default_rng([seed, 1]).lognormal(size=shape[1])
        explainer = gpuxai.TabularExplainer(table, table.background, weights=table.weights)
        result = explainer.explain(row, seed=seed, progress=False, **options)
        hits.append(covered(result, table.shapley_values(row)[None]))
    return torch.cat(hits)


def _summary(hits: Sequence[Tensor]) -> str:
    """From `[seeds, families, D]` for each size: all values, the worst family and size, and the large features."""
    by_family = torch.stack([one.mean((0, 2)) for one in hits])
    large = torch.stack([one[:, :, :N_LARGE].mean() for one in hits])
    return f"{100 * by_family.mean():.0f} / {100 * by_family.min():.0f} / {100 * large.mean():.0f}"


def _game_row(method: str, estimator: str, sizes: Sequence[int], n_seeds: int) -> dict[str, str]:
    games = {
        size: [[known_game(family, size, seed) for family in FAMILIES] for seed in range(n_seeds)] for size in sizes
    }

    def hits(size: int, **options: Any) -> Tensor:
        runs = []
        for seed, same_seed in enumerate(games[size]):
            # The targets of one run would share a surrogate, so each game then has a run of its own.
            batches = [[game] for game in same_seed] if estimator == "surrogate" else [same_seed]
            runs.append(torch.cat([game_hits(method, batch, seed, estimator, **options) for batch in batches]))
        return torch.stack(runs)

    def budget(size: int, multiple: float | None) -> int | None:
        least = RISE_LEAST_BUDGET if method == "rise" else 2 * size + 2
        return None if multiple is None else int(least * multiple)

    row = {"method": method, "estimator": estimator}
    for multiple in MULTIPLES:
        # At 8 features the default budget enumerates, which would flatter the figures.
        sampled = [size for size in sizes if multiple or size > SIZES[0]]
        heading = f"{multiple}x least" if multiple else "default"
        row[heading] = _summary([hits(size, budget=budget(size, multiple)) for size in sampled])
    return row


def _tolerance_row(method: str, n_seeds: int) -> dict[str, str]:
    row = {"method": method}
    for tolerance in (0.3, 0.1):
        hits = []
        for size in SIZES[1:3]:
            runs = [
                game_hits(method, [known_game(family, size, seed)], seed, tolerance=tolerance, budget=10_000)
                for seed in range(n_seeds)
                for family in FAMILIES
            ]
            hits.append(torch.cat(runs).view(n_seeds, -1, size))
        row[f"tolerance {tolerance}"] = _summary(hits)
    return row


def _background_row(columns: str, n_seeds: int) -> dict[str, str]:
    cases: dict[str, tuple[tuple[int, int], dict[str, Any]]] = {
        "5 rows, 1.25x least": ((5, 12), {"budget": 32}),
        "1,000 rows": ((1000, 12), {}),
        "20,000 rows": ((20_000, 12), {}),
        "20,000 weighted rows": ((20_000, 12), {"weighted": True}),
    }
    row = {"columns": columns}
    for name, (shape, options) in cases.items():
        by_part = [table_hits(part, columns, shape, range(n_seeds), **options) for part in PARTS]
        row[name] = _summary([torch.stack(by_part, 1)])
    return row


def coverage(setting: Setting) -> Iterator[Table]:
    n_seeds = 1 if setting.small else 30
    key = f"in percent: all values / the worst family / the {N_LARGE} greatest"
    with warnings.catch_warnings(action="ignore"):  # that no mask changed the output, as happens under an AND
        methods = ("shap", "lime", "banzhaf", "lime on a table", "rise")
        rows = [_game_row(method, "auto", SIZES, n_seeds) for method in methods]
        yield Table(f"Coverage by budget, {key}", rows)
        rows = [_tolerance_row(method, n_seeds) for method in methods[:4]]
        yield Table(f"Coverage on stopping at a tolerance, {key}", rows)
        yield Table(f"Coverage of SHAP by background, {key}", [_background_row(name, n_seeds) for name in COLUMNS])
        rows = [_game_row(method, "surrogate", SIZES[:3], math.ceil(n_seeds / 3)) for method in methods[:2]]
        yield Table(f"Coverage of the surrogate by budget, {key}", rows)
