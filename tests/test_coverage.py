"""The 95% intervals hold the exact values at least 90% of the time, near the least budget and under heavy tails."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from benchmarks.accuracy.coverage import N_LARGE, covered, game_hits, table_hits
from benchmarks.accuracy.known_games import FAMILIES, known_game
from benchmarks.accuracy.known_tables import known_table
from gpuxai import Lime, TabularExplainer, explain_game
from gpuxai.estimation.distributions import CoinDistribution, ShapleyDistribution, UniformSizeDistribution
from gpuxai.estimation.regression import Design, Regression
from gpuxai.estimation.sampling import draw
from gpuxai.estimation.uncertainty import Uncertainty
from tests import oracles

pytestmark = pytest.mark.filterwarnings("ignore:No mask changed")
GAMES = [known_game(family, 14, seed) for family in FAMILIES for seed in range(2)]


def test_the_known_values_are_those_of_enumeration():
    game = known_game("additive with noise", 13, 0)
    assert_close(game.values(ShapleyDistribution()), oracles.shapley(game, 13))
    assert_close(game.values(CoinDistribution(0.25)), oracles.lime_limit(game, 13)[0])
    assert_close(game.mean_effects(torch.full((13,), 0.5).double()), oracles.lime_limit(game, 13, math.inf)[0])
    table, row = known_table("products", "normal", (9, 8), 0, weighted=True), np.arange(8.0)
    exact = TabularExplainer(table, table.background, weights=table.weights).explain(row)
    assert_close(table.shapley_values(row), exact.values[0])


@pytest.mark.parametrize("degrees", [2, 3, 10, 1000])
def test_few_degrees_of_freedom_give_students_interval(degrees):
    one, zero = torch.ones(1), torch.zeros(1)
    stderr = Uncertainty(one, one / degrees, zero, zero).squared_stderr().sqrt()
    assert 1.96 * stderr.item() == pytest.approx(stats.t.ppf(0.975, degrees), rel=0.015)


@pytest.mark.parametrize("method", ["shap", "lime", "banzhaf", "lime on a table", "rise"])
@pytest.mark.parametrize("budget", [30, 34, 40, 60])
def test_every_family_of_games_is_covered_near_the_least_budget(method, budget):
    budget += 2 * (method == "rise")  # its least is 32
    hits = torch.stack([game_hits(method, GAMES, seed, budget=budget) for seed in range(12)])
    assert hits.unflatten(1, (len(FAMILIES), -1)).mean((0, 2, 3)).min() >= 0.9
    assert hits[:, :, :N_LARGE].mean() >= 0.9


@pytest.mark.parametrize("method", ["shap", "lime"])
def test_the_surrogate_is_covered_near_the_least_budget(method):
    hits = [game_hits(method, [game], seed, "surrogate", budget=32) for seed, game in enumerate(GAMES[::2])]
    assert torch.cat(hits).mean() >= 0.9


def test_the_surrogate_is_covered_where_the_output_has_rare_peaks():
    hits = [game_hits("lime", [known_game("exponential", 14, seed)], seed, "surrogate") for seed in range(10)]
    assert torch.cat(hits).mean() >= 0.9


@pytest.mark.parametrize("method", ["shap", "lime"])
def test_bars_are_about_the_size_of_the_errors_at_the_default_budget(method):
    game = known_game("sigmoid", 30, 0)
    truth = game.values(ShapleyDistribution() if method == "shap" else CoinDistribution(0.25))
    runs = [explain_game(game, 30, method, seed=seed) for seed in range(20)]
    assert 0.85 < torch.cat([(run.values - truth) / run.stderr for run in runs]).square().mean().sqrt() < 1.05


@pytest.mark.parametrize("method", ["shap", "lime", "banzhaf"])
def test_an_additive_game_has_no_bars_once_a_few_spare_pairs_confirm_it(method):
    def additive(masks):
        return masks.double() @ torch.linspace(-1, 2, 20).double()

    assert explain_game(additive, 20, method, budget=42).stderr.min() > 0.01
    assert explain_game(additive, 20, method, budget=60).stderr.max() < 1e-9


@pytest.mark.parametrize("method", ["lime", "banzhaf", "lime on a table", "rise"])
def test_an_and_that_no_mask_met_is_covered(method):
    assert game_hits(method, [known_game("AND of 8", 14, 0)], seed=1, budget=40).all()


@pytest.mark.parametrize("scale", [1e-120, 1e120])
def test_bars_scale_with_the_outputs(scale):
    plain = explain_game(GAMES[0], 14, "lime", 40)
    assert_close(explain_game(lambda masks: GAMES[0](masks) * scale, 14, "lime", 40).stderr / scale, plain.stderr)


def test_slopes_that_the_masks_leave_open_get_wide_bars():
    """Under so narrow a kernel, no attempt at a sample determines every slope."""
    sample = draw(UniformSizeDistribution(0.031), 30, 62, 0)
    slopes = torch.linspace(1, 2, 30).double()
    fit = Regression(Design.of([sample], False, torch.device("cpu"))).fit((sample.masks * slopes).sum(1)[None, :, None])
    errors = (fit.values - slopes).abs()
    assert errors.max() > 0.1
    assert (errors <= 1.96 * fit.uncertainty.squared_stderr().sqrt() + 1e-6).all()


def test_a_rare_bin_that_no_mask_kept_gets_a_wide_bar():
    table = np.random.default_rng(0).random((1000, 3)) < [0.002, 0.5, 0.5]
    explainer = TabularExplainer(lambda rows: rows @ [5.0, 1, 1], table.astype(float))
    result = explainer.explain(np.ones(3), Lime(), budget=30, seed=1)
    assert result.values[0, 0] == 0
    assert 1.96 * result.stderr[0, 0] > 5


@pytest.mark.parametrize(
    ("part", "columns", "weighted"),
    [
        ("squares", "lognormal, sigma 1", False),
        ("squares", "lognormal, sigma 2", True),
        ("mixed additive", "Pareto, index 1.5", False),
        ("mixed additive", "rare category", False),
        ("products", "lognormal, sigma 2", False),
    ],
)
def test_twenty_thousand_heavy_tailed_rows_are_covered(part, columns, weighted):
    assert table_hits(part, columns, (20_000, 12), range(10), weighted).mean() >= 0.9


def test_a_few_rows_with_extreme_outputs_are_all_used():
    background = np.random.default_rng(0).normal(size=(20_000, 10))

    def window(values):
        return 100.0 * (np.abs(values - 0.5) < 0.001)

    result = TabularExplainer(lambda rows: window(rows).sum(1), background).explain(np.zeros(10))
    np.testing.assert_allclose(result.values[0], -window(background).mean(0), atol=1e-9)


@pytest.mark.parametrize("method", ["shap", "banzhaf"])
@pytest.mark.parametrize("n_rows", [1000, 3000])
def test_background_rows_share_no_bias_that_their_bars_would_miss(method, n_rows):
    background = np.random.default_rng(0).normal(size=(n_rows, 10)) - 0.5
    explainer, row = TabularExplainer(lambda rows: np.tanh(rows.sum(1) / 3), background), np.linspace(-1, 2.5, 10)
    exact = explainer.explain(row, method, budget=1024)
    runs = [explainer.explain(row, method, seed=seed) for seed in range(16)]
    assert torch.cat([covered(run, exact.values) for run in runs]).mean() >= 0.9
    assert_close(torch.stack([run.base for run in runs]).mean(0), exact.base, atol=0.005, rtol=0)


def test_a_model_that_is_constant_on_a_large_background_keeps_its_sum():
    """The rows' outputs then differ from their mean by rounding alone, which says nothing of the sample."""
    background = np.random.default_rng(0).random((3000, 10))
    result = TabularExplainer(lambda rows: 0.1 + (rows[:, :2] > 1).all(1), background).explain(np.full(10, 2.0))
    np.testing.assert_allclose(result.values[0], [0.5, 0.5] + [0] * 8, atol=1e-9)


def test_a_sample_may_hold_all_the_rows_of_any_weight():
    background = np.random.default_rng(0).normal(size=(3000, 20))
    weights = np.where(np.arange(3000) < 1400, 1, 1e-15)  # as many as are drawn
    result = TabularExplainer(lambda rows: (rows**2).sum(1), background, weights=weights).explain(np.zeros(20))
    np.testing.assert_allclose(result.values[0], -(background[:1400] ** 2).mean(0))
    assert result.stderr.max() < 1e-6
