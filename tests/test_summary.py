from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.inspection import permutation_importance
from sklearn.metrics import roc_auc_score

import gpuxai
from gpuxai import TabularExplainer, TextExplainer
from gpuxai.summary import submodular_pick
from tests.models import lender, loans, sentiment
from tests.test_tables import curved, data


def test_importance_is_the_mean_absolute_value_with_its_standard_error():
    rows, slopes = data(40, 3), np.array([1.0, -3, 0.5])
    summary = gpuxai.summarise(TabularExplainer(lambda x: x @ slopes, rows, feature_names="abc").explain_many(rows))
    sizes = np.abs((rows - rows.mean(0)) * slopes)
    np.testing.assert_allclose(summary.importance, sizes.mean(0))
    np.testing.assert_allclose(summary.stderr, sizes.std(0, ddof=1) / 40**0.5)
    assert list(summary.to_frame().index) == [ranked.name for ranked in summary.top()] == ["b", "a", "c"]
    assert len(summary) == 40


def test_two_classes_face_one_way_and_every_figure_draws(tmp_path):
    table, _ = loans()
    table.loc[3, "rate"] = np.nan
    explainer = TabularExplainer(lender(), table[:20])
    mixed, fixed = (gpuxai.summarise(explainer.explain_many(table[:30], targets=target)) for target in (None, "good"))
    assert mixed.target == "good"
    other = gpuxai.summarise(explainer.explain_many(table[:30], targets="bad"))
    assert (other.target, other.mean.tolist()) == ("bad", pytest.approx((-mixed.mean).tolist()))
    torch.testing.assert_close(mixed.values, fixed.values)
    assert len(mixed.plot(path=tmp_path / "a.png").axes[0].patches) == 4
    dots = mixed.beeswarm(path=tmp_path / "b.png").axes[0].collections[0].get_offsets()
    np.testing.assert_allclose(dots[:, 0], mixed.column(mixed.top()[0].name)[0])
    for name in ("town", "rate", "age"):
        dots = mixed.dependence(name, colour="owner", path=tmp_path / "c.png").axes[0].collections[0].get_offsets()
    assert dots[:, 0].tolist() == table.age[:30].tolist()


def test_signed_views_refuse_a_mixture_of_classes():
    rows = data(9, 3)
    explanations = list(TabularExplainer(lambda x: x, rows).explain_many(rows))
    with pytest.raises(ValueError, match="several classes"):
        gpuxai.summarise(explanations).beeswarm()
    with pytest.raises(ValueError, match="no explanations"):
        gpuxai.summarise([])
    with pytest.raises(ValueError, match="differ"):
        gpuxai.summarise([*explanations, TextExplainer(sentiment).explain("good")])


def test_the_words_of_a_corpus_and_the_texts_that_cover_them():
    texts = ["good film", "A good Film", "bad bad film", "a bad one", "😍 film"]
    summary = gpuxai.summarise(TextExplainer(sentiment).explain_many(texts))
    assert [(ranked.name, round(ranked.mean, 6), ranked.n_inputs) for ranked in summary.top(2)] == [
        ("good", 2, 2),
        ("bad", -1.5, 2),
    ]
    assert {texts[index][-8:] for index in summary.pick(3, 1)} == {"ood film", "bad film", "😍 film"}


def test_the_pick_takes_what_is_not_yet_covered():
    assert submodular_pick([{"a": 4, "b": 1}, {"a": -4, "b": 1, "c": 0.1}, {"d": 1}, {"e": 0}], 9) == [1, 2, 0, 3]


@pytest.mark.parametrize("kind", [RandomForestClassifier, RandomForestRegressor])
def test_permutation_importance_agrees_with_scikit_learn(kind, tmp_path):
    rows = data(400, 4)
    labels = np.where(curved(rows) > 0, 7, -1) if kind is RandomForestClassifier else curved(rows)
    model = kind(5, random_state=0).fit(rows[:200], labels[:200])
    ours = gpuxai.permutation_importance(TabularExplainer(model, rows[:1]), rows[200:], labels[200:], repeats=40)
    theirs = permutation_importance(model, rows[200:], labels[200:], n_repeats=40, random_state=0)
    assert ours.score == pytest.approx(model.score(rows[200:], labels[200:]))
    assert (np.abs(ours.values.numpy() - theirs.importances_mean) < 5 * ours.stderr.numpy()).all()
    np.testing.assert_allclose(ours.stderr, theirs.importances_std / 40**0.5, rtol=0.5)
    np.testing.assert_allclose(ours.gini, model.feature_importances_)
    assert len(ours.plot(path=tmp_path / "both.png").axes) == 2
    assert "Gini" in repr(ours)


def test_groups_are_shuffled_together_under_any_metric():
    rows = data(300, 3)
    rows[:, 1] = rows[:, 0]

    def model(x):
        return x[:, 0] - x[:, 1] + x[:, 2]

    explainer = TabularExplainer(model, rows, groups={"twins": [0, 1]})
    importance = gpuxai.permutation_importance(explainer, rows, rows[:, 2] > 0, metric=roc_auc_score)
    assert importance.names == ("twins", "feature 2")
    assert importance.values.tolist() == pytest.approx([0, 0.5], abs=0.05)


def test_permuted_frames_are_aligned_and_labels_are_checked():
    table, labels = loans()
    explainer = TabularExplainer(lender(), table[:5])
    importance = gpuxai.permutation_importance(explainer, table.iloc[:, ::-1].assign(extra=1), labels)
    assert importance.names[importance.values.argmax()] == "age"
    encoded = explainer.model[-1].feature_importances_  # three towns, then age, rate and owner
    assert importance.gini.tolist() == pytest.approx([*encoded[3:5], encoded[:3].sum(), encoded[5]])
    with pytest.raises(ValueError, match="not all classes"):
        gpuxai.permutation_importance(explainer, table, table.age)


def test_a_method_of_the_users_keeps_its_name_and_spends_no_budget():
    rows = data(9, 12)
    explanation = TabularExplainer(curved, rows).explain(rows[0], budget=100)
    assert "(budget spent)" in repr(explanation)

    def first_line(**changes):
        return repr(replace(explanation, record=replace(explanation.record, **changes))).splitlines()[0]

    calls = f"12 features, {explanation.n_evals} model calls"
    assert first_line(method="LeaveOneOut", estimator="custom") == f"Explanation: LeaveOneOut, {calls}"
    assert first_line(method="integrated_gradients").startswith("Explanation: Integrated gradients,")
