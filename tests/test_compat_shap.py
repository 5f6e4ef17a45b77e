"""The shap front end, run beside shap itself."""

import pickle

import numpy as np
import pandas as pd
import pytest
import shap as peer
import torch
from matplotlib import pyplot
from shap.utils._legacy import DenseData
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_diabetes, load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from gpuxai.compat import shap


@pytest.fixture(autouse=True)
def _peer_seeded():
    state = np.random.get_state()
    np.random.seed(0)
    yield
    np.random.set_state(state)
    pyplot.close("all")


def network(n_features, seed=0):
    rng = np.random.default_rng(seed)
    first, second = rng.normal(size=(n_features, 8)) / n_features**0.5, rng.normal(size=8)
    return lambda rows: 1 / (1 + np.exp(-np.tanh(rows @ first) @ second))


def table(n_rows, n_features, seed=1):
    return np.random.default_rng(seed).normal(size=(n_rows, n_features))


def error(values, truth):
    return ((values - truth) ** 2).sum() / (truth**2).sum()


def assert_same(workflow, atol=1e-7):
    for ours, theirs in zip(workflow(shap), workflow(peer), strict=True):
        assert type(ours) is type(theirs)
        assert np.shape(ours) == np.shape(theirs)
        assert np.asarray(ours).dtype == np.asarray(theirs).dtype
        np.testing.assert_allclose(ours, theirs, atol=atol)


@pytest.mark.parametrize("link", ["identity", "logit"])
def test_a_classifier_of_flowers(link):
    rows, labels = load_iris(return_X_y=True, as_frame=True)
    model = LogisticRegression(max_iter=500).fit(rows, labels)

    def workflow(shap):
        explainer = shap.KernelExplainer(model.predict_proba, shap.sample(rows, 20), link=link)
        one, many = explainer.shap_values(rows.iloc[70], nsamples=100), explainer.shap_values(rows[::50], silent=True)
        assert shap.force_plot(explainer.expected_value[0], one[:, 0], rows.iloc[70], link=link).html()
        called = explainer(rows[::50], silent=True)
        assert isinstance(called, peer.Explanation)
        assert called.feature_names == list(rows.columns)
        return explainer.expected_value, one, many, called.values, called.base_values, called.data

    assert_same(workflow)
    shap.plots.waterfall(shap.KernelExplainer(model.predict_proba, rows, link=link)(rows.iloc[3])[:, 0], show=False)
    assert any("petal length" in label.get_text() for label in pyplot.gcf().axes[0].get_yticklabels())


def test_predicted_labels_are_explained_as_numbers():
    rows, labels = load_iris(return_X_y=True)
    model = LogisticRegression(max_iter=500).fit(rows, 10 * labels)
    assert_same(lambda shap: [shap.KernelExplainer(model.predict, rows[::15]).shap_values(rows[120])])


def test_a_regressor_with_a_kmeans_background():
    rows, progress = load_diabetes(return_X_y=True, as_frame=True)
    rows = rows.iloc[:60, :6]
    model = KNeighborsRegressor().fit(rows, progress[:60])

    def workflow(shap):
        explainer = shap.KernelExplainer(model.predict, shap.kmeans(rows, 4))
        values = explainer.shap_values(rows[:3], silent=True)
        return explainer.expected_value, values, explainer(rows[:3], silent=True).base_values

    assert_same(workflow)


@pytest.mark.parametrize("column", [np.s_[:], np.s_[:, None]])
def test_a_plain_function_gets_arrays_from_a_frame(column):
    rows = pd.DataFrame(table(9, 3), columns=list("abc")).assign(d=np.arange(9))

    def workflow(shap):
        explainer = shap.KernelExplainer(lambda x: (x[:, 0] * x[:, 3] + x[:, 1])[column], rows.median())
        return explainer.expected_value, explainer.shap_values(rows, silent=True), explainer.shap_values(rows.values[0])

    assert_same(workflow)


