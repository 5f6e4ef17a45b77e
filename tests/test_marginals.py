"""The pieces that turn a surrogate and its residuals into values, against enumeration."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from benchmarks.accuracy.known_games import known_game
from gpuxai import Shap, explain_game
from gpuxai.estimation import marginals
from gpuxai.estimation.distributions import CoinDistribution, ShapleyDistribution, UniformSizeDistribution
from gpuxai.estimation.moments import MomentRegression, SizeMoments
from gpuxai.estimation.regression import Design, Regression
from gpuxai.estimation.sampling import draw
from gpuxai.estimation.size_sampling import draw_by_spread

CPU = torch.device("cpu")
DISTRIBUTIONS = [
    ShapleyDistribution(),
    CoinDistribution(math.inf),
    CoinDistribution(0.25),
    CoinDistribution(0.04),
    UniformSizeDistribution(0.25),
]


class Perfect:
    """A surrogate that is the game itself."""

    n_columns, uses_map = 1, True

    def __init__(self, game):
        self.game = game

    def effects(self, masks):
        flips = torch.eye(masks.shape[2]).bool()
        effects = torch.stack([self.game(masks[0] | flip) - self.game(masks[0] & ~flip) for flip in flips], 1)
        return self.game(masks[0])[None, :, None], effects[None, :, None]


def attribute(game, n, distribution, n_masks, seed=0, spread=None):
    ends = game(torch.tensor([[True], [False]]).expand(2, n))[None, :, None]
    sizes = SimpleNamespace(n_features=n, n_targets=1)
    evaluated = SimpleNamespace(game=sizes, n_masks=n_masks, seed=seed, spread=spread)
    return marginals.by_marginals(Perfect(game), distribution, [evaluated], ends)


def enumerated(game, n, distribution):
    sample = draw(distribution, n, 2**n, 0)
    design = Design.of([sample], distribution.constrained, CPU)
    outputs = game(sample.masks)[None, :, None]
    return design, outputs, Regression(design).fit(outputs)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("n", [3, 7, 8])
@pytest.mark.parametrize("by_spread", [False, True])
def test_all_marginal_effects_give_the_least_squares_fit(distribution, n, by_spread):
    game = known_game("additive with noise", n, 0)
    *_, fit = enumerated(game, n, distribution)
    result = attribute(game, n, distribution, 2**n, spread=np.linspace(0.1, 1, n + 1) if by_spread else None)
    assert_close((result.values, result.base), (fit.values, fit.base), atol=1e-6, rtol=1e-6)
    assert not result.variance.any()


@pytest.mark.parametrize("distribution", [DISTRIBUTIONS[index] for index in (0, 2, 4)])
@pytest.mark.parametrize("by_spread", [False, True])
def test_a_few_marginal_effects_beat_regression_and_know_their_error(distribution, by_spread):
    game = known_game("sigmoid", 120, 0)
    truth = game.values(distribution)
    spread = np.linspace(0.3, 1, 121) if by_spread else None
    results = [attribute(game, 120, distribution, 192, seed, spread) for seed in range(4)]  # 256 free masks
    error = sum((result.values[0, 0] - truth).square().sum() for result in results)
    assert error / 4 < 0.01 * truth.square().sum()
    assert 0.4 < sum(result.variance.sum() for result in results) / error < 3


@pytest.mark.parametrize("distribution", DISTRIBUTIONS[:3] + DISTRIBUTIONS[4:])
def test_the_exact_gram_matrix_gives_the_least_squares_fit(distribution):
    known = known_game("additive with noise", 7, 1)

    def game(masks):  # as residuals are, it is zero at both ends
        return known(masks) * masks.any(1) * ~masks.all(1)

    design, outputs, fit = enumerated(game, 7, distribution)
    assert_close(MomentRegression(design, [SizeMoments.of(distribution, 7)]).solve(outputs), (fit.values, fit.base))


@pytest.mark.parametrize("n", [500, 10_000])
def test_level_weights_stay_precise_with_many_features(n):
    weights = marginals.level_weights(SizeMoments.of(ShapleyDistribution(), n))
    np.testing.assert_allclose(weights[:, 0], 1 / n, rtol=1e-6)
    banzhaf = marginals.level_weights(SizeMoments.of(CoinDistribution(math.inf), n))
    np.testing.assert_allclose(banzhaf.sum(0), 1, rtol=1e-6)
    np.testing.assert_allclose(banzhaf[:, 0], banzhaf[:, 1], atol=1e-4)


def test_masks_drawn_by_spread_are_distinct_nested_and_weighted_without_bias():
    distribution, spread = ShapleyDistribution(), np.linspace(1, 0.03, 41) ** 2 + 0.03
    small, large = (draw_by_spread(distribution, spread, n, 0) for n in (60, 3000))
    assert torch.equal(large.masks[:60], small.masks)
    assert len(large.masks.unique(dim=0)) == 3000
    samples = [draw_by_spread(distribution, spread, 60, seed) for seed in range(400)]
    by_size = sum(torch.bincount(sample.masks.sum(1), sample.weights, 41) for sample in samples) / 400
    assert_close(by_size, torch.from_numpy(distribution.size_weights(40)), rtol=0.3, atol=0)


def drawn_masks(game, budget):
    seen = []
    explain_game(lambda masks: seen.append(masks) or game(masks), 40, Shap(estimator="surrogate"), budget)
    return torch.cat(seen)[-(budget - 50) :]


@pytest.mark.parametrize("turning_point", [8, 32])
def test_masks_gather_where_a_probability_turns(turning_point):
    weights = torch.linspace(0.2, 1.8, 40).double()
    sizes = drawn_masks(lambda masks: (masks.double() @ weights - turning_point).sigmoid(), 300).sum(1)
    assert ((sizes - turning_point).abs() <= 5).double().mean() > 0.65  # of 0.28 if all sizes were drawn alike


def test_a_game_that_does_not_saturate_keeps_its_complementary_pairs():
    game = known_game("pairwise", 40, 0)
    masks = drawn_masks(lambda masks: 0.5 + game(masks) / 1000, 300)
    assert (masks[::2] != masks[1::2]).all()
