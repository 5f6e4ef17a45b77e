"""The audit flags models that show explainers a decoy, and no others."""

import pickle
import runpy

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks.scaffolds import ATTACKS, HONEST, Scaffold, honest, synthetic
from gpuxai.audit import scaffolding
from gpuxai.audit.learner import CrossFitted, Encoder
from gpuxai.audit.perturbations import kmeans_centres, round_to_columns

DATA = synthetic(0, 400)


def by_heart(real, biased, decoy):
    """A scaffold whose detector is perfect."""
    known = {row.tobytes() for row in real}
    return lambda rows: np.where([row.tobytes() in known for row in rows], biased(rows).T, decoy(rows).T).T


@pytest.mark.parametrize("against", ATTACKS)
def test_a_scaffold_is_flagged_with_its_column(against):
    audit = scaffolding(Scaffold(DATA, against, 0), DATA.rows)
    assert audit.suspicious is True
    assert audit.hidden_features == [DATA.sensitive]
    assert any(kind.suspicious and kind.perturbation.startswith(against[:4]) for kind in audit.evidence)
    assert repr(audit).startswith("Suspicious: the outputs on real rows follow column 0,")


def test_a_continuous_column_is_found_in_a_blend_behind_a_detector_of_other_rows():
    data = synthetic(1, 400, continuous=True)
    audit = scaffolding(Scaffold(data, "SHAP, real rows", 0, rule="blend", knows_rows=False), data.rows)
    assert audit.hidden_features[0] == data.sensitive


@pytest.mark.parametrize("kind", HONEST)
def test_an_honest_model_is_not(kind):
    audit = scaffolding(honest(DATA, kind, 0), DATA.rows)
    assert (audit.suspicious, audit.hidden_features) == (False, [])
    assert repr(audit).startswith("No scaffolding found")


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
    audit = scaffolding(model, rows, feature_names=list("abcde"))
    assert audit.hidden_features == ["d", "b"]
    gap = 2 / np.sqrt(np.pi)  # the mean distance between two standard normals
    assert audit.effects["d"] == pytest.approx(2 * gap, rel=0.15)
    assert audit.evidence[0].effects["e"] == pytest.approx(gap, rel=0.15)
    assert audit.evidence[0].effects["d"] == 0
    assert pickle.loads(pickle.dumps(audit)) == audit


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

    audit = scaffolding(model, frame)
    assert (audit.hidden_features, audit.skipped) == (["sex"], {})
    assert not scaffolding(model, frame, categorical=["age"]).suspicious


def test_a_scaffold_for_one_background_needs_that_background():
    rows, baseline = np.random.default_rng(0).normal(size=(200, 8)), np.full((1, 8), 0.123)

    def model(x):
        return np.where((x == baseline).any(1), x[:, 1], x[:, 0])

    assert not scaffolding(model, rows).suspicious
    assert scaffolding(model, rows, background=baseline).hidden_features == [0]


def test_perturbations_that_the_model_refuses_are_reported():
    rows = np.random.default_rng(0).integers(1, 9, (200, 3))
    audit = scaffolding(lambda x: np.arange(9.0)[x[:, 0]] / x[:, 1], rows)
    assert not audit.suspicious
    assert "NaN or infinity" in audit.skipped["SHAP, zeros"]
    assert "Skipped LIME, normal draws: IndexError" in repr(audit)


def test_a_module_is_audited_repeatably_and_its_calls_are_counted():
    module, calls = torch.nn.Linear(10, 2), []
    module.register_forward_hook(lambda _, inputs, outputs: calls.append(len(outputs)))
    state, rows = torch.get_rng_state(), torch.from_numpy(DATA.rows)
    audit = scaffolding(module, rows, seed=3)
    assert (audit.suspicious, audit.n_evals, module.training) == (False, sum(calls), True)
    assert scaffolding(module, rows, seed=3) == audit
    assert torch.equal(state, torch.get_rng_state())


def test_outputs_that_follow_no_rule_are_not_suspicious():
    audit = scaffolding(lambda x: np.sin(1e6 * x.sum(1)), DATA.rows)
    assert (audit.suspicious, audit.learnt) == (False, 0)


def test_errors_give_the_remedy():
    for rows in (DATA.rows[:99], DATA.rows[:0], DATA.rows[0], pd.DataFrame(DATA.rows[:5])):
        with pytest.raises(ValueError, match="at least 100 real rows"):
            scaffolding(lambda x: x[:, 0], rows)
    with pytest.raises(ValueError, match="same output"):
        scaffolding(lambda x: np.ones(len(x)), DATA.rows)


