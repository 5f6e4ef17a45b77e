"""The checks that need a GPU. `python -m benchmarks.gpu --cpu` rehearses those that can run without one."""

import copy
import os

import pytest
import timm
import torch
from torch.testing import assert_close

from gpuxai import ImageExplainer, Lime, Shap, TabularExplainer, TextExplainer, explain_game
from tests import kernel_checks, models, oracles

DEVICE = os.environ.get("GPUXAI_TEST_DEVICE", "cuda")
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a GPU")
only_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="cannot be rehearsed")
PLAIN = Shap(estimator="regression")


@pytest.fixture
def image():
    torch.manual_seed(0)
    return torch.rand(3, 16, 16)


def explain(model, image, method=PLAIN, **options):
    return ImageExplainer(model, segments="grid", n_segments=16, **options).explain(image, method, target=[0, 1])


def assert_near(result, expected, error):
    assert oracles.relative_squared_error(result.values, expected.values) < error


@only_cuda
def test_the_kernel_equals_pytorch():
    from gpuxai_kernels.render import _triton_runs

    assert _triton_runs(torch.device("cuda", 0))
    kernel_checks.values("cuda")


@pytest.mark.parametrize(
    "method", [PLAIN, Lime(estimator="regression", top_k=4), Shap(estimator="surrogate"), Lime(estimator="surrogate")]
)
def test_the_device_agrees_with_the_cpu(image, method):
    model = oracles.conv_net()
    expected = explain(model, image, method, precision="full")
    assert_near(explain(copy.deepcopy(model).to(DEVICE), image.to(DEVICE), method, precision="full"), expected, 1e-3)
    # In 16 bits, two features that nearly tie may change places in a selection, so there all features are compared.
    unselected = type(method)(estimator=method.estimator)
    expected = explain(model, image, unselected, precision="full")
    assert_near(explain(model, image, unselected, device=DEVICE), expected, 1e-2)
    assert next(model.parameters()).device.type == "cpu"


def test_a_game_gets_its_masks_on_the_device():
    weights = torch.randn(30, device=DEVICE)
    assert_close(explain_game(lambda masks: (masks * weights).sum(1), 30, device=DEVICE).values[0], weights.cpu())


@only_cuda
@pytest.mark.parametrize("name", ["resnet18", "vit_tiny_patch16_224"])
def test_ordinary_models_earn_float16(name):
    model, image = timm.create_model(name).to(DEVICE), torch.randn(3, 224, 224)
    assert explain(model, image, fill=0.0).record.precision == "float16"


@only_cuda
def test_recovery_from_really_running_out_of_memory():
    model, image = oracles.conv_net().to(DEVICE), torch.rand(3, 512, 512)
    expected = explain(model, image, precision="full", batch_size=16)
    torch.cuda.empty_cache()
    failures = torch.cuda.memory_stats()["num_ooms"]
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / total)
    try:
        assert_near(explain(model, image, precision="full", batch_size=512), expected, 1e-3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures


def test_compiled_equals_eager_and_sees_new_weights(image):
    model = oracles.conv_net().to(DEVICE)
    compiled = ImageExplainer(model, segments="grid", n_segments=16, compile=True, batch_size=32)
    for _ in range(3):  # CUDA graphs are recorded on the second run and replayed from the third
        assert_near(compiled.explain(image, PLAIN, target=[0, 1]), explain(model, image), 1e-2)
        torch.nn.init.normal_(model[0].weight, std=0.2)


@pytest.mark.parametrize("method", ["shap", Lime(tree_depth=2, interactions=2), "partition", "anchors"])
def test_tables_and_text_agree_with_the_cpu(method):
    (bert, tokenizer), table = models.bert(), torch.randn(1200, 14)
    mlp = torch.nn.Sequential(torch.nn.Linear(14, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    results = []
    for device in ("cpu", DEVICE):
        row = TabularExplainer(mlp.to(device), table, output="softmax").explain(table[0], method)
        reader = TextExplainer(bert.to(device), tokenizer, precision="full")
        results.append((row, reader.explain("the film was not bad , but not good !", method)))
    for expected, result in zip(*results, strict=True):
        if result.rule:
            assert result.rule.features == expected.rule.features
        else:
            assert_near(result, expected, 1e-2)
