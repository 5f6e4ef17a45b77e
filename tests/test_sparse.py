"""Sparse rows and backgrounds, as from TF-IDF."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
import shap
import torch
import xgboost
from sklearn.ensemble import RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from torch import nn

import gpuxai
from gpuxai import TabularExplainer

WIDE = 50_000


def documents(n_rows, n_columns, n_words, seed=0):
    rng = np.random.default_rng(seed)
    rows = np.arange(n_rows).repeat(n_words)
    return sp.csr_matrix((rng.random(len(rows)), (rows, rng.integers(n_columns, size=len(rows)))), (n_rows, n_columns))


def slopes(n_columns):
    return np.random.default_rng(1).normal(size=n_columns)


def closed_form(row, background, weights=None):
    weights = np.ones(background.shape[0]) if weights is None else weights
    return slopes(row.shape[1]) * (row.toarray()[0] - weights @ background / weights.sum())


def linear(rows):
    return rows @ slopes(rows.shape[1])


def curved(rows):
    return np.tanh(linear(rows))


def test_a_wide_table_gets_the_closed_form_with_no_dense_copy():
    background, row, weights = documents(2000, WIDE, 7), documents(1, WIDE, 5, 1), slopes(WIDE)
    assert len(np.unique(background.indices)) > 10_000  # more than any one fit could take

    def model(rows):
        assert sp.issparse(rows)
        return rows @ weights

    TabularExplainer(model, background[:2]).explain(row)  # so that imports are not counted
    tracemalloc.start()
    result = TabularExplainer(model, background).explain(row)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 40e6  # the background would take 800 MB, and so would a batch of 2,000
    expected = closed_form(row, background)
    np.testing.assert_allclose(result.values[0], expected, atol=1e-9)
    assert not result.values[0, expected == 0].any()
    assert result.base.item() == pytest.approx(model(background).mean())


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
@pytest.mark.parametrize("family", ["matrix", "array"])
def test_every_format_is_taken_and_the_model_gets_csr(format, family):
    kind, seen = getattr(sp, f"{format}_{family}"), set()
    background, rows = documents(4, 12, 3).astype("float32"), documents(2, 12, 3, 1)
    explainer = TabularExplainer(lambda batch: seen.add((type(batch), batch.dtype)) or linear(batch), kind(background))
    one = sp.csr_array(rows)[0]
    results = [*explainer.explain_many(kind(rows)), *map(explainer.explain, (kind(rows[0]), one, one.toarray()))]
    for result, place in zip(results, (0, 1, 0, 0, 0), strict=True):
        np.testing.assert_allclose(result.values[0], closed_form(rows[place], background), atol=1e-6)
    assert seen == {(getattr(sp, f"csr_{family}"), np.dtype("float32"))}


def test_it_agrees_with_shaps_kernel_explainer_and_with_dense_rows():
    background, row = documents(5, 10, 3), documents(1, 10, 4, 1)
    result = TabularExplainer(curved, background).explain(row)
    peer = shap.KernelExplainer(curved, background).shap_values(row, nsamples=2000, l1_reg=False, silent=True)
    np.testing.assert_allclose(result.values, peer, atol=1e-8)
    np.testing.assert_allclose(
        result.values, TabularExplainer(curved, background.toarray()).explain(row.toarray()).values, atol=1e-8
    )
    assert result.record.stop == "enumerated"


def test_sampled_values_sum_to_the_gap_and_have_honest_error_bars():
    background, row = documents(12, 60, 6), documents(1, 60, 7, 1)
    explainer = TabularExplainer(curved, background, weights=np.arange(12))
    exact = explainer.explain(row, budget=1 << 13)
    assert exact.record.stop == "enumerated"
    results = [explainer.explain(row, budget=120, seed=seed) for seed in range(10)]
    covered = torch.cat([((one.values - exact.values).abs() <= 1.96 * one.stderr)[one.stderr > 0] for one in results])
    assert 0.9 <= covered.double().mean() < 1
    for one in results:
        assert one.values.sum().item() == pytest.approx((one.prediction - one.base).item())
    assert explainer.explain(row, budget=4000, tolerance=0.05).relative_error <= 0.05


def test_weights_and_a_sample_of_the_background():
    background, row, weights = documents(40, 300, 5), documents(1, 300, 5, 1), np.arange(40.0)
    result = TabularExplainer(linear, background, weights=weights).explain(row)
    np.testing.assert_allclose(result.values[0], closed_form(row, background, weights), atol=1e-9)

    result = TabularExplainer(linear, background, n_background=1).explain(row)
    assert any(np.allclose(result.values[0], closed_form(row, one)) for one in background)
    assert (result.record.masking["background_rows"], result.record.masking["data_rows"]) == (1, 40)
    result = TabularExplainer(linear, background, weights=(weights > 37) * 1.0, n_background=1).explain(row)
    assert any(np.allclose(result.values[0], closed_form(row, one)) for one in background[38:])


def test_a_row_of_the_background_duplicates_and_integers():
    background = sp.coo_matrix(([1, 1, 3], ([0, 0, 1], [2, 2, 0])), (3, 4))
    explainer = TabularExplainer(linear, background)
    for row in (background.tocsr()[0], sp.csr_matrix([[0, 0.5, 0, 0]]), sp.csr_matrix((1, 4))):
        np.testing.assert_allclose(explainer.explain(row).values[0], closed_form(row, background), atol=1e-9)
    assert background.nnz == 3
    with pytest.warns(UserWarning, match="No mask changed"):
        assert not TabularExplainer(linear, sp.csr_matrix((2, 4))).explain(sp.csr_matrix((1, 4))).values.any()


def test_a_stored_zero_is_not_an_absent_entry():
    rows = sp.csr_matrix((np.zeros(10), np.zeros(10, int), np.minimum(np.arange(21), 10)), (20, 2))
    model = xgboost.XGBRegressor(n_estimators=5).fit(rows, np.arange(20) < 10)
    result = TabularExplainer(model, rows[10:]).explain(rows[0])
    assert result.values[0].tolist() == pytest.approx([model.predict(rows[0])[0] - model.predict(rows[10])[0], 0])
    assert result.values[0, 0] > 0.5


@pytest.mark.parametrize("method", ["shap", "lime", "banzhaf", "partition", "anchors"])
def test_words_are_named_printed_plotted_and_saved(method, tmp_path):
    texts = ["good film", "good plot", "bad film", "bad plot", "dull and bad", "so good"]
    vectoriser = TfidfVectorizer(norm=None)
    rows = vectoriser.fit_transform(texts)
    model = LogisticRegression().fit(rows, ["bad" in text for text in texts])
    zeros = sp.csr_matrix((1, rows.shape[1]))
    for background in (rows, zeros):
        explainer = TabularExplainer(model, background, feature_names=vectoriser.get_feature_names_out())
        results = list(explainer.explain_many(rows[2:4], method))
        assert results[0].values[0, vectoriser.vocabulary_["bad"]] > 0.05
        torch.testing.assert_close(results[1].values, explainer.explain(rows[3], method).values)
    assert "bad = 1.56" in str(results[0])
    assert gpuxai.summarise(results).names == explainer.feature_names
    results[0].plot(path=tmp_path / "bars.png")
    results[0].save(tmp_path / "row")
    assert gpuxai.load(tmp_path / "row").input == results[0].input


def test_a_forest_takes_the_batches_and_tree_shap_agrees():
    rows = documents(30, 10, 3)
    explainer = TabularExplainer(RandomForestRegressor(3, random_state=0).fit(rows, curved(rows)), rows)
    np.testing.assert_allclose(explainer.explain(rows[0], "tree").values, explainer.explain(rows[0]).values, atol=1e-6)


def test_a_module_gets_dense_batches_and_a_dense_background_takes_sparse_rows():
    net, background, rows = nn.Linear(9, 1), documents(3, 9, 2), documents(2, 9, 2, 1)
    expected = net.weight.detach().numpy() * np.asarray(rows - background.mean(0))
    for table in (background, background.toarray()):
        results = TabularExplainer(net, table).explain_many(rows)
        np.testing.assert_allclose([one.values[0] for one in results], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda t: TabularExplainer(linear, t).explain(t[0], "lime"), "n_background=10; or one row of zeros"),
        (lambda t: TabularExplainer(linear, t[:2]).explain(np.ones(WIDE)), "limit is 10,000"),
        (lambda t: TabularExplainer(linear, t).explain(t[:2]), "explain_many"),
        (lambda t: TabularExplainer(linear, t[:1, :9].toarray()).explain(t[1, :9]), "Give a sparse background"),
        (lambda t: TabularExplainer(linear, t).explain(t[0, :5]), "50000 values"),
        (lambda t: TabularExplainer(linear, t[:0]), "at least one row"),
        (lambda t: TabularExplainer(linear, t, feature_names=["a"]), "1 feature_names"),
        (lambda t: TabularExplainer(linear, t, groups=[[0, 1]]), "takes no groups"),
        (lambda t: TabularExplainer(linear, t, fill="similar"), "takes no groups"),
        (lambda t: TabularExplainer(linear, t[:2], weights=[1, 2]).explain(t[0], "anchors"), "Leave out weights"),
        (lambda t: gpuxai.permutation_importance(TabularExplainer(linear, t), t, linear(t)), "needs a dense"),
    ],
)
def test_what_a_sparse_table_cannot_do_names_a_remedy(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call(documents(300, WIDE, 50))
