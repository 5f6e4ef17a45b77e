"""The open evaluation: a frozen probe, and an evaluator that may be asked for anything in any order."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gpuxai import ImageExplainer
from gpuxai.core.method import Needs
from gpuxai.engine.probe import Query
from tests.oracles import conv_net


def masks(count):
    return torch.rand(count, 9, generator=torch.Generator().manual_seed(count)) < 0.5


def test_outputs_come_by_name_from_the_same_calls(image):
    model = conv_net().eval()
    explainer = ImageExplainer(model, segments="grid", n_segments=9, fill="mean", output="probability", batch_size=7)
    masker, wanted = explainer.masker(image), ("values", "logits", "decision")
    with explainer.engine.open([Query(masker)], Needs(decision=True)) as ((probe,), evaluator):
        outputs = evaluator.evaluate({0: masks(20)}, outputs=wanted)[0]
        empty = evaluator.evaluate({0: masks(0)}, outputs=wanted)[0]
        expected = model(masker.render(masks(20))).double().softmax(1)
    (target,) = probe.game.targets
    assert_close(outputs["values"][:, 0], expected[:, target])
    assert_close(outputs["logits"].exp().sort(1).values, expected.sort(1).values)
    assert torch.equal(outputs["decision"][:, 0] == 1, expected.argmax(1) == target)
    assert [empty[name].shape for name in wanted] == [(0, 1), (0, 4), (0, 2)]
    assert evaluator.n_evals(0) == probe.n_evals + 20
    with pytest.raises(dataclasses.FrozenInstanceError):
        probe.n_evals = 0
    with pytest.raises(RuntimeError, match="has ended"):
        evaluator.values({0: masks(1)})


def test_games_at_two_precisions_can_be_asked_for_in_any_order(image, fast_bfloat16):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(576, 2)).eval()
    explainer = ImageExplainer(model, segments="grid", n_segments=9)
    masker = explainer.masker(image)
    sampled, enumerated = Query(masker, 0, budget=100), Query(masker, 0, budget=512)
    with explainer.engine.open([sampled, enumerated], Needs()) as (probes, evaluator):
        together = evaluator.values({0: masks(20), 1: masks(20)})
        for index in (0, 1, 1, 0):
            assert_close(evaluator.values({index: masks(20)})[index], together[index])
        expected = model(masker.render(masks(20)))[:, :1].double()
    assert [probe.precision for probe in probes] == ["bfloat16", "full"]
    assert_close(together[1], expected, atol=1e-5, rtol=1e-5)
    assert 1e-5 < (together[0] - expected).abs().max() < 0.02
