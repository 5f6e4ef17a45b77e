"""The workflows that lime teaches, under both imports. lime's long runs are the yardstick for values."""

import subprocess
import sys
import types

import lime.lime_image
import lime.lime_tabular
import lime.lime_text
import lime.submodular_pick
import lime.wrappers.scikit_image
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import skimage.segmentation
from matplotlib import pyplot
from sklearn.datasets import load_diabetes, load_iris
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline

import gpuxai.compat.lime as ours
from gpuxai.compat.lime.quickshift import quickshift
from gpuxai.compat.lime.wrappers.scikit_image import SegmentationAlgorithm

GRID = np.arange(9).reshape(3, 3).repeat(4, 0).repeat(4, 1)
PICTURE = np.random.default_rng(0).integers(60, 256, (12, 12, 3), np.uint8)
REVIEWS = ["a good, warm film", "good fun and good songs", "a dull film", "dull and bad", "bad songs", "warm fun"]
REVIEW = "Not a dull film: good songs, good fun -- and bad jokes!"


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def both(workflow, samples, peer_samples):
    return workflow(ours, samples), workflow(lime, peer_samples)


def assert_alike(mine, theirs, share):
    """The same types, shapes and features, with weights within sampling error or a share of the greatest."""
    assert list(mine.local_exp) == list(theirs.local_exp)
    for label, weights in theirs.local_exp.items():
        assert list(map(type, mine.local_exp[label][0])) == list(map(type, weights[0]))
        margin = max(share * abs(weights[0][1]), 5 * float(mine.native.stderr.max()))
        assert dict(mine.local_exp[label]) == pytest.approx(dict(weights), abs=margin)
        assert mine.intercept[label] == pytest.approx(theirs.intercept[label], abs=3 * margin)
        sizes = [abs(weight) for _, weight in mine.local_exp[label]]
        assert sizes == sorted(sizes, reverse=True)
    assert mine.top_labels == getattr(theirs, "top_labels", None)
    assert isinstance(mine.score, float)
    assert mine.score == pytest.approx(theirs.score, abs=0.05)
    assert mine.local_pred.shape == theirs.local_pred.shape
    assert mine.local_pred == pytest.approx(theirs.local_pred, rel=0.1)


def classify(images):
    assert isinstance(images, np.ndarray)
    pixels = images[:, 1::4, 1::4].reshape(len(images), -1) / (255 if images.dtype == np.uint8 else 1)
    scores = np.exp(pixels @ np.random.default_rng(1).normal(0, 0.3, (pixels.shape[1], 6)))
    return scores / scores.sum(1, keepdims=True)


def explain_picture(image=PICTURE, predict=classify, package=ours, **options):
    options = {"segmentation_fn": lambda image: GRID} | options
    return package.lime_image.LimeImageExplainer(random_state=0).explain_instance(image, predict, **options)


@pytest.fixture(scope="module")
def sentiment():
    return make_pipeline(TfidfVectorizer(), LogisticRegression(C=30)).fit(REVIEWS, [1, 1, 0, 0, 0, 1]).predict_proba


@pytest.fixture(scope="module")
def iris():
    data = load_iris()
    return data, LogisticRegression(max_iter=500).fit(data.data, data.target).predict_proba


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (PICTURE, {"hide_color": 0, "top_labels": 3}),
        (PICTURE / 255, {"labels": (4, 0), "top_labels": None}),
        (PICTURE[:, :, 0], {"hide_color": (255, 0, 0), "top_labels": 1, "num_features": 2}),
    ],
    ids=["black", "segment means", "grey"],
)
def test_image_workflow(image, options):
    mine, theirs = both(lambda p, n: explain_picture(image, package=p, num_samples=n, **options), 1000, 6000)
    assert mine.native.record.stop == "enumerated"
    assert_alike(mine, theirs, 0.05)
    np.testing.assert_array_equal(mine.image, theirs.image, strict=True)
    theirs.local_exp, label = mine.local_exp, next(iter(mine.local_exp))
    middle = abs(mine.local_exp[label][1][1])
    for view in (
        {},
        {"hide_rest": True, "num_features": 2},
        {"positive_only": False, "num_features": 10},
        {"positive_only": False, "hide_rest": True, "min_weight": middle},
        {"positive_only": False, "negative_only": True, "min_weight": middle / 2},
    ):
        for one, other in zip(*(result.get_image_and_mask(label, **view) for result in (mine, theirs)), strict=True):
            np.testing.assert_array_equal(one, other, strict=True)
    with pytest.raises(KeyError, match="not explained"):
        mine.get_image_and_mask(77)
    with pytest.raises(ValueError, match="negative_only"):
        mine.get_image_and_mask(label, negative_only=True)


