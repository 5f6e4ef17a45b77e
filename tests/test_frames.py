"""Tables of pandas, polars, Arrow and NumPy keep their names and types on the way to the model."""

import dataclasses
import datetime as dt
import pickle
import subprocess
import sys
from collections import namedtuple
from decimal import Decimal
from zoneinfo import ZoneInfo

import lightgbm
import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from polars.testing import assert_frame_equal
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn

import gpuxai
from gpuxai import TabularExplainer

pytestmark = pytest.mark.filterwarnings("error:X (does not have valid|has) feature names")

PARIS = ZoneInfo("Europe/Paris")
ID = 2**60 + 1


def structured(columns):
    return np.rec.fromarrays(list(map(np.array, columns.values())), names=list(columns))


EAGER = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "batch": pa.record_batch,
    "structured": structured,
}
TABLES = EAGER | {"lazy": pl.LazyFrame, "narwhals": lambda columns: nw.from_native(pl.DataFrame(columns))}


@dataclasses.dataclass
class Reversed:
    b: int
    a: int


def a_and_ten_b(rows):
    return np.asarray(rows["a"]) + 10.0 * np.asarray(rows["b"])


def given(background, row):
    """The row as the model gets it."""
    masker = gpuxai.maskers.Table(background)(row)
    return masker.render(torch.ones((1, len(masker.feature_names)), dtype=torch.bool))


def values_by_name(result):
    return dict(zip(result.feature_names, result.values[0].tolist(), strict=True))


@pytest.mark.parametrize("library", TABLES)
def test_a_row_of_any_kind_is_aligned_by_name_and_the_model_gets_the_backgrounds_kind(library):
    background, kinds = TABLES[library]({"a": [0], "b": [0]}), set()
    explainer = TabularExplainer(lambda rows: kinds.add(type(rows)) or a_and_ten_b(rows), background)
    rows = [make({"b": [2], "extra": [7], "a": [1]}) for make in TABLES.values()]
    rows += [{"b": 2, "a": 1}, pd.Series({"b": 2, "a": 1}), Reversed(2, 1), namedtuple("Row", "b a")(2, 1)]
    rows += [structured({"b": [2], "a": [1]})[0], pl.Series([1, 2]), pa.array([1, 2]), [1, 2]]
    for row in rows:
        assert values_by_name(explainer.explain(row)) == pytest.approx({"a": 1, "b": 20})
    assert kinds == {type(background) if library in EAGER else pl.DataFrame}


@pytest.mark.parametrize("library", TABLES)
@pytest.mark.parametrize("column", [pl.Series, pa.array, lambda values: pa.chunked_array([values])])
def test_many_rows_weights_and_targets_of_any_library(library, column):
    def model(rows):
        return np.stack([a_and_ten_b(rows), -a_and_ten_b(rows)], 1)

    explainer = TabularExplainer(model, pl.DataFrame({"a": [0, 4], "b": [0, 8]}), weights=column([3, 1]))
    results = explainer.explain_many(TABLES[library]({"b": [3, 4], "a": [2, 0]}), targets=column([0, 1]))
    np.testing.assert_allclose([one.values[0] for one in results], [[1, 10], [1, -20]])


def typed_table():
    return pl.DataFrame(
        {
            "count": pl.Series([1, None, 3], dtype=pl.Int16),
            "ratio": pl.Series([None, float("nan"), 0.5], dtype=pl.Float32),
            "flag": [True, False, None],
            "word": ["a", None, "NA"],
            "town": pl.Series(["x", "y", None], dtype=pl.Categorical),
            "size": pl.Series(["l", "s", "s"], dtype=pl.Enum(["s", "m", "l"])),
            "day": [dt.date(2020, 1, 1), None, dt.date(2021, 4, 3)],
            # The clocks go back, so the first two read alike and are an hour apart.
            "moment": pl.Series([dt.datetime(2021, 10, 31, hour, 30, tzinfo=dt.UTC) for hour in (0, 1, 2)])
            .dt.convert_time_zone("Europe/Paris")
            .dt.cast_time_unit("ms"),
            "wait": [dt.timedelta(1), dt.timedelta(2), None],
            "price": [Decimal("1.50"), None, Decimal("2.25")],
            "id": [ID, ID + 1, None],
            "nothing": [None, None, None],
        }
    )


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("convert", [lambda table: table, pl.DataFrame.to_arrow])
def test_every_type_reaches_the_model_as_it_was(convert, place):
    table = typed_table()
    background = convert(table)
    for row in (table[place], table.row(place, named=True), table.row(place), table[place].to_arrow()):
        batch = given(background, row)
        assert batch.schema == background.schema
        assert_frame_equal(pl.DataFrame(batch), pl.DataFrame(background)[place])

    masker = pickle.loads(pickle.dumps(gpuxai.maskers.Table(background)))(table[place])
    hidden = masker.render(torch.zeros((1, len(masker.feature_names)), dtype=torch.bool))
    assert_frame_equal(pl.DataFrame(hidden), pl.DataFrame(background)[0])


