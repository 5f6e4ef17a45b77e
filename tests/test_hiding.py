"""Backgrounds, inpainting, dropped tokens, whole-image properties and volumes."""

import numpy as np
import pytest
import timm
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torchvision import transforms

import gpuxai
from gpuxai import ImageExplainer, Shap
from gpuxai_kernels import make_renderer
from tests import oracles
from tests.oracles import Recorder

GRID = {"segments": "grid", "n_segments": 4}
PLAIN = Shap(estimator="regression")


@pytest.mark.parametrize("batch_size", [2, 7, None])
@pytest.mark.parametrize("arrange", [lambda images: images, list])
def test_a_set_of_backgrounds_is_averaged_over(image, batch_size, arrange):
    net, backgrounds = oracles.conv_net().eval(), torch.rand(5, 3, 16, 16)
    model = Recorder(lambda batch: net(batch).softmax(1))
    result = ImageExplainer(model, fill=arrange(backgrounds), batch_size=batch_size, **GRID).explain(image, target=0)
    assert result.n_evals == sum(model.sizes)
    assert max(model.sizes) <= (batch_size or 1000)
    games = [oracles.image_game(model, image, result.segments, 0, fill) for fill in backgrounds]
    assert_close(result.values[0], torch.stack([oracles.shapley(game, 4) for game in games]).mean(0).float())
    assert_close(result.base[0], model(backgrounds)[:, 0].mean().detach())


@pytest.mark.parametrize("method", ["shap", "integrated_gradients"])
def test_background_files_are_preprocessed(photo, tmp_path, method):
    photo.rotate(90).save(tmp_path / "a.png")
    net, transform = oracles.conv_net(), transforms.Compose([transforms.Resize(16), transforms.ToTensor()])
    files, tensors = (
        [tmp_path / "a.png", photo.rotate(180)],
        torch.stack([transform(photo.rotate(a)) for a in (90, 180)]),
    )
    one, other = (
        ImageExplainer(net, transform, fill=fill, n_segments=16).explain(photo, method) for fill in (files, tensors)
    )
    assert_close(one.values, other.values)
    assert_close(one.values.sum(1), one.prediction - one.base, atol=3e-3, rtol=0)


def test_inpainting_continues_the_kept_pixels_and_never_reads_the_hidden():
    def rendered(image):
        batches = []
        model = lambda batch: batches.append(batch) or batch.square().mean((1, 2, 3))  # noqa: E731
        ImageExplainer(model, fill="inpaint", segments="grid", n_segments=16).explain(
            image, "occlusion", segments=labels
        )
        return batches[-1][2]  # only the hole is hidden

    ramp, labels = torch.linspace(0, 1, 45).expand(3, 30, 45), torch.zeros(30, 45, dtype=torch.long)
    labels[10:20, 30:40] = 1
    painted = rendered(ramp)
    assert torch.equal(painted[:, labels == 0], ramp[:, labels == 0])
    assert (painted - ramp).abs().max() < 0.1
    assert_close(rendered(torch.where(labels == 1, 9.0, ramp)), painted)


def timm_vit(**options):
    model = timm.models.VisionTransformer(32, 8, num_classes=3, embed_dim=16, depth=2, num_heads=2, **options).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


def with_attention_mask(model, image, keep):
    """Every token stays, but none may attend to a hidden one."""
    n_prefix = model.num_prefix_tokens
    allowed = nn.functional.pad(keep, (n_prefix, 0), value=True)[:, None, None]
    tokens = model.forward_features(image.expand(len(keep), -1, -1, -1), attn_mask=allowed)
    if model.global_pool == "token":
        return model.forward_head(tokens)
    return model.head(
        model.fc_norm((tokens[:, n_prefix:] * keep[:, :, None]).sum(1) / keep.sum(1, keepdim=True).clamp_min(1))
    )


@pytest.mark.parametrize("options", [{}, {"reg_tokens": 2}, {"global_pool": "avg"}])
@pytest.mark.parametrize("batch_size", [1, 5, None])
@torch.no_grad()
def test_dropping_tokens_equals_masking_attention(options, batch_size):
    model, image = timm_vit(**options), torch.randn(3, 32, 32)
    patches = torch.tensor([0, 0, 0, 1, 2, 2, 0, 1, 2, 3, 3, 3, 4, 4, 3, 3])
    labels = (
        patches.view(4, 4).repeat_interleave(8, 0).repeat_interleave(8, 1).roll(2, 1) * 10
    )  # a little off the patches
    labels[0, 0] = 5  # too small to own a patch
    result = ImageExplainer(model, fill="drop", batch_size=batch_size).explain(image, target=1, segments=labels)
    expected = oracles.shapley(lambda masks: with_attention_mask(model, image, masks[:, patches])[:, 1], 5)
    assert_close(result.values[0], expected.float())
    assert result.feature_names == ("0", "10", "20", "30", "40")
    assert not any(module._forward_hooks for module in model.modules())


