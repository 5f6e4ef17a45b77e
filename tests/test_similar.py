"""Filling hidden columns from similar rows."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import gpuxai


def twins(n_rows=600, n_columns=5):
    """The second column is nearly a copy of the first; the others are unrelated."""
    rows = np.random.default_rng(0).normal(size=(n_rows, n_columns))
    rows[:, 1] = rows[:, 0] + 0.05 * rows[:, 1]
    return rows


def curved(rows):
    return np.tanh(rows[:, 0]) * rows[:, 2] + rows[:, 1] - rows[:, 3] ** 2


def shown_rows(background, row, method="shap", **options):
    seen = []
    model = lambda rows: seen.append(rows.copy()) or np.asarray(rows)[:, -1].astype(float)  # noqa: E731
    gpuxai.TabularExplainer(model, background, **options).explain(row, method)
    return pd.concat(seen) if isinstance(background, pd.DataFrame) else np.concatenate(seen)


def test_discrete_columns_give_the_shapley_values_of_conditional_means():
    rng = np.random.default_rng(0)
    rows = (rng.random((4000, 1)) < 0.5) ^ (rng.random((4000, 3)) < [0.1, 0.15, 0.4])
    rows, row = rows.astype(float), np.array([1.0, 1.0, 0.0])

    def model(rows):
        return 2 * rows[:, 0] + rows[:, 0] * rows[:, 2]

    def worth(kept):
        return model(rows[(rows[:, kept] == row[kept]).all(1)]).mean()

    expected = np.zeros(3)
    for order in map(list, itertools.permutations(range(3))):
        for step in range(3):
            expected[order[step]] += (worth(order[: step + 1]) - worth(order[:step])) / 6
    found = gpuxai.TabularExplainer(model, rows, fill="similar").explain(row)
    assert expected[1] > 0.2
    np.testing.assert_allclose(found.values[0], expected, atol=0.02)


@pytest.mark.parametrize("method", ["shap", "lime", "banzhaf"])
def test_a_twin_that_the_model_never_reads_shares_the_credit(method):
    rows, row = twins(), np.array([1.0, 1.0, 0.3, -0.5, 0.0])
    similar = gpuxai.TabularExplainer(lambda x: x[:, 0], rows, fill="similar").explain(row, method)
    plain = gpuxai.TabularExplainer(lambda x: x[:, 0], rows).explain(row, method)
    assert (similar.record.masking["fill"], plain.record.masking["fill"]) == ("similar", "background")
    assert abs(plain.values[0, 1]) < 0.1
    share = 0.37 if method == "lime" else 0.5  # LIME favours masks that keep much, where one twin adds less
    np.testing.assert_allclose(similar.values[0], [share, share, 0, 0, 0], atol=0.1)


def test_rows_stay_on_a_curve_that_no_correlation_shows():
    rows = twins(1000, 6)
    rows[:, 1] = rows[:, 0] ** 2
    row = np.array([1.0, 1.0, 0, 0, 0, 0.5])
    seen = {fill: shown_rows(rows, row, fill=fill) for fill in ("similar", "background")}
    off = {fill: np.abs(x[:, 1] - x[:, 0] ** 2).mean() for fill, x in seen.items()}
    assert off["similar"] < 0.25 * off["background"]


def test_text_and_missing_values_are_matched():
    rng = np.random.default_rng(0)
    job = rng.choice(["none", "clerk", "pilot"], 900)
    pay = np.where(job == "none", np.nan, np.where(job == "clerk", 30, 90))
    frame = pd.DataFrame({"job": job, "pay": pay, "same": 1, "age": rng.integers(20, 60, 900)})
    for row in (frame[job == "none"].iloc[0], frame[job == "pilot"].iloc[0]):
        seen = shown_rows(frame, row, fill="similar")
        assert (seen.dtypes == frame.dtypes).all()
        assert len(seen[["job", "pay"]].drop_duplicates()) == 3


def test_rows_without_weight_never_fill():
    rows = twins()
    seen = shown_rows(rows, np.ones(5), fill="similar", weights=rows[:, 0] > 0, n_background=20)
    assert (seen[:, 0] > 0).all()
    assert len(np.unique(seen[:, 0])) > 21  # the summary does not limit the rows that fill


@pytest.mark.parametrize(
    ("n_rows", "n_columns", "options"),
    [
        (200, 5, {}),
        (200, 14, {}),
        (5000, 14, {}),
        (1, 5, {}),
        (200, 6, {"n_background": 10, "groups": {"pair": [2, 4]}, "weights": np.arange(200)}),
    ],
)
def test_values_sum_to_the_prediction_less_the_usual_base(n_rows, n_columns, options):
    rows, row = twins(n_rows, n_columns), np.ones(n_columns)
    found = gpuxai.TabularExplainer(curved, rows, fill="similar", **options).explain(row)
    assert found.prediction.item() == pytest.approx(curved(row[None])[0])
    assert found.base.item() == pytest.approx(gpuxai.TabularExplainer(curved, rows, **options).explain(row).base.item())
    assert found.values.sum().item() == pytest.approx((found.prediction - found.base).item())


@pytest.mark.parametrize("method", ["shap", "lime"])
def test_the_answer_depends_on_neither_batch_nor_company(method):
    rows = twins(60, 14).round()  # many ties
    explainer = gpuxai.TabularExplainer(curved, rows, fill="similar")
    alone = explainer.explain(rows[1], method, budget=80).values
    small = gpuxai.TabularExplainer(curved, rows, fill="similar", batch_size=37)
    torch.testing.assert_close(small.explain(rows[1], method, budget=80).values, alone)
    torch.testing.assert_close(list(explainer.explain_many(rows[:3], method, budget=80))[1].values, alone)
    torch.testing.assert_close(pickle.loads(pickle.dumps(explainer)).explain(rows[1], method, budget=80).values, alone)


def test_a_module_gets_its_own_type():
    rows, module = torch.from_numpy(twins(100)), torch.nn.Linear(5, 1)
    found = gpuxai.TabularExplainer(module, rows, fill="similar").explain(rows[0])
    torch.testing.assert_close(found.values.sum(), module(rows[0].float())[0] - module(rows.float()).mean())


def test_errors_give_the_remedy():
    with pytest.raises(ValueError, match="'background', 'similar'"):
        gpuxai.TabularExplainer(curved, twins(), fill="nearest")
    for method in ("tree", "anchors"):
        with pytest.raises(ValueError, match="no similar fill"):
            gpuxai.TabularExplainer(curved, twins(), fill="similar").explain(np.ones(5), method)