@pytest.mark.parametrize("method", ["shap", "lime", "partition"])
def test_a_typed_row_is_explained_printed_and_saved(method, tmp_path):
    table = typed_table()

    def model(rows):
        assert rows.schema == table.schema
        return rows.select(pl.col("ratio").is_null() * 3.0 + pl.col("count").fill_null(0)).to_series()

    result = TabularExplainer(model, table).explain(table[0], method, budget=None if method == "shap" else 300)
    assert result.prediction.item() == 4
    if method == "shap":
        expected = dict.fromkeys(table.columns, 0) | {"ratio": 2, "count": 1 - 4 / 3}
        assert values_by_name(result) == pytest.approx(expected, abs=1e-6)
    assert "ratio is missing" in result.labels
    result.save(tmp_path / "row")
    assert gpuxai.load(tmp_path / "row").input == result.input


def test_null_and_nan_differ_in_polars_but_a_nan_of_pandas_is_null():
    explainer = TabularExplainer(
        lambda rows: rows["x"].is_null() * 1.0 + rows["y"], pl.DataFrame({"x": [np.nan], "y": 0})
    )
    gap = pd.DataFrame({"x": [np.nan], "y": [1]})
    assert explainer.explain({"x": np.nan, "y": 1}).values[0].tolist() == [0, 1]
    for result in (
        explainer.explain({"x": None, "y": 1}),
        explainer.explain(gap.iloc[0]),
        *explainer.explain_many(gap),
    ):
        assert result.values[0].tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize("convert", [lambda table: table, pl.DataFrame.to_arrow, pl.DataFrame.to_pandas])
def test_new_values_take_their_columns_type(convert):
    table = typed_table().drop("nothing", "id")
    row = table.row(2, named=True) | {
        "town": "z",
        "size": "xl",
        "word": "a longer one",
        "day": dt.datetime(2022, 2, 2),
        "moment": dt.datetime(2022, 7, 1, 12),
        "price": 3.1,
        "count": 0.5,
    }
    (cells,) = nw.from_native(given(convert(table), row)).rows(named=True)
    assert (cells["town"], cells["size"], cells["word"], cells["count"]) == ("z", "xl", "a longer one", 0.5)
    assert pd.Timestamp(cells["day"]) == pd.Timestamp("2022-02-02")
    assert cells["moment"] == dt.datetime(2022, 7, 1, 12, tzinfo=PARIS)
    assert cells["price"] == Decimal("3.1")


def test_dates_of_any_form_meet_numpys():
    background = structured({"day": np.array(["2020-01-01", "2021-04-03"], "datetime64[D]"), "n": [1, 2]})
    for day in (dt.datetime(2022, 2, 2), dt.date(2022, 2, 2), "2022-02-02", pd.Timestamp("2022-02-02")):
        batch = given(background, {"day": day, "n": 1})
        assert batch.dtype == background.dtype
        assert batch["day"][0] == np.datetime64("2022-02-02")
    assert given(background, {"day": None, "n": 1})["day"].dtype.kind == "M"


def test_a_row_that_does_not_fit_rounds_neither_itself_nor_the_background():
    moment = dt.datetime(2020, 1, 1, microsecond=5)
    assert given(pd.DataFrame({"t": np.array(["2020"], "datetime64[s]")}), [moment])["t"][0] == moment
    masker = gpuxai.maskers.Table(pd.DataFrame({"id": [ID]}))([np.nan])
    assert masker.render(torch.tensor([[False]]))["id"].tolist() == [ID]


