"""What a user is told about a masker that cannot work."""

import numpy as np
import pandas as pd
import pytest
import torch

import gpuxai
from gpuxai import Explainer, Masker, maskers
from tests.own_maskers import Counted, Items, Windows, network, signals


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


def test_a_model_that_cannot_take_the_batch_is_told_what_it_got():
    with pytest.raises(TypeError, match=r"one argument: the list that Items\.render returned"):
        Explainer(network(), Items).explain(["a", "b"])
