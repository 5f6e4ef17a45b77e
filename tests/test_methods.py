"""Partition, occlusion, RISE and Banzhaf, each against a slow restatement of its definition."""

import captum.attr
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import gpuxai
from gpuxai import ImageExplainer, Occlusion, Rise, explain_game
from gpuxai.maskers.image.regions import hierarchy
from gpuxai.methods import METHODS
from tests import oracles
from tests.oracles import Recorder, table_game

sizes, seeds = st.integers(1, 8), st.integers(0, 1000)


@given(sizes, seeds)
def test_banzhaf_is_the_mean_marginal_effect(n, seed):
    game, masks = table_game(n, seed), oracles.all_masks(n)
    expected = torch.stack([game(masks[kept]).mean() - game(masks[~kept]).mean() for kept in masks.T])
    assert_close(explain_game(game, n, "banzhaf").values[0], expected)


def orders(features):
    """Every order that keeps each half, quarter and so on together."""
    if len(features) == 1:
        return [features]
    left, right = orders(features[: len(features) // 2]), orders(features[len(features) // 2 :])
    return [order for one in left for other in right for order in (one + other, other + one)]


@given(sizes, seeds)
def test_partition_is_the_mean_effect_over_the_orders_of_its_hierarchy(n, seed):
    game, effects = table_game(n, seed), []
    for order in orders(list(range(n))):
        places = torch.tensor(order).argsort()
        effects.append(game(places < torch.arange(n + 1)[:, None]).diff()[places])
    result = explain_game(game, n, "partition", budget=256)
    assert_close(result.values[0], torch.stack(effects).mean(0))
    assert result.record.stop == "enumerated"


@given(st.integers(2, 12), seeds, st.integers(4, 60))
def test_partition_is_efficient_within_any_budget(n, seed, budget):
    game = Recorder(table_game(n, seed))
    result = explain_game(game, n, "partition", budget)
    assert_close(result.values.sum(1), result.prediction - result.base)
    assert sum(game.sizes) == result.n_evals <= budget


def test_partition_refines_where_it_matters_in_few_rounds_at_any_batch_size():
    game = Recorder(lambda masks: 5.0 * masks[:, 137] + 0.001 * masks.sum(1))
    result = explain_game(game, 256, "partition", 100)
    assert result.top(1)[0][:3] == (137, "feature 137", pytest.approx(5.001))
    assert len(game.sizes) < 15
    assert result.stderr is None
    assert torch.equal(explain_game(game, 256, "partition", 100, batch_size=3).values, result.values)


def test_the_hierarchy_joins_like_neighbours_first():
    planes = torch.tensor([[[0.0, 0.0, 0.0, 1.0]]])
    assert {frozenset(merge) for merge in hierarchy(planes, torch.arange(4)[None], 5)} in (
        {frozenset(m) for m in [(0, 1), (2, 5), (3, 6), (7, 4)]},
        {frozenset(m) for m in [(1, 2), (0, 5), (3, 6), (7, 4)]},
    )


def test_occlusion_is_captums():
    model, image = oracles.conv_net().eval(), torch.rand(3, 16, 24)
    result = ImageExplainer(model, fill=0.0).explain(image, Occlusion(cells=6, window=2), target=1)
    expected = captum.attr.Occlusion(model).attribute(image[None], (3, 8, 8), strides=(3, 4, 4), target=1)
    assert_close(result.heatmap(), expected[0, 0])


def test_occlusion_hides_other_features_one_at_a_time():
    game = table_game(6, 0)
    expected = game(torch.ones(1, 6, dtype=torch.bool)) - game(~torch.eye(6, dtype=torch.bool))
    assert_close(explain_game(game, 6, "occlusion").values[0], expected)


def test_rise_is_the_mean_output_where_a_cell_is_kept(image):
    batches, net = [], oracles.conv_net().eval()
    net.register_forward_pre_hook(lambda module, args: batches.append(args[0].clone()))
    explainer = ImageExplainer(net, fill=0.0, precision="full", batch_size=1000)
    result = explainer.explain(image, Rise(cells=8, blocks=2, keep=0.3), target=0, budget=602)
    kept = batches[-1][:, 0] > 0
    outputs = net(batches[-1])[:, 0].detach()
    assert_close(result.heatmap() + result.base, (kept * outputs[:, None, None]).sum(0) / kept.sum(0))
    assert kept.float().mean().item() == pytest.approx(0.3, abs=0.03)
    edges = (kept[:, :, 1:] != kept[:, :, :-1]).any(1)
    assert edges.sum(1).max() == 2  # blocks of 8 pixels
    assert edges[:, 1::2].any(0).all()  # at every shift


def test_rise_intervals_cover_the_truth():
    game, masks = oracles.classifier_game(10), oracles.all_masks(10)
    truth = torch.stack([game(masks[kept]).mean() for kept in masks.T]) - game(masks).mean()
    runs = [explain_game(game, 10, "rise", 300, seed) for seed in range(80)]
    assert 0.91 < np.mean([((run.values - truth).abs() < 1.96 * run.stderr).double().mean() for run in runs]) < 0.98


def blue_detector():
    net = nn.Sequential(nn.Conv2d(3, 1, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    net[0].weight.data, net[0].bias.data = torch.tensor([-1.0, -1.0, 1.0]).view(1, 3, 1, 1), torch.tensor([-0.8])
    return net


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("tree", "anchors")])
def test_every_method_finds_a_planted_patch_in_a_picture_that_is_not_square(photo, method, tmp_path):
    image = torch.from_numpy(np.array(photo.resize((84, 56)))).permute(2, 0, 1) / 255
    image[:, 10:24, 56:70] = torch.tensor([0.0, 0.0, 1.0])[:, None, None]
    explainer = ImageExplainer(blue_detector())
    result, twin = explainer.explain(image, method), next(explainer.explain_many([image, image.flip(1)], method))
    heatmap = result.heatmap()
    assert heatmap[10:24, 56:70].max() == heatmap.max()
    assert heatmap[12:22, 58:68].mean() > 3 * heatmap[:, :40].abs().mean()
    assert_close(twin.values, result.values)
    result.save(tmp_path / "a")
    assert torch.equal(gpuxai.load(tmp_path / "a").heatmap(), heatmap)
    assert result.plot(path=tmp_path / "a.png").subfigs[0].get_suptitle() in repr(result)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: explain_game(torch.sum, 9, "partition", tolerance=0.1), "cannot work to a tolerance"),
        (lambda: explain_game(torch.sum, 9, "occlusion", budget=5), "the least is 12"),
        (lambda: explain_game(lambda masks: masks.sum(1), 9, "gradcam"), "pixels of an image"),
        (lambda: Occlusion(window=0), "window must be"),
        (lambda: Rise(keep=1), "keep must be"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
