"""What a model may return, and which of it is explained."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from gpuxai import ImageExplainer
from tests import oracles

WEIGHTS = torch.randn(768, 3, generator=torch.Generator().manual_seed(0)) / 5
NAMES = ["cat", "dog, Canis familiaris", "fox"]


def logits(batch):
    return (batch.flatten(1) - 0.5) @ WEIGHTS + torch.tensor([-2.0, 0.0, 5.0])


def explain(model, image, target=None, **options):
    return ImageExplainer(model, segments="grid", n_segments=4, **options).explain(image, target=target)


@pytest.mark.parametrize(
    ("target", "expected"),
    [(None, (2,)), (0, (0,)), ("cat", (0,)), ("canis familiaris", (1,)), ([2, "Dog"], (2, 1)), (torch.tensor(1), (1,))],
)
def test_targets_by_default_index_and_name(image, target, expected):
    result = explain(logits, image, target, class_names=NAMES)
    assert result.targets == expected
    assert result.target_names == tuple(NAMES[index] for index in expected)
    assert_close(result.prediction, logits(image[None])[0, list(expected)])


@pytest.mark.parametrize(
    ("target", "message"),
    [(3, "out of range"), (-1, "out of range"), ("fix", "Did you mean 'fox'"), ([], "empty"), (0.5, "index or name")],
)
def test_bad_targets_are_refused(image, target, message):
    with pytest.raises((ValueError, TypeError), match=message):
        explain(logits, image, target, class_names=NAMES)


def test_names_must_fit_the_outputs_and_be_unambiguous(image):
    with pytest.raises(ValueError, match="2 class_names for 3 outputs"):
        explain(logits, image, class_names=NAMES[:2])
    with pytest.raises(ValueError, match="several classes"):
        explain(logits, image, "crane", class_names=["crane", "crane", "fox"])
    assert explain(logits, image, class_names={"2": "c", "0": "a", "1": "b"}).target_names == ("c",)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda scores: scores[:, 2],
        lambda scores: scores[:, 2:],
        lambda scores: scores.squeeze(),
        lambda scores: scores[:, :, None, None],
        lambda scores: {"logits": scores, "hidden": -scores},
        lambda scores: SimpleNamespace(logits=scores),
        lambda scores: (scores,),
        lambda scores: scores.numpy(),
    ],
)
@pytest.mark.parametrize("batch_size", [1, None])
def test_forms_of_output(image, wrap, batch_size):
    found = explain(lambda x: wrap(logits(x)), image, batch_size=batch_size, fill="mean")
    assert_close(found.values, explain(logits, image, fill="mean").values)


@pytest.mark.parametrize(
    "wrap",
    [lambda s: (s, s), lambda s: [s, s], lambda s: {"a": s, "b": s}, lambda s: s[:, None] * s[..., None], torch.sum],
)
def test_an_ambiguous_output_names_the_remedy(image, wrap):
    with pytest.raises((TypeError, ValueError), match="output="):
        explain(lambda x: wrap(logits(x)), image)


@pytest.mark.parametrize(
    ("model", "output", "meaning"),
    [
        (logits, "probability", lambda s: s.softmax(1)),
        (logits, "softmax", lambda s: s.softmax(1)),
        (logits, "sigmoid", torch.sigmoid),
        (logits, "log_odds", lambda s: s.double().softmax(1).logit()),
        (logits, lambda s: s * 2, lambda s: s * 2),
        (lambda x: logits(x).softmax(1), "probability", lambda s: s.softmax(1)),
        (lambda x: logits(x).log_softmax(1), "probability", lambda s: s.softmax(1)),
        (lambda x: logits(x).sigmoid(), "probability", torch.sigmoid),
        (lambda x: logits(x).sigmoid(), "raw", torch.sigmoid),
        (lambda x: logits(x).double().softmax(1), "log_odds", lambda s: s.double().softmax(1).logit()),
    ],
)
def test_output_units(image, model, output, meaning):
    result = explain(model, image, [0, 2], output=output, fill="mean")
    for row, target in enumerate((0, 2)):
        expected = oracles.shapley(oracles.image_game(lambda x: meaning(logits(x)), image, result.segments, target), 4)
        assert_close(result.values[row].double(), expected, atol=1e-5, rtol=0)


def test_one_column_is_the_positive_class(image):
    result = explain(lambda x: logits(x)[:, 0], image, output="probability", class_names=["no", "yes"])
    assert result.target_names == ("yes",)
    assert_close(result.prediction, logits(image[None])[:, 0].sigmoid())


@pytest.mark.parametrize(
    "model", [lambda x: (x[:, 0, 0, 0] > 0).float(), lambda x: 1e4 * (x[:, :2, 0, 0] - x[:, :1, 0, 0] / 2)]
)
def test_certainty_has_finite_log_odds(image, model):
    values = explain(model, image, output="log_odds", fill=0.0).values
    assert values.isfinite().all()
    assert values[0, 0].abs() > 10


def test_logits_that_only_looked_like_probabilities_are_not_passed_in_silence():
    def model(batch):  # outside 0 to 1 only when exactly one cell is kept
        kept = batch.mean((1, 2, 3))
        return torch.where((kept > 0) & (kept < 0.1), 3.0, kept)

    options = {"segments": "grid", "n_segments": 16, "fill": 0.0, "output": "probability"}
    for scores in (None, "probabilities"):
        with pytest.raises(ValueError, match="scores='logits'"):
            ImageExplainer(model, scores=scores, **options).explain(torch.ones(1, 8, 8))


def test_logits_that_happen_to_lie_from_0_to_1_still_get_their_softmax(image):
    head = torch.nn.Linear(768, 2)
    head.bias.data, head.weight.data = torch.tensor([0.3, 0.7]), head.weight.data / 100
    model = torch.nn.Sequential(torch.nn.Flatten(), head)
    result = ImageExplainer(model, segments="grid", n_segments=4, output="probability").explain(image)
    assert result.prediction.item() == pytest.approx(model(image[None]).softmax(1).max().item())
