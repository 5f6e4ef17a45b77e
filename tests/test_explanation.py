"""The result type and its views."""

import dataclasses
import pickle
from html.parser import HTMLParser

import pytest
import shap
import torch
from matplotlib import pyplot
from torch.testing import assert_close

from gpuxai import ImageExplainer, explain_game
from gpuxai.plots.overlay import view
from tests.oracles import classifier_game

HOSTILE = 'a<b>c "$x_^$" \x1b[2J'


@pytest.fixture(scope="module")
def result():
    def model(batch):
        left, right = batch[:, 0, 0, 0], batch[:, 0, -1, -1]
        return torch.stack([left - 3 * right, right], 1)

    explainer = ImageExplainer(model, segments="grid", n_segments=4, fill=0.0, class_names=[HOSTILE, "other"])
    return explainer.explain(torch.ones(3, 8, 8), target=[1, 0])


def test_top_and_heatmap_follow_the_target(result):
    assert [(f.feature, round(f.value, 5)) for f in result.top(2, target=0)] == [(3, -3), (0, 1)]
    assert result.top(1) == result.top(1, "other")
    assert_close(result.heatmap(0)[[0, 7], [0, 7]], torch.tensor([1.0, -3.0]))
    with pytest.raises(ValueError, match="was not explained"):
        result.heatmap(5)


def test_settled_counts_the_places_that_the_intervals_separate(result):
    def settled(values, stderr):
        return dataclasses.replace(result, values=torch.tensor([values]), stderr=torch.tensor([stderr])).settled()

    assert settled([1.0, -9.0, 5.0, 1.1], [0.1] * 4) == 2
    assert settled([1.0, -9.0, 5.0, 1.1], [0.0] * 4) == 4
    assert settled([1.0, -9.0, 5.0, 1.1], [9.0, 0.1, 0.1, 0.1]) == 0


def test_it_is_frozen_and_pickles(result):
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.values = None
    copy = pickle.loads(pickle.dumps(result))
    assert torch.equal(copy.values, result.values)
    assert copy.record == result.record


def test_the_overlay_is_red_for_and_blue_against(result):
    picture = view(result, result.row(0), 100).overlay.astype(int)
    assert picture[0, 0, 0] > picture[0, 0, 2] + 30
    assert picture[-1, -1, 2] > picture[-1, -1, 0] + 30


def test_names_stay_text_in_every_view(result, tmp_path):
    figure = result.plot(path=tmp_path / "a.png")  # as mathematics, this name would not parse
    assert figure.subfigs[1].get_suptitle().startswith('a<b>c "$x_^$"')
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "\x1b" not in repr(result)
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(result._repr_html_())
    assert [tag for tag, _ in tags] == ["img"]
    assert tags[0][1]["alt"] == repr(result)


def test_a_game_plots_as_bars_with_error_bars():
    result = explain_game(classifier_game(20), 20, feature_names=[f"${i}^^$" for i in range(20)])
    figure = result.plot(k=3)
    figure.canvas.draw()
    (axes,) = figure.axes
    assert [bar.get_width() for bar in axes.patches] == [feature.value for feature in result.top(3)]
    assert "95% interval" in axes.get_xlabel()
    assert "±" in repr(result)
    pyplot.close(figure)


def test_exports(result):
    frame = result.to_frame()
    assert frame.query("target == 0 and feature == 3")["value"].item() == pytest.approx(-3)
    assert result.to_shap(pixels=False)[:, "other"].values.tolist() == result.values[0].tolist()
    single = explain_game(classifier_game(20), 20)
    axes = shap.plots.waterfall(single.to_shap(), show=False)
    assert any(single.top(1)[0].name in label.get_text() for label in axes.figure.axes[0].get_yticklabels())
    pyplot.close("all")
