"""The estimator that learns a model's last feature map: finding the map, and what it then gives."""

import copy

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import gpuxai
from gpuxai import Banzhaf, ImageExplainer, Lime, Shap
from gpuxai.core.method import Needs
from gpuxai.engine.probe import Query
from gpuxai.estimation import growing, map_process, surrogate
from tests.oracles import relative_squared_error

MAP = Shap(estimator="feature_map")


class Local(nn.Module):
    """Each position sees only its neighbourhood, and is far from additive in it."""

    def __init__(self, pool=lambda x: x.mean((2, 3)), classes=30, gain=40):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 24, 4, 4), nn.ReLU(), nn.Conv2d(24, 24, 3, padding=1), nn.ReLU())
        self.head = nn.Linear(24, classes)
        self.head.weight.data *= gain
        self.pool = pool

    def forward(self, batch):
        return self.head(self.pool(self.body(batch)))


NET = Local()


def photo(seed=0, side=24):
    return torch.randn(3, side, side, generator=torch.Generator().manual_seed(seed)) * 3


def explainer_of(model, n_segments=12, output="probability", **options):
    return ImageExplainer(model, segments="grid", n_segments=n_segments, fill=0.0, output=output, **options)


@pytest.fixture
def every_model_repays(monkeypatch):
    monkeypatch.setattr("gpuxai.engine.cost.MAP_WORK", 0)
    monkeypatch.setattr("gpuxai.engine.cost.CHEAP", 0)


def read_map(model, image, **options):
    """The map and the outputs of some masks, or None if the probe finds no map."""
    explainer = explainer_of(model, output="raw", precision="full", **options)
    query = Query(explainer.masker(image, MAP), 1, 100)
    with explainer.engine.open([query], Needs(feature_map="always")) as ((probe,), evaluator):
        if not probe.game.features.has_feature_map:
            return None
        masks = torch.cat([probe.masks[:2], torch.rand(9, probe.game.n_features) < 0.6])
        outputs = evaluator.evaluate({0: masks}, outputs=("values", "map"))[0]
    assert_close(outputs["map"][:2], probe.game.end_maps, atol=1e-4, rtol=1e-3)
    return outputs["map"], outputs["values"]


def assert_map_sums_to_the_score(model, image, n_cells, **options):
    """Through a linear head, the cells' parts add up to the score less its bias."""
    maps, values = read_map(model, image, **options)
    assert maps.shape[1] == n_cells
    total = maps[:, :, 0].sum(1).double()
    assert_close(total - total[0], values[:, 0] - values[0, 0], atol=1e-3 * float(values.std()), rtol=0)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: x.mean((2, 3)),
        lambda x: torch.mean(x, dim=[-1, -2], keepdim=True).flatten(1),
        lambda x: x.flatten(2).mean(-1),
        lambda x: x.flatten(2).mean(np.int64(2)),
        lambda x: x.permute(0, 2, 3, 1).mean((1, 2)),
        lambda x: x.flatten(2).mT.mean(axis=1),
        lambda x: functional.adaptive_avg_pool2d(x, 1).view(len(x), -1),
        lambda x: functional.adaptive_avg_pool1d(x.flatten(2), 1)[..., 0],
        lambda x: functional.avg_pool2d(x, x.shape[2]).flatten(1),
        lambda x: functional.adaptive_avg_pool3d(x.unflatten(3, (2, 3)), 1).flatten(1),
        lambda x: (x * x.mean((2, 3), keepdim=True).sigmoid()).mean((2, 3)).mul_(2),
    ],
)
def test_each_way_to_write_the_pooling_is_found(pool):
    assert_map_sums_to_the_score(Local(pool), photo(), n_cells=36)


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_a_large_map_is_gathered_into_cells_at_any_batch_size(batch_size):
    assert_map_sums_to_the_score(Local(), photo(side=52), n_cells=64, batch_size=batch_size)


def hugging_face(kind, **config):
    config = getattr(transformers, f"{kind}Config")(num_labels=5, **config)
    return getattr(transformers, f"{kind}ForImageClassification")(config)


