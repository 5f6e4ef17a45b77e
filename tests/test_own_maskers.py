"""A user's own kind of input, and the built-in ones through `Explainer`."""

import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gpuxai
from gpuxai import Explainer, Masker, maskers
from tests import models
from tests.own_maskers import Items, Parts, Windows, network, signals, total

MASK_METHODS = ["shap", "lime", "banzhaf", "partition", "occlusion", "rise", "anchors"]


@pytest.mark.parametrize("method", MASK_METHODS)
def test_every_mask_method_gives_what_it_gives_on_the_bare_game(method):
    model, signal = network(), signals()[0]
    found = Explainer(model, Windows).explain(signal, method, budget=300, seed=2)
    expected = gpuxai.explain_game(lambda masks: model(Windows(signal).render(masks)), 12, "shap", 300, 2)
    assert found.feature_names[3] == "window 3"
    assert found.targets == (expected.predicted.target,)
    if method == "anchors":
        assert found.rule.conditions == tuple(f"window {index}" for index in found.rule.features)
        return
    column = found.targets[0]
    expected = gpuxai.explain_game(lambda masks: model(Windows(signal).render(masks))[:, column], 12, method, 300, 2)
    assert_close(found.values, expected.values, atol=1e-5, rtol=1e-4)


def test_a_linear_model_gets_its_closed_form_and_a_sampled_one_honest_error_bars():
    linear, signal = nn.Linear(24, 2), signals()[0]
    found = Explainer(linear, Windows).explain(signal, target=[0, 1], budget=100)
    assert_close(found.values, (linear.weight.detach() * signal).view(2, 12, 2).sum(2))

    explainer = Explainer(network(), Windows, output="probability")
    exact = explainer.explain(signal, budget=4096)
    sampled = [explainer.explain(signal, budget=300, seed=seed) for seed in range(10)]
    covered = torch.cat([(one.values - exact.values).abs() <= 1.96 * one.stderr for one in sampled])
    assert exact.record.stop == "enumerated"
    assert 0.85 < covered.float().mean() < 1


def test_it_plots_and_saves(tmp_path):
    explainer = Explainer(network(), Windows, output="probability", class_names=["a", "b", "c"])
    found = explainer.explain(signals()[0], target="b")
    figure = found.plot(path=tmp_path / "bars.png")
    assert found.top(1)[0].name in [label.get_text() for label in figure.axes[0].get_yticklabels()]
    found.save(tmp_path / "saved.safetensors")
    loaded = gpuxai.load(tmp_path / "saved.safetensors")
    assert (repr(loaded), loaded.record) == (repr(found), found.record)
    assert loaded.record.masking == {"masker": "Windows"}


def test_a_maskers_attributes_may_have_any_names():
    class Busy(Windows):
        def __init__(self, signal):
            super().__init__(signal)
            self.shape = self.device = self.weights = self.order = self.features = self.batch_size = "mine"

    found, expected = (Explainer(network(), kind).explain(signals()[0]) for kind in (Busy, Windows))
    assert_close(found.values, expected.values)


def test_a_batch_in_several_parts_reaches_the_model_as_it_was_made():
    class Pair(Windows):
        def render(self, masks):
            return {"signal": super().render(masks), "gain": torch.tensor(3.0)}

    found = Explainer(lambda batch: batch["gain"] * batch["signal"].sum(1), Pair).explain(torch.arange(6.0))
    assert found.values[0].tolist() == pytest.approx([3, 15, 27])


def test_a_hugging_face_model_takes_a_mapping_by_keyword(bert):
    model, tokenizer = bert

    class Words(Masker):
        def __init__(self, text):
            self.feature_names = text.split()

        def render(self, masks):
            texts = [" ".join(np.array(self.feature_names)[mask]) for mask in masks.numpy()]
            return tokenizer(texts, padding=True, return_tensors="pt")

    found = Explainer(model, Words, output="probability").explain("the film was not bad")
    expected = gpuxai.TextExplainer(model, tokenizer, output="probability").explain("the film was not bad")
    assert found.target_names == expected.target_names
    assert_close(found.values, expected.values, atol=1e-5, rtol=1e-4)


