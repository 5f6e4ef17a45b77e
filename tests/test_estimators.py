"""Estimators and boosters: one column for each class, cluster or label, and one rule for an integer target."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from sklearn.cluster import KMeans
from sklearn.datasets import load_iris, make_classification
from sklearn.ensemble import IsolationForest, RandomForestClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier
from torch.testing import assert_close

import gpuxai
from gpuxai import TabularExplainer
from tests import oracles

IRIS, SPECIES = load_iris(return_X_y=True)
BACKGROUND = IRIS[::15]


def shapley(function, row):
    """By brute force, for a function from rows to one number each."""

    def game(masks):
        means = [function(np.where(mask, row, BACKGROUND)).mean() for mask in masks.numpy()]
        return torch.tensor(np.array(means, float))

    return oracles.shapley(game, 4)


def check(found, function, row):
    assert_close(found.values[0].double(), shapley(function, row), atol=1e-6, rtol=0)


def hard_vote():
    members = [("linear", LogisticRegression(max_iter=500)), ("bayes", GaussianNB())]
    return VotingClassifier([*members, ("tree", DecisionTreeClassifier(random_state=0))])


@pytest.mark.parametrize("labels", [[0, 1, 2], [30, 10, 20], [2.0, 3.0, 1.0], ["setosa", "versicolor", "virginica"]])
def test_labels_are_explained_as_membership_whatever_their_numbers(labels):
    model, row = hard_vote().fit(IRIS, np.array(labels)[SPECIES]), IRIS[70]
    label = model.predict([row])[0]
    for given in (model, model.predict):
        found = TabularExplainer(given, BACKGROUND).explain(row)
        assert (found.target_names, found.output) == ((str(label),), "membership")
        check(found, lambda rows: model.predict(rows) == label, row)


@pytest.mark.parametrize(
    "model",
    [
        KMeans(3, n_init=1, random_state=0),
        make_pipeline(StandardScaler(), KMeans(4, n_init=1, random_state=0)),
        GaussianMixture(3, random_state=0),
        IsolationForest(n_estimators=5, random_state=0),
    ],
)
def test_clusters_are_explained_as_membership(model):
    row = IRIS[140]
    cluster = model.fit(IRIS).predict([row])[0]
    found = TabularExplainer(model.predict, BACKGROUND).explain(row)
    assert found.target_names == (str(cluster),)
    check(found, lambda rows: model.predict(rows) == cluster, row)


def test_integers_from_an_estimator_that_lists_no_classes_are_refused():
    class Rules:
        def predict(self, rows):
            return np.digitize(rows[:, 2], [2, 5])

    model = Rules()
    with pytest.raises(TypeError, match="classes_"):
        TabularExplainer(model, BACKGROUND).explain(IRIS[140])
    model.classes_ = [0, 1, 2]
    check(TabularExplainer(model, BACKGROUND).explain(IRIS[140]), lambda rows: model.predict(rows) == 2, IRIS[140])


@pytest.mark.parametrize("wrap", [lambda svc: svc, make_pipeline, lambda svc: GridSearchCV(svc, {"C": [1]}, cv=2)])
def test_pairwise_margins_become_a_score_for_each_class(wrap):
    model = wrap(SVC(decision_function_shape="ovo")).fit(IRIS, SPECIES)
    found = list(TabularExplainer(model, BACKGROUND).explain_many(IRIS[::5]))
    assert [one.targets[0] for one in found] == model.predict(IRIS[::5]).tolist()
    by_class = SVC().fit(IRIS, SPECIES).decision_function
    check(found[-1], lambda rows: by_class(rows)[:, 2], IRIS[145])


def test_tied_votes_go_to_the_class_that_predict_gives():
    rows, classes = make_classification(300, 4, n_informative=4, n_redundant=0, n_classes=5, flip_y=0.5, random_state=0)
    model = SVC(decision_function_shape="ovo").fit(rows, classes)
    is_tied = SVC().fit(rows, classes).decision_function(rows).argmax(1) != model.predict(rows)
    assert is_tied.any()
    found = TabularExplainer(model, rows[:2]).explain_many(rows[is_tied])
    assert [one.predicted.target for one in found] == model.predict(rows[is_tied]).tolist()


def test_a_tuned_threshold_decides_the_predicted_class():
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.1).fit(IRIS, SPECIES == 2)
    row = IRIS[np.abs(model.predict_proba(IRIS)[:, 1] - 0.3).argmin()]
    explainer = TabularExplainer(model, IRIS)
    assert explainer.explain(row).target_names == ("True",)
    by_predict = TabularExplainer(model.predict, IRIS).explain(row, "anchors", budget=500)
    assert explainer.explain(row, "anchors", budget=500).rule == by_predict.rule
    importance = gpuxai.permutation_importance(explainer, IRIS, SPECIES == 2)
    assert importance.score == pytest.approx(model.score(IRIS, SPECIES == 2))


TRAITS = (IRIS[:, :3] > np.median(IRIS[:, :3], 0)).astype(int)


@pytest.mark.parametrize(
    "model",
    [
        MultiOutputClassifier(LogisticRegression()),
        RandomForestClassifier(5, random_state=0),
        OneVsRestClassifier(LogisticRegression()),
        ClassifierChain(LogisticRegression()),
        xgboost.XGBClassifier(n_estimators=3),
    ],
)
@pytest.mark.parametrize("n_labels", [2, 3])
def test_several_labels_have_one_output_each(model, n_labels):
    def probability(rows):
        scores = model.predict_proba(rows)
        return scores[1][:, 1] if isinstance(scores, list) else scores[:, 1]

    model.fit(IRIS, TRAITS[:, :n_labels])
    check(TabularExplainer(model, BACKGROUND).explain(IRIS[70], target=1), probability, IRIS[70])
    found = TabularExplainer(model.predict, BACKGROUND).explain(IRIS[70], target=1)
    check(found, lambda rows: model.predict(rows)[:, 1], IRIS[70])


def test_the_margins_of_several_labels_share_no_softmax():
    model = OneVsRestClassifier(LinearSVC()).fit(IRIS, TRAITS)
    found = TabularExplainer(model, BACKGROUND, output="log_odds").explain(IRIS[70], target=1)
    check(found, lambda rows: model.decision_function(rows)[:, 1], IRIS[70])


def test_an_output_of_more_than_two_classes_has_a_column_for_each():
    outputs = np.stack([np.zeros(150, int), SPECIES + 5], 1)
    model = RandomForestClassifier(5, random_state=0).fit(IRIS, outputs)
    explainer = TabularExplainer(model, BACKGROUND)
    assert explainer.class_names == ("label 0", "label 1 = 5", "label 1 = 6", "label 1 = 7")
    found = explainer.explain(IRIS[140], target="label 1 = 7")
    check(found, lambda rows: model.predict_proba(rows)[1][:, 2], IRIS[140])


@pytest.mark.parametrize(
    ("settings", "labels", "units", "pick"),
    [
        ({"objective": "reg:squarederror"}, IRIS[:, 0], "raw", lambda y: y),
        ({"objective": "binary:logistic"}, SPECIES == 2, "raw", lambda y: y),
        ({"objective": "multi:softprob", "num_class": 3}, SPECIES, "raw", lambda y: y[:, 2]),
        ({"objective": "multi:softmax", "num_class": 3}, SPECIES, "membership", lambda y: y == 2),
    ],
)
def test_an_xgboost_booster(settings, labels, units, pick):
    frame = pd.DataFrame(IRIS, columns=list("abcd"))
    booster = xgboost.train(settings, xgboost.DMatrix(frame, labels), 4)
    for given in (booster, booster.predict):
        found = TabularExplainer(given, frame[::15]).explain(frame.iloc[140])
        assert found.output == units
        check(found, lambda rows: pick(booster.predict(xgboost.DMatrix(rows, feature_names=list("abcd")))), IRIS[140])


def test_a_lightgbm_booster():
    booster = lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(IRIS, SPECIES == 2), 4)
    found = TabularExplainer(booster, BACKGROUND, class_names=["other", "virginica"]).explain(IRIS[0])
    assert (found.target_names, found.output) == (("other",), "raw")
    check(found, lambda rows: 1 - booster.predict(rows), IRIS[0])


def classifier(labels):
    return LogisticRegression().fit(IRIS, np.array(labels)[(SPECIES == 2).astype(int)])


@pytest.mark.parametrize("class_names", [None, ["other", "virginica"]])
def test_a_number_that_is_a_label_and_another_index_is_refused_everywhere(class_names, tmp_path):
    explainer = TabularExplainer(classifier([1, 2]), BACKGROUND, class_names=class_names)
    found = explainer.explain(IRIS[140])
    found.save(tmp_path / "row.safetensors")
    calls = [
        lambda target: explainer.explain(IRIS[140], target=target),
        lambda target: explainer.explain(IRIS[140], target=[target]),
        lambda target: next(explainer.explain_many(IRIS[140:], targets=target)),
        lambda target: found.top(target=target),
        lambda target: found.settled(target),
        lambda target: found.plot(target, path=tmp_path / "row.png"),
        lambda target: found.to_shap(target),
        lambda target: gpuxai.load(tmp_path / "row.safetensors").top(target=target),
        lambda target: gpuxai.summarise([found], target=target),
    ]
    for call in calls:
        for ambiguous in (1, np.int64(1), torch.tensor(1)):
            with pytest.raises(ValueError, match="by name"):
                call(ambiguous)
        call(2)
    assert found.top(target=2) == found.top(target=found.targets[0]) == found.top(target=found.predicted.target)
    assert gpuxai.summarise([found], target=0).target == explainer.class_names[0]
    assert gpuxai.summarise([found]).target == explainer.class_names[1]
    assert explainer.class_names[1] in repr(found)
    found.waterfall(path=tmp_path / "row.png")


def test_a_datasets_label_is_a_label():
    explainer = TabularExplainer(classifier([1, 2]), BACKGROUND, class_names=["other", "virginica"])
    found = explainer.explain_many([(IRIS[0], 1), (IRIS[0], 2)], targets="label")
    assert [one.target_names for one in found] == [("other",), ("virginica",)]
    with pytest.raises(ValueError, match="not one of the model's classes"):
        list(explainer.explain_many([(IRIS[0], 0)], targets="label"))
    labels = np.where(SPECIES == 2, 2, 1)
    assert gpuxai.permutation_importance(explainer, IRIS, labels).score == explainer.model.score(IRIS, labels)


@pytest.mark.parametrize("objective", ["binary:logitraw", "reg:logistic"])
def test_an_xgboost_estimators_objective_says_what_it_gives(objective):
    kind = xgboost.XGBClassifier if objective.startswith("binary") else xgboost.XGBRegressor
    model = kind(n_estimators=3, objective=objective).fit(IRIS, SPECIES == 2)
    found = TabularExplainer(model, BACKGROUND, output="log_odds").explain(IRIS[140])
    assert found.prediction.item() == pytest.approx(model.predict(IRIS[140:141], output_margin=True)[0], abs=1e-5)