FAMILIES = {
    "timm ResNet with squeeze-and-excitation": lambda: timm.create_model(
        "test_resnet", block_args={"attn_layer": "se"}
    ),
    "timm ConvNeXt": lambda: timm.create_model("test_convnext"),
    "timm EfficientNet": lambda: timm.create_model("test_efficientnet"),
    "timm MobileNet": lambda: timm.create_model("mobilenetv3_small_050"),
    "timm mean-pooled ViT": lambda: timm.create_model("test_vit", img_size=64, global_pool="avg"),
    "timm Swin": lambda: timm.models.SwinTransformer(64, embed_dim=12, depths=(1, 1), num_heads=(1, 1), window_size=4),
    "torchvision DenseNet": lambda: torchvision.models.DenseNet(4, (1, 1), 8, num_classes=5),
    "Hugging Face ResNet": lambda: hugging_face("ResNet", hidden_sizes=[8, 16], depths=[1, 1]),
    "Hugging Face ConvNeXt": lambda: hugging_face("ConvNext", hidden_sizes=[8, 16], depths=[1, 1], num_stages=2),
    "Hugging Face Swin": lambda: hugging_face(
        "Swin", image_size=64, embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=4
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_map_is_found_in_each_family(family):
    torch.manual_seed(0)
    model = FAMILIES[family]().train()
    for _ in range(30):  # batch norms take statistics under which the scores depend on the input
        model(torch.randn(2, 3, 64, 64) * 2)
    maps, values = read_map(model.eval(), photo(side=64))
    assert np.corrcoef(maps[:, :, 0].sum(1), values[:, 0])[0, 1] > 0.5
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_map_is_found_inside_a_predict_function():
    model = Local()

    @torch.inference_mode()
    def predict(batch):
        return model(batch.flip(3)).detach().cpu().numpy()

    assert_map_sums_to_the_score(predict, photo(), n_cells=36)


@pytest.mark.parametrize(
    "model",
    [
        Local(lambda x: x.amax((2, 3))),
        Local(lambda x: x.mean((2, 3)) + x.amax((2, 3))),
        Local(lambda x: x[:, :, 0, 0] + 0 * x.mean((2, 3))),
        lambda batch: NET(batch) + NET(batch.flip(3)),
        lambda batch: NET(torch.cat([batch, batch.flip(3)])).unflatten(0, (2, -1)).mean(0),
    ],
    ids=["no mean", "a way round it", "an unused mean", "an ensemble", "a doubled batch"],
)
def test_scores_that_are_not_a_head_on_the_mean_get_the_plain_surrogate(model):
    result = explainer_of(model, scores="logits").explain(photo(), MAP, budget=100)
    without = explainer_of(model, scores="logits").explain(photo(), Shap(estimator="surrogate"), budget=100)
    assert result.record.estimator != "feature_map"
    assert torch.equal(result.values, without.values)


def test_the_map_is_read_from_a_function_that_splits_large_batches():
    def split(batch):
        return torch.cat([NET(part) for part in batch.split(16)])

    whole, parts = (explainer_of(model, batch_size=64, precision="full") for model in (NET, split))
    assert_close(parts.explain(photo(), MAP, budget=200).values, whole.explain(photo(), MAP, budget=200).values)


def test_a_map_that_goes_missing_gives_the_plain_surrogate():
    summed = Local(lambda x: x.sum((2, 3)) / 36)
    explainer = explainer_of(lambda batch: (NET if len(batch) < 20 else summed)(batch), batch_size=64, precision="full")
    result = explainer.explain(photo(), Lime(estimator="feature_map"), budget=200)
    assert (result.record.estimator, result.record.fallback) == ("surrogate", "some batches showed no feature map")
    assert_close(result.values, explainer.explain(photo(), Lime(estimator="surrogate"), budget=200).values)


def test_hooks_and_stored_tensors_never_get_gradients_or_a_second_write():
    model, logged, total = Local(), [], torch.zeros(30)

    def hook(layer, inputs, output):
        logged.append(output.detach().cpu())
        total.add_(output.sum(0))
        layer.last_output = output

    model.head.register_forward_hook(hook)
    result = explainer_of(model, precision="full").explain(photo(), MAP, budget=100)
    assert result.record.estimator == "feature_map"
    assert not any(tensor.requires_grad for tensor in [*logged, total])
    assert_close(total, torch.cat(logged).sum(0), rtol=1e-4, atol=1e-2)


@pytest.mark.filterwarnings("ignore:No mask changed")
def test_a_blank_input_is_not_refused_at_a_small_budget():
    assert not explainer_of(Local(), n_segments=64).explain(photo() * 0, MAP, budget=64).values.any()


@pytest.mark.parametrize("estimator", ["surrogate", "feature_map"])
@pytest.mark.parametrize("budget", [20, 40])
def test_the_bars_of_a_tiny_sample_hold(estimator, budget):
    explainer = explainer_of(Local(gain=100), n_segments=9, precision="full")
    truth = explainer.explain(photo(), budget=512).values
    runs = [explainer.explain(photo(), Shap(estimator=estimator), budget=budget, seed=seed) for seed in range(8)]
    assert np.mean([((run.values - truth).abs() < 1.96 * run.stderr).double().mean() for run in runs]) > 0.92


@pytest.mark.parametrize("method", [Shap, Lime, Banzhaf])
@pytest.mark.parametrize("output", ["probability", "raw", "sigmoid"])
def test_it_estimates_the_same_values_for_several_targets(method, output):
    explainer = explainer_of(Local(), output=output, precision="full")
    targets = Local()(photo()[None])[0].topk(2).indices[[0, 1, 0]].tolist()
    truth = explainer.explain(photo(), method(), target=targets, budget=4096)
    result = explainer.explain(photo(), method(estimator="feature_map"), target=targets, budget=200)
    assert result.record.estimator == "feature_map"
    assert relative_squared_error(result.values, truth.values) < 0.01
    assert_close(result.base, truth.base, atol=0.05 * float(truth.values.abs().sum(1).max()), rtol=0)
    assert_close(result.values[0], result.values[2])
    if method is Shap:
        assert_close(result.values.sum(1), result.prediction - result.base)


def test_it_explains_more_features_than_it_has_masks_with_honest_bars():
    explainer, image = explainer_of(Local(), n_segments=100, precision="full"), photo(side=40)
    truth = explainer.explain(image, Shap(estimator="regression"), budget=60_000).values
    runs = [explainer.explain(image, MAP, budget=96, seed=seed) for seed in range(4)]
    without = [explainer.explain(image, Shap(estimator="surrogate"), budget=202, seed=seed) for seed in range(4)]
    errors = [np.mean([relative_squared_error(run.values, truth) for run in some]) for some in (runs, without)]
    assert {run.record.estimator for run in runs} == {"feature_map"}
    assert errors[0] < errors[1]
    assert np.mean([((run.values - truth).abs() < 1.96 * run.stderr).double().mean() for run in runs]) > 0.92


def test_the_default_uses_it_with_fewer_masks_where_the_model_repays_it(monkeypatch):
    explainer = explainer_of(Local(), n_segments=64)
    monkeypatch.setattr("gpuxai.engine.cost.CHEAP", 0)
    light = explainer.explain(photo())
    monkeypatch.setattr("gpuxai.engine.cost.MAP_WORK", 100_000)
    heavy = explainer.explain(photo())
    assert (light.record.estimator, light.record.budget) == ("surrogate", 1280)
    assert heavy.record.estimator == "feature_map"
    assert heavy.record.budget <= heavy.n_evals < 0.7 * light.n_evals


@pytest.mark.usefixtures("every_model_repays")
def test_a_small_budget_is_refused_where_there_is_no_map():
    assert explainer_of(Local(), n_segments=64).explain(photo(), budget=64).record.budget == 64
    with pytest.raises(ValueError, match=r"too small for 64 features: the least is 130.*can do with 64"):
        explainer_of(Local(), n_segments=64).explain(photo(), budget=62)
    with pytest.raises(ValueError, match="too small for 64 features: the least is 130"):
        explainer_of(Local(lambda x: x.amax((2, 3))), n_segments=64).explain(photo(), budget=64)


@pytest.mark.usefixtures("every_model_repays")
def test_a_tolerance_stops_early_and_wastes_no_call():
    explainer = explainer_of(Local(), n_segments=36, precision="full")
    result = explainer.explain(photo(), tolerance=0.08, budget=5000)
    assert (result.record.estimator, result.record.stop) == ("feature_map", "tolerance")
    assert 100 < result.n_evals < 2000
    assert result.relative_error <= 0.08


@pytest.mark.usefixtures("every_model_repays")
def test_many_inputs_give_the_answers_of_one(tmp_path):
    explainer, images = explainer_of(Local(), n_segments=16, precision="full"), [photo(seed) for seed in range(3)]
    alone = [explainer.explain(image, budget=80) for image in images]
    for one, together in zip(alone, explainer.explain_many(images, budget=80), strict=True):
        assert together.record.estimator == one.record.estimator == "feature_map"
        assert relative_squared_error(together.values, one.values) < 1e-5
    alone[0].save(tmp_path / "one.npz")
    assert gpuxai.load(tmp_path / "one.npz").record == alone[0].record


@pytest.mark.usefixtures("every_model_repays")
@pytest.mark.parametrize("compile", [False, True])
def test_a_run_reads_the_map(compile, tmp_path):
    explainer = explainer_of(Local(), n_segments=16, precision="full", compile=compile)
    run = gpuxai.run(explainer, [photo(0), photo(1)], tmp_path, budget=80)
    assert [explanation.record.estimator for explanation in run.values()] == ["feature_map"] * 2


@pytest.mark.usefixtures("every_model_repays")
def test_a_volume_has_a_map_too():
    torch.manual_seed(0)
    layers = [nn.Conv3d(1, 16, 2, 2), nn.ReLU(), nn.Conv3d(16, 16, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool3d(1)]
    explainer = explainer_of(nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 1)), 27, "raw", volume=True)
    volume = 5 * torch.randn(1, 12, 12, 12)
    result, truth = (
        explainer.explain(volume, budget=300),
        explainer.explain(volume, Shap(estimator="regression"), budget=20_000),
    )
    assert result.record.estimator == "feature_map"
    assert relative_squared_error(result.values, truth.values) < 0.01


def test_the_map_is_kept_only_for_the_masks_that_are_learnt_from(monkeypatch):
    for module in (surrogate, growing):
        monkeypatch.setattr(module, "MOST_TRAINING_ROWS", 600)
    n_rows, learn = [], map_process.MapProcess
    monkeypatch.setattr(surrogate, "MapProcess", lambda *given: n_rows.append(len(given[2])) or learn(*given))
    explainer = explainer_of(Local(), precision="full")
    result = explainer.explain(photo(), MAP, budget=2000)
    assert n_rows == [600]
    assert relative_squared_error(result.values, explainer.explain(photo(), budget=4096).values) < 1e-3


def failing(error):
    def fail(*given):
        raise error

    return fail


@pytest.mark.parametrize(
    ("name", "replacement", "reason"),
    [
        ("learn", failing(MemoryError()), "memory ran out"),
        ("_centred", lambda cells: cells.double() * torch.nan, "the feature map's fit failed"),
    ],
)
def test_a_failed_fit_gives_the_next_simpler_estimate(name, replacement, reason, monkeypatch):
    monkeypatch.setattr(map_process, name, replacement)
    result = explainer_of(Local(), n_segments=64).explain(photo(), MAP, budget=80)
    assert (result.record.estimator, result.record.fallback) == ("surrogate", reason)
    assert torch.cat([result.values, result.stderr]).isfinite().all()


def test_with_every_fit_failing_a_small_budget_still_gives_numbers_and_wide_bars(monkeypatch):
    monkeypatch.setattr("gpuxai.estimation.covariance._LEAST_NOISE", -5.0)
    result = explainer_of(Local(), n_segments=64).explain(photo(), MAP, budget=80)
    assert (result.record.estimator, result.record.fallback) == ("regression", "the factorisation failed")
    assert torch.cat([result.values, result.stderr]).isfinite().all()
    assert result.relative_error > 1


@pytest.mark.parametrize("options", [{"precision": "bfloat16"}, {"compile": True}])
def test_the_map_is_read_from_faster_variants(options):
    model = Local()
    before = copy.deepcopy(model.state_dict())
    result = explainer_of(model, **options).explain(photo(), MAP, budget=200)
    assert result.record.estimator == "feature_map"
    assert relative_squared_error(result.values, explainer_of(model).explain(photo(), budget=4096).values) < 0.02
    assert_close(model.state_dict(), before)
