import pickle

import numpy as np
import pandas as pd
import pytest
import shap
import torch
from lime.lime_tabular import LimeTabularExplainer
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingRegressor,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeRegressor
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gpuxai
from gpuxai import Lime, TabularExplainer
from tests import oracles
from tests.models import lender, loans


def data(n_rows, n_columns, seed=0):
    return np.random.default_rng(seed).normal(size=(n_rows, n_columns))


def curved(rows):
    return np.tanh(rows @ np.linspace(1, 0.1, rows.shape[1])) + rows[:, 0] * rows[:, 1] * (rows[:, 2] > 0)


def total(rows):
    return rows.sum(1)


def brute_force(function, row, background, weights=None):
    def game(masks):
        outputs = [function(np.where(masks.numpy(), row, one)) for one in background]
        return torch.from_numpy(np.average(outputs, 0, weights))

    return oracles.shapley(game, len(row))


@pytest.mark.parametrize("weights", [None, np.arange(12)])
def test_enumerated_shap_is_that_of_brute_force(weights):
    background, row = data(12, 6), data(1, 6, 1)[0]
    result = TabularExplainer(curved, background, weights=weights, batch_size=50).explain(row)
    torch.testing.assert_close(result.values[0], brute_force(curved, row, background, weights))
    assert result.base.item() == pytest.approx(np.average(curved(background), 0, weights))


def test_a_module_agrees_with_shaps_exact_explainer():
    net, background = nn.Sequential(nn.Linear(7, 9), nn.Dropout(), nn.Tanh(), nn.Linear(9, 3)), data(20, 7)
    result = TabularExplainer(net, torch.tensor(background), output="probability").explain(data(1, 7, 1), target=[0, 2])
    assert net.training
    peer = shap.explainers.Exact(lambda x: net.eval()(torch.tensor(x).float()).softmax(1).detach().numpy(), background)
    np.testing.assert_allclose(result.values, peer(data(1, 7, 1)).values[0].T[[0, 2]], atol=1e-6)


@pytest.mark.parametrize(("n_rows", "weighted"), [(30, False), (30, True), (6000, False), (6000, True)])
def test_sampled_shap_sums_to_the_gap_and_has_honest_error_bars(n_rows, weighted):
    background, row = data(n_rows, 8) + 0.3, data(1, 8, 1)[0]
    explainer = TabularExplainer(curved, background, weights=background[:, 0] ** 2 if weighted else None)
    exact = explainer.explain(row, budget=256)
    results = [explainer.explain(row, budget=64, seed=seed) for seed in range(12)]
    scores = torch.cat([(one.values - exact.values) / one.stderr for one in results])
    assert 0.6 < scores.square().mean().sqrt() < 1.3
    for one in results:
        assert one.base.item() == pytest.approx(exact.base.item())
        assert one.values.sum().item() == pytest.approx(exact.values.sum().item())


def test_masks_of_their_own_beat_the_same_for_every_background(monkeypatch):
    explainer, row = TabularExplainer(curved, data(50, 12)), np.full(12, 0.8)
    exact = explainer.explain(row, budget=4096).values

    def error():
        return sum((explainer.explain(row, budget=100, seed=seed).values - exact).square().sum() for seed in range(5))

    grouped = error()
    monkeypatch.setattr("gpuxai.estimation.rounds.group_backgrounds", lambda evaluator, *others: evaluator)
    assert 3 * grouped < error()


def test_a_large_background_is_streamed_and_a_linear_model_stays_exact():
    background, slopes, sizes = data(10_000, 20) ** 2, np.linspace(-1, 1, 20), []
    explainer = TabularExplainer(lambda rows: sizes.append(len(rows)) or rows @ slopes, background, batch_size=4000)
    result = explainer.explain(np.ones(20))
    np.testing.assert_allclose(result.values[0], slopes * (1 - background.mean(0)), atol=1e-8)
    assert max(sizes) == 4000
    assert result.n_evals == sum(sizes) < 200_000


def test_backgrounds_share_groups_under_a_large_budget(monkeypatch):
    monkeypatch.setattr("gpuxai.estimation.grouping._MOST_OUTPUTS", 1)
    explainer, row = TabularExplainer(curved, data(100, 9), weights=np.arange(100) + 1), data(1, 9, 1)[0]
    result = explainer.explain(row, budget=400, tolerance=1e-4)
    assert ((result.values - explainer.explain(row, budget=512).values).abs() < 4 * result.stderr).all()
    assert result.relative_error < 0.05


