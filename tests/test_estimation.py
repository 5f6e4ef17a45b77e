"""The sampler and the least-squares fit, each against its definition."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from gpuxai import Lime, TabularExplainer, explain_game
from gpuxai.core.evaluator import Evaluator, Game
from gpuxai.core.features import Backgrounds, Features
from gpuxai.core.method import SamplingOptions
from gpuxai.estimation.background_groups import group_backgrounds
from gpuxai.estimation.distributions import CoinDistribution, ShapleyDistribution
from gpuxai.estimation.regression import Design, Regression, pad
from gpuxai.estimation.sampling import draw
from tests import oracles

DISTRIBUTIONS = [ShapleyDistribution(), CoinDistribution(0.25)]
CPU = torch.device("cpu")


@given(st.sampled_from(DISTRIBUTIONS), st.integers(2, 40), st.integers(0, 400), st.integers(0, 100))
def test_masks_are_distinct_complementary_pairs(distribution, n, extra, seed):
    budget = min(2**n, 2 * n + 2 + extra)
    masks = draw(distribution, n, budget, seed).masks
    assert len(masks) == len(masks.unique(dim=0)) == budget // 2 * 2
    assert torch.equal(masks[::2], ~masks[1::2])
    assert masks[0].all()


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("n", [10, 51])
def test_a_larger_sample_extends_a_smaller_one(distribution, n):
    assert torch.equal(draw(distribution, n, 900, 3).masks[:300], draw(distribution, n, 300, 3).masks)


def test_shap_draws_each_size_equally_often_and_enumerates_the_small_ones():
    counts = draw(ShapleyDistribution(), 20, 2000, 0).masks.sum(1).bincount()
    assert counts[1] == counts[19] == math.comb(20, 1)
    assert counts[2:19].max() - counts[2:19].min() <= 2


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_padding_and_blocks_change_nothing(distribution, monkeypatch):
    samples = [draw(distribution, n, budget, 0) for n, budget in [(12, 700), (5, 32), (30, 300), (1, 2)]]
    outputs = [
        torch.randn(len(sample.masks), t, dtype=torch.float64) for sample, t in zip(samples, [1, 3, 2, 1], strict=True)
    ]
    alone = [
        Regression(Design.of([s], distribution.constrained, CPU)).fit(y[None])
        for s, y in zip(samples, outputs, strict=True)
    ]
    monkeypatch.setattr("gpuxai.estimation.regression._BLOCK_ELEMENTS", {"cpu": 1})
    together = Regression(Design.of(samples, distribution.constrained, CPU)).fit(pad(outputs))
    for index, fit in enumerate(alone):
        for name in ("values", "base", "variance", "residuals"):
            expected = getattr(fit, name)[0]
            assert_close(getattr(together, name)[index][tuple(map(slice, expected.shape))], expected)


def test_residuals_and_fidelity_are_those_of_refitting_without_each_pair():
    game, sample = oracles.classifier_game(10), draw(CoinDistribution(0.25), 10, 80, 0)
    masks, outputs, weights = sample.masks, game(sample.masks), sample.weights
    held_out = torch.empty_like(outputs)
    for pair in range(40):
        others = torch.arange(80) // 2 != pair
        slopes, intercept = oracles.weighted_fit(masks[others], outputs[others], weights[others])
        held_out[~others] = (outputs - masks.double() @ slopes - intercept)[~others]
    fit = Regression(Design.of([sample], False, CPU)).fit(outputs[None, :, None])
    assert_close(fit.residuals[0, :, 0], held_out)
    total = weights @ (outputs - weights @ outputs / weights.sum()) ** 2
    assert_close(explain_game(game, 10, "lime", 80).fidelity[0], 1 - weights @ held_out**2 / total)


def test_enumerated_fidelity_is_the_exact_weighted_r_squared():
    game, masks = oracles.table_game(6, 0), oracles.all_masks(6)
    slopes, intercept = oracles.lime_limit(game, 6)
    outputs, weights = game(masks), oracles.lime_weights(masks)
    total = weights @ (outputs - weights @ outputs / weights.sum()) ** 2
    expected = 1 - weights @ (outputs - masks.double() @ slopes - intercept) ** 2 / total
    assert_close(explain_game(game, 6, "lime").fidelity[0], expected)


def test_grouped_games_that_ask_for_equally_many_masks_each_get_their_own():
    """Rounds that start from different sizes can add the same number of masks."""

    class CountsKept(Evaluator):
        features = Features(count=8, default_budget=100, cheap=True, backgrounds=Backgrounds(3))
        ends = torch.tensor([[8.0], [0.0]], dtype=torch.float64)
        games = (Game(features=features, targets=(0,), ends=ends, spread=torch.ones(1)),) * 2

        def evaluate(self, masks, *, outputs=("values",), backgrounds=None):
            return {index: {"values": rows.double().sum(1, keepdim=True)} for index, rows in masks.items()}

    grouped = group_backgrounds(CountsKept(), SamplingOptions([100, 100], tolerance=0.1, seed=0), ShapleyDistribution())
    one_kept = torch.eye(8, dtype=torch.bool)
    values = grouped.values({0: one_kept, 1: ~one_kept})
    assert (values[0].tolist(), values[1].tolist()) == ([[1, 1, 1]] * 8, [[7, 7, 7]] * 8)


@pytest.mark.parametrize("position", [0, 3])
def test_a_tolerance_is_met_where_a_background_row_equals_the_explained_row(position):
    background = np.random.default_rng(0).normal(size=(6, 16))
    explainer = TabularExplainer(lambda rows: np.tanh(rows.sum(1) / 4), background)
    result = explainer.explain(background[position], budget=4000, tolerance=0.1)
    assert result.record.stop == "tolerance"
    assert result.n_evals < 6 * 1000


def test_one_background_row_that_moves_does_not_vouch_for_the_others():
    """Against the first row the output moves a little. Against the others it needs every feature, so no mask met it."""
    background = np.zeros((6, 30))
    background[0, :29] = 1
    explainer = TabularExplainer(lambda rows: rows[:, :29].all(1) + 0.001 * rows[:, 29], background)
    assert explainer.explain(np.ones(30), "banzhaf", budget=1000, tolerance=0.1).record.stop == "budget"


def test_a_method_class_in_place_of_an_instance_is_refused():
    with pytest.raises(ValueError, match=r"Pass Lime\(\)"):
        explain_game(oracles.table_game(3, 0), 3, Lime)