def test_neighbours_bring_the_surrogate_and_a_hierarchy_steers_partition():
    class Ordered(Windows):
        def neighbour_pairs(self):
            return [(index, index + 1) for index in range(len(self.feature_names) - 1)]

    assert Explainer(network(), Ordered).explain(signals()[0], budget=300).record.estimator == "surrogate"

    class FirstTwoTogether(Windows):
        def hierarchy(self):
            return [(0, 1), (3, 2)]

    all_kept = Explainer(lambda batch: batch.prod(1), FirstTwoTogether).explain(torch.ones(6), "partition")
    assert all_kept.values[0].tolist() == pytest.approx([0.25, 0.25, 0.5])


def test_a_masker_that_needs_the_model_is_shown_it_once():
    class Sized(Windows):
        def __init__(self, signal, n_samples):
            super().__init__(signal[:n_samples])

        @classmethod
        def for_model(cls, model):
            shown.append(model)
            return functools.partial(cls, n_samples=model[0].in_features)

    shown, model = [], network(8)
    explainer = Explainer(model, Sized)
    assert [one.values.shape for one in explainer.explain_many(signals())] == [(1, 4)] * 3
    assert shown == [model]


def test_only_a_large_model_is_tried_in_16_bits(fast_bfloat16):
    class Picture(Windows):
        def render(self, masks):
            return super().render(masks)[:, None, None].repeat(1, 3, 24, 1)

    large = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 128, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert Explainer(network(), Windows).explain(signals()[0]).record.precision == "full"
    assert Explainer(large, Picture).explain(signals()[0], budget=64).record.precision == "bfloat16"


def test_the_built_in_maskers_give_their_explainers_answers_and_runs(photo, bert, tmp_path):
    (net, transform), table = models.pair(), models.loans()[0]
    (tmp_path / "photos").mkdir()
    photo.save(tmp_path / "photos" / "0.png")
    cases = [
        (gpuxai.ImageExplainer(net, transform), Explainer(net, maskers.Image(transform)), tmp_path / "photos"),
        (gpuxai.TextExplainer(*bert), Explainer(bert[0], maskers.Text(bert[1])), ["not a bad film"]),
        (gpuxai.TabularExplainer(models.lender(), table), Explainer(models.lender(), maskers.Table(table)), table[:1]),
    ]
    for index, (convenient, general, inputs) in enumerate(cases):
        expected, found = (
            gpuxai.run(explainer, inputs, tmp_path / f"{index}-{side}", "lime", budget=200)
            for side, explainer in enumerate((convenient, general))
        )
        assert found.settings == expected.settings
        assert [one.values.tolist() for one in found.values()] == [one.values.tolist() for one in expected.values()]


def test_a_built_in_masker_can_be_rendered_and_shared_by_two_models(image):
    factory = maskers.Image(segments="grid", n_segments=4, fill=0.0)
    Explainer(nn.Conv2d(1, 1, 3), factory)
    masker = factory(image)
    expected = image.clone()
    expected[:, :8, 8:] = 0
    assert len(masker.feature_names) == 4
    assert_close(masker.render(torch.tensor([[True, False, True, True]]))[0], expected)


def test_a_graph_batch_may_join_its_rows():
    class Nodes(Parts):
        def render(self, masks):
            graphs = torch.arange(len(masks))
            return super().render(masks).reshape(-1, 1), graphs.repeat_interleave(masks.shape[1]), graphs

    def pooled(batch):
        nodes, owners, graphs = batch
        return torch.zeros(len(graphs), 1).index_add_(0, owners, nodes)

    assert Explainer(pooled, Nodes).explain([1, 2, 3]).values[0].tolist() == pytest.approx([1, 2, 3])


def test_a_pipeline_takes_strings(bert):
    import transformers

    pipeline = transformers.pipeline("text-classification", model=bert[0].eval(), tokenizer=bert[1])

    class Words(Items):
        def render(self, masks):
            return [" ".join(words) for words in super().render(masks)]

    found = Explainer(pipeline, Words).explain(["not", "bad", "film"])
    assert_close(found.values, gpuxai.TextExplainer(pipeline).explain("not bad film").values, atol=1e-5, rtol=1e-4)


def test_a_partial_keeps_its_options_through_for_model():
    class Scaled(Parts):
        def __init__(self, parts, scale, model):
            super().__init__([part * scale * (model is total) for part in parts])

        @classmethod
        def for_model(cls, model):
            return functools.partial(cls, model=model)

    assert float(Explainer(total, functools.partial(Scaled, scale=3)).explain([2]).values) == 6
