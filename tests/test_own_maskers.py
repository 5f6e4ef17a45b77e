"""A user's own kind of input, and the built-in ones through `Explainer`."""

import functools

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import gpuxai
from gpuxai import Explainer, Masker, maskers
from tests import models

MASK_METHODS = ["shap", "lime", "banzhaf", "partition", "occlusion", "rise", "anchors"]


class Windows(Masker):
    """Hides runs of two samples behind zeros."""

    def __init__(self, signal):
        self.signal = signal
        self.feature_names = [f"window {index}" for index in range(len(signal) // 2)]

    def render(self, masks):
        return self.signal * masks.repeat_interleave(2, 1)


def network(n_samples=24):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(n_samples, 16), nn.Tanh(), nn.Linear(16, 3))


def signals(count=3, n_samples=24):
    return 2 * torch.randn(count, n_samples, generator=torch.Generator().manual_seed(1))


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.network, self.batches = network(), []

    def forward(self, batch):
        self.batches.append(len(batch))
        return self.network(batch)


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


def reusing_one_buffer(rows):
    buffer = torch.empty_like(rows[0])
    for row in rows:
        yield buffer.copy_(row)


LABELS = torch.tensor([2, 0, 1])
SOURCES = {
    "tensor": lambda rows: rows,
    "reused buffer": reusing_one_buffer,
    "dataset": lambda rows: TensorDataset(rows, LABELS),
    "loader": lambda rows: DataLoader(TensorDataset(rows, LABELS), batch_size=2),
}


@pytest.mark.parametrize("source", SOURCES)
def test_many_inputs_share_batches_and_get_their_own_answers(source):
    model = Counted()
    explainer = Explainer(model, Windows)
    many = list(explainer.explain_many(SOURCES[source](signals()), budget=100))
    assert max(model.batches) > 100
    for signal, found in zip(signals(), many, strict=True):
        assert_close(found.values, explainer.explain(signal, budget=100).values)


def test_labels_become_targets_and_workers_prepare():
    pairs = list(zip(signals(), LABELS, strict=True))
    many = Explainer(network(), Windows).explain_many(pairs, targets="label", budget=50, workers=1)
    assert [one.targets for one in many] == [(2,), (0,), (1,)]


class Items(Masker):
    """A basket, from which hidden items are removed."""

    def __init__(self, basket):
        self.feature_names = self.basket = basket

    def render(self, masks):
        return [[item for item, kept in zip(self.basket, mask, strict=True) if kept] for mask in masks.tolist()]


@pytest.mark.parametrize("container", [list, tuple])
def test_an_input_that_is_a_sequence_is_not_split_into_an_input_and_a_label(container):
    explainer = Explainer(lambda baskets: [sum(map(len, basket)) for basket in baskets], Items)
    many = explainer.explain_many([container(["tea", "bread"]), container(["a", "bc", "def"])])
    assert [one.values[0].round().tolist() for one in many] == [[3, 5], [1, 2, 3]]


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


def broken(**members):
    return type("Broken", (Windows,), members)


def named(names):
    def __init__(self, signal):
        self.signal, self.feature_names = signal, names

    return broken(__init__=__init__)


def spread(masks):
    return masks.repeat_interleave(2, 1)


MISTAKES = {
    "no feature_names": broken(__init__=lambda self, signal: None),
    "feature_names is a str": named("abc"),
    "feature_names is a int": named(12),
    "feature_names is empty": named([]),
    "column for each of feature_names": named(["too", "few"]),
    "returned None": broken(render=lambda self, masks: None),
    "returned shape .24.": broken(render=lambda self, masks: self.signal * spread(masks)[0]),
    "given 3 mask": broken(render=lambda self, masks: self.signal * spread(masks)[:1]),
    "must not change the masker's own data": broken(
        render=lambda self, masks: self.signal.mul_(spread(masks)[0]).expand(len(masks), -1)
    ),
    "own mask only": broken(render=lambda self, masks: self.signal * spread(masks) - masks.float().mean()),
    "draw it once": broken(render=lambda self, masks: self.signal.where(spread(masks), torch.randn(len(masks), 24))),
    "no attribute 'typo'": broken(__init__=lambda self, signal: None, feature_names=property(lambda self: self.typo)),
    "True means that a feature is kept": broken(render=lambda self, masks: self.signal * ~spread(masks)),
    "from 0 to 11": broken(neighbour_pairs=lambda self: [(0, 12)]),
    "pairs of indices": broken(neighbour_pairs=lambda self: [0, 1]),
    "11 merges": broken(hierarchy=lambda self: [(0, 1)]),
    "abstract": type("Broken", (Masker,), {"__init__": Windows.__init__}),
    "and not a masker": lambda signal: signal,
    "Pass the class": Windows(signals()[0]),
    "its options first": maskers.Image,
    "must map an input": "windows",
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_a_masker_is_reported_before_any_model_call(message):
    model, signal = Counted(), signals()[0]
    with pytest.raises((TypeError, ValueError, RuntimeError, AttributeError), match=message):
        Explainer(model, MISTAKES[message]).explain(signal)
    assert model.batches == []
    assert torch.equal(signal, signals()[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"method": "gradcam"}, "pixels"), ({"method": "tree"}, "tree ensemble"), ({"segments": 3}, "no option")],
)
def test_what_does_not_suit_the_input_is_refused_before_any_model_call(options, message):
    model = Counted()
    with pytest.raises((TypeError, ValueError), match=message):
        Explainer(model, Windows).explain(signals()[0], **options)
    assert model.batches == []