def test_sampled_image_weights_approach_limes_long_run():
    cells = np.arange(16).reshape(4, 4).repeat(3, 0).repeat(3, 1)
    options = {"hide_color": 0, "top_labels": 2, "segmentation_fn": lambda image: cells}
    mine, theirs = both(lambda p, n: explain_picture(package=p, num_samples=n, **options), 300, 6000)
    assert mine.native.record.estimator == "surrogate"
    assert_alike(mine, theirs, 0.07)


def test_the_default_segments_are_limes(photo):
    options = {"segmentation_fn": None, "predict": lambda images: classify(images[:, ::8, ::8])}
    mine, theirs = both(lambda p, n: explain_picture(np.array(photo), package=p, num_samples=n, **options), 64, 10)
    np.testing.assert_array_equal(mine.segments, theirs.segments, strict=True)
    with pytest.warns(UserWarning, match="cuts this image into only"):
        explain_picture(segmentation_fn=None)


def test_quickshift_is_scikit_images(photo):
    pixels, noise = np.array(photo)[:, :50], np.random.default_rng(0).random((40, 5, 3))
    for image in (pixels, pixels / 127.5 - 1, pixels * 1.0, np.float32(pixels / 255), 0 * pixels, noise):
        expected = skimage.segmentation.quickshift(image, ratio=0.2, kernel_size=4, max_dist=200)
        np.testing.assert_array_equal(quickshift(image), expected)


def test_segmentation_algorithms_are_limes(photo):
    for name, options in {"slic": {"n_segments": 9}, "quickshift": {"kernel_size": 1}, "felzenszwalb": {}}.items():
        theirs = lime.wrappers.scikit_image.SegmentationAlgorithm(name, **options)
        assert (SegmentationAlgorithm(name, **options)(np.array(photo)) == theirs(np.array(photo))).all()
    assert SegmentationAlgorithm("quickshift", random_seed=3).target_params == {"rng": 3}
    with pytest.raises(TypeError, match="n_segment'"):
        SegmentationAlgorithm("slic", n_segment=5)


@pytest.mark.parametrize("segments", [GRID + 1, 10 * GRID + 10])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_the_last_segment_gets_its_credit_under_its_own_id(segments, channels):
    batches = []

    def corner(images):
        batches.append(images)
        return np.stack([1 - images[:, -1, -1, 0], images[:, -1, -1, 0]], 1)

    options = {"segmentation_fn": lambda image: segments, "hide_color": 0, "batch_size": 7}
    result = explain_picture(np.ones((12, 12, channels)), corner, **options)
    assert result.local_exp[1][0] == (segments.max(), pytest.approx(1))
    assert (result.get_image_and_mask(1, num_features=1)[1] == (segments == segments.max())).all()
    assert {(batch.shape[1:], batch.dtype.name) for batch in batches} == {((12, 12, channels), "float64")}
    assert max(map(len, batches)) == 7
    assert sum(map(len, batches)) <= 512 + 12


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({}, {}),
        ({"kernel_width": 50}, {"num_features": 2, "top_labels": 2}),
        ({"bow": False, "feature_selection": "none"}, {"labels": [0], "num_features": 2}),
        ({"split_expression": str.split, "bow": False, "mask_string": "dull"}, {"num_features": 20}),
    ],
    ids=["defaults", "two words", "positions", "tokenizer"],
)
def test_text_workflow(sentiment, options, call):
    def workflow(package, samples):
        explainer = package.lime_text.LimeTextExplainer(class_names=["pan", "rave"], random_state=0, **options)
        return explainer.explain_instance(REVIEW, sentiment, num_samples=samples, **call)

    mine, theirs = both(workflow, 5000, 8000)
    assert_alike(mine, theirs, 0.06)
    label = mine.available_labels()[0]
    assert mine.available_labels() == theirs.available_labels()
    assert mine.class_names == theirs.class_names
    np.testing.assert_array_equal(mine.predict_proba, theirs.predict_proba, strict=True)
    theirs.local_exp = mine.as_map()
    for view in ({}, {"positions": True}):
        assert mine.as_list(label, **view) == theirs.as_list(label, **view)