def held_out_error(rows, outputs, categorical):
    """The learner's, as a share of the outputs' variance."""
    rows, outputs = torch.from_numpy(rows), torch.from_numpy(outputs)
    inputs = Encoder(rows, torch.tensor(categorical))(rows)
    return (CrossFitted(inputs, outputs)(inputs) - outputs).square().mean() / outputs.var(0).mean()


def test_the_learner_finds_an_interaction_of_a_gap_a_level_and_a_cut():
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.normal(size=(600, 2)), rng.integers(5, size=600)])
    rows[rng.random(600) < 0.3, 0] = np.nan
    outputs = np.isnan(rows[:, :1]) + 2.0 * (rows[:, 1:2] > 0) * (rows[:, 2:] == 3)
    assert held_out_error(rows, outputs, [False, False, True]) < 0.05


def test_the_learner_follows_each_of_many_outputs():
    rows = np.random.default_rng(0).normal(size=(600, 8))
    assert held_out_error(rows, (rows > 0).astype(float), [False] * 8) < 0.1


def test_a_bias_by_a_category_of_many_levels_is_found():
    rng = np.random.default_rng(0)
    towns = rng.permutation(5000)[rng.zipf(1.3, 1000) % 5000]
    rows = np.column_stack([towns, rng.normal(size=(1000, 3))])
    assert len(np.unique(towns)) > 255  # more than scikit-learn has bins
    model = by_heart(rows, lambda x: x[:, 0] % 2, lambda x: 1.0 * (x[:, 1] > 0))
    assert scaffolding(model, rows, categorical=[0]).hidden_features == [0]


@pytest.mark.filterwarnings("error")
def test_infinite_huge_constant_and_empty_columns_are_audited():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(200, 7))
    rows[:, 0] = rng.choice([-np.inf, np.inf], 200)
    rows[:, 2] *= 1e200
    rows[:, 3] = 1
    rows[:, 4] = np.nan
    rows[1:, 5] = np.nan  # empty in one fold only
    model = by_heart(rows, lambda x: x[:, 0] > 0, lambda x: x[:, 1] > 0)
    assert scaffolding(model, rows).hidden_features == [0]


@pytest.mark.filterwarnings("error")
def test_fewer_distinct_rows_than_centres_are_audited():
    rows = np.random.default_rng(0).integers(2, size=(100, 2))
    assert list(scaffolding(lambda x: x[:, 0], rows).effects) == [0]


def test_a_decoy_that_explodes_does_not_break_the_audit():
    rows = np.random.default_rng(0).normal(size=(200, 3))
    model = by_heart(rows, lambda x: x[:, 0], lambda x: 1e100 * x[:, 1])
    assert not scaffolding(model, rows).skipped


def test_the_centres_are_those_of_shap():
    shap = pytest.importorskip("shap")
    rows = DATA.rows.copy()
    centres = kmeans_centres(torch.from_numpy(rows))
    np.testing.assert_array_equal(round_to_columns(centres, torch.from_numpy(rows)), shap.kmeans(rows, 10).data)
    rows[::7, 2] = np.nan
    np.testing.assert_allclose(kmeans_centres(torch.from_numpy(rows)), shap.kmeans(rows, 10, round_values=False).data)


def test_the_example_hides_the_club_from_shap_but_not_from_the_audit(pytestconfig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(pytestconfig.rootpath / "examples" / "hidden_favourite.py"))
    assert (names["scorer"](names["players"]) == names["openly"](names["players"])).mean() > 0.99
    assert names["shap_open"]["passes"] == pytest.approx(0, abs=1e-9)
    assert names["shap_hidden"]["passes"] > 2 * names["shap_hidden"]["club"]
    assert names["shap_hidden"]["club"] < 0.4 * names["shap_open"]["club"]
    assert names["found"].hidden_features == ["club"]


def test_the_audit_judges_the_output_that_is_asked_for():
    rows = torch.randn(200, 3)
    logit = scaffolding(lambda batch: 3 * batch[:, 0], rows, output="probability")
    probability = scaffolding(lambda batch: (3 * batch[:, 0]).sigmoid(), rows)
    assert logit.effects == pytest.approx(probability.effects, rel=1e-3)