def test_groups_keep_their_order_and_weights():
    def background():
        groups = [np.array([3, 4]), np.array([0]), np.array([2, 1])]
        return DenseData(table(3, 5), ["c", "a", "b"], groups, np.array([1.0, 2, 5]))

    ours = shap.KernelExplainer(network(5), background())(row := table(1, 5, 2))
    assert ours.feature_names == ["c", "a", "b"]
    np.testing.assert_allclose(ours.values[0], peer.KernelExplainer(network(5), background()).shap_values(row[0]))


@pytest.mark.parametrize("k", [1, 3, 6, 20])
def test_an_explicit_number_of_features_is_shaps_own(k):
    def workflow(shap):
        explainer = shap.KernelExplainer(network(9), table(4, 9))
        return [explainer.shap_values(table(6, 9, 2), l1_reg=f"num_features({k})", silent=True)]

    assert_same(workflow)


@pytest.mark.parametrize("link", ["identity", "logit"])
def test_sampled_values_approach_shaps_exact_ones(link):
    model, background, row = network(13), table(12, 13), table(1, 13, 2)[0]
    truth = peer.KernelExplainer(model, background, link=link).shap_values(row, nsamples=1 << 13, l1_reg=False)
    explainer = shap.KernelExplainer(model, background, link=link)
    for values in (explainer.shap_values(row), explainer.shap_values(row, nsamples=600)):
        assert 0 < error(values, truth) < 0.01
        assert values.sum() == pytest.approx(truth.sum())


def test_segments_of_an_image_as_rows():
    weights = np.random.default_rng(0).normal(size=(12, 30)) * 0.8 ** np.arange(12)[:, None]

    def classify(masks):
        odds = np.exp(masks @ weights)
        return odds / odds.sum(1, keepdims=True)

    def explain(shap, nsamples):
        explainer = shap.KernelExplainer(classify, np.zeros((1, 12)))
        return explainer.shap_values(np.ones((1, 12)), nsamples=nsamples, l1_reg=False, silent=True)

    truth, best = explain(peer, 1 << 12), classify(np.ones((1, 12))).argmax()
    ours, theirs = explain(shap, 200), explain(peer, 200)
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours.sum(1), truth.sum(1), atol=1e-9)
    assert error(ours, truth) < 0.1
    assert 2.5 * error(ours[..., best], truth[..., best]) < error(theirs[..., best], truth[..., best])


@pytest.mark.usefixtures("fast_bfloat16")
@pytest.mark.parametrize("link", ["identity", "logit"])
def test_segments_may_run_in_16_bits_behind_numpy(link, monkeypatch):
    monkeypatch.setattr("gpuxai.compat.shap.kernel.SURROGATE_WORK", 1)
    layer, seen = torch.nn.Linear(10, 1), set()

    def predict(masks):
        scores = layer(torch.from_numpy(masks).float()).sigmoid()
        seen.add(scores.dtype)
        return scores.numpy()

    def explain(**options):
        return shap.KernelExplainer(predict, np.zeros((1, 10)), link=link, **options).shap_values

    exact = explain(precision="full")(np.ones(10))
    assert seen == {torch.float32}
    assert error(explain()(np.ones(10), nsamples=200), exact) < 1e-3
    assert torch.bfloat16 in seen


def test_no_feature_is_cut_or_rounded_away():
    def explain(background, row):
        return shap.KernelExplainer(lambda rows: rows.sum(1), background).shap_values(row)

    np.testing.assert_allclose(explain(np.zeros((1, 30)), np.full(30, 2.0)), 2)
    np.testing.assert_allclose(explain(np.zeros((2, 3), int), np.full(3, 0.9)), 0.9)
    np.testing.assert_allclose(explain(np.full((1, 2), 1e6), np.array([1e6 + 5, 1e6])), [5, 0])


