"""Loading models by name and from folders."""

import json

import pytest
import safetensors.torch
import skimage.data
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch.testing import assert_close

from gpuxai import ImageExplainer

SMALL = {"segments": "grid", "n_segments": 2, "device": "cpu"}


@pytest.mark.hub
def test_a_timm_model_by_name():
    explainer = ImageExplainer.from_pretrained("timm/resnet18.a1_in1k", **SMALL)
    result = explainer.explain(skimage.data.coffee())
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(explainer.model))
    expected = explainer.model(transform(Image.fromarray(skimage.data.coffee()))[None]).softmax(1).max()
    assert (result.target_names, result.output) == (("espresso",), "probability")
    assert_close(result.prediction[0], expected.detach())


def test_a_timm_folder(photo, tmp_path):
    model = timm.create_model("test_resnet", num_classes=2).eval()
    config = {
        "architecture": "test_resnet",
        "num_classes": 2,
        "label_names": ["a", "b"],
        "pretrained_cfg": model.pretrained_cfg,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    state = torch.get_rng_state()
    result = ImageExplainer.from_pretrained(tmp_path, **SMALL).explain(photo, target="b")
    assert torch.equal(state, torch.get_rng_state())
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert_close(result.prediction, model(transform(photo)[None]).softmax(1)[:, 1].detach())


def tiny_vit(folder, kind=transformers.ViTForImageClassification, **options):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = kind(transformers.ViTConfig(image_size=32, id2label={0: "a", 1: "b", 2: "c"}, **sizes, **options)).eval()
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


@pytest.mark.parametrize(
    ("problem", "meaning"),
    [(None, lambda s: s.softmax(1)), ("multi_label_classification", torch.sigmoid), ("regression", lambda s: s)],
)
def test_a_transformers_folder_follows_its_configuration(photo, tmp_path, problem, meaning):
    model, processor = tiny_vit(tmp_path, problem_type=problem)
    result = ImageExplainer.from_pretrained(tmp_path, **SMALL).explain(photo, target="c")
    assert_close(result.prediction, meaning(model(**processor(photo, return_tensors="pt")).logits)[:, 2].detach())


def test_a_model_without_a_trained_head_is_refused(tmp_path):
    tiny_vit(tmp_path, transformers.ViTModel)
    with pytest.raises(ValueError, match="no trained weights for classifier"):
        ImageExplainer.from_pretrained(tmp_path)


def test_a_torchvision_model_from_its_cache(photo, tmp_path, monkeypatch):
    model, weights = torchvision.models.squeezenet1_1().eval(), torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(model.state_dict(), tmp_path / "hub/checkpoints" / weights.url.split("/")[-1])
    result = ImageExplainer.from_pretrained("torchvision/squeezenet1_1", **SMALL).explain(photo, target="goldfish")
    assert_close(result.prediction, model(weights.transforms()(photo)[None]).softmax(1)[:, 1].detach())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("torchvision/resnet5", "no classifier"),
        ("torchvision/resnet18.v9", "IMAGENET1K_V1"),
        ("nonsense", "Name a model as"),
        ("./a/b", "Name a model as"),
    ],
)
def test_unknown_names_are_refused(name, message):
    with pytest.raises(ValueError, match=message):
        ImageExplainer.from_pretrained(name)