def test_a_summary_is_of_real_rows_and_is_recorded():
    background, seen = np.concatenate([data(90, 3) / 99, data(10, 3) / 99 + 5]), []
    result = TabularExplainer(lambda rows: seen.append(rows) or total(rows), background, n_background=12).explain(
        [1, 1, 1]
    )
    assert result.base.item() == pytest.approx(1.5, abs=0.05)
    assert np.isin(np.concatenate(seen), [*background.ravel(), 1]).all()
    assert result.record.masking["background_rows"] <= 12 < result.record.masking["data_rows"]


def test_lime_is_what_the_lime_package_converges_to():
    background, row = data(400, 5), np.array([1.5, -0.2, 0.3, -2, 2])
    background[:, 4] = np.arange(400) % 3
    names = list("abcde")
    peer = LimeTabularExplainer(background, "regression", feature_names=names, categorical_features=[4], random_state=0)
    theirs = peer.explain_instance(row, curved, num_samples=100_000)
    explainer = TabularExplainer(curved, background, feature_names=names, categorical=["e"])
    ours = explainer.explain(row, "lime", budget=200_000)
    np.testing.assert_allclose(ours.values[0], [value for _, value in sorted(theirs.local_exp[1])], atol=0.025)
    assert ours.base.item() == pytest.approx(theirs.intercept[1], abs=0.02)
    low, middle, high = np.quantile(background, [0.25, 0.5, 0.75], 0)
    assert ours.labels[:2] == (f"a > {high[0]:.4g}", f"{low[1]:.4g} < b <= {middle[1]:.4g}")

    results = [explainer.explain(row, "lime", seed=seed) for seed in range(1, 20)]
    assert 0.75 < torch.cat([(one.values - ours.values) / one.stderr for one in results]).std() < 1.25
    best = {feature for feature, _ in peer.explain_instance(row, curved, num_features=2).local_exp[1]}
    assert set(explainer.explain(row, Lime(top_k=2)).values[0].nonzero()[:, 0].tolist()) == best


def test_lime_draws_only_values_that_can_occur():
    rng, seen = np.random.default_rng(0), []
    background = np.stack([rng.integers(0, 50, 99) * 10, np.full(99, 7), rng.random(99) < 0.9, rng.random(99)], 1)
    result = TabularExplainer(lambda rows: seen.append(rows) or total(rows), background).explain(background[0], "lime")
    rows = np.concatenate(seen)
    assert all(np.isin(rows[:, column], background[:, column]).all() for column in range(3))
    assert background[:, 3].min() <= rows[:, 3].min() < rows[:, 3].max() <= background[:, 3].max()
    assert result.values[0, 1] == result.stderr[0, 1] == 0


def test_lime_measures_a_value_that_the_background_lacks():
    table, _ = loans()
    result = TabularExplainer(lambda rows: 3.0 * (rows.town == "Bonn"), table).explain(
        dict(table.iloc[0], town="Bonn"), "lime"
    )
    assert result.values[0].tolist() == pytest.approx([0, 0, 3, 0], abs=1e-4)


def mixed_table():
    return pd.DataFrame(
        {
            "word": ["a", "b", None, "a"],
            "object": pd.Series(["x", "y", "x", np.nan], dtype=object),
            "size": pd.Categorical(["s", "l", "s", None], ["s", "m", "l"], ordered=True),
            "flag": [True, False, True, True],
            "gap": np.array([1.5, np.nan, 2, 3], "float32"),
            "count": np.array([1, 2, 3, 4], "int16"),
            "maybe": pd.array([1, None, 3, 4], "Int64"),
            "day": pd.to_datetime(["2020-01-01", "2021-02-03", None, "2020-01-01"]),
            "id": [2**60 + 1, 2**60 + 2, 2**60 + 3, 5],
        }
    )


@pytest.mark.parametrize("method", ["shap", "lime", "partition"])
@pytest.mark.parametrize("place", range(4))
def test_the_model_gets_the_same_columns_and_types(method, place, tmp_path):
    table, seen = mixed_table(), []
    explainer = TabularExplainer(lambda rows: seen.append(rows) or rows["count"] + rows.gap.isna(), table)
    result = explainer.explain(table.iloc[place][::-1], method, budget=100)
    pd.testing.assert_frame_equal(seen[0][:1], table.iloc[[place]].reset_index(drop=True))
    assert all(rows.dtypes.equals(table.dtypes) for rows in seen)
    result.save(tmp_path / "one")
    assert gpuxai.load(tmp_path / "one").input == result.input
    assert ("gap is missing" in result.labels) == (place == 1)