def test_columns_have_kinds_and_known_values():
    for table in (typed_table(), typed_table().to_arrow()):
        columns = {column.name: column for column in gpuxai.maskers.Table(table).background.schema.columns}
        kinds = "integer float boolean text text text date date duration float integer other"
        assert [column.kind for column in columns.values()] == kinds.split()
        assert columns["word"].known_values == ["a", "NA"]


@pytest.mark.parametrize("library", EAGER)
@pytest.mark.parametrize("known_id", [2, 2**24 + 2, ID + 1])
def test_large_integers_keep_every_digit(library, known_id):
    def model(rows):
        return np.asarray(rows["id"]) % 2 + np.asarray(rows["x"])

    explainer = TabularExplainer(model, EAGER[library]({"id": [known_id], "x": [0.0]}))
    results = explainer.explain_many([[ID, 0.5], [ID + 1, 0.5], [2**24 + 1, 0.5]])
    np.testing.assert_allclose([one.values[0] for one in results], [[1, 0.5], [0, 0.5], [1, 0.5]], atol=1e-9)
    assert explainer.explain([ID, 0.5]).input.values[0] == ID
    with pytest.raises(ValueError, match="lost digits"):
        explainer.explain(pd.DataFrame({"id": [ID], "x": [0.5]}).iloc[0])


@pytest.mark.parametrize(
    "make", [np.array, torch.tensor, lambda rows: np.array(rows, object), lambda rows: np.int32(np.array(rows) % 4)]
)
@pytest.mark.parametrize("known_id", [2, ID + 1])
def test_large_integers_in_arrays_and_tensors(make, known_id):
    explainer = TabularExplainer(lambda rows: (np.asarray(rows) % 2).sum(1).astype(float), make([[known_id, 0]]))
    assert explainer.explain([ID, 1]).values[0].tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_a_module_gets_ids_that_float32_would_round(dtype):
    class Hashing(nn.Linear):
        def forward(self, rows):
            return super().forward((rows % 2).float())

    net = Hashing(2, 1)
    for model, cast in ((net, lambda row: row), (nn.Linear(2, 1), torch.Tensor.float)):
        rows = torch.tensor([[2**24 + 1, 1], [1, 1]], dtype=dtype)
        results = TabularExplainer(model, torch.zeros((1, 2), dtype=dtype)).explain_many(rows)
        torch.testing.assert_close(torch.stack([one.prediction for one in results]), model(cast(rows)).detach())


def test_a_module_takes_polars_numbers():
    net = nn.Linear(2, 1, bias=False)
    result = TabularExplainer(net, pl.DataFrame({"a": [0], "b": [0.0]})).explain({"b": 2, "a": 1})
    torch.testing.assert_close(result.values[0], net.weight.detach()[0] * torch.tensor([1, 2]))


def test_numbers_as_names_match_their_text():
    explainer = TabularExplainer(lambda rows: rows[0] + 10.0 * rows[1], pd.DataFrame({1: [0], 0: [0]}))
    for row in (pl.DataFrame({"0": [1], "1": [2]}), pd.Series([1, 2]), {"0": 1, "1": 2}):
        assert values_by_name(explainer.explain(row)) == pytest.approx({"1": 20, "0": 1})


def test_named_tuples_keep_their_names():
    table = pd.DataFrame({"a b": [0, 1], "c": [0, 2]})
    explainer = TabularExplainer(lambda rows: rows["a b"] + 10.0 * rows["c"], table[:1])
    assert explainer.explain(list(table.itertuples(index=False))[1]).values[0].tolist() == pytest.approx([1, 20])
    with pytest.raises(ValueError, match="lacks the columns"):
        explainer.explain(next(table[["c", "a b"]].itertuples(index=False)))
    explainer = TabularExplainer(lambda rows: rows @ [1.0, 10], [namedtuple("Row", "a b")(0, 0)])
    assert values_by_name(explainer.explain(Reversed(2, 1))) == pytest.approx({"a": 1, "b": 20})


def training_frame():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=["a", "b b", "c"])
    return frame, frame @ [1, 10, 100]


