"""What the adapters know of models that are not the usual case."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import gpuxai
from gpuxai import TabularExplainer, TextExplainer
from gpuxai.compat.captum import KernelShap

TABLE = np.random.default_rng(0).normal(size=(200, 4))
TEXT = "the film was not good, but the film was fine!"


def test_a_classifiers_output_function_may_give_labels_or_a_probability():
    classes = np.digitize(TABLE[:, 0], [-0.5, 0.5])
    model, row = LogisticRegression().fit(TABLE, classes), np.zeros(4)
    labels = TabularExplainer(model, TABLE, output=lambda scores: scores.argmax(1) * 1.0)
    assert labels.explain(row, "anchors", budget=500).rule.outcome == "output = 1"
    importance = gpuxai.permutation_importance(labels, TABLE, classes)
    assert (importance.metric, importance.score) == ("accuracy", pytest.approx(model.score(TABLE, classes)))

    probability = TabularExplainer(model, TABLE, output=lambda scores: scores[:, 1])
    assert probability.explain(row, "anchors", budget=500).rule.outcome == "output > 0.5"


def test_a_modules_method_may_name_its_classes():
    class Classifier(nn.Linear):
        classes_ = np.array(["a", "b"])

        def predict_proba(self, rows):
            assert not self.training
            return self(torch.tensor(rows).float()).softmax(1)

    found = TabularExplainer(Classifier(4, 2).predict_proba, TABLE[:5]).explain(TABLE[9], target="b")
    assert (found.targets, found.output) == ((1,), "probability")


def test_a_configuration_of_ones_own_is_read(bert):
    class Wrapper(nn.Module):
        config = SimpleNamespace(max_position_embeddings=8, problem_type="multi_label_classification")

        def forward(self, input_ids, attention_mask):
            return (input_ids * attention_mask).sum(1, keepdim=True) * torch.tensor([0.1, 0.2]) - 3

    found = TextExplainer(Wrapper(), bert[1], output="probability").explain(TEXT)
    assert (found.output, len(found.feature_names)) == ("sigmoid", 6)


def test_a_function_of_ids_runs_and_resumes_in_forced_16_bits(bert, tmp_path):
    model = bert[0].eval()
    options = {"max_length": 16, "precision": "bfloat16", "output": lambda result: result.logits.numpy()[:, 0]}
    explainer = TextExplainer(lambda **ids: model(**ids), bert[1], **options)
    for _ in range(2):
        run = gpuxai.run(explainer, [TEXT, TEXT[4:], TEXT[9:]], tmp_path, budget=40)
    assert [one.record.precision for one in run.values()] == ["bfloat16"] * 3


def test_a_compiled_run_goes_on_past_the_limit_on_shapes(bert, tmp_path):
    class Counter(nn.Module):
        def forward(self, input_ids, attention_mask):
            return input_ids.sum(1).float()

    explainer = TextExplainer(Counter(), bert[1], output=lambda scores: scores, compile=True, batch_size=8)
    with torch._dynamo.config.patch(recompile_limit=2):
        run = gpuxai.run(explainer, ["the film was bad"], tmp_path)
    assert run["0"].values[0].tolist() == pytest.approx(bert[1]("the film was bad")["input_ids"][1:-1])


def test_a_late_error_in_the_captum_front_end_is_not_met_twice():
    def forward(rows):
        calls.append(len(rows))
        return rows.sum(1).where((rows != 0).sum(1) != 1, torch.nan)

    calls = []
    with pytest.raises(ValueError, match="NaN"):
        KernelShap(forward).attribute(torch.ones(1, 20), n_samples=500)
    assert sum(calls) <= 500