@pytest.mark.parametrize(
    "options",
    [{}, {"bow": False}, {"char_level": True}, {"char_level": True, "bow": False}, {"split_expression": r"[,!]"}],
)
def test_the_model_reads_the_texts_that_lime_writes(options):
    def texts_read(package, samples):
        read = set()

        def predict(texts):
            read.update(texts)
            return np.array([[0, sum(map(ord, text))] for text in texts])

        explainer = package.lime_text.LimeTextExplainer(random_state=0, **options)
        explainer.explain_instance("a, é a!"[: 4 if options.get("char_level") else None], predict, num_samples=samples)
        return read

    mine, theirs = both(texts_read, 500, 500)
    assert mine == theirs


def test_no_script_or_emoji_is_lost_unless_limes_expression_is_asked_for():
    def angry(texts):
        return np.array([[0, float("😡" in text) + 0.1 * ("ok" in text)] for text in texts])

    text = "ok नमस्ते 很好😡"
    result = ours.LimeTextExplainer().explain_instance(text, angry)
    assert result.as_list()[0] == ("😡", pytest.approx(1))
    assert result.domain_mapper.indexed_string.inverse_vocab == ("ok", "नमस्ते", "很", "好", "😡")
    asked = ours.LimeTextExplainer(split_expression=r"\W+").explain_instance(text, angry)
    assert list(asked.domain_mapper.indexed_string.inverse_vocab) == lime.lime_text.IndexedString(text).inverse_vocab
    assert ours.LimeTextExplainer().explain_instance("ok", angry).as_list() == [("ok", pytest.approx(0.1))]
    with pytest.raises(ValueError, match="empty"):
        ours.LimeTextExplainer().explain_instance("", angry)


@pytest.mark.parametrize(
    ("options", "call"), [({}, {"top_labels": 2}), ({"discretizer": "decile", "kernel_width": 1}, {"num_features": 1})]
)
def test_table_workflow(iris, options, call):
    data, predict = iris

    def workflow(package, samples):
        explainer = package.lime_tabular.LimeTabularExplainer(
            data.data, feature_names=data.feature_names, class_names=data.target_names, random_state=0, **options
        )
        return explainer.explain_instance(data.data[70], predict, num_samples=samples, **call)

    mine, theirs = both(workflow, 20_000, 20_000)
    assert_alike(mine, theirs, 0.05)
    assert mine.class_names == theirs.class_names
    assert mine.predict_proba == pytest.approx(theirs.predict_proba)
    theirs.local_exp = mine.as_map()
    assert mine.as_list() == theirs.as_list()