@pytest.mark.parametrize(
    "background",
    [
        lambda: {"background": pd.DataFrame({"c": [0.0], "label": ["x"], "a": [0.0], "b b": [0]})},
        lambda: {"background": pl.DataFrame({"c": [0.0], "a": [0.0], "b b": [0.0]})},
        lambda: {"background": structured({"c": [0.0], "a": [0.0], "b b": [0]})},
        lambda: {"background": np.zeros((1, 3)), "feature_names": ["c", "a", "b b"]},
        lambda: {"background": np.zeros((1, 3))},
        lambda: {"background": torch.zeros((1, 3))},
    ],
)
def test_an_estimator_gets_the_columns_that_it_was_fitted_on(background):
    explainer = TabularExplainer(LinearRegression().fit(*training_frame()), **background())
    values = values_by_name(explainer.explain({"b b": 2, "c": 3, "a": 1, "label": "y"}))
    assert values.pop("label", 0) == 0
    assert values == pytest.approx({"a": 1, "b b": 20, "c": 300})


@pytest.mark.parametrize("method", ["shap", "tree"])
@pytest.mark.parametrize(
    "model", [RandomForestRegressor(3), lightgbm.LGBMRegressor(n_estimators=3, min_child_samples=3, verbose=-1)]
)
def test_trees_get_their_own_order_of_columns(model, method):
    frame, labels = training_frame()
    model.fit(frame, labels)
    expected = values_by_name(TabularExplainer(model, frame).explain(frame[:1]))
    result = TabularExplainer(model, frame[["c", "a", "b b"]]).explain(frame[:1], method)
    assert result.feature_names == ("c", "a", "b b")
    assert values_by_name(result) == pytest.approx(expected, abs=1e-4)
    importance = gpuxai.permutation_importance(TabularExplainer(model, frame[["c", "a", "b b"]]), frame, labels)
    assert importance.gini.tolist() == pytest.approx(model.feature_importances_[[2, 0, 1]])


@pytest.mark.parametrize("library", EAGER)
def test_an_estimator_fitted_on_an_array_gets_one(library):
    frame, labels = training_frame()
    explainer = TabularExplainer(
        LinearRegression().fit(frame.to_numpy(), labels), EAGER[library]({"x": [0], "y": [0.0], "z": [0]})
    )
    assert values_by_name(explainer.explain({"z": 3, "y": 2, "x": 1})) == pytest.approx({"x": 1, "y": 20, "z": 300})


def test_a_pipeline_that_picks_columns_by_name_takes_an_array_of_objects():
    frame = pd.DataFrame({"town": ["x", "y", "x", "y"], "age": [1.0, 2, 4, 3]})
    encoder = make_column_transformer((OneHotEncoder(), ["town"]), remainder="passthrough")
    model = make_pipeline(encoder, LinearRegression()).fit(frame, 5 * (frame.town == "y") + frame.age)
    result = TabularExplainer(model, frame.to_numpy()).explain(["y", 4])
    assert values_by_name(result) == pytest.approx({"town": 2.5, "age": 1.5})


@pytest.mark.parametrize("rows_library", TABLES)
@pytest.mark.parametrize("library", ["pandas", "polars", "arrow"])
def test_permutation_importance_is_the_same_in_every_library(library, rows_library):
    columns = {"b": [0.5, 1, 2, 3, 5], "town": ["x", "y", "z", "z", "x"], "a": [4, 3, 3, 1, 0]}

    def importance(background, rows):
        def model(batch):
            assert type(batch) is type(background)
            return a_and_ten_b(batch) + (np.asarray(batch["town"]) == "z")

        return gpuxai.permutation_importance(
            TabularExplainer(model, background), rows, pl.Series([9.0, 13, 24, 32, 50.0])
        )

    known = {"a": [0], "b": [0], "town": ["x"]}
    result = importance(EAGER[library](known), TABLES[rows_library](columns))
    assert result.score == 1
    assert torch.equal(result.values, importance(pd.DataFrame(known), pd.DataFrame(columns)).values)


@pytest.mark.parametrize("library", TABLES)
def test_a_run_and_its_summary_take_any_library(library, tmp_path):
    explainer = TabularExplainer(a_and_ten_b, TABLES[library]({"a": [0], "b": [0], "town": ["x"]}))
    run = gpuxai.run(explainer, TABLES[library]({"b": [2, 4], "town": ["x", "y"], "a": [1, 3]}), tmp_path / "run")
    summary = gpuxai.summarise(run)
    assert dict(zip(summary.names, summary.mean.tolist(), strict=True)) == pytest.approx(
        {"a": 2, "b": 30, "town": 0}, abs=1e-9
    )