def test_a_pipeline_gets_its_frame_and_columns_are_matched_by_name():
    rows = pd.DataFrame({"town": list("xyzxyz"), "age": [1, 5, 2, 7, 3, 9], "size": np.linspace(0, 1, 6)})
    encode = make_column_transformer((OneHotEncoder(), ["town"]), ("passthrough", ["age"]))
    model = make_pipeline(encode, LogisticRegression()).fit(rows, [0, 1, 0, 1, 0, 1])
    explainer = shap.KernelExplainer(model.predict_proba, rows)
    values = explainer.shap_values(rows)
    np.testing.assert_allclose(values.sum(1) + explainer.expected_value, model.predict_proba(rows))
    np.testing.assert_allclose(values[:, 2], 0, atol=1e-12)
    np.testing.assert_allclose(explainer.shap_values(rows[["age", "size", "town"]]), values[:, [1, 2, 0]])
    np.testing.assert_allclose(pickle.loads(pickle.dumps(explainer)).shap_values(rows), values)
    with pytest.raises(ValueError, match="'size'"):
        explainer.shap_values(rows[["town", "age"]])


def test_calls_repeat_and_leave_global_randomness_alone():
    explainer, before = shap.KernelExplainer(network(20), table(5, 20)), np.random.get_state()[1].copy()
    first = explainer.shap_values(rows := table(2, 20, 2), nsamples=200)
    np.testing.assert_allclose(first[1], explainer.shap_values(rows[1], nsamples=200))
    assert (np.random.get_state()[1] == before).all()


@pytest.mark.parametrize(
    ("built", "called", "message"),
    [
        ({"keep_index": True}, {}, "keep_index"),
        ({"link": "probit"}, {}, "link"),
        ({"link": "logit"}, {}, "needs probabilities"),
        ({}, {"l1_reg": "aic"}, "l1_reg"),
        ({}, {"l1_reg": 0.1}, "l1_reg"),
        ({}, {"nsamples": 10}, "nsamples=10 .* the least is 40"),
        ({}, {"n_samples": 100}, "n_samples"),
    ],
)
def test_unsupported_options_are_named(built, called, message):
    with pytest.raises((ValueError, TypeError), match=message):
        shap.KernelExplainer(lambda rows: rows.sum(1) + 9, table(3, 20), **built).shap_values(np.ones(20), **called)


@pytest.mark.parametrize("classes", [[1, 2], [1, 2, 3], [-1, 1]])
@pytest.mark.parametrize("method", ["predict_proba", "decision_function", "predict"])
def test_outputs_are_columns_whatever_the_classes_are_called(classes, method):
    rows = table(30, 3)
    predict = getattr(LogisticRegression().fit(rows, np.array(classes)[rows[:, : len(classes)].argmax(1)]), method)

    def workflow(shap):
        explainer = shap.KernelExplainer(predict, rows[:4])
        return explainer.expected_value, explainer.shap_values(rows[4:6], silent=True)

    assert_same(workflow)


def test_columns_are_matched_by_name_over_an_array_too():
    rows = pd.DataFrame(table(8, 3), columns=list("abc"))
    model = LogisticRegression().fit(rows, np.arange(8) % 2)
    for explainer in (
        shap.KernelExplainer(model.decision_function, rows.values),
        shap.KernelExplainer(network(3), rows.values, feature_names=rows.columns),
    ):
        np.testing.assert_allclose(explainer.shap_values(rows[list("bca")]), explainer.shap_values(rows)[:, [1, 2, 0]])


def test_columns_without_names_are_matched_by_place():
    bare = pd.DataFrame(table(4, 3))
    named = bare.set_axis(list("abc"), axis=1)
    for background, rows in ((named, bare), (bare, named), (named, bare.iloc[0])):
        ours = shap.KernelExplainer(network(3), background).shap_values(rows, silent=True)
        theirs = peer.KernelExplainer(network(3), np.asarray(background)).shap_values(np.asarray(rows), silent=True)
        np.testing.assert_allclose(ours, theirs, atol=1e-9)
