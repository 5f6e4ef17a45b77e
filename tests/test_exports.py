"""to_shap, judged by shap's own plots."""

import numpy as np
import pandas as pd
import pytest
import shap
import torch
from matplotlib import pyplot
from sklearn.linear_model import LogisticRegression

import gpuxai
from gpuxai.io.exports import to_shap

ROWS = pd.DataFrame({"age": [1.0, 5, 2, 7, np.nan, 9], "town": list("xyzxyz"), "size": [3, 1, 4, 1, 5, 9]})
TEXTS = ["  good film, <b>good</b> cast!", "a bad one"]


@pytest.fixture(autouse=True)
def _closed():
    yield
    pyplot.close("all")


def logits(rows):
    score = rows["age"].fillna(0) - 4 + (rows["town"] == "x") - 0.1 * rows["size"]
    return np.stack([0 * score, score, -score], 1)


def sentiment(texts):
    score = np.array([text.count("good") - 2.0 * text.count("bad") for text in texts])
    return np.stack([0 * score, score, -score], 1)


def ticks():
    return " ".join(label.get_text() for label in pyplot.gcf().axes[0].get_yticklabels())


def table_explainer(n_classes, output="probability"):
    names = ["no", "yes", "maybe"][:n_classes]
    return gpuxai.TabularExplainer(lambda rows: logits(rows)[:, :n_classes], ROWS, output=output, class_names=names)


def test_rows_feed_the_waterfall_bar_and_beeswarm():
    found = list(table_explainer(3).explain_many(ROWS, targets="yes"))
    many = to_shap(iter(found))
    np.testing.assert_allclose(many[:, "age"].values, [one.values[0, 0] for one in found])
    for one in (many[1], found[1].to_shap()):
        shap.plots.waterfall(one, show=False)
        assert "y = town" in ticks()
        pyplot.close()
    for plot in (shap.plots.bar, shap.plots.beeswarm):
        plot(many, show=False)
        assert "size" in ticks()
        pyplot.close()


@pytest.mark.parametrize("n_rows", [1, 2, 3, 6])
def test_several_targets_are_a_last_axis(n_rows):
    found = list(table_explainer(3).explain_many(ROWS[:n_rows], targets=[[2, 1]] * n_rows))
    many = to_shap(found)
    assert many.shape == (n_rows, 3, 2)
    for one in (many[0, :, "yes"], found[0].to_shap()[:, "yes"], found[0].to_shap("yes"), to_shap(found, 1)[0]):
        np.testing.assert_allclose(one.values, found[0].values[1])
        assert one.base_values == found[0].base[1]
        assert list(one.feature_names) == list(ROWS.columns)


@pytest.mark.parametrize("output", ["probability", "log_odds"])
def test_either_class_of_two_is_turned_to_one(output):
    explainer = table_explainer(2, output)
    found = list(explainer.explain_many(ROWS))
    assert {one.targets for one in found} == {(0,), (1,)}
    for target, asked in ((None, 1), ("no", 0)):
        turned, direct = to_shap(found, target), to_shap(explainer.explain_many(ROWS, targets=asked))
        np.testing.assert_allclose(turned.values, direct.values, atol=1e-9)
        np.testing.assert_allclose(turned.base_values, direct.base_values)


def test_what_would_mislead_is_refused():
    found = list(table_explainer(3).explain_many(ROWS))
    with pytest.raises(ValueError, match="different targets"):
        to_shap(found)
    with pytest.raises(ValueError, match="not explained"):
        to_shap(found, "no")
    with pytest.raises(ValueError, match="output"):
        to_shap([found[0], table_explainer(3, "raw").explain(ROWS[:1], target=2)])
    with pytest.raises(TypeError, match="at least one"):
        to_shap([])


@pytest.mark.parametrize("features", ["words", "bag"])
@pytest.mark.parametrize("targets", [None, 1, [[1, 2]] * 3, [[1, 2], [2, 1], [1, 2]]])
def test_texts_feed_the_text_plot(features, targets):
    explainer = gpuxai.TextExplainer(sentiment, features=features, class_names=["flat", "glad", "sad"])
    found = list(explainer.explain_many([*TEXTS, "so bad too"], targets=targets))
    for some in (found, found[1:], found[:2], found[:1]):
        many = to_shap(some)
        for place, one in enumerate(some):
            assert "".join(many[place].data) == one.input.text
            np.testing.assert_allclose(many[place].values.sum(0), one.values.sum(1).squeeze(), atol=1e-9)
        assert shap.plots.text(many, display=False).count("cast" if some[0] is found[0] else "too") > 0
    page = shap.plots.text(found[0].to_shap(), display=False)
    assert "cast" in page
    assert "<b>good" not in page


def test_unread_text_gets_nothing():
    found = gpuxai.TextExplainer(sentiment, max_length=2).explain("very good but bad", target=1).to_shap()
    assert list(found.data) == ["very ", "good", " but bad"]
    np.testing.assert_allclose(found.values, [0, 1, 0], atol=1e-9)


@pytest.mark.parametrize("targets", [None, 0, [[0, 2]] * 2])
def test_images_feed_the_image_plot(image, targets):
    explainer = gpuxai.ImageExplainer(
        lambda x: x[:, :, :8].mean((2, 3)), segments="grid", n_segments=4, fill="black", class_names=list("rgb")
    )
    images = [image * torch.tensor(tint)[:, None, None] for tint in ([1, 0.5, 0.5], [0.5, 0.5, 1])]
    found = list(explainer.explain_many(images, targets=targets, workers=0))
    many = to_shap(found)
    np.testing.assert_allclose(many.values[1, :8].sum((0, 1, 2)), found[1].values.sum(1).squeeze(), atol=1e-6)
    shap.plots.image(many, show=False)
    titles = [axes.get_title() for axes in pyplot.gcf().axes if axes.get_title()]
    assert titles == ([] if targets == 0 else ["r", "b"])
    shap.plots.image(found[0].to_shap(), show=False)
    assert (pyplot.gcf().axes[0].images[0].get_array() == found[0].input.numpy()).all()
    pyplot.figure()
    shap.plots.waterfall(found[0].to_shap(0, pixels=False), show=False)
    assert "region 1" in ticks()


@pytest.mark.parametrize("total", [0, 1])
def test_a_mirrored_row_still_sums_to_its_output(total, tmp_path):
    def scores(rows):
        score = logits(rows)[:, 1]
        return np.stack([total - score, score], 1)

    explanations = list(gpuxai.TabularExplainer(scores, ROWS).explain_many(ROWS))
    assert {one.targets for one in explanations} == {(0,), (1,)}
    explanations[0].save(tmp_path / "first")
    exported = to_shap([gpuxai.load(tmp_path / "first"), *explanations[1:]])
    np.testing.assert_allclose(exported.values.sum(1) + exported.base_values, scores(ROWS)[:, 1])


@pytest.mark.parametrize("classes", [[1, 2], [-1, 1], [3, 7]])
def test_mixed_classes_are_turned_to_the_second_whatever_their_labels(classes):
    rows = np.random.default_rng(0).normal(size=(20, 3))
    model = LogisticRegression().fit(rows, np.where(rows[:, 0] > 0, *classes))
    explanations = list(gpuxai.TabularExplainer(model, rows).explain_many(rows))
    assert {one.targets for one in explanations} == {(0,), (1,)}
    exported = to_shap(explanations)
    totals = exported.values.sum(1) + exported.base_values
    np.testing.assert_allclose(totals, model.predict_proba(rows)[:, 1], atol=1e-6)
