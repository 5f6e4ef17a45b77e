"""The gradient methods against their definitions."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing import assert_close

from gpuxai import GradCam, ImageExplainer
from tests import oracles

GRADIENT_METHODS = ["integrated_gradients", "gradcam", "lrp"]


def gradient(model, batch, target):
    batch = batch.clone().requires_grad_()
    return torch.autograd.grad(model(batch)[:, target].sum(), batch)[0]


def test_integrated_gradients_is_the_path_integral_and_sums_to_the_difference(image):
    model = oracles.conv_net().eval()
    explainer = ImageExplainer(model, n_segments=6, fill="mean", output="softmax", batch_size=64)
    result = explainer.explain(image, "integrated_gradients", target=[2, 0], budget=400)
    fill = image.mean((1, 2), keepdim=True)
    path = fill + (torch.arange(2000)[:, None, None, None] + 0.5) / 2000 * (image - fill)
    expected = (gradient(lambda x: model(x).softmax(1), path, 0).mean(0) * (image - fill)).sum(0)
    assert oracles.relative_squared_error(result.heatmap(0), expected) < 1e-4
    assert_close(result.values[1, 3], result.heatmap(0)[result.segments == 3].sum())
    assert_close(result.values.sum(1), result.prediction - result.base, atol=2e-4, rtol=0)
    assert (result.stderr, result.fidelity) == (None, None)


def grad_cam(model, layer, image, target, arrange=lambda output: output):
    kept = []
    with model.get_submodule(layer).register_forward_hook(lambda module, args, output: kept.append(output)):
        score = model(image[None])[0, target]
    weights = arrange(torch.autograd.grad(score, kept[0])[0]).mean((2, 3), keepdim=True)
    return F.interpolate((weights * arrange(kept[0])).sum(1, keepdim=True).relu(), image.shape[1:], mode="bilinear")[
        0, 0
    ]


@pytest.mark.parametrize(
    ("make", "layer", "arrange"),
    [
        (lambda: timm.create_model("resnet10t"), "layer4", lambda output: output),
        (lambda: timm.create_model("test_convnext"), "stages", lambda output: output),
        (
            lambda: timm.create_model("test_vit", img_size=(64, 96)),
            "blocks.5.norm1",
            lambda t: t[:, 1:].unflatten(1, (4, 6)).movedim(-1, 1),
        ),
        (
            lambda: timm.models.SwinTransformer((64, 96), embed_dim=8, depths=(1, 1), num_heads=(1, 1), window_size=4),
            "norm",
            lambda t: t.movedim(-1, 1),
        ),
    ],
)
def test_gradcam_picks_the_usual_layer(make, layer, arrange):
    model, image = oracles.roughen(make()).eval(), torch.randn(3, 64, 96)
    result = ImageExplainer(model, output="softmax").explain(image, "gradcam")
    expected = grad_cam(model, layer, image, result.targets[0], arrange).detach()
    assert expected.any()
    assert_close(result.heatmap() / expected.max(), expected / expected.max(), atol=1e-3, rtol=0)
    assert (result.output, result.prediction.item()) == (
        "raw",
        pytest.approx(model(image[None]).max().item(), abs=1e-4),
    )


def test_gradcam_takes_a_layer_by_name(image):
    model = oracles.conv_net().eval()
    result = ImageExplainer(model).explain(image, GradCam(layer="3"), target=1)
    assert_close(result.heatmap(), grad_cam(model, "3", image, 1).detach())
    for layer, message in [("nine", "no layer 'nine'"), ("9", "not a map")]:
        with pytest.raises(ValueError, match=message):
            ImageExplainer(model).explain(image, GradCam(layer=layer))


@pytest.mark.parametrize(
    "make",
    [
        oracles.conv_net,
        lambda: timm.create_model("test_resnet"),
        lambda: torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1]),
        lambda: torchvision.models.DenseNet(4, (2, 2), 8),
    ],
)
def test_lrp_with_a_tiny_epsilon_is_gradient_times_input_also_through_shortcuts(make):
    model, image = oracles.roughen(make()).double().eval(), torch.randn(3, 32, 32).double()
    result = ImageExplainer(model).explain(image, "lrp", target=[1, 2])
    assert oracles.relative_squared_error(result.heatmap(2), (gradient(model, image[None], 2)[0] * image).sum(0)) < 1e-6


@pytest.mark.parametrize("method", GRADIENT_METHODS)
def test_the_model_is_left_as_found_and_need_not_want_gradients(image, method):
    model = oracles.conv_net()
    state = copy.deepcopy(model.state_dict())
    result = ImageExplainer(model).explain(image, method)
    assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert all(m.training and not m._forward_hooks and not hasattr(m, "rule") for m in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    with torch.inference_mode():
        assert torch.equal(ImageExplainer(model.requires_grad_(False)).explain(image, method).values, result.values)


def test_running_out_of_memory_halves_the_steps_at_once(image):
    def cramped(batch):
        if batch.requires_grad and len(batch) > 4:
            raise torch.OutOfMemoryError
        return net(batch)

    net = oracles.conv_net().eval()
    assert_close(*(ImageExplainer(model).explain(image, "integrated_gradients").values for model in (cramped, net)))


@pytest.mark.parametrize(
    ("make", "method", "message"),
    [
        (lambda: lambda batch: batch.detach().numpy().sum((1, 2, 3)), "integrated_gradients", "no gradients"),
        (lambda: lambda batch: batch.sum((1, 2, 3)), "gradcam", "nn.Module"),
        (lambda: lambda batch: batch.sum((1, 2, 3)), "lrp", "nn.Module"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(768, 2)), "gradcam", "no layer that holds a map"),
        (lambda: nn.Sequential(nn.Flatten(), nn.GELU(), nn.Linear(768, 2)), "lrp", "it uses GELU"),
        (lambda: timm.create_model("test_vit", img_size=16), "lrp", "LRP cannot handle"),
    ],
)
def test_models_that_a_method_cannot_handle_are_refused(image, make, method, message):
    with pytest.raises(ValueError, match=message):
        ImageExplainer(make()).explain(image, method)


@pytest.mark.parametrize("options", [{"global_pool": "map"}, {"img_size": 70, "dynamic_img_size": False}])
def test_gradcam_is_not_misled_by_a_pooled_token_or_a_margin(options):
    model = timm.create_model("test_vit", **({"img_size": 64} | options)).eval()
    image, explainer = torch.randn(3, *model.patch_embed.img_size), ImageExplainer(model)
    layer = "norm" if model.attn_pool else "blocks.5.norm1"
    assert torch.equal(*(explainer.explain(image, method).heatmap() for method in ("gradcam", GradCam(layer=layer))))


def test_lrp_refuses_a_model_that_tracing_changes(image):
    model = oracles.conv_net()
    model.register_forward_pre_hook(lambda module, args: (args[0] * 4 - 2,))
    with pytest.raises(ValueError, match="other scores"):
        ImageExplainer(model).explain(image, "lrp")
