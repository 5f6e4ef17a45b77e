"""A user's own method."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gpuxai
from gpuxai import Explainer, Method
from tests import models
from tests.own_maskers import Counted, Windows, network, signals


class LeaveOneOut(Method):
    def attribute(self, game):
        whole = game(torch.ones(1, game.n_features, dtype=torch.bool))
        return (whole - game(~torch.eye(game.n_features, dtype=torch.bool))).T


def test_it_gives_a_linear_models_terms_and_counts_its_calls():
    linear, signal = nn.Linear(24, 3), signals()[0]
    found = Explainer(linear, Windows).explain(signal, LeaveOneOut(), target=[2, 0])
    assert_close(found.values, (linear.weight.detach() * signal).view(3, 12, 2).sum(2)[[2, 0]])
    assert_close(found.base, linear.bias.detach()[[2, 0]])
    assert (found.stderr, found.record.method) == (None, "LeaveOneOut")
    assert repr(found).startswith(f"Explanation: LeaveOneOut, 12 features, {found.n_evals} model calls\n")

    model = Counted()
    assert Explainer(model, Windows).explain(signal, LeaveOneOut()).n_evals == sum(model.batches)


def test_it_works_on_every_kind_of_input(photo, bert, fast_bfloat16):
    table = np.random.default_rng(0).normal(size=(10, 4))
    table[:, 1] = 5
    (net, transform), own_regions = models.pair(), {"segments": lambda picture: picture[..., 0] > 0.5}
    cases = [
        (gpuxai.ImageExplainer(net, transform, **own_regions), photo),
        (gpuxai.TextExplainer(*bert), "the film was not bad"),
        (gpuxai.TabularExplainer(lambda rows: np.sin(rows).prod(1), table), table[0] * [2, 1, 2, 2]),
    ]
    for explainer, one in cases:
        found = explainer.explain(one, LeaveOneOut())
        options = {"segments": found.segments} if found.segments is not None else {}
        assert_close(found.values, explainer.explain(one, "occlusion", **options).values, atol=1e-5, rtol=1e-4)
        assert found.record.precision == "full"
    assert gpuxai.explain_game(lambda masks: masks.sum(1), 3, LeaveOneOut()).values.tolist() == [[1, 1, 1]]


class Differences(Method):
    """The mean change from keeping a feature, with its standard error."""

    def __init__(self, chance, reduce=np.mean):
        self.chance, self.reduce, self._scratch = np.float32(chance), reduce, object()

    def attribute(self, game):
        masks = np.random.default_rng(game.seed).random((game.budget, game.n_features)) < self.chance
        outputs = game(masks).numpy()
        terms = (outputs - outputs.mean(0))[:, :, None] * (masks - self.chance)[:, None] / self.chance**2
        return self.reduce(terms, 0), terms.std(0) / len(masks) ** 0.5


def test_it_gets_the_budget_and_seed_and_its_error_bars_and_options_are_saved(tmp_path):
    explainer, signal = Explainer(network(), Windows), signals()[0]
    found, other = (explainer.explain(signal, Differences(0.5), budget=2000, seed=seed) for seed in (0, 1))
    banzhaf = explainer.explain(signal, "banzhaf", budget=4096)
    assert ((found.values - banzhaf.values).abs() < 4 * found.stderr).all()
    assert 2000 < found.n_evals < 2030
    assert not torch.equal(found.values, other.values)
    found.save(tmp_path / "saved.safetensors")
    assert gpuxai.load(tmp_path / "saved.safetensors").record.options == {"chance": 0.5, "reduce": "mean"}


def test_it_may_build_on_a_built_in_method_and_use_autograd():
    class Sizes(Method):
        def attribute(self, game):
            values = gpuxai.Shap().attribute(game).requires_grad_()
            return torch.autograd.grad(values.square().sum(), values)[0]

    explainer = Explainer(network(), Windows)
    for found, signal in zip(explainer.explain_many(signals(), Sizes(), budget=200), signals(), strict=True):
        assert_close(found.values, 2 * explainer.explain(signal, budget=200).values)


def test_a_built_in_method_cannot_be_overridden_in_silence():
    with pytest.raises(TypeError, match=r"Subclass gpuxai\.Method"):
        type("Mine", (gpuxai.Shap,), {"attribute": LeaveOneOut.attribute})


def test_a_run_resumes_only_with_the_same_options(tmp_path):
    @dataclass
    class Scaled(LeaveOneOut):
        seed: float  # the name of one of a run's own settings

        def attribute(self, game):
            return self.seed * super().attribute(game)

    explainer = gpuxai.TextExplainer(models.sentiment)
    gpuxai.run(explainer, ["good film"], tmp_path, Scaled(2))
    assert gpuxai.run(explainer, ["good film", "bad"], tmp_path, Scaled(2))["1"].values.tolist() == [[-2]]
    with pytest.raises(ValueError, match="the method's seed was 2"):
        gpuxai.run(explainer, ["good film"], tmp_path, Scaled(3))


def test_it_can_be_compared_with_the_built_in_ones(photo):
    comparison = gpuxai.audit.compare(models.explainer(), [photo], ["shap", LeaveOneOut()], budget=64)
    assert [score.method for score in comparison.scores] == ["shap", "LeaveOneOut", "random order"]


def eye(game):
    return torch.eye(game.n_features, dtype=torch.bool)


MISTAKES = {
    r"shape \[12, 1\].*forget \.T": lambda self, game: game(eye(game)),
    r"shape \[12\]": lambda self, game: game(eye(game))[:, 0],
    "of type NoneType": lambda self, game: None,
    "NaN or infinity": lambda self, game: game(eye(game)).T / 0,
    "negative standard errors": lambda self, game: (game(eye(game)).T, -game(eye(game)).abs().T),
    "boolean masks": lambda self, game: game(eye(game).float()).T,
    r"shape \[M, 12\], not \[12\]": lambda self, game: game(eye(game)[0]).T,
    "made-up game": lambda self, game: game(eye(game)).transposed,
}


@pytest.mark.parametrize("message", MISTAKES)
@pytest.mark.parametrize("many", [False, True])
def test_a_mistake_in_a_method_is_reported_before_any_model_call(message, many):
    model, method = Counted(), type("Broken", (Method,), {"attribute": MISTAKES[message]})()
    explainer = Explainer(model, Windows)
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        list(explainer.explain_many(signals(), method)) if many else explainer.explain(signals()[0], method)
    assert model.batches == []


def test_the_class_in_place_of_an_instance_or_a_tolerance_is_refused():
    explainer = Explainer(network(), Windows)
    with pytest.raises((TypeError, ValueError), match=r"LeaveOneOut\("):
        explainer.explain(signals()[0], LeaveOneOut)
    with pytest.raises(ValueError, match="cannot work to a tolerance"):
        explainer.explain(signals()[0], LeaveOneOut(), tolerance=0.1)


class Mapped(LeaveOneOut):
    def __init__(self, function):
        self.function, self.helper = function, LeaveOneOut()

    def attribute(self, game):
        return self.function(super().attribute(game))


def test_a_run_tells_two_methods_with_the_same_name_and_options_apart(tmp_path):
    explainer = gpuxai.TextExplainer(models.sentiment)
    gpuxai.run(explainer, ["good film"], tmp_path, Mapped(lambda values: values))
    assert len(gpuxai.run(explainer, ["good film", "bad"], tmp_path, Mapped(lambda values: values))) == 2
    with pytest.raises(ValueError, match="the method gives other values"):
        gpuxai.run(explainer, ["good film"], tmp_path, Mapped(lambda values: -values))


def test_a_method_need_not_make_sense_on_probabilities():
    class Surprise(Method):
        def attribute(self, game):
            return (-game(eye(game))).log().T

    found = gpuxai.explain_game(lambda masks: -1.0 - masks[:, 0].double(), 2, Surprise())
    assert found.values[0].tolist() == pytest.approx([np.log(2), 0])


def test_each_size_of_input_is_tried_before_its_model_calls():
    class OnlyTwo(Method):
        def attribute(self, game):
            return game(torch.eye(2, dtype=torch.bool)).T

    seen = []
    explainer = gpuxai.TextExplainer(lambda texts: seen.extend(texts) or models.sentiment(texts))
    with pytest.raises(ValueError, match="input 1"):
        list(explainer.explain_many(["good film", "a bad one"], OnlyTwo()))
    assert {word for text in seen for word in text.split()} == {"good", "film"}
