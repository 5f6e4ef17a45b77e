"""Judging explanations."""

import csv

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gpuxai import ImageExplainer, Lime, Shap, audit
from tests import oracles

PLAIN = Shap(estimator="regression")
WEIGHTS = torch.linspace(0, 1, 16).square().expand(16, 16) * torch.linspace(1, 2, 16)[:, None]


def linear(batch):
    return (batch.sum(1) * WEIGHTS).sum((1, 2))


def test_curves_hide_and_show_the_top_pixels(image, tmp_path):
    model, heatmap = oracles.conv_net().eval(), torch.randn(16, 16)
    result = audit.curves(ImageExplainer(model, fill=0.0, output="softmax"), image, heatmap, target=2, steps=8)
    top = (
        heatmap
        >= torch.cat([torch.tensor([9e9]), heatmap.flatten().sort(descending=True).values[31::32]])[:, None, None]
    )
    for curve, kept in ((result.deletion, ~top), (result.insertion, top)):
        assert_close(curve.float(), model(image * kept[:, None]).softmax(1)[:, 2].detach())
    assert result.deletion_area == pytest.approx(np.trapezoid(result.deletion, dx=1 / 8))
    assert len(result.plot(tmp_path / "a.png").axes[0].lines) == 2


@pytest.mark.parametrize(
    "options", [{"fill": 0.0}, {"fill": 0.0, "properties": ["colour"]}, {"fill": torch.zeros(2, 3, 16, 16)}]
)
def test_a_true_ranking_beats_chance_and_its_reverse_does_not(image, options):
    explainer = ImageExplainer(linear, n_segments=16, **options)
    explanation = explainer.explain(image, PLAIN)
    good, bad = (audit.curves(explainer, image, h, n_random=8) for h in (explanation, -explanation.heatmap()))
    assert good.deletion_area < good.random_area < good.insertion_area
    assert bad.deletion_area > bad.random_area > bad.insertion_area
    assert good.deletion[0] == good.insertion[-1] == pytest.approx(explanation.prediction.item())


def test_heatmaps_in_other_libraries_shapes(image):
    explainer, heatmap = ImageExplainer(linear, fill=0.0), torch.randn(3, 16, 16)
    expected = audit.curves(explainer, image, heatmap.sum(0))
    for form in (heatmap[None].requires_grad_(), heatmap.permute(1, 2, 0).numpy()[None, ..., None]):
        assert_close(audit.curves(explainer, image, form).deletion, expected.deletion)
    assert audit.curves(explainer, image, WEIGHTS[None, None, ::4, ::4]).deletion_area < expected.deletion_area
    for form, message in [
        (torch.ones(16, 9), "does not fit"),
        (torch.ones(32, 32), "does not fit"),
        (heatmap / 0, "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            audit.curves(explainer, image, form)


def test_stability_grows_with_the_budget(image):
    explainer = ImageExplainer(oracles.conv_net(), segments="grid", n_segments=16)
    few, many = (audit.stability(explainer, image, PLAIN, budget=budget) for budget in (40, 4000))
    assert few < many
    assert many > 0.98
    assert audit.stability(explainer, image, "partition") == pytest.approx(1)
    assert abs(audit.stability(explainer, image, lambda x: torch.randn_like(x))) < 0.2


def test_robustness_is_the_worst_ratio_of_changes():
    image, explainer = torch.rand(1, 16, 16), ImageExplainer(linear, fill=0.0)
    assert audit.robustness(explainer, image, lambda x: 3 * x).lipschitz == pytest.approx(3, rel=1e-3)
    smooth, jumpy = (audit.robustness(explainer, image, method) for method in (PLAIN, lambda x: (1000 * x).sin()))
    assert 0 < smooth.relative_change < 0.05 < 1 < jumpy.relative_change


def test_compare(image, tmp_path):
    explainer = ImageExplainer(linear, fill=0.0, n_segments=12)
    methods = [PLAIN, "rise", "integrated_gradients", Lime(top_k=1), Lime(top_k=2)]
    comparison = audit.compare(explainer, [image, image.flip(1)], methods, budget=64)
    shap, rise, gradients, *_, chance = comparison.scores
    assert gradients.deletion < shap.deletion < chance.deletion
    assert rise.stability < shap.stability == pytest.approx(1)
    comparison.to_csv(tmp_path / "a.csv")
    with open(tmp_path / "a.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert (len(rows), float(rows[0]["insertion"]), rows[-1]["method"]) == (6, shap.insertion, "random order")
    assert len(comparison.plot(tmp_path / "a.png").axes) == 12


def test_a_window_method_is_ranked_by_its_own_values_where_cells_differ_in_size(image):
    explainer = ImageExplainer(linear, fill=0.0)
    result = explainer.explain(image, "occlusion")
    ours, plain = (
        audit.curves(explainer, image, heatmap, target=np.int64(0)) for heatmap in (result, result.heatmap())
    )
    assert_close(ours.deletion, plain.deletion)
    with pytest.raises(ValueError, match="does not fit"):
        audit.curves(explainer, image, torch.rand(10, 16, 16))
