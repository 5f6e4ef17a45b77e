import numpy as np
import pytest
import torch

import gpuxai
from gpuxai import Lime, TabularExplainer, explain_game
from tests import oracles

BOTH = Lime(tree_depth=3, interactions=4)


def xor(masks):
    return (masks[:, 2] ^ masks[:, 5]).double()


@pytest.mark.parametrize("n_features", [6, 60])
def test_xor_is_explained_at_no_cost_in_calls(n_features, tmp_path):
    plain, result = explain_game(xor, n_features, "lime"), explain_game(xor, n_features, BOTH)
    assert result.n_evals == plain.n_evals
    assert torch.equal(result.values, plain.values)
    ((pair,),), (tree,) = result.interactions, result.trees
    assert (pair.features, pair.value) == ((2, 5), pytest.approx(-2))
    masks = torch.rand(99, n_features) < 0.5
    torch.testing.assert_close(tree.predict(masks), xor(masks))
    assert (len(tree.leaves), tree.leaves[0].kept, tree.fidelity) == (4, (True, True), pytest.approx(1))
    assert "Poor fit" in plain.plot(path=tmp_path / "line.png").subfigs[0].get_supxlabel()
    result.save(tmp_path / "one")
    loaded = gpuxai.load(tmp_path / "one")
    assert (loaded.trees, loaded.interactions) == (result.trees, result.interactions)


def test_the_strongest_pairs_come_first_with_their_coefficients():
    def game(masks):
        z = masks.double()
        return z @ torch.linspace(0, 3, 20).double() + 0.5 * z[:, 0] * z[:, 9] - 2 * z[:, 4] * z[:, 7]

    found = explain_game(game, 20, BOTH).interactions[0]
    assert [(one.features, round(one.value, 6)) for one in found] == [((4, 7), -2), ((0, 9), 0.5)]


def test_noise_and_lines_have_no_structure():
    results = [explain_game(oracles.table_game(16, seed), 16, BOTH, 600) for seed in range(10)]
    assert sum(len(one.interactions[0]) for one in results) <= 1
    assert max(one.trees[0].fidelity for one in results) < 0.05
    line = explain_game(lambda masks: masks.sum(1), 12, BOTH)
    assert line.interactions == ((),)
    assert "Poor fit" not in repr(line)


def test_xor_of_columns_is_named_by_its_conditions():
    table = np.random.default_rng(0).integers(2, size=(200, 5))
    table[:, 0] = 7
    explainer = TabularExplainer(lambda rows: rows[:, 1] ^ rows[:, 3], table, feature_names="abcde")
    result = explainer.explain([7, 1, 0, 1, 0], BOTH)
    assert result.interactions[0][0].conditions == ("b = 1", "d = 1")
    assert {round(leaf.value, 9) for leaf in result.trees[0].leaves} == {0, 1}
    assert "not b = 1" in repr(result)
