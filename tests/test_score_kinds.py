"""Logits or probabilities: it is known, or proved by the probe, or asked for."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.svm import LinearSVC
from torch import nn
from torch.testing import assert_close

import gpuxai
from gpuxai import ImageExplainer, TabularExplainer

ZEROS, ROW = torch.zeros(1, 3), torch.ones(3)
DIAGNOSES = ["benign", "malignant"]


def linear(weights, bias):
    layer = nn.Linear(3, len(bias))
    layer.weight.data, layer.bias.data = torch.tensor(weights).reshape(-1, 3), torch.tensor(bias)
    return layer.eval()


def unlikely():
    """Its probability on ROW is 0.0003."""
    return linear([-1.0, -2.0, -3.0], [6 + float(np.log(0.0003 / 0.9997))])


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid()])
def test_one_column_with_two_names_explains_either_class(ending):
    explainer = TabularExplainer(nn.Sequential(unlikely(), ending), ZEROS, output="probability", class_names=DIAGNOSES)
    found = explainer.explain(ROW)
    assert (found.predicted.name, found.target_names) == ("benign", ("benign",))
    assert found.prediction.item() == pytest.approx(0.9997, abs=1e-6)

    both = explainer.explain(ROW, target=["benign", 1])
    assert both.prediction.tolist() == pytest.approx([0.9997, 0.0003], abs=1e-6)
    assert_close(both.values[0], -both.values[1])
    unnamed = TabularExplainer(unlikely(), ZEROS, output="probability").explain(ROW)
    assert_close(both.values[1], unnamed.values[0])

    labelled = [(ROW, 0), (ROW, torch.tensor([1.0]))]
    assert [one.target_names[0] for one in explainer.explain_many(labelled, targets="label")] == DIAGNOSES


@pytest.mark.parametrize("output", ["raw", "log_odds"])
def test_the_first_class_has_the_negated_logit(output):
    found = TabularExplainer(unlikely(), ZEROS, output=output, class_names=DIAGNOSES).explain(ROW)
    assert found.target_names == ("benign",)
    assert found.values[0].tolist() == pytest.approx([1, 2, 3], abs=1e-5)


@pytest.mark.parametrize("method", ["integrated_gradients", "lrp", "occlusion"])
def test_the_first_class_of_an_image_model(image, method):
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 1))
    options = {"segments": "grid", "n_segments": 4, "fill": 0.0}
    both = ImageExplainer(model, class_names=DIAGNOSES, **options).explain(image, method, target=[0, 1])
    positive = ImageExplainer(model, **options).explain(image, method).values
    assert_close(both.values, torch.cat([-positive, positive]))


def test_a_label_chooses_between_two_classes_that_have_no_names():
    explainer = TabularExplainer(unlikely(), ZEROS, output="probability")
    found = explainer.explain_many([(ROW, 0), (ROW, 1)], targets="label")
    assert [one.prediction.item() for one in found] == pytest.approx([0.9997, 0.0003], abs=1e-6)


def small_logit(rows):
    return np.asarray(rows).sum(1) * 0.33


@pytest.mark.parametrize("options", [{"output": "probability"}, {"output": "log_odds"}, {"class_names": DIAGNOSES}])
def test_scores_that_could_be_either_are_refused(options):
    with pytest.raises(ValueError, match="scores='logits' or scores='probabilities'"):
        TabularExplainer(small_logit, np.zeros((1, 3)), **options).explain(np.ones(3))


@pytest.mark.parametrize(("scores", "expected"), [("logits", 0.729088), ("probabilities", 0.99)])
def test_the_user_says_which(scores, expected):
    found = TabularExplainer(small_logit, np.zeros((1, 3)), output="probability", scores=scores).explain(np.ones(3))
    assert found.prediction.item() == pytest.approx(expected)


def test_a_score_outside_the_range_proves_logits_and_refutes_probabilities():
    explainer = TabularExplainer(small_logit, np.zeros((1, 3)), output="probability")
    assert explainer.explain(np.full(3, 1.02)).prediction.item() == pytest.approx(expit(1.0098))
    with pytest.raises(ValueError, match="should be probabilities"):
        TabularExplainer(small_logit, np.zeros((1, 3)), scores="probabilities").explain(np.full(3, 1.02))
    with pytest.raises(ValueError, match="scores must be"):
        TabularExplainer(small_logit, ZEROS, scores="logit")


SMALL = linear([0.1, 0.2, 0.1, 0.2, 0.0, 0.1], [0.3, 0.1])  # its logits all lie from 0 to 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: SMALL, expit([0.7, 0.4])),
        (lambda: torch.jit.script(SMALL), expit([0.7, 0.4])),
        (lambda: lambda x: (x @ SMALL.weight.T + SMALL.bias).numpy(), expit([0.7, 0.4])),
        (lambda: lambda x: SMALL(x) / 2, expit([0.35, 0.2])),
        (lambda: lambda x: SMALL(x).sigmoid_().tolist(), expit([0.7, 0.4])),
        (lambda: torch.jit.script(nn.Sequential(SMALL, nn.Sigmoid())), expit([0.7, 0.4])),
        (lambda: torch.compile(nn.Sequential(SMALL, nn.Sigmoid()), backend="eager"), expit([0.7, 0.4])),
        (lambda: lambda x: (SMALL(x).sigmoid() + 1 - (-SMALL(x)).sigmoid()).clamp(0, 2) / 2, expit([0.7, 0.4])),
        (lambda: lambda x: nn.functional.logsigmoid(SMALL(x)).exp(), expit([0.7, 0.4])),
        (lambda: lambda x: torch.stack([SMALL(x).sigmoid()] * 2).mean(0), expit([0.7, 0.4])),
        (lambda: lambda x: torch.cat([SMALL(x), x[:, :1] * 0], 1).softmax(1)[:, :2], [0.446947, 0.331106]),
    ],
)
def test_the_last_operation_proves_it(make, expected):
    found = TabularExplainer(make(), ZEROS, output="sigmoid").explain(ROW, target=[0, 1])
    assert found.prediction.tolist() == pytest.approx(list(expected), abs=1e-6)


@pytest.mark.parametrize(
    "ending", [torch.tanh, lambda s: s.clamp(0, 1), lambda s: s.numpy() ** 2, lambda s: s.sigmoid() @ torch.eye(2)]
)
def test_other_operations_prove_nothing(ending):
    with pytest.raises(ValueError, match="scores="):
        TabularExplainer(lambda x: ending(SMALL(x)), ZEROS, output="sigmoid").explain(ROW)


def test_a_functions_name_proves_nothing():
    def predict_proba(rows):
        return 5 * rows.sum(1)

    assert TabularExplainer(predict_proba, ZEROS).explain(ROW).output == "raw"


def test_a_small_logit_decides_at_zero():
    model, rows = linear([0.1, 0.1, 0.1], [0.05]), torch.rand(200, 3)
    assert TabularExplainer(model, rows).explain(ROW, "anchors", budget=300).rule.outcome == "output > 0"
    importance = gpuxai.permutation_importance(TabularExplainer(model, rows), rows, np.ones(200), metric="accuracy")
    assert importance.score == 1


TABLE = np.random.default_rng(0).normal(size=(200, 3))


def test_a_regressor_has_no_probability():
    regressor = LinearRegression().fit(TABLE, 100 + TABLE[:, 0])
    with pytest.raises(ValueError, match="regressor"):
        TabularExplainer(regressor, TABLE[:5], output="probability").explain(TABLE[9])


def test_a_count_of_one_could_be_either_but_a_decision_could_not():
    def explain(model):
        return TabularExplainer(model, np.zeros((1, 3)), output="probability").explain(np.array([1.0, 0, 0]))

    with pytest.raises(ValueError, match="scores="):
        explain(lambda rows: (rows > 0).sum(1))
    assert explain(lambda rows: rows[:, 0] > 0).prediction.item() == 1


@pytest.mark.parametrize("kind", [LogisticRegression, LinearSVC])
def test_a_binary_margin_gives_both_classes_their_probability(kind):
    model = kind().fit(TABLE, np.where(TABLE[:, 0] > 0, "yes", "no"))
    found = TabularExplainer(model.decision_function, TABLE[:5], output="probability").explain(-np.ones(3))
    assert found.target_names == ("no",)
    assert found.prediction.item() == pytest.approx(expit(-model.decision_function(-np.ones((1, 3))))[0])


def test_a_label_and_a_logarithm_get_no_sigmoid():
    with pytest.raises(ValueError, match="whole number"):
        TabularExplainer(lambda rows: rows.argmax(1), ZEROS, output="probability").explain(torch.arange(3.0))
    with pytest.raises(ValueError, match=r"torch\.exp"):
        TabularExplainer(lambda rows: SMALL(rows).log_softmax(1)[:, 0], ZEROS, output="probability").explain(ROW)