def test_columns_are_aligned_by_name():
    table, _ = loans()
    explainer = TabularExplainer(lender(), table)
    result = explainer.explain(table.iloc[[3]])
    assert (result.output, result.target_names[0]) == ("probability", lender().predict(table.iloc[[3]])[0])
    for row in (table.iloc[[3], ::-1], {"label": 1, **table.iloc[3]}, table.iloc[3].tolist()):
        assert torch.equal(explainer.explain(row).values, result.values)


@pytest.mark.parametrize("kind", [np.array, torch.tensor, pd.DataFrame])
def test_no_value_is_lost_to_the_backgrounds_type(kind):
    result = TabularExplainer(total, kind([[0, 0, 0]])).explain([0.9, 0.9, 0.9])
    assert result.values[0].tolist() == pytest.approx([0.9] * 3)
    result = TabularExplainer(total, kind([[1e6, 1.0]])).explain([1_000_005, 1])
    assert result.values[0].tolist() == pytest.approx([5, 0])


def test_an_embedding_gets_integers():
    bag = nn.EmbeddingBag(5, 1, mode="sum")
    result = TabularExplainer(bag, torch.tensor([[0, 0]])).explain(torch.tensor([3, 4]))
    torch.testing.assert_close(result.values[0], (bag.weight[3:] - bag.weight[0]).detach()[:, 0])


@pytest.mark.parametrize("method", ["shap", "lime"])
def test_a_one_hot_group_is_one_feature_and_stays_one_hot(method):
    table = pd.get_dummies(loans()[0], columns=["town"])
    hot = [name for name in table if name.startswith("town")]

    def model(rows):
        assert (rows[hot].sum(axis=1) == 1).all()
        return rows["town_Köln"] * 2.0

    row = table[table["town_Köln"]].iloc[0]
    result = TabularExplainer(model, table, groups={"town": hot}).explain(row, method)
    assert result.feature_names == ("age", "rate", "owner", "town")
    assert result.labels[3] == "town = town_Köln"
    assert result.values[0, 3].item() == pytest.approx(2 if method == "lime" else 2 - 2 * table["town_Köln"].mean())


@pytest.mark.parametrize("method", ["shap", "lime"])
def test_many_rows_equal_single_ones_at_any_batch_size(method):
    rows, background = torch.tensor(data(5, 14, 1)).float(), data(20, 14)
    rows[2, 3] = background[:, 3] = 1  # this row has one feature fewer in its masks
    net = nn.Sequential(nn.Linear(14, 5), nn.ReLU(), nn.Linear(5, 3))
    labels = torch.tensor([0, 2, 1, 1, 0])
    explainer = pickle.loads(pickle.dumps(TabularExplainer(net, background, batch_size=333)))
    single = [
        TabularExplainer(net, background).explain(*x, target=y)
        for *x, y in zip(rows, [method] * 5, labels, strict=True)
    ]
    for inputs, targets in [
        (rows, labels),
        (rows.tolist(), labels),
        (DataLoader(TensorDataset(rows, labels), 2), "label"),
    ]:
        for one, other in zip(explainer.explain_many(inputs, method, targets=targets), single, strict=True):
            torch.testing.assert_close(one.values, other.values)


@pytest.mark.parametrize("kind", [RandomForestClassifier, RandomForestRegressor, GradientBoostingClassifier])
@pytest.mark.parametrize("weights", [None, np.arange(150) % 2 + 1])
def test_tree_shap_is_exact_over_the_whole_background(kind, weights):
    rows = data(150, 5).round(1)
    model = kind(n_estimators=5, max_depth=3, random_state=0).fit(rows, curved(rows) > 0)
    boosted = kind is GradientBoostingClassifier
    result = TabularExplainer(model, rows, weights=weights).explain(rows[0] + 0.013, "tree", target=0)
    margin = (lambda x: -model.decision_function(x)) if boosted else model
    expected = TabularExplainer(margin, rows, weights=weights).explain(rows[0] + 0.013, target=0)
    for field in ("values", "base", "prediction"):
        torch.testing.assert_close(getattr(result, field), getattr(expected, field), atol=1e-5, rtol=0)
    assert result.output == ("log_odds" if boosted else expected.output)


