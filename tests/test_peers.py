"""Agreement with lime, shap and captum."""

import numpy as np
import pytest
import shap
import torch
from captum.attr import ShapleyValues
from lime.lime_base import LimeBase
from lime.lime_image import LimeImageExplainer
from sklearn.linear_model import LinearRegression
from torch.testing import assert_close

from gpuxai import ImageExplainer, Lime, explain_game
from gpuxai.estimation import selection
from gpuxai.estimation.distributions import CoinDistribution
from gpuxai.estimation.sampling import draw
from tests import oracles


def lime_fit(masks, outputs, weights, k, how):
    """lime's own fit, without its penalty: the distances that it is given are the weights themselves."""
    intercept, pairs, *_ = LimeBase(lambda weights: weights).explain_instance_with_data(
        masks.double().numpy(), outputs[:, None].numpy(), weights.numpy(), 0, k, how, LinearRegression()
    )
    values = torch.zeros(masks.shape[1], dtype=torch.float64)
    for feature, value in pairs:
        values[feature] = value
    return values, intercept


def test_enumeration_agrees_with_shap():
    game = oracles.table_game(9, 0)
    peer = shap.KernelExplainer(lambda rows: game(torch.from_numpy(rows).bool()).numpy(), np.zeros((1, 9)))
    expected = peer.shap_values(np.ones(9), nsamples=510, l1_reg=False, silent=True)
    assert_close(explain_game(game, 9).values[0], torch.from_numpy(expected))


def test_enumeration_agrees_with_captum(image):
    model = oracles.conv_net().eval()
    result = ImageExplainer(model, segments="grid", n_segments=4, fill=0.0).explain(image)
    expected = ShapleyValues(model).attribute(
        image[None], baselines=0.0, target=result.targets[0], feature_mask=result.segments[None, None]
    )
    assert_close(result.heatmap(), expected[0, 0])


def test_the_fit_is_limes_on_the_same_masks():
    game, sample = oracles.classifier_game(25), draw(CoinDistribution(0.25), 25, 400, 0)
    values, intercept = lime_fit(sample.masks, game(sample.masks), sample.weights, 25, "none")
    result = explain_game(game, 25, "lime", 400)
    assert_close(result.values[0], values)
    assert result.base.item() == pytest.approx(intercept)


@pytest.mark.parametrize(("ours", "theirs"), [("forward", "forward_selection"), ("highest_weights", "highest_weights")])
def test_selection_is_limes(ours, theirs):
    game, masks = oracles.table_game(8, 1), oracles.all_masks(8).flip(0)
    values, intercept = lime_fit(masks, game(masks), oracles.lime_weights(masks), 3, theirs)
    result = explain_game(game, 8, Lime(top_k=3, selection=ours))
    assert_close(result.values[0], values)
    assert result.base.item() == pytest.approx(intercept)
    assert result.fidelity < explain_game(game, 8, "lime").fidelity


def test_forward_selection_is_limes_on_correlated_features():
    masks = torch.rand(200, 12) + torch.rand(200, 1) > 1
    outputs, weights = torch.randn(200).double(), torch.rand(200).double()
    gram = torch.cov(masks.double().T, aweights=weights)
    full = oracles.weighted_fit(masks, outputs, weights)[0][None]
    values, _ = selection.refit(gram, full, 0 * full, selection.forward(gram, full, 5))
    assert_close(values[0], lime_fit(masks, outputs, weights, 5, "forward_selection")[0])


def test_lime_converges_to_the_same_image_explanation(image):
    model = oracles.conv_net().eval()
    ours = ImageExplainer(model, segments="grid", n_segments=9, fill=0.0).explain(image, "lime", target=1)
    peer = LimeImageExplainer(random_state=0).explain_instance(
        image.permute(1, 2, 0).numpy(),
        lambda batch: model(torch.from_numpy(batch).permute(0, 3, 1, 2)).detach().numpy(),
        top_labels=None,
        hide_color=0,
        num_samples=6000,
        batch_size=500,
        segmentation_fn=lambda _: ours.segments.numpy(),
    )
    theirs = torch.tensor([value for _, value in sorted(peer.local_exp[1])])
    assert oracles.relative_squared_error(theirs, ours.values[0]) < 1e-3