def test_regression_workflow_with_categories():
    x, y = load_diabetes(return_X_y=True, scaled=False)
    x = np.column_stack([x[:, 2:4], x[:, 1] - 1, x[:, 0] // 30, x[:, 8] > 5])
    predict = LinearRegression().fit(x, y).predict

    def workflow(package, samples):
        explainer = package.lime_tabular.LimeTabularExplainer(
            x,
            mode="regression",
            feature_names=["bmi", "pressure", "sex", "age", "high fat"],
            class_names=["progress"],
            categorical_features=[2, 3],
            categorical_names={2: ["first", "second"]},
            random_state=0,
        )
        return explainer.explain_instance(x[0], predict, num_samples=samples)

    mine, theirs = both(workflow, 20_000, 20_000)
    assert_alike(mine, theirs, 0.05)
    assert dict(mine.as_list()).keys() == dict(theirs.as_list()).keys() >= {"sex=second", "age=1", "high fat <= 0.00"}
    assert mine.domain_mapper.feature_values == theirs.domain_mapper.feature_values
    assert mine.predicted_value == pytest.approx(theirs.predicted_value)
    assert mine.max_value - mine.min_value == pytest.approx(theirs.max_value - theirs.min_value, rel=0.15)
    assert "Predicted value" in mine.as_html()
    with pytest.raises(NotImplementedError):
        mine.available_labels()


def test_a_table_holds_only_values_that_can_occur():
    rng, seen = np.random.default_rng(0), []
    data = pd.DataFrame({"count": rng.integers(0, 50, 99), "same": 7, "flag": rng.random(99) < 0.9})

    def predict(rows):
        seen.append(rows)
        return rows.sum(1) + 99 * rows[:, 2]

    explainer = ours.LimeTabularExplainer(data, mode="regression")
    weights = dict(explainer.explain_instance(pd.Series({"flag": 1, "same": 7, "count": 3}), predict).as_list())
    rows = np.concatenate(seen)
    assert rows.dtype == np.float64
    assert (rows == rows.round()).all()
    assert (rows[:, 1] == 7).all()
    assert weights["same <= 7.00"] == 0
    assert weights["flag > 0.00"] == pytest.approx(100, rel=0.05)


def test_submodular_pick_covers_what_limes_does(sentiment, iris):
    def covered(pick):
        return {name for one in pick.sp_explanations for name, _ in one.as_list(one.available_labels()[0])}

    def workflow(package, samples):
        explainer = package.lime_text.LimeTextExplainer(random_state=0)
        options = {"method": "full", "num_exps_desired": 2, "num_samples": samples}
        return package.submodular_pick.SubmodularPick(explainer, REVIEWS, sentiment, **options)

    mine, theirs = both(workflow, 500, 500)
    assert mine.V[0] == theirs.V[0]
    assert len(covered(mine)) == len(covered(theirs))
    assert [one.top_labels for one in mine.explanations] == [one.top_labels for one in theirs.explanations]

    data, predict = iris
    explainer = ours.LimeTabularExplainer(data.data)
    pick = ours.SubmodularPick(explainer, data.data, predict, sample_size=8, num_exps_desired=3, num_features=2)
    assert (len(pick.explanations), len(set(pick.V))) == (8, 3)
    for place, picked in zip(pick.V, pick.sp_explanations, strict=True):
        alone = explainer.explain_instance(data.data[pick.indices[place]], predict, top_labels=1, num_features=2)
        label = alone.top_labels[0]
        assert dict(picked.as_list(label)) == pytest.approx(dict(alone.as_list(label)))
    with pytest.warns(UserWarning, match="sample_size|num_exps_desired"):
        assert len(ours.SubmodularPick(explainer, data.data[:2], predict).V) == 2
    with pytest.raises(TypeError, match="num_sample"):
        ours.SubmodularPick(explainer, data.data[:9], predict, "full", num_sample=5)


def test_views_show_a_users_text_as_typed(sentiment, iris, tmp_path, monkeypatch):
    explainer = ours.LimeTextExplainer(class_names=["x", "<i>$y$"], split_expression=" ")
    result = explainer.explain_instance("good a<b>c dull é", sentiment)
    page = result.as_html()
    assert "a&lt;b&gt;c" in page
    assert "a<b>c" not in page
    assert "<i>" not in page
    assert len({page, result.as_html(text=False), result.as_html(opacity=False), result.as_html([1], False)}) == 4
    result.save_to_file(tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text(encoding="utf-8") == page
    shown = []
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=shown.append, HTML=str))
    result.show_in_notebook(text=True)
    assert shown == [page]
    with pytest.raises(TypeError, match="show_all"):
        result.as_html(show_all=True)

    (axes,) = result.as_pyplot_figure(figsize=(4, 4)).axes
    bars = [(name.get_text(), bar.get_width()) for name, bar in zip(axes.get_yticklabels(), axes.patches, strict=True)]
    assert bars == result.as_list()
    assert not axes.title.get_parse_math()

    data, predict = iris
    row = ours.LimeTabularExplainer(data.data, feature_names=["<u>"] * 4).explain_instance(
        data.data[70], predict, num_features=1
    )
    counts = [row.as_html(**view).count("&lt;u&gt;") for view in ({"show_table": False}, {}, {"show_all": True})]
    assert counts == [1, 2, 5]


def test_seeds_repeat_and_leave_global_state_alone(iris, capsys):
    data, predict = iris

    def weights(**options):
        return ours.LimeTabularExplainer(data.data, **options).explain_instance(data.data[0], predict).as_list()

    before = np.random.get_state()[1].copy()
    assert weights() == weights(verbose=True) != weights(random_state=1)
    assert weights(random_state=np.random.RandomState(2)) == weights(random_state=np.random.RandomState(2))
    assert (np.random.get_state()[1] == before).all()
    assert "Label 1: intercept" in capsys.readouterr().out
    assert explain_picture(num_samples=40).local_exp != explain_picture(num_samples=40, random_seed=1).local_exp


@pytest.mark.parametrize(
    "option",
    [
        {"kernel": np.exp},
        {"feature_selection": "lasso_path"},
        {"discretize_continuous": False},
        {"discretizer": "entropy"},
        {"sample_around_instance": True},
        {"training_data_stats": {}},
        {"training_data": scipy.sparse.eye(3)},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_unsupported_option_is_named(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        ours.LimeTabularExplainer(**{"training_data": np.eye(3)} | option)


def test_an_unsupported_call_is_named(iris, sentiment):
    data, predict = iris
    table = ours.LimeTabularExplainer(data.data)
    for name, value in {"model_regressor": LinearRegression(), "distance_metric": "l1"}.items():
        for explain, arguments in (
            (table.explain_instance, (data.data[0], predict)),
            (ours.LimeTextExplainer().explain_instance, (REVIEW, sentiment)),
            (explain_picture, ()),
        ):
            with pytest.raises(NotImplementedError, match=name):
                explain(*arguments, **{name: value})
    with pytest.raises(NotImplementedError, match="sampling_method"):
        table.explain_instance(data.data[0], predict, sampling_method="lhs")
    with pytest.raises(NotImplementedError, match="predict_proba"):
        table.explain_instance(data.data[0], lambda rows: predict(rows).argmax(1), top_labels=1)
    with pytest.raises(ValueError, match="one number for each row"):
        ours.LimeTabularExplainer(data.data, "regression").explain_instance(data.data[0], predict)
    with pytest.raises(ValueError, match="channels first"):
        explain_picture(np.zeros((3, 32, 32)))
    with pytest.warns(UserWarning, match="mask_string"):
        ours.LimeTextExplainer(mask_string="_")
    with pytest.warns(UserWarning, match="training_labels"):
        ours.LimeTabularExplainer(data.data, training_labels=data.target)


def test_it_needs_neither_lime_nor_scikit_learn(pytestconfig):
    code = """
import sys
sys.path[:0] = [".", "kernels"]
sys.modules["lime"] = sys.modules["sklearn"] = None
from gpuxai.compat.lime.lime_text import LimeTextExplainer
result = LimeTextExplainer().explain_instance("a b", lambda texts: [[0, "b" in text] for text in texts])
assert result.as_list()[0][0] == "b" and result.as_html()
"""
    subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath, check=True)


@pytest.mark.parametrize("classes", [[1, 2], [1, 2, 3], [-1, 1], [-1, 0, 1]])
def test_a_label_is_a_column_whatever_the_classes_are_called(classes):
    places, rows = np.arange(6) % len(classes), np.random.default_rng(0).normal(size=(6, 3))

    def weights(labels):
        table = LogisticRegression().fit(rows, labels).predict_proba
        text = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(REVIEWS, labels).predict_proba
        options = {"labels": range(len(classes)), "num_samples": 100}
        results = [
            ours.LimeTextExplainer(bow=bow).explain_instance("dull fun", text, **options) for bow in (True, False)
        ]
        results.append(ours.LimeTabularExplainer(rows).explain_instance(rows[0], table, **options))
        return [result.as_list(label) for result in results for label in range(len(classes))]

    assert weights(np.array(classes)[places]) == weights(places)


def test_a_far_value_is_not_named_as_a_range():
    explainer = ours.LimeTabularExplainer(np.linspace(0, 1, 100)[:, None], "regression", feature_names=["x"])
    near, far = (explainer.explain_instance(np.array([x]), lambda rows: rows[:, 0]).as_list() for x in (1.1, 9))
    assert near == [("x > 0.75", pytest.approx(0.5, abs=0.03))]
    assert far == [("x=9.00", pytest.approx(8.5, abs=0.03))]


def test_a_series_is_matched_to_feature_names():
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=list("abc"))
    explainer = ours.LimeTabularExplainer(rows.values, "regression", feature_names=rows.columns)
    by_place, by_name = (
        explainer.explain_instance(row, lambda x: x @ [1, 2, 3], num_samples=100).as_list()
        for row in (rows.values[0], rows.iloc[0][::-1])
    )
    assert by_name == by_place


def test_categorical_names_are_not_dropped_in_silence():
    with pytest.warns(UserWarning, match="categorical_names has no effect on column 1"):
        ours.LimeTabularExplainer(np.eye(2), categorical_features=[0], categorical_names={1: ["no", "yes"]})
    with pytest.raises(TypeError, match="categorical_names"):
        ours.LimeTabularExplainer(np.eye(2), categorical_features=[0], categorical_names=[["no", "yes"]])


@pytest.mark.parametrize("method", ["decision_function", "predict"])
def test_a_classifiers_one_number_is_explained_as_a_regression(method):
    rows = np.random.default_rng(0).normal(size=(40, 2))
    predict = getattr(LogisticRegression().fit(rows, 1 + (rows[:, 0] > 0)), method)
    explainer = ours.LimeTabularExplainer(rows, "regression")
    bound, plain = (
        explainer.explain_instance(rows[0], one, num_samples=100) for one in (predict, lambda x: predict(x))
    )
    assert bound.predicted_value == pytest.approx(predict(rows)[0])
    assert bound.as_list() == plain.as_list()
