"""The surrogate estimator, error bars and early stopping."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from benchmarks.accuracy.hostile import GAMES, error_over_plain
from gpuxai import ImageExplainer, Lime, Shap, explain_game
from gpuxai.estimation import covariance, gaussian_process, learning, refinement, surrogate
from tests import oracles
from tests.oracles import Recorder, classifier_game, relative_squared_error

both_methods = pytest.mark.parametrize("method", [Shap, Lime])


def unsaturated(masks):
    """No probability, so that the surrogate draws the masks that plain regression does."""
    return classifier_game(20)(masks) + 2


def truth_of(game, n, method):
    return explain_game(game, n, method(), 2**n).values


def mean_error(game, n, method, estimator, budget, seeds):
    truth = truth_of(game, n, method)
    runs = [explain_game(game, n, method(estimator=estimator), budget, seed) for seed in range(seeds)]
    return np.mean([relative_squared_error(run.values, truth) for run in runs])


@both_methods
def test_it_beats_plain_regression_and_converges(method):
    game = classifier_game(16)
    few = mean_error(game, 16, method, "surrogate", 200, 4)
    assert few < mean_error(game, 16, method, "regression", 200, 8) / 3
    assert mean_error(game, 16, method, "surrogate", 6000, 1) < min(
        few / 8, mean_error(game, 16, method, "regression", 6000, 4)
    )


@both_methods
def test_near_enumeration_it_is_nearly_exact(method):
    game = oracles.table_game(9, 0)
    assert mean_error(game, 9, method, "surrogate", 500, 2) < 0.05 * mean_error(game, 9, method, "surrogate", 100, 2)


def test_shap_values_keep_their_sum_at_any_scale():
    game = classifier_game(30)
    unit = explain_game(lambda masks: game(masks) + 2, 30, Shap(estimator="surrogate"), 200)
    for scale in (1, 1e-30, 1e30):
        result = explain_game(lambda masks, s=scale: (game(masks) + 2) * s * -1, 30, Shap(estimator="surrogate"), 200)
        assert result.record.estimator == "surrogate"
        assert_close(result.values.sum(1), result.prediction - result.base, atol=0, rtol=1e-10)
        assert relative_squared_error(result.values / -scale, unit.values) < 1e-4


@both_methods
@pytest.mark.parametrize("offset", [0.0, 7.0])
def test_additive_games_stay_exact(method, offset):
    weights = torch.rand(40, dtype=torch.float64) / 40
    result = explain_game(lambda masks: masks.double() @ weights + offset, 40, method(estimator="surrogate"), 200)
    assert_close(result.values[0], weights, atol=1e-10, rtol=0)


@both_methods
@pytest.mark.parametrize("name", ["parity of 5", "pure noise", "step", "AND of 12"])
def test_hostile_games_are_no_worse_than_with_plain_regression(method, name):
    assert error_over_plain(GAMES[name], method, 256, seeds=5) < 1.2


@pytest.mark.filterwarnings("ignore:No mask changed")
@pytest.mark.parametrize(
    ("game", "reason"),
    [(lambda masks: torch.ones(len(masks)), "constant"), (lambda masks: masks[:, :3].all(1).float(), "saturated")],
)
def test_degenerate_games_get_the_plain_estimate(game, reason):
    result = explain_game(game, 20, Shap(estimator="surrogate"), 100)
    assert (result.record.estimator, reason in result.record.fallback) == ("regression", True)
    assert torch.equal(result.values, explain_game(game, 20, budget=100).values)
    assert result.stderr.isfinite().all()


def test_a_failed_factorisation_gives_the_plain_estimate(monkeypatch):
    monkeypatch.setattr(covariance, "_LEAST_NOISE", -5.0)
    result, plain = (explain_game(unsaturated, 20, Shap(estimator=e), 100) for e in ("surrogate", "regression"))
    assert result.record.fallback == "the factorisation failed"
    assert_close((result.values, result.stderr, result.base), (plain.values, plain.stderr, plain.base))


def fitted_process(masks, columns, rows):
    """With every kind of term, in float64, and with hyperparameters that do not depend on the rows."""
    flags = torch.ones(1, 6, dtype=torch.bool)
    edges = torch.tensor([[[0, 1], [1, 2], [1, 5]]])
    training = covariance.TrainingSet(masks, rows[None], flags, edges, flags[:, :3], torch.ones(1, 20).double())
    hyperparameters = learning.learn(surrogate._WHOLE_GAME, replace(training, valid_rows=rows[None] | True), columns)
    return gaussian_process.GaussianProcess(training, hyperparameters, columns)


@torch.no_grad()
def test_held_out_values_are_those_of_refitting_without_each_pair():
    masks, columns = torch.rand(1, 20, 6) < 0.5, torch.randn(1, 20, 1).double()
    columns[0, 4:6] -= columns[0, 4:6].mean()
    columns[0, 0] -= columns.sum()  # so that the mean is zero with the pair and without
    process = fitted_process(masks, columns, torch.ones(20, dtype=torch.bool))
    without = fitted_process(masks, columns, torch.arange(20) // 2 != 2)
    assert_close(process.held_out[:, 4:6], without.predict(masks[:, 4:6]))
    assert_close(process.fitted, process.predict(masks))


@torch.no_grad()
def test_the_changes_from_flips_are_those_of_predicting_each_flipped_mask():
    process = fitted_process(torch.rand(1, 20, 6) < 0.5, torch.randn(1, 20, 3).double(), torch.ones(20).bool())
    masks = torch.rand(1, 9, 6) < 0.5
    predicted, changes = process.predict_changes(masks)
    flipped = torch.stack([process.predict(masks ^ flip) for flip in torch.eye(6).bool()], 3)
    assert_close(predicted, process.predict(masks))
    assert_close(changes, flipped - predicted[..., None])


@pytest.mark.parametrize("output", ["probability", "raw"])
def test_images_use_it_by_default_for_several_targets(image, output, monkeypatch):
    monkeypatch.setattr("gpuxai.engine.cost.CHEAP", 0)
    net = oracles.conv_net(classes=30).eval()
    net[-1].weight.data *= 15
    model = net if output == "probability" else lambda batch: net(batch).softmax(1)
    explainer = ImageExplainer(model, segments="grid", n_segments=12, fill=0.0, output=output, precision="full")
    targets = net(image[None])[0].topk(2).indices[[0, 1, 0]]
    truth = explainer.explain(image, target=targets, budget=4096)
    ours, plain = (
        explainer.explain(image, m, target=targets, budget=150) for m in ("shap", Shap(estimator="regression"))
    )
    assert (ours.record.estimator, truth.record.estimator) == ("surrogate", "regression")
    assert relative_squared_error(ours.values, truth.values) < relative_squared_error(plain.values, truth.values) / 3
    assert_close(ours.values[0], ours.values[2])


def test_games_use_plain_regression_by_default_and_the_budget_grows():
    records = [explain_game(classifier_game(n), n).record for n in (50, 200)]
    assert [(record.estimator, record.budget) for record in records] == [("regression", 1000), ("regression", 4000)]


def test_top_k_keeps_the_largest_features():
    game = classifier_game(16)
    result, exact = (explain_game(game, 16, Lime(top_k=3, estimator="surrogate"), n) for n in (300, 2**16))
    assert (result.values != 0).sum() == (result.stderr != 0).sum() == 3
    assert relative_squared_error(result.values, exact.values) < 0.01


@both_methods
@pytest.mark.parametrize("options", [{"budget": 300}, {"budget": 3000}, {"budget": 20_000, "tolerance": 0.08}])
def test_plain_intervals_cover_the_truth(method, options):
    game = classifier_game(14)
    truth = truth_of(game, 14, method)
    runs = [explain_game(game, 14, method(), seed=seed, **options) for seed in range(60)]
    assert 0.91 < np.mean([((run.values - truth).abs() < 1.96 * run.stderr).double().mean() for run in runs]) < 0.98


@both_methods
def test_surrogate_intervals_cover_the_truth(method):
    def game(masks):  # partly beyond what the surrogate can learn, as real games are
        return torch.sigmoid(classifier_game(16)(masks).logit() + 0.3 * GAMES["pure noise"](masks))

    truth = truth_of(game, 16, method)
    runs = [explain_game(game, 16, method(estimator="surrogate"), 320, seed) for seed in range(12)]
    assert 0.88 < np.mean([((run.values - truth).abs() < 1.96 * run.stderr).double().mean() for run in runs]) < 0.99


@pytest.mark.parametrize("estimator", ["regression", "surrogate"])
def test_a_tolerance_stops_early_and_wastes_no_call(estimator):
    game, method = Recorder(classifier_game(25)), Shap(estimator=estimator)
    result = explain_game(game, 25, method, 50_000, tolerance=0.06)
    assert result.record.stop == "tolerance"
    assert result.relative_error <= 0.06
    assert sum(game.sizes) == result.n_evals < 25_000
    assert_close(result.values, explain_game(game, 25, method, result.n_evals).values)


def test_a_tolerance_out_of_reach_spends_the_budget_and_says_so():
    result = explain_game(classifier_game(25), 25, budget=600, tolerance=1e-4)
    assert (result.record.stop, result.n_evals) == ("budget", 600)
    assert "before the tolerance was met" in repr(result)


def test_a_tolerance_is_not_met_by_masks_that_miss_what_decides():
    result = explain_game(lambda m: m[:, :10].all(1) + 0.001 * m[:, 20], 30, "lime", 50_000, tolerance=0.1)
    assert {feature.feature for feature in result.top(10)} == set(range(10))


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(), MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
    ids=["gpu", "numpy", "cpu"],
)
def test_running_out_of_memory_in_the_fit_keeps_the_calls(error, monkeypatch):
    def cramped(matrix, columns):
        raise error

    monkeypatch.setattr(gaussian_process, "solve", cramped)
    result = explain_game(unsaturated, 20, Shap(estimator="surrogate"), 100)
    assert result.record.fallback == "memory ran out"
    assert torch.equal(result.values, explain_game(unsaturated, 20, budget=100).values)


def test_any_other_error_in_the_fit_is_raised(monkeypatch):
    def broken(matrix, columns):
        raise RuntimeError("shapes do not match")

    monkeypatch.setattr(gaussian_process, "solve", broken)
    with pytest.raises(RuntimeError, match="shapes do not match"):
        explain_game(classifier_game(20), 20, Shap(estimator="surrogate"), 100)


def test_intervals_hold_where_the_error_is_tiny():
    torch.manual_seed(1)
    model = oracles.conv_net(classes=5)
    model[-1].weight.data *= 20
    explainer = ImageExplainer(model, output="softmax", segments="grid", n_segments=12, fill=0.0, precision="full")
    image = torch.randn(3, 16, 16) * 2
    truth = explainer.explain(image, "lime", budget=4096).values
    runs = [explainer.explain(image, "lime", seed=seed) for seed in range(5)]
    assert torch.cat([(run.values - truth) / run.stderr for run in runs]).square().mean().sqrt() < 1.3


@pytest.mark.parametrize(("width", "estimator"), [(2, "regression"), (600, "surrogate")])
def test_a_tiny_module_is_not_worth_a_surrogate(image, width, estimator, monkeypatch):
    refine, calls = refinement.refine, []
    monkeypatch.setattr("gpuxai.estimation.refinement.refine", lambda *given: calls.append(1) or refine(*given))
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, width, 3, padding=1), torch.nn.Flatten(), torch.nn.Linear(256 * width, 1)
    )
    ImageExplainer(model, segments="grid", n_segments=16).explain(image, budget=64)
    assert bool(calls) == (estimator == "surrogate")