def test_the_waterfall_runs_from_base_to_prediction(tmp_path):
    for method in ("shap", "lime"):
        result = TabularExplainer(curved, data(30, 6)).explain(np.ones(6), method)
        bars = result.waterfall(k=3, path=tmp_path / "steps.png").axes[0].patches
        assert bars[-1].get_x() == pytest.approx(result.base.item(), abs=1e-5)
        assert bars[0].get_x() + bars[0].get_width() == pytest.approx(result.prediction.item())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda t: TabularExplainer(total, t[:0]), "at least one row"),
        (lambda t: TabularExplainer(total, np.zeros(3)), r"\[1, columns\]"),
        (lambda t: TabularExplainer(nn.Linear(4, 1), t), "column 'town'"),
        (lambda t: TabularExplainer(total, t, weights=-t.age), "none negative"),
        (lambda t: TabularExplainer(total, t, groups=[["age", "rate"], ["age"]]), "shares a column"),
        (lambda t: TabularExplainer(total, t, categorical=["agee"]), "no column"),
        (lambda t: TabularExplainer(total, t[["age", "age"]]), "Two columns"),
        (lambda t: TabularExplainer(total, t).explain(t), "explain_many"),
        (lambda t: TabularExplainer(total, t).explain_many(t.iloc[0]), "one row"),
        (lambda t: TabularExplainer(total, t).explain(t.iloc[0, 1:]), "lacks the columns"),
        (lambda t: TabularExplainer(total, t).explain([1, 2]), "4 values"),
        (lambda t: TabularExplainer(total, t).explain(["old", 1, "a", True]), "holds numbers"),
        (lambda t: TabularExplainer(lender(), t).explain(t.iloc[0], "tree"), "cannot read a Pipeline"),
        (lambda t: TabularExplainer(total, data(3, 2)).explain([1, 2], "tree"), "cannot read"),
        (lambda t: TabularExplainer(total, data(3, 2)).explain([1, 2], "gradcam"), "pixels"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call(loans()[0])


@pytest.mark.parametrize("kind", [LogisticRegression, LinearSVC])
def test_numbers_as_labels_are_never_taken_for_indices(kind):
    rows = np.array([[0.0], [1.0]])
    explainer = TabularExplainer(kind().fit(rows, [1, 2]), rows)
    assert [one.target_names for one in explainer.explain_many(rows)] == [("1",), ("2",)]
    assert [one.target_names for one in explainer.explain_many(zip(rows, [1, 2], strict=True), targets="label")] == [
        ("1",),
        ("2",),
    ]
    assert explainer.explain(rows[0], target=2).target_names == ("2",)
    with pytest.raises(ValueError, match="by name"):
        explainer.explain(rows[0], target=1)
    named = kind().fit(rows, ["a", "b"])
    assert TabularExplainer(named.predict, rows).explain([1]).target_names == ("b",)
    with pytest.raises(TypeError, match="predict_proba"):
        TabularExplainer(lambda batch: named.predict(batch), rows).explain([1])


def test_tree_shap_is_checked_against_the_model():
    rows = data(100, 3)
    counts = HistGradientBoostingRegressor(loss="poisson", max_iter=5).fit(rows, np.exp(rows[:, 0]))
    result = TabularExplainer(counts, rows).explain(rows[0], "tree")
    assert (result.output, result.prediction.exp().item()) == ("log output", pytest.approx(counts.predict(rows[:1])[0]))
    with pytest.raises(ValueError, match="do not add up"):
        TabularExplainer(IsolationForest(n_estimators=3).fit(rows), rows).explain(rows[0], "tree")
    huge = DecisionTreeRegressor().fit(data(17_000, 3), data(17_000, 1, 1))
    assert TabularExplainer(huge, rows).explain(rows[0], "tree").prediction == pytest.approx(huge.predict(rows[:1])[0])


def test_tuples_of_a_frame_are_aligned_and_integer_objects_stay_integers():
    table = pd.DataFrame({"a": pd.Series([1, 20], dtype=object), "b": [0.5, 1.5]})
    explainer = TabularExplainer(lambda rows: rows.a.astype(str).str.len() + rows.b, table)
    for rows in (table[["b", "a"]].itertuples(), table.iterrows()):
        assert [one.prediction.item() for one in explainer.explain_many(rows)] == [1.5, 3.5]


def test_lime_sees_an_outlier_and_prints_true_conditions():
    background = data(200, 2) / 1000 + 48.85
    result = TabularExplainer(lambda x: x[:, 0] > 60, background, feature_names="ab").explain([99, 48.8501], "lime")
    assert result.values[0].tolist() == pytest.approx([1, 0], abs=1e-4)
    assert result.labels[0] == "a = 99"
    assert eval(result.labels[1], {"b": 48.8501})


def test_the_model_and_the_program_keep_their_threads():
    before, seen = torch.get_num_threads(), set()
    torch.set_num_threads(2)
    TabularExplainer(lambda rows: seen.add(torch.get_num_threads()) or total(rows), data(5, 3)).explain([1, 2, 3])
    seen.add(torch.get_num_threads())
    torch.set_num_threads(before)
    assert seen == {2}