def test_polars_needs_no_pandas():
    program = """
import sys
sys.modules["pandas"] = sys.modules["pyarrow"] = None
import polars as pl, gpuxai
background = pl.DataFrame({"a": [0, None], "b": ["x", "y"]})
explainer = gpuxai.TabularExplainer(lambda rows: rows["a"].fill_null(0) + 10.0 * (rows["b"] == "z"), background)
(result,) = explainer.explain_many(pl.DataFrame({"b": ["z"], "a": [1]}))
assert result.values[0].round().tolist() == [1, 10]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("background", "row", "cause"),
    [
        (pa.table([[1], [2]], names=["a", "a"]), None, "Two columns are named 'a'"),
        (pd.DataFrame({1: [0], "1": [0]}), None, "Two columns are named '1'"),
        (pl.DataFrame({"a": [0]}), pd.DataFrame([[1, 2]], columns=["a", "a"]), "Two columns"),
        (pl.DataFrame({"a": [0]}), pd.Series([1, 2], ["a", "a"]), "Two columns"),
        (pl.DataFrame({"a": [0]}), pl.LazyFrame({"a": [1, 2]}), "explain_many"),
        (pl.DataFrame({"a": [0]}), pa.table({"b": [1]}), "lacks the columns"),
        (pl.DataFrame({"a": [[0]]}), None, "lists"),
        (pl.DataFrame({"a": [0]})[:0], None, "at least one row"),
        (pl.Series([0, 1]), None, r"\[1, columns\]"),
        (pl.DataFrame({"a": [0]}), [2**64], "cannot hold"),
        (pl.DataFrame({"a": ["x"]}), [1], "holds text"),
        (pl.DataFrame({"a": [Decimal("1.5")]}), [1.25], "cannot hold"),
        (pl.DataFrame({"a": [dt.date(2020, 1, 1)]}), ["03/04/2021"], "holds dates"),
        (pl.DataFrame({"a": [dt.date(2020, 1, 1)]}), [dt.datetime(2020, 1, 1, 12)], "holds days"),
        (pd.DataFrame({"a": [dt.datetime(2020, 1, 1)]}), [dt.datetime(2020, 1, 1, tzinfo=PARIS)], "no time zone"),
    ],
)
def test_bad_tables_and_rows_name_their_cause(background, row, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        gpuxai.maskers.Table(background)(row)


def test_columns_that_the_model_does_not_know_are_refused():
    model = LinearRegression().fit(*training_frame())
    with pytest.raises(ValueError, match=r"lacks the columns \['b b'\]"):
        TabularExplainer(model, np.zeros((1, 3)), feature_names=["c", "a", "b"])
    with pytest.raises(ValueError, match="fitted on the 3 columns"):
        TabularExplainer(model, np.zeros((1, 4)))


@pytest.mark.parametrize("convert", [pa.table, pa.RecordBatch.from_pandas])
def test_the_index_that_arrow_keeps_for_pandas_is_no_feature(convert):
    background = convert(pd.DataFrame({"a": [0, 0, 0], "b": [0, 0, 0]}, index=[7, 2, 5]))
    explainer = TabularExplainer(lambda rows: rows.to_pandas() @ np.array([1.0, 10.0]), background)
    assert explainer.explain({"a": 1, "b": 2}).values.tolist() == [pytest.approx([1, 20])]


@pytest.mark.skipif(not (hasattr(pl, "Float16") and hasattr(nw, "Float16")), reason="needs Float16")
def test_polars_half_floats_are_numbers():
    background = pl.DataFrame({"a": [0.0]}).cast(pl.Float16)
    explanation = TabularExplainer(lambda rows: rows["a"].to_numpy().astype(float), background).explain([1.3])
    assert explanation.values.item() == pytest.approx(float(np.float16(1.3)))


@pytest.mark.parametrize("background", [{"a": [0]}, [{"a": 0}]])
def test_a_dict_is_no_background(background):
    with pytest.raises(ValueError, match=r"pandas\.DataFrame"):
        TabularExplainer(len, background)