def test_a_run_names_what_to_use_instead(tmp_path):
    with pytest.raises(TypeError, match="use explain_many"):
        gpuxai.run(Explainer(network(), Windows), list(signals()), tmp_path)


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


class Parts(Masker):
    """An input in several parts, each of which is a feature."""

    def __init__(self, parts):
        self.parts = parts
        self.feature_names = [str(index) for index in range(len(parts))]

    def render(self, masks):
        parts = self.parts.values() if isinstance(self.parts, dict) else self.parts
        return torch.tensor([float(part) for part in parts]) * masks


def total(batch):
    return batch.sum(1)


@pytest.mark.parametrize("container", [tuple, list, lambda parts: dict(enumerate(parts))])
@pytest.mark.parametrize("batch_size", [None, 2, 4])
def test_a_loader_does_not_mix_the_parts_of_different_inputs(container, batch_size):
    rows = [[1, 2], [30, 40], [5, 6]]
    loader = DataLoader([(container(map(torch.tensor, row)), 0) for row in rows], batch_size=batch_size)
    many = Explainer(total, Parts).explain_many(loader, targets="label")
    assert [one.values[0].round().tolist() for one in many] == rows


def test_inputs_that_cannot_be_taken_apart_are_refused():
    explainer = Explainer(total, Parts)
    with pytest.raises(ValueError, match="collate_fn"):
        explainer.explain_many(DataLoader([[1, 2]], collate_fn=torch.tensor))
    with pytest.raises(TypeError, match="one by one"):
        explainer.explain_many(pd.DataFrame([[1, 2]]))


def test_a_buffer_inside_an_input_may_be_reused():
    buffer = torch.zeros(())
    many = Explainer(total, Parts).explain_many({"x": buffer.fill_(value)} for value in (1, 2, 3))
    assert [float(one.values) for one in many] == [1, 2, 3]


@pytest.mark.parametrize(
    ("one", "render"),
    [
        (pd.Series([1.0, 2.0]), lambda row, masks: pd.DataFrame(row.to_numpy() * ~masks.numpy())),
        ([1.0, 2.0], lambda row, masks: np.array(row) * ~masks.numpy()),
        ("a b", lambda text, masks: [" ".join(np.array(text.split())[~mask]) for mask in masks.numpy()]),
    ],
)
def test_true_for_hidden_is_found_in_frames_lists_and_strings(one, render):
    class Inverted(Masker):
        feature_names = ("a", "b")

        def __init__(self, given):
            self.given = given

        def render(self, masks):
            return render(self.given, masks)

    with pytest.raises(ValueError, match="True means"):
        Explainer(len, Inverted).explain(one)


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


def test_a_model_that_cannot_take_the_batch_is_told_what_it_got():
    with pytest.raises(TypeError, match=r"one argument: the list that Items\.render returned"):
        Explainer(network(), Items).explain(["a", "b"])
