"""The findings of docs/examples.md hold, at a smaller size and for more than one seed."""

import itertools
import runpy
from types import SimpleNamespace

import pytest
import torch
from PIL import Image


@pytest.fixture
def script(pytestconfig):
    return lambda name: SimpleNamespace(**runpy.run_path(str(pytestconfig.rootpath / "examples" / f"{name}.py")))


def check_figure(example, findings, folder):
    example.draw(findings, folder / "figure.png")
    with Image.open(folder / "figure.png") as picture:
        assert picture.getcolors(100) is None  # it is not blank


@pytest.mark.parametrize("seed", [0, 1])
def test_the_explanation_moves_from_the_snow_to_the_animal(script, seed, tmp_path):
    example = script("husky_or_wolf")
    findings = example.study(seed, steps=120, budget=150)
    biased, mended = findings.values()
    assert min(biased.accuracy, mended.fair_accuracy) > 0.9
    assert biased.fair_accuracy < 0.6
    assert biased.explanation.target_names + mended.explanation.target_names == ("wolf", "husky")
    assert biased.on_animal < 0.15
    assert mended.on_animal > 0.6
    if seed == 0:
        check_figure(example, findings, tmp_path)


@pytest.mark.parametrize("seed", [0, 1])
def test_hashtags_lead_until_the_data_is_cleaned(script, seed, tmp_path):
    example = script("leaky_text")
    findings = example.study(seed, n_explained=30)
    leaky, clean = findings.values()
    assert leaky.accuracy > clean.accuracy
    assert leaky.wild_accuracy < 0.7 < 0.85 < clean.wild_accuracy
    assert {word.name for word in leaky.summary.top(4)} == set(itertools.chain(*example.HASHTAGS.values()))
    assert {word.name for word in clean.summary.top(4)} <= set(itertools.chain(*example.OPINIONS.values()))
    assert leaky.explanation.top(1)[0].name == "#weekend"
    assert {word.name for word in clean.explanation.top(2)} == {"awful", "dreadful"}
    assert leaky.explanation.prediction > 0.5 > clean.explanation.prediction
    if seed == 0:
        check_figure(example, findings, tmp_path)


@pytest.mark.parametrize("seed", [0, 1])
def test_lime_and_shap_see_the_bias_that_gini_and_permutation_miss(script, seed, tmp_path):
    example = script("biased_credit")
    clients, defaults = example.made_up_clients(12_000, seed)
    clients.assign(default=defaults).to_csv(tmp_path / "clients.csv", index_label="ID")
    findings = example.study(*example.read_clients(tmp_path / "clients.csv"), seed, n_trees=15, n_explained=10)
    fair, biased = findings.values()
    assert list(biased.importance.index) == list(clients)
    assert abs(fair.accuracy - biased.accuracy) < 0.025
    assert abs(fair.penalty) < 0.03 < 0.05 < biased.penalty
    sex, irrelevant = biased.importance.loc["SEX"], biased.importance.loc[["AGE", "BRANCH"]]
    assert sex["Gini"] < irrelevant["Gini"].min()
    assert sex["Permutation"] < 0.01  # shuffling it costs under a point of accuracy
    for method in ("LIME", "SHAP"):
        assert sex[method] > max(irrelevant[method].max(), 2 * fair.importance[method]["SEX"])
    if seed == 0:
        check_figure(example, findings, tmp_path)


def test_the_teams_values_are_the_mean_gain_over_every_order_of_joining(script, tmp_path):
    example = script("team_shapley")
    n = len(example.PLAYERS)
    turns = torch.tensor(list(itertools.permutations(range(n))))
    gains = [example.points(turns <= turns[:, [i]]) - example.points(turns < turns[:, [i]]) for i in range(n)]
    explanation = example.shapley()
    assert explanation.values[0].tolist() == pytest.approx([gain.mean().item() for gain in gains], abs=1e-5)
    assert [shares.sum().item() for shares in example.shares(explanation).values()] == pytest.approx([21, 90, 60])
    check_figure(example, explanation, tmp_path)
