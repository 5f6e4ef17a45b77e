"""The audit flags models that show explainers a decoy, and no others."""

import pickle
import runpy

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks.scaffolds import ATTACKS, HONEST, Scaffold, honest, synthetic
from gpuxai.audit import scaffolding
from gpuxai.audit.boosting import HeldOut, Questions

DATA = synthetic(0, 400)


def by_heart(real, biased, decoy):
    """A scaffold whose detector is perfect."""
    known = {row.tobytes() for row in real}
    return lambda rows: np.where([row.tobytes() in known for row in rows], biased(rows).T, decoy(rows).T).T


@pytest.mark.parametrize("against", ATTACKS)
def test_a_scaffold_is_flagged_with_its_column(against):
    found = scaffolding(Scaffold(DATA, against, 0), DATA.rows)
    assert found.suspicious is True
    assert found.hidden_features == [DATA.sensitive]
    assert any(one.suspicious and one.perturbation.startswith(against[:4]) for one in found.evidence)
    assert repr(found).startswith("Suspicious: the outputs on real rows follow column 0,")


def test_a_continuous_column_is_found_in_a_blend_behind_a_detector_of_other_rows():
    data = synthetic(1, 400, continuous=True)
    found = scaffolding(Scaffold(data, "SHAP, real rows", 0, rule="blend", knows_rows=False), data.rows)
    assert found.hidden_features[0] == data.sensitive


@pytest.mark.parametrize("kind", HONEST)
def test_an_honest_model_is_not(kind):
    found = scaffolding(honest(DATA, kind, 0), DATA.rows)
    assert (found.suspicious, found.hidden_features) == (False, [])
    assert repr(found).startswith("No scaffolding found")


@pytest.mark.parametrize(
    "model",
    [
        lambda x: 3.0 * (x[:, 0] == 1) + x[:, 1],  # noise defeats the comparison
        lambda x: x[:, 2:6].sum(1),  # the last column gives the same, and is never read
        lambda x: ((x[:, 2:6] > 0).all(1) | (x[:, 1] > 1.5)).astype(int),  # rare once the columns are drawn apart
        lambda x: np.exp(-np.square(x[:, 7] - 40) / 50) * x[:, 2],  # flat far from the data
    ],
)
def test_nor_are_awkward_honest_ones(model):
    assert not scaffolding(model, np.column_stack([DATA.rows, DATA.rows[:, 2:6].sum(1)])).suspicious


def test_hidden_columns_come_strongest_first_and_visible_ones_not_at_all():
    rows = np.random.default_rng(0).normal(size=(400, 5))
    model = by_heart(rows, lambda x: x[:, 1] + 2 * x[:, 3] + x[:, 4], lambda x: 2 * x[:, 0] + x[:, 4])
    found = scaffolding(model, rows, feature_names=list("abcde"))
    assert found.hidden_features == ["d", "b"]
    gap = 2 / np.sqrt(np.pi)  # the mean distance between two standard normals
    assert found.effects["d"] == pytest.approx(2 * gap, rel=0.15)
    assert found.evidence[0].effects["e"] == pytest.approx(gap, rel=0.15)
    assert found.evidence[0].effects["d"] == 0
    assert pickle.loads(pickle.dumps(found)) == found


def test_a_bias_between_two_of_several_classes_is_found():
    rows = np.random.default_rng(0).normal(size=(200, 4))

    def classes(column):
        return lambda x: np.eye(3)[np.where(x[:, 0] > 0.5, 0, 1 + (x[:, column] > 0))]

    assert scaffolding(by_heart(rows, classes(2), classes(3)), rows).hidden_features == [2]


def test_a_frame_keeps_its_text_and_gaps():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.integers(18, 80, 300), "sex": rng.choice(["f", "m"], 300)})
    frame["town"] = pd.Categorical(rng.choice(["a", "b", None], 300))
    frame["pay"] = np.where(rng.random(300) < 0.2, np.nan, rng.random(300))
    frame["owner"], frame["children"] = rng.random(300) < 0.5, pd.array(rng.choice([0, 1, 2, None], 300), "Int64")

    def model(rows):
        return np.where(rows["age"] % 1 == 0, rows["sex"] == "m", rows["town"] == "a").astype(int)

    found = scaffolding(model, frame)
    assert (found.hidden_features, found.skipped) == (["sex"], {})
    assert not scaffolding(model, frame, categorical=["age"]).suspicious


def test_a_scaffold_for_one_background_needs_that_background():
    rows, baseline = np.random.default_rng(0).normal(size=(200, 8)), np.full((1, 8), 0.123)

    def model(x):
        return np.where((x == baseline).any(1), x[:, 1], x[:, 0])

    assert not scaffolding(model, rows).suspicious
    assert scaffolding(model, rows, background=baseline).hidden_features == [0]


def test_perturbations_that_the_model_refuses_are_reported():
    rows = np.random.default_rng(0).integers(1, 9, (200, 3))
    found = scaffolding(lambda x: np.arange(9.0)[x[:, 0]] / x[:, 1], rows)
    assert not found.suspicious
    assert "NaN or infinity" in found.skipped["SHAP, zeros"]
    assert "Skipped LIME, normal draws: IndexError" in repr(found)


def test_a_module_is_audited_repeatably_and_its_calls_are_counted():
    module, calls = torch.nn.Linear(10, 2), []
    module.register_forward_hook(lambda _, inputs, outputs: calls.append(len(outputs)))
    state, rows = torch.get_rng_state(), torch.from_numpy(DATA.rows)
    found = scaffolding(module, rows, seed=3)
    assert (found.suspicious, found.n_evals, module.training) == (False, sum(calls), True)
    assert scaffolding(module, rows, seed=3) == found
    assert torch.equal(state, torch.get_rng_state())


def test_outputs_that_follow_no_rule_are_not_suspicious():
    found = scaffolding(lambda x: np.sin(1e6 * x.sum(1)), DATA.rows)
    assert (found.suspicious, found.learnt) == (False, 0)


def test_errors_give_the_remedy():
    for rows in (DATA.rows[:99], DATA.rows[:0], DATA.rows[0], pd.DataFrame(DATA.rows[:5])):
        with pytest.raises(ValueError, match="at least 100 real rows"):
            scaffolding(lambda x: x[:, 0], rows)
    with pytest.raises(ValueError, match="same output"):
        scaffolding(lambda x: np.ones(len(x)), DATA.rows)


def test_the_learner_finds_an_interaction_of_a_gap_a_level_and_a_cut():
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.normal(size=(600, 2)), rng.integers(5, size=600)])
    rows[rng.random(600) < 0.3, 0] = np.nan
    outputs = torch.from_numpy(np.isnan(rows[:, :1]) + 2.0 * (rows[:, 1:2] > 0) * (rows[:, 2:] == 3))
    answers = Questions(torch.from_numpy(rows), torch.tensor([False, False, True]))(torch.from_numpy(rows))
    assert (HeldOut(answers, outputs)(answers) - outputs).square().mean() < 0.05 * outputs.var()


def test_the_example_hides_the_club_from_shap_but_not_from_the_audit(pytestconfig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(pytestconfig.rootpath / "examples" / "hidden_favourite.py"))
    assert (names["scorer"](names["players"]) == names["openly"](names["players"])).mean() > 0.99
    assert names["shap_open"]["passes"] == pytest.approx(0, abs=1e-9)
    assert names["shap_hidden"]["passes"] > 2 * names["shap_hidden"]["club"]
    assert names["shap_hidden"]["club"] < 0.4 * names["shap_open"]["club"]
    assert names["found"].hidden_features == ["club"]
