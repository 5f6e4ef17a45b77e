import numpy as np
import pytest
import torch
from scipy.stats import binom
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import gpuxai
from gpuxai import Anchors, ImageExplainer, TabularExplainer, TextExplainer, explain_game
from gpuxai.methods.anchor_search import lower_bound
from tests import oracles
from tests.models import loans, sentiment
from tests.test_tables import curved, data


def test_the_bound_is_where_such_a_sample_becomes_as_rare_as_the_risk():
    assert binom.sf(92, 100, lower_bound(93, 100, 0.02)) == pytest.approx(0.02)


def test_a_conjunction_is_found_exactly_in_few_batches():
    game = oracles.Recorder(lambda masks: (masks[:, 3] & masks[:, 11] & masks[:, 17]).float())
    result = explain_game(game, 30, "anchors")
    assert set(result.rule.features) == {3, 11, 17}
    assert (result.rule.found, result.rule.precision, result.rule.coverage) == (True, 1, 0.125)
    assert result.base + result.values.sum() == pytest.approx(1)
    assert len(game.sizes) < 25
    assert result.n_evals == sum(game.sizes) <= result.record.budget + 20


def test_rules_reach_their_precision_by_brute_force():
    masks, reached = oracles.all_masks(12), []
    for seed in range(30):
        game = oracles.classifier_game(12, seed)
        rule = explain_game(game, 12, Anchors(precision=0.9), seed=seed).rule
        stands = (game(masks) > 0.5) == (game(masks[-1:]) > 0.5)
        reached.append(rule.found and stands[masks[:, list(rule.features)].all(1)].double().mean() >= rule.bound)
    assert sum(reached) >= 28


def test_a_tables_rules_hold_on_fresh_rows():
    rows, fresh = data(500, 5), data(200_000, 5, 1)
    model = RandomForestClassifier(10, max_depth=5, random_state=0).fit(rows, curved(rows) > 0)
    edges, decisions = np.quantile(rows, [0.25, 0.5, 0.75], 0).T, model.predict(fresh)
    reached = []
    for row, result in zip(rows, TabularExplainer(model, rows).explain_many(rows[:20], "anchors"), strict=False):

        def holds(table, columns, row=row):
            same = [edges[c].searchsorted(table[:, c]) == edges[c].searchsorted(row[c]) for c in columns]
            return np.all(same, 0)

        assert result.rule.coverage == pytest.approx(holds(rows, result.rule.features).mean())
        stands = decisions == model.predict(row[None])
        if result.rule.found:
            reached.append(stands[holds(fresh, result.rule.features)].mean() >= 0.95)
        else:  # then not even all five conditions are safe
            assert stands[holds(fresh, range(5))].mean() < 0.99
    assert np.mean(reached) >= 0.9


def test_the_rule_reads_as_conditions_and_is_saved(tmp_path):
    table = loans()[0].assign(same=1)[["same", "age", "town", "owner"]]
    explainer = TabularExplainer(lambda rows: (rows.town == "Köln") & (rows.age > 30), table)
    result = explainer.explain({"same": 1, "age": 66, "town": "Köln", "owner": True}, "anchors")
    assert set(result.rule.features) == {1, 2}
    assert "IF town = Köln and age > 55 THEN output = 1" in repr(result)
    result.save(tmp_path / "rule")
    assert gpuxai.load(tmp_path / "rule").rule == result.rule
    assert "THEN" in result.plot(path=tmp_path / "rule.png").subfigs[0].get_supxlabel()


def test_text_images_and_regressors(image):
    assert set(TextExplainer(sentiment, output="sigmoid").explain("a very good film", "anchors").rule.conditions) == {
        "good"
    }
    image[:, :8, :8] = 5

    def model(batch):
        return torch.stack([torch.full((len(batch),), 4.0), batch[:, :, :8, :8].mean((1, 2, 3))], 1)

    rule = ImageExplainer(model, segments="grid", n_segments=4).explain(image, "anchors").rule
    assert (rule.conditions, rule.outcome) == (("region 0",), "class 1")
    slopes = torch.tensor([0.1, 9, 0.1, 5])
    assert set(explain_game(lambda masks: masks.float() @ slopes, 4, Anchors(margin=1)).rule.features) == {1, 3}


def test_a_rule_that_the_budget_cannot_find_is_said_to_be_none():
    result = explain_game(lambda masks: (masks.sum(1) % 2 == 0).float(), 40, "anchors", 600)
    assert not result.rule.found
    assert result.rule.bound < 0.6
    assert result.n_evals <= 620
    assert "No rule reached" in repr(result)


def test_only_the_models_own_decision_has_a_rule():
    explainer = TabularExplainer(lambda rows: rows, data(9, 3))
    with pytest.raises(ValueError, match="own decision"):
        explainer.explain([9, 0, 0], "anchors", target=1)
    with pytest.raises(ValueError, match="below 1"):
        Anchors(precision=1)


def test_labels_regressors_and_independent_probabilities():
    rows = data(200, 2)
    labels = np.digitize(rows[:, 0], np.quantile(rows[:, 0], [0.25, 0.75]))
    rule = TabularExplainer(DecisionTreeClassifier().fit(rows, labels).predict, rows).explain([2, 0], "anchors").rule
    assert (rule.features, rule.outcome, rule.found) == ((0,), "2", True)
    with pytest.raises(ValueError, match="margin"):
        TabularExplainer(DecisionTreeRegressor().fit(rows, labels), rows).explain([2, 0], "anchors")
    both = TabularExplainer(lambda x: 1 / (1 + np.exp(-x)), rows).explain([-1.5, -2], "anchors")
    assert (both.rule.features, both.rule.outcome) == ((0,), "class 0 <= 0.5")
