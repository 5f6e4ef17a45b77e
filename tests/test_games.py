"""The methods against their definitions, on games small enough to enumerate."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from gpuxai import Lime, Shap, explain_game
from tests import oracles
from tests.oracles import Recorder, table_game

sizes, seeds = st.integers(1, 8), st.integers(0, 1000)
METHODS = ["shap", "lime"]


@given(sizes, seeds)
def test_enumerated_shap_is_the_shapley_value(n, seed):
    game = table_game(n, seed)
    result = explain_game(game, n)
    assert_close(result.values[0], oracles.shapley(game, n), atol=1e-10, rtol=0)
    assert (result.record.stop, result.n_evals) == ("enumerated", 2**n)
    assert not result.stderr.any()


@given(sizes, seeds, st.sampled_from([0.15, 0.25, 2.0]))
def test_enumerated_lime_is_the_weighted_fit(n, seed, width):
    game = table_game(n, seed)
    result = explain_game(game, n, Lime(kernel_width=width))
    slopes, intercept = oracles.lime_limit(game, n, width)
    assert_close(result.values[0], slopes, atol=1e-7, rtol=0)
    assert_close(result.base[0], intercept, atol=1e-7, rtol=0)


@given(st.integers(6, 12), seeds, st.integers(0, 200))
def test_shap_is_efficient_at_any_budget(n, seed, extra):
    result = explain_game(table_game(n, seed), n, budget=2 * n + 2 + extra, seed=seed)
    assert_close(result.values.sum(1), result.prediction - result.base, atol=1e-10, rtol=0)
    assert result.n_evals <= 2 * n + 2 + extra
    assert result.stderr.isfinite().all()


@given(st.integers(2, 6), seeds, st.sampled_from(METHODS))
def test_twins_are_equal_and_idle_features_get_nothing(n, seed, method):
    inner = table_game(n, seed)

    def game(masks):  # features 0 and n are interchangeable; the last is never read
        return inner(torch.cat([masks[:, :1] | masks[:, n : n + 1], masks[:, 1:n]], 1))

    values = explain_game(game, n + 2, method).values[0]
    assert abs(values[0] - values[n]) < 1e-9
    assert abs(values[-1]) < 1e-9 or method == "lime"  # LIME's kernel makes the features depend on each other


@given(st.integers(2, 60), seeds, st.sampled_from(METHODS))
def test_an_additive_game_is_exact_at_the_least_budget(n, seed, method):
    weights = torch.randn(n, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    result = explain_game(lambda masks: masks.double() @ weights + 3, n, method, min(2**n, 2 * n + 2), seed)
    assert_close(result.values[0], weights, atol=1e-5, rtol=0)
    assert_close(result.base, torch.tensor([3.0]).double(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("n", "scale"), [(30, 1.0), (50, 1 / 50), (30, 1e-30), (30, 1e30)])
def test_equal_features_get_equal_values_at_any_scale(method, n, scale):
    result = explain_game(lambda masks: masks.double().sum(1) * scale, n, method)
    assert_close(result.values, torch.full((1, n), scale, dtype=torch.float64), rtol=1e-9, atol=0)
    assert result.fidelity.item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("method", "truth"), [("shap", oracles.shapley), ("lime", lambda *a: oracles.lime_limit(*a)[0])]
)
def test_sampled_values_are_unbiased_and_converge(method, truth):
    game = oracles.classifier_game(14)
    exact = truth(game, 14)
    runs = torch.cat([explain_game(game, 14, method, 300, seed).values for seed in range(60)])
    single = np.mean([oracles.relative_squared_error(run, exact) for run in runs])
    assert oracles.relative_squared_error(runs.mean(0), exact) < single / 20
    assert oracles.relative_squared_error(explain_game(game, 14, method, 8000).values[0], exact) < single / 20


def test_several_targets_share_one_set_of_calls():
    games = [table_game(10, seed) for seed in range(3)]
    both = Recorder(lambda masks: torch.stack([game(masks) for game in games], 1))
    result = explain_game(both, 10, budget=200)
    assert sum(both.sizes) == result.n_evals == 200
    assert_close(result.values, torch.cat([explain_game(game, 10, budget=200).values for game in games]))


@pytest.mark.parametrize("method", METHODS)
def test_one_feature_gets_the_whole_difference(method):
    assert explain_game(lambda masks: 2 + 5.0 * masks[:, 0], 1, method).values.item() == pytest.approx(5)


@pytest.mark.parametrize("method", METHODS)
def test_a_constant_game_warns_and_claims_no_fit(method):
    with pytest.warns(UserWarning, match="No mask changed"):
        result = explain_game(lambda masks: torch.full((len(masks),), 0.3), 20, method)
    assert not result.values.any()
    assert result.fidelity is None
    assert result.base.item() == pytest.approx(0.3)


def test_a_seed_repeats_and_global_generators_are_untouched():
    game = oracles.classifier_game(20)
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    first, again, other = (explain_game(game, 20, seed=seed).values for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])
    assert before[2] == random.getstate()


def test_a_function_may_write_to_its_masks_and_return_an_array():
    def game(masks):
        total = masks.sum(1).numpy()
        masks.fill_(False)
        return total

    for _ in range(2):
        assert_close(explain_game(game, 20).values, torch.ones(1, 20, dtype=torch.float64))


def test_a_large_budget_stays_in_batches():
    game = Recorder(lambda masks: masks.float().mean(1))
    assert explain_game(game, 30, budget=100_000).n_evals == sum(game.sizes) == 100_000
    assert max(game.sizes) <= 2000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 41}, "the least is 42"),
        ({"budget": 0}, "budget must be a whole number"),
        ({"budget": 100.5}, "budget must be a whole number"),
        ({"n_features": 0}, "n_features must be"),
        ({"n_features": 10**7}, "the limit is 10,000"),
        ({"n_features": 100, "budget": 10**10}, "past the limit"),
        ({"method": "shapp"}, "method must be one of"),
        ({"method": Shap}, "method must be one of"),
        ({"seed": -1}, "seed must be"),
        ({"tolerance": 0}, "tolerance must be"),
        ({"feature_names": ["a"]}, "one name for each"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        explain_game(lambda masks: masks.sum(1), **({"n_features": 20} | options))


@pytest.mark.parametrize("options", [{"kernel_width": 0}, {"top_k": 0}, {"selection": "lasso"}, {"estimator": "x"}])
def test_bad_method_options_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        Lime(**options)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_outputs_that_are_not_finite_are_an_error(bad):
    with pytest.raises(ValueError, match="NaN or infinity on"):
        explain_game(lambda masks: torch.where(masks.sum(1) == 7, bad, 1.0), 20)
