"""Each row gets the answer that it would get alone, whatever shares its batch or its model."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch import nn
from torch.testing import assert_close

from gpuxai import ImageExplainer, Shap, TabularExplainer, TextExplainer
from tests import oracles
from tests.oracles import Recorder, conv_net

GRID = {"segments": "grid", "n_segments": 9, "fill": "mean"}
TEXTS = ["the film was not good, but fine", "the film was bad", "not good, not bad, but fine"]


class Standardised(nn.Module):
    def forward(self, batch):
        return (batch - batch.mean()) / batch.std()


class Whisper(nn.Module):
    """Its rows affect each other by a hundredth."""

    def forward(self, batch):
        return batch + 0.01 * batch.mean(0)


def alone(model):
    return lambda batch: torch.cat([model(row) for row in batch.split(1)])


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(3, track_running_stats=False), Standardised(), Whisper()])
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda batch: model(batch)])
def test_an_image_model_that_reads_its_batch_gets_rows_alone(image, layer, wrap):
    model = nn.Sequential(layer, conv_net()).eval()
    explainer = ImageExplainer(wrap(model), **(GRID | {"fill": image.flip(1)}))
    found = explainer.explain(image, target=0)
    expected = ImageExplainer(alone(model), **(GRID | {"fill": image.flip(1)})).explain(image, target=0)
    assert_close(found.values, expected.values, atol=1e-6, rtol=0)
    assert_close(found.prediction, model(image[None])[:, 0].detach())
    assert_close(list(explainer.explain_many([image / 2, image], targets=0))[1].values, found.values)


def test_gradients_too(image):
    model = nn.Sequential(Standardised(), conv_net()).eval()
    found, expected = (ImageExplainer(f, **GRID).explain(image, "integrated_gradients") for f in (model, alone(model)))
    assert_close(found.values, expected.values)


def test_a_pipeline_that_scales_by_its_batch():
    rows = np.random.default_rng(0).uniform(1, 2, (6, 3))
    model = make_pipeline(FunctionTransformer(lambda x: x / x.max()), LinearRegression()).fit(rows, rows[:, 0])

    def game(masks):
        filled = [np.where(mask, rows[0], rows[1:]) for mask in masks.numpy()]
        return torch.tensor([np.mean([model.predict(row[None]) for row in table]) for table in filled])

    assert_close(TabularExplainer(model, rows[1:]).explain(rows[0]).values[0], oracles.shapley(game, 3))


@pytest.mark.parametrize("batch_size", [None, 2, 50])
def test_a_batch_norm_in_training_inside_a_function_is_refused_untouched(batch_size):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
    with pytest.raises(ValueError, match=r"\.eval\(\)"):
        TabularExplainer(lambda rows: model(rows), torch.randn(9, 4), batch_size=batch_size).explain(torch.ones(4))
    assert not model[0].running_mean.any()


def test_a_model_with_no_answer_for_one_row_is_refused():
    model = nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 1))
    with pytest.raises(ValueError, match="fails on one row alone"):
        TabularExplainer(model, torch.randn(9, 4)).explain(torch.ones(4))


def test_a_model_that_only_squeezes_one_row_away_still_gets_batches():
    layer = nn.Linear(4, 2)
    background = torch.randn(2, 4)
    found = TabularExplainer(lambda rows: layer(rows).squeeze().softmax(1), background).explain(torch.ones(4))
    assert_close(found.values, TabularExplainer(layer, background, output="probability").explain(torch.ones(4)).values)


def test_a_little_noise_is_refused():
    with pytest.raises(ValueError, match="two different answers"):
        TabularExplainer(lambda x: x.sum(1) + 0.02 * torch.randn(len(x)), torch.zeros(1, 4)).explain(torch.ones(4))


def test_an_ordinary_model_keeps_its_batches_and_pays_three_rows_alone(image):
    model = Recorder(conv_net().eval())
    found = ImageExplainer(model, **GRID, output="probability").explain(image)
    assert model.sizes.count(1) == 3
    assert found.n_evals == sum(model.sizes)


@pytest.fixture
def fnet(bert):
    config = transformers.FNetConfig(
        vocab_size=len(bert[1]), hidden_size=16, num_hidden_layers=1, intermediate_size=16, initializer_range=0.5
    )
    return transformers.FNetForSequenceClassification(config).eval()


@pytest.mark.parametrize("fill", ["delete", "mask"])
def test_a_model_that_feels_padding_gets_none(bert, fnet, fill):
    sizes = []
    fnet.register_forward_hook(lambda layer, args, result: sizes.append(len(result.logits)))
    found = list(TextExplainer(fnet, bert[1], fill=fill).explain_many(TEXTS, targets=0))
    assert max(sizes) > 20  # texts of one length still share a batch
    for one, text in zip(found, TEXTS, strict=True):
        expected = TextExplainer(fnet, bert[1], fill=fill, batch_size=1).explain(text, target=0)
        assert_close(one.values, expected.values)
        assert_close(one.prediction, fnet(bert[1](text, return_tensors="pt")["input_ids"]).logits[:, 0].detach())


def test_a_function_that_pads_for_such_a_model(bert, fnet):
    def predict(texts):
        return fnet(bert[1](texts, padding=True, return_tensors="pt")["input_ids"]).logits

    assert_close(TextExplainer(predict).explain(TEXTS[0]).values, TextExplainer(fnet, bert[1]).explain(TEXTS[0]).values)


@pytest.mark.parametrize("method", [Shap(estimator="regression"), "gradcam"])
@pytest.mark.parametrize("shares_explainer", [True, False])
def test_threads_take_turns_with_a_module_in_training(method, shares_explainer, fast_bfloat16):
    model, images = conv_net(), torch.rand(12, 3, 16, 16)
    state = copy.deepcopy(model.state_dict())
    explainer = ImageExplainer(model, **GRID, batch_size=8)

    def explain(image):
        own = explainer if shares_explainer else ImageExplainer(nn.Sequential(model), **GRID, batch_size=8)
        return own.explain(image, method, budget=100 if isinstance(method, Shap) else None).values

    expected = list(map(explain, images))
    with ThreadPoolExecutor(3) as threads:
        assert_close(list(threads.map(explain, images)), expected)
    assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert all(layer.training for layer in model.modules())


@pytest.mark.parametrize("method", ["lrp", "gradcam"])
def test_another_thread_may_go_on_calling_the_module(image, method):
    model, batch = nn.Sequential(nn.Conv2d(3, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(392, 2)).eval(), image[None]
    explainer = ImageExplainer(model, **GRID)
    expected_values, expected_scores = explainer.explain(image, method).values, model(batch)
    done = threading.Event()

    def serve():
        while not done.is_set():
            assert torch.equal(model(batch), expected_scores)

    with ThreadPoolExecutor(1) as threads:
        serving = threads.submit(serve)
        try:
            for _ in range(5):
                assert_close(explainer.explain(image, method).values, expected_values)
        finally:
            done.set()
        serving.result()


def rowwise(function):
    return lambda frame: np.concatenate([function(frame.iloc[[index]]) for index in range(len(frame))])


@pytest.mark.parametrize(
    "function",
    [
        lambda frame: frame.income - frame.income.mean() + frame.age.fillna(0),
        lambda frame: frame.age.fillna(frame.age.median()).fillna(0) * frame.income,
        lambda frame: frame.town.astype("category").cat.codes * 10.0 + frame.income,
        lambda frame: 1e4 + 0.05 * (frame.income - frame.income.mean()) + 0.05 * frame.age.fillna(0) / 30,
    ],
)
@pytest.mark.parametrize("row", [0, 3])
def test_a_function_that_takes_statistics_of_its_frame(function, row):
    frame = pd.DataFrame({"age": [30, 40, np.nan, 50, 20], "income": [1.0, 2, 3, 5, 4], "town": list("aabab")})
    found, expected = (TabularExplainer(f, frame).explain(frame.iloc[row]) for f in (function, rowwise(function)))
    assert_close(found.values, expected.values)


@pytest.mark.parametrize("seed", range(6))
def test_a_maximum_over_padding(bert, seed):
    torch.manual_seed(seed)
    embedding, head = nn.Embedding(len(bert[1]), 8, padding_idx=0), nn.Linear(8, 2)

    def model(input_ids, attention_mask):
        return head(embedding(input_ids).amax(1))

    found, expected = (TextExplainer(model, bert[1], batch_size=size).explain(TEXTS[0]) for size in (None, 1))
    assert_close(found.values, expected.values)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits_hide_no_dependence(image, dtype):
    model = nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), conv_net(), nn.Softmax(1)).to(dtype)
    options = {"segments": "grid", "n_segments": 4, "fill": image.flip(1) / 2}
    found, expected = (ImageExplainer(model, batch_size=size, **options).explain(image) for size in (None, 1))
    assert_close(found.values, expected.values)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.jit.script(nn.BatchNorm2d(3)),
        lambda: torch.export.export(
            nn.BatchNorm2d(3), (torch.rand(4, 3, 16, 16),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
        ).module(),
        lambda: nn.InstanceNorm2d(3, track_running_stats=True),
    ],
)
def test_other_norms_in_training_are_refused(image, make):
    norm = make()
    with pytest.raises(ValueError, match="training mode"):
        ImageExplainer(lambda batch: norm(batch)[:, :, 0, 0], **GRID).explain(image)