@torch.no_grad()
def test_dropping_tokens_in_a_hugging_face_model(fast_bfloat16):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(image_size=32, patch_size=8, initializer_range=0.3, **sizes)
    model, images = transformers.ViTForImageClassification(config).eval(), torch.randn(2, 3, 32, 32)

    def removed(masks):
        def one(keep):
            cut = lambda module, args, tokens: tokens[:, nn.functional.pad(keep, (1, 0), value=True)]  # noqa: E731
            with model.vit.embeddings.register_forward_hook(cut):
                return model(images[1:]).logits[0, 0]

        return torch.stack([one(keep) for keep in masks[:, result.segments[::8, ::8].flatten()]])

    _, result = ImageExplainer(model, fill="drop", **GRID).explain_many(images, targets=0)
    assert_close(result.values[0], oracles.shapley(removed, 4).float())
    for method in ("partition", "rise", "occlusion"):
        fast, full = (
            ImageExplainer(model, fill="drop", precision=p).explain(images[0], method, target=0)
            for p in ("bfloat16", "full")
        )
        assert oracles.relative_squared_error(fast.values, full.values) < 0.05


def test_other_models_cannot_drop_tokens():
    with pytest.raises(ValueError, match="needs timm's VisionTransformer"):
        ImageExplainer(oracles.conv_net(), fill="drop")


@pytest.mark.parametrize("method", ["shap", "lime", "partition"])
@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("colour", lambda batch: torch.sigmoid(400 * (batch[:, 0] - batch[:, 2]).mean((1, 2)) - 20)),
        ("sharpness", lambda batch: batch.mean(1).diff(dim=2).abs().mean((1, 2))),
    ],
)
def test_a_property_of_the_whole_image_gets_its_credit(photo, method, name, model):
    grey = transforms.ToTensor()(photo.convert("L").resize((160, 160))) + 0.1 * torch.rand(160, 160)
    sepia = grey * torch.tensor([0.9, 0.75, 0.55])[:, None, None]
    result = ImageExplainer(model, properties=["colour", "sharpness"], segments="grid", n_segments=6).explain(
        sepia, method
    )
    assert result.feature_names[-2:] == ("colour", "sharpness")
    assert result.top(1)[0].name == name
    assert f"\n  {name}" in repr(result)


@pytest.mark.parametrize("options", [{}, {"segments": "grid"}, {"fill": "blur"}, {"fill": "inpaint"}])
@pytest.mark.parametrize(
    "method", [PLAIN, "partition", gpuxai.Occlusion(cells=4, window=1), "integrated_gradients", "gradcam"]
)
def test_a_volume_is_cut_into_supervoxels(options, method):
    model = nn.Sequential(nn.Conv3d(1, 1, 1), nn.ReLU(), nn.AdaptiveAvgPool3d(1), nn.Flatten())
    model[0].weight.data.fill_(1)
    model[0].bias.data.fill_(-0.8)
    volume = torch.rand(12, 16, 16) / 5
    volume[8:11, 4:8, 8:12] = 1
    heatmap = ImageExplainer(model, volume=True, n_segments=20, **options).explain(volume.numpy(), method).heatmap()
    assert heatmap.shape == (12, 16, 16)
    assert heatmap[8:11, 4:8, 8:12].max() == heatmap.max() > 0


def test_a_volume_is_asked_for_saved_and_shown_by_its_strongest_slice(tmp_path):
    volume, model = torch.rand(2, 8, 8, 8), lambda batch: batch[:, 0, 6].mean((1, 2))
    with pytest.raises(ValueError, match="volume=True"):
        ImageExplainer(model).explain(volume)
    slices = np.broadcast_to(np.arange(8)[:, None, None], (8, 8, 8))
    ImageExplainer(model, volume=True, fill=0.0).explain(volume, segments=slices).save(tmp_path / "a")
    assert gpuxai.load(tmp_path / "a").plot(path=tmp_path / "a.png").axes[0].get_title() == "slice 6"


def test_a_megapixel_multispectral_image():
    image = torch.rand(6, 1024, 1024)
    result = ImageExplainer(lambda batch: batch[:, 5, -99:, :99].mean((1, 2)), fill=0.0, **GRID).explain(image)
    assert_close(result.values[0], torch.tensor([0, 0, image[5, -99:, :99].mean(), 0]))


@pytest.mark.parametrize("options", [{"properties": "colour"}, {"fill": "black"}])
def test_colours_are_not_guessed_for_a_normalised_input(image, options):
    with pytest.raises(ValueError, match="preprocess="):
        ImageExplainer(oracles.conv_net(), **options).explain(image - 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_a_large_map_with_repeated_lines_is_rendered_exactly(dtype):
    feature = torch.randint(5, (9, 300)).repeat_interleave(31, 0)
    kept, hidden = torch.randint(99, (2, 3, 279, 1, 300)).to(dtype)
    masks = torch.rand(11, 5) < 0.5
    assert torch.equal(
        make_renderer(kept, hidden, feature)(masks), torch.where(masks[:, feature][:, None, :, None], kept, hidden)
    )
