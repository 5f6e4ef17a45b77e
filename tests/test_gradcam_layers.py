"""Grad-CAM finds a layer that is a map of the image, records it, and says what its numbers are."""

import pytest
import timm
import torch
import transformers
from torch.testing import assert_close

import gpuxai
from gpuxai import GradCam, ImageExplainer
from gpuxai.scorers import Box
from tests import oracles
from tests.test_gradients import grad_cam


def detr(n_queries):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, layer_type="basic", out_features=["stage4"]
    )
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 2}
    if transformers.__version__.startswith("4."):  # which would otherwise look for a backbone in timm
        sizes |= {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=n_queries, init_std=0.3, **sizes)
    return transformers.DetrForObjectDetection(config).eval()


@pytest.mark.parametrize("n_queries", [12, 20, 100])  # the backbone's map has 12 cells
def test_a_detectors_queries_are_not_taken_for_a_map(n_queries):
    model, image = detr(n_queries), torch.randn(3, 96, 128)
    scorer = Box(model(image[None]).pred_boxes[0, 0] * 0.9, 0)
    result = ImageExplainer(model, output=scorer).explain(image, "gradcam")
    assert result.record.options == {"layer": "model.input_projection"}

    scored = lambda batch: scorer(model(batch))[:, None]  # noqa: E731
    scored.get_submodule = model.get_submodule
    expected = grad_cam(scored, "model.input_projection", image, 0).detach()
    assert expected.any()
    assert_close(result.heatmap() / expected.max(), expected / expected.max(), atol=1e-3, rtol=0)


def test_a_layer_of_queries_is_refused_by_name():
    explainer = ImageExplainer(detr(100), output=Box([0.5] * 4, 0))
    with pytest.raises(ValueError, match="not a map"):
        explainer.explain(torch.randn(3, 96, 128), GradCam(layer="model.decoder.layernorm"))


@pytest.mark.parametrize("how", ["wrapped", "in place", "option"])
@pytest.mark.parametrize("method", ["gradcam", GradCam(layer="layer3"), "lrp"])
def test_a_compiled_model_gives_the_plain_models_map(how, method):
    model, image = oracles.roughen(timm.create_model("resnet10t")).eval(), torch.randn(3, 64, 64)
    if method == "lrp":
        model = oracles.conv_net().eval()
    expected = ImageExplainer(model).explain(image, method)
    torch.compiler.reset()
    if how == "wrapped":
        model = torch.compile(model, backend="eager")
    elif how == "in place":
        model.compile(backend="eager")
    result = ImageExplainer(model, compile=how == "option").explain(image, method)
    assert result.record.options == expected.record.options
    assert_close(result.heatmap(), expected.heatmap())


@pytest.mark.parametrize("method", ["lrp", "integrated_gradients"])
def test_the_first_class_of_one_logit_gets_the_opposite_map(image, method):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 16), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(2, 1))
    model[0].bias.data.fill_(3)
    both = ImageExplainer(model, fill=0.0, class_names=["no", "yes"]).explain(image, method, target=[0, 1])
    second = ImageExplainer(model, fill=0.0).explain(image, method).heatmap()
    assert_close(both.pixel_values, torch.stack([-second, second]))


def test_the_recorded_layer_gives_the_same_map_and_is_saved(tmp_path):
    explainer, image = ImageExplainer(oracles.roughen(timm.create_model("resnet10t"))), torch.randn(3, 64, 64)
    explainer.explain(image, "gradcam").save(tmp_path / "a")
    result = gpuxai.load(tmp_path / "a")
    assert result.record.options == {"layer": "layer4"}
    assert "Grad-CAM at layer4" in repr(result)
    assert_close(explainer.explain(image, GradCam(**result.record.options)).heatmap(), result.heatmap())


@pytest.mark.parametrize(
    ("method", "label", "is_signed"),
    [
        ("gradcam", "arbitrary units", False),
        ("lrp", "relevance to output", True),
        ("integrated_gradients", "effect on probability", True),
        (gpuxai.Occlusion(cells=4), "mean fall in probability", True),
        (gpuxai.Rise(cells=4), "probability above its mean", True),
    ],
)
def test_a_figure_names_its_units(image, tmp_path, method, label, is_signed):
    result = ImageExplainer(oracles.conv_net().eval(), output="softmax").explain(image, method)
    _, _, bars, colour_bar = result.plot(path=tmp_path / "a.png").axes
    assert label in bars.get_xlabel()
    assert (colour_bar.get_ylim()[0] < 0) == ("against" in colour_bar.get_ylabel()) == is_signed
    assert ("per pixel" in colour_bar.get_ylabel()) == (result.pixel_values is not None)


def test_grad_cam_has_no_waterfall(image):
    with pytest.raises(ValueError, match="units of their own"):
        ImageExplainer(oracles.conv_net().eval()).explain(image, "gradcam").waterfall()
