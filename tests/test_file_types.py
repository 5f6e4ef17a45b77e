"""A file's cells are read as text, and the background's types decide what they are."""

import csv
import datetime
import hashlib
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import gpuxai
from gpuxai.io.table_files import read_table
from gpuxai.runs.inputs import inputs_for

APRIL_3, APRIL_25 = datetime.datetime(2021, 4, 3), datetime.datetime(2021, 4, 25)
DATES = pd.DataFrame({"day": pd.to_datetime(["2020-01-01", "2022-01-01"]), "n": [1, 2]})
HOMES = pd.DataFrame({"price": [31_000, 480_000], "rate": [0.8, 4.5], "town": ["Köln", "Bonn"]})


@pytest.fixture
def saved(tmp_path):
    def save(text, name="rows.csv"):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return save


@pytest.fixture
def rows(saved):
    """The rows of a file, as a run gives them to an explainer with this background."""

    def read(text, background, name="rows.csv"):
        inputs = inputs_for(gpuxai.TabularExplainer(len, background), saved(text, name))
        return [list(inputs.fetch(name).values()) for name in inputs.names()]

    return read


@pytest.fixture
def texts(saved):
    def read(text, column=None, name="texts.csv"):
        inputs = inputs_for(gpuxai.TextExplainer(len), saved(text, name), column)
        return [inputs.fetch(name) for name in inputs.names()]

    return read


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_na_and_none_are_the_backgrounds_categories(library, saved, tmp_path):
    def model(table):
        country, garage, area = (np.asarray(table[name]) for name in ("country", "garage", "area"))
        return (country == "NA") * 1.0 + (garage == "None") * 10.0 + area

    background = library({"country": ["NA", "DE"], "garage": ["None", "Attached"], "area": [0, 0]})
    path = saved("area,garage,country\n7,None,NA\n")
    explanation = gpuxai.run(gpuxai.TabularExplainer(model, background), path, tmp_path / "out")["0"]
    assert explanation.values.tolist() == [pytest.approx([0.5, 5, 7])]


def test_the_background_settles_what_is_missing(rows):
    background = pd.DataFrame({"zip": ["02139", None], "job": [" Private", "Café"], "n": [1.0, 2.0]})
    file = "zip,job,n\nNA,Private,NA\n00501,Cafe\u0301,\n,N/A,None\n"
    assert rows(file, background) == [[None, " Private", None], ["00501", "Café", None], [None, None, None]]
    assert rows("zip,job,n\n1,NA,1\n1,None,1\n", background) == [["1", None, 1]] * 2


@pytest.mark.parametrize(
    "cells",
    [
        ("03/04/2021", "25/04/2021"),
        ("4/3/2021", "4/25/2021"),
        ("4/3/21 12:00 AM", "4/25/21 0:00"),
        ("03.04.2021", "25.04.2021"),
        ("3-Apr-21", "25-Apr-21"),
        ("03/04/21", "25/04/21"),
        ("20210403", "20210425"),
        ("2021/04/03", "2021-4-25"),
        ("3 Apr 2021", '"April 25, 2021"'),
        ("2021-04-03T00:00:00", "25-04-2021"),
    ],
)
def test_a_column_of_dates_has_one_order(cells, rows):
    assert rows("day,n\n{},1\n{},2\n,3\n".format(*cells), DATES) == [[APRIL_3, 1], [APRIL_25, 2], [None, 3]]


def test_the_background_settles_a_century(rows):
    births = pd.DataFrame({"born": pd.to_datetime(["1950-01-01", "2001-01-01"])})
    assert [born.year for (born,) in rows("born\n4/25/55\n4/25/01\n", births)] == [1955, 2001]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (("04/04/2021", "03/04/2021"), "Line 3 .* '03/04/2021' .* settles the order"),
        (("25/04/2021", "04/25/2021"), "Line 3 .* another order"),
        (("21/04/22", "20/04/21"), "Line 2 .* settles the order"),
        (("44289", "44290"), "Line 2 .* must hold dates"),
        (("1617408000", "1617408001"), "must hold dates"),
        (("Sat 03/04/2021", "Sun 25/04/2021"), "must hold dates"),
        (("3 April", "4 April"), "must hold dates"),
        (("3-Apr-65", "4-Apr-65"), "Line 2 .* century"),
        (("Apr-21", "May-21"), "must hold dates"),
        (("2021-04-03", "3 Apr 2021 10:00 CET+2"), "Line 3 .* must hold dates"),
        (("2021-04-03", "2021-25-04"), "Line 3 .* must hold dates"),
        (("2021-04-03", "2021-04-03 10:00 XYZ"), "Line 3 .* must hold dates"),
    ],
)
def test_dates_that_nothing_settles_are_refused(cells, cause, rows):
    with pytest.raises(ValueError, match=cause):
        rows("day,n\n{},1\n{},2\n".format(*cells), DATES)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("52.000;1,5;Bonn", [52_000, 1.5]),
        ("52,000\t1.5\tBonn", [52_000, 1.5]),
        ("52000;1.234;Bonn", [52_000, 1.234]),
        ("52.000;0.250;Bonn", [52, 0.25]),
        ("52.000\t0.25\tBonn", [52, 0.25]),
        ("52.000,1.234,Bonn", [52, 1.234]),
        ("1.250.000;1.234,5;Bonn", [1_250_000, 1234.5]),
        ("52\u00a0000;\u22122,5e-1;Bonn", [52_000, -0.25]),
        ('"52,000",1.25,Bonn', [52_000, 1.25]),
        ("9007199254740993,.5,Bonn", [9007199254740993, 0.5]),
    ],
)
def test_numbers_as_they_are_written(lines, expected, rows):
    delimiter = next(mark for mark in ";\t," if mark in lines)
    assert rows(f"{delimiter.join(HOMES)}\n{lines}\n", HOMES) == [[*expected, "Bonn"]]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("52.000;1.5", r"Line 2 .* '52\.000' in column 'n'.* decimals or thousands"),
        ("52.000;1", "Line 2 .* decimals or thousands"),
        ("1.5;2,5", "Line 2 .* '2,5'.* alike"),
        ("1;1,234", "Line 2 .* decimals or thousands"),
        ("1;1.5\n2;2,5", "Line 3 .* '2,5'.* alike"),
        ("1;12%", "Line 2 .* must hold numbers"),
        ("1;1_000", "Line 2 .* must hold numbers"),
    ],
)
def test_numbers_that_nothing_settles_are_refused(lines, cause, rows):
    with pytest.raises(ValueError, match=cause):
        rows(f"n;x\n{lines}\n", pd.DataFrame({"n": [40, 90_000], "x": [0.5, 3000.0]}))


@pytest.mark.parametrize("sep", ["\t", ";"])
def test_a_backgrounds_range_refuses_but_never_chooses(sep, rows, saved):
    background = pd.DataFrame({"a": [150.5, 2400.0], "b": [1.0, 2.0]})
    with pytest.raises(ValueError, match="decimals or thousands"):
        rows(f"a{sep}b\n1.125{sep}1\n", background)
    assert rows(f"a{sep}b\n1.125{sep}0.5\n", background) == [[1.125, 0.5]]
    assert read_table(saved(f"a{sep}b\n1.250{sep}2\n2.125{sep}3\n"))["a"].tolist() == [1.25, 2.125]


@pytest.mark.parametrize("float_format", [None, "%.2f", "%.3f", "%.3e"])
@pytest.mark.parametrize("decimal", ".,")
@pytest.mark.parametrize("sep", ",;\t")
def test_numbers_as_pandas_writes_them(sep, decimal, float_format, rows):
    table = pd.DataFrame({"price": [5.0, 12.0], "rate": [1.5, 0.25], "town": "Bonn"})
    text = table.to_csv(sep=sep, decimal=decimal, float_format=float_format)
    assert rows(text, HOMES) == table.to_numpy().tolist()


def test_unused_columns_say_nothing_and_refuse_nothing(rows, saved):
    text = 'a,note,id,id\n1.234,"1,2",7,8\n'
    assert rows(text, pd.DataFrame({"a": [1.0]})) == [[1.234]]
    assert read_table(saved(text), wanted=["a"]).to_dict("list") == {"a": [1.234]}
    assert read_table(saved(text), dropped=["note", "id"]).to_dict("list") == {"a": [1.234]}
    for background in (pd.DataFrame({"id": [1]}), np.zeros((1, 3))):
        with pytest.raises(ValueError, match="repeats 'id'"):
            rows(text, background)


@pytest.mark.parametrize("zone", ["GMT+2", "GMT+0200", "UTC+2", "UTC +02:00", "+0200"])
def test_a_zones_offset_has_its_usual_sign(zone, rows):
    background = DATES.assign(day=DATES.day.dt.tz_localize("UTC"))
    moment = datetime.datetime(2021, 4, 25, 8, tzinfo=datetime.UTC)
    assert rows(f"day,n\n25 Apr 2021 10:00 {zone},1\n25/04/2021 10:00 {zone},1\n", background) == [[moment, 1]] * 2


def test_nanoseconds_are_kept_or_refused(rows):
    table = pd.DataFrame({"at": pd.to_datetime(["2021-01-01 10:00:00.123456789", "2021-07-01 11:00:00.000000020"])})
    assert rows(table.to_csv(), table) == [[moment] for moment in table["at"]]
    background = pl.DataFrame({"at": [APRIL_3]})
    assert rows("at\n2021-04-03T00:00:00.000000000\n", background) == [[APRIL_3]]
    with pytest.raises(ValueError, match="microseconds"):
        rows(table.to_csv(), background)


def test_times_of_day(rows):
    background = pd.DataFrame({"at": [datetime.time(9)]})
    assert rows("at\n9:30:00\n9:30 PM\n", background) == [[datetime.time(9, 30)], [datetime.time(21, 30)]]
    with pytest.raises(ValueError, match="times of day"):
        rows("at\n9.5\n", background)


def test_a_spreadsheets_error_does_not_make_numbers_text(saved):
    with pytest.raises(ValueError, match=r"Line 3 .* '#DIV/0!'"):
        read_table(saved("a,b\n1,x\n#DIV/0!,y\n"))


def test_other_kinds_of_column(rows):
    background = pd.DataFrame(
        {
            "owner": [True, False],
            "grade": pd.Categorical([1, 2]),
            "wait": pd.to_timedelta(["1h", "2h"]),
            "at": [datetime.time(9), datetime.time(10)],
            "mixed": pd.Series([1, "x"], dtype=object),
        }
    )
    assert rows("owner,grade,wait,at,mixed\nyes,2,0 days 03:00:00,14:30,1\nFALSE,3,,,2.5\n", background) == [
        [True, 2, datetime.timedelta(hours=3), datetime.time(14, 30), 1],
        [False, 3, None, None, 2.5],
    ]


@pytest.mark.parametrize(
    ("text", "background", "expected"),
    [
        ("0,5,3\n1,2,4\n", np.zeros((1, 3)), [[0, 5, 3], [1, 2, 4]]),
        ("0\t1.5\n2\t2.5\n", torch.zeros(1, 2), [[0, 1.5], [2, 2.5]]),
        ("0,1.5,Bonn\n2,2.5,Ulm\n", HOMES, [[0, 1.5, "Bonn"], [2, 2.5, "Ulm"]]),
        ("0,1\n0.5,1.5\n", np.zeros((1, 2)), [[0.5, 1.5]]),
        ("0,1,2\n7,5,3\n", np.zeros((1, 3)), [[7, 5, 3]]),
        ("1,2,3\n7,5,3\n", np.zeros((1, 3)), [[1, 2, 3], [7, 5, 3]]),
        ("0,2,3\n7,5,0.5\n", np.zeros((1, 3)), [[0, 2, 3], [7, 5, 0.5]]),
        (",0,1\n0,4,5\n", np.zeros((1, 2)), [[4, 5]]),
        ("a,b\n0,1\n", np.zeros((1, 2)), [[0, 1]]),
        ("Homes, by town; 2021\nSource;us\n\nTown;id;Rate;PRICE\nUlm;7;1,5;9\n", HOMES, [[9, 1.5, "Ulm"]]),
    ],
)
def test_no_row_is_lost_to_a_header_or_title(text, background, expected, rows):
    assert rows(text, background) == expected


@pytest.mark.parametrize(
    ("text", "background", "cause"),
    [
        ("0,1\n2,3\n", np.zeros((1, 2)), "Line 1 .* names or a row"),
        ("1,0\n0,0\n", pd.DataFrame(np.zeros((1, 2))), "Line 1 .* names or a row"),
        ("1,2,3\n1.5,2.5,3.5\n", np.zeros((1, 3)), "Line 1 .* names or a row"),
        ("2019,2020,2021\n1.5,2,3\n2,2,3\n", np.zeros((1, 3)), "Line 1 .* names or a row"),
        ("0\n2\n", np.zeros((1, 1)), "Line 1 .* names or a row"),
        ("a,b,c\n1,2,3\n", np.zeros((1, 2)), "has 3 columns, and the background has 2"),
        ("price,rate\n1,2\n", HOMES, r"lacks the columns \['town'\]"),
        ("1,2.5,Ulm,yes\n", HOMES, "Line 1 .* 3 columns are expected"),
    ],
)
def test_unclear_columns_are_refused(text, background, cause, rows):
    with pytest.raises(ValueError, match=cause):
        rows(text, background)


@pytest.mark.parametrize("text", ["0,5,3\n1,2,4\n", "0,1.5,Ulm\n1,2.5,Ulm\n", "0.5\n1.5\n"])
def test_a_file_with_no_background_and_no_header(text, saved):
    path = saved(text)
    pd.testing.assert_frame_equal(read_table(path), pd.read_csv(path, header=None), check_column_type=False)


def test_a_file_with_no_background_has_pandas_types(saved):
    path = saved("id,2019,flag,gap,word,empty,phone\n007,1e3,TRUE,True,NA,,555 123\n8,inf,false,,x,NaN,555 124\n")
    pd.testing.assert_frame_equal(read_table(path), pd.read_csv(path))


@pytest.mark.parametrize(
    "text",
    [
        'review\n"Best film ever\nfine\nbad\ndull\n',
        'review\n"Best film ever\nfine\n"bad, really"\ndull\n',
        'id,review\n1,"Best film ever\n2,fine\n3,a "bad" one\n4,dull\n',
        'id,review\n1,"Jaws" is good\n',
    ],
)
def test_an_open_quotation_names_its_line(text, texts):
    with pytest.raises(ValueError, match=r"On line 2 .* quotation mark"):
        texts(text, "review")


def test_texts_of_a_csv(texts):
    limit, long = csv.field_size_limit(), "word " * 40_000 + "end"
    assert texts(f'Reviews\n\nid,review\n1,"{long}"\n2,NA\n3,a 5" disk\n', "review") == [long, "NA", 'a 5" disk']
    assert csv.field_size_limit() == limit
    assert texts('id;review\n1;"a ""b"" ; c\nd" \n', "review") == ['a "b" ; c\nd']
    assert texts("review\ngood; fun\n0\n") == ["good; fun", "0"]
    assert texts("review\ngood, fun\n", "review", "texts.tsv") == ["good, fun"]


@pytest.mark.parametrize("name", ["text", "Review", "sentence", "review text", "tweet_text", "0"])
def test_a_lone_column_with_a_usual_name_needs_no_option(name, texts):
    assert texts(f"{name}\ngood film\n") == ["good film"]


@pytest.mark.parametrize("first", ["Great", "good film", "great review"])
def test_any_other_first_line_may_be_a_text(first, texts):
    with pytest.raises(ValueError, match=r"a column's name or a text.*column="):
        texts(f"{first}\nbad film\n")
    assert texts(f"{first}\nbad film\n", first) == ["bad film"]


def test_a_row_that_holds_the_columns_name_is_no_header(texts):
    for text in ("id,body\n1,good film\n2,review\n3,bad film\n", "body\ngood film\nreview\nbad film\n"):
        with pytest.raises(ValueError, match=r"one of .*'body'"):
            texts(text, "review")
    assert texts("Our customers\nreview\ngood film\n", "review") == ["good film"]


def test_a_tsv_may_have_no_quoting(texts):
    for written in (['"Jaws" is good', 'a "bad" film'], ['"Best film ever', "fine", "dull"]):
        lines = "".join(f"{text}\t1\n" for text in written)
        assert texts(f"sentence\tlabel\n{lines}", "sentence", "a.tsv") == written
    table = pd.DataFrame({"sentence": ['"Jaws" is good', "two\nlines"], "label": 1})
    assert texts(table.to_csv(sep="\t"), "sentence", "a.tsv") == list(table["sentence"])
    with pytest.raises(ValueError, match="2 rows if its quotation marks enclose cells, and 3"):
        texts('sentence\tlabel\n"Jaws\t1\nis good"\t0\n', "sentence", "a.tsv")


def test_json_lines(texts, rows):
    assert texts('{"text": "a\\nb", "label": 1}\n\n{"text": "c"}\n', name="a.jsonl") == ["a\nb", "c"]
    assert texts('{"id": 1, "body": "a"}\n', "body", "a.jsonl") == texts('"a"\n', name="a.ndjson") == ["a"]
    with pytest.raises(ValueError, match=r"one of \['id', 'body'\]"):
        texts('{"id": 1, "body": "a"}\n', name="a.jsonl")
    with pytest.raises(ValueError, match=r"Line 2 .* not JSON"):
        texts('"a"\n{"text": \n', name="a.jsonl")
    with pytest.raises(ValueError, match=r"Line 1 .* no object"):
        texts('["a", "b"]\n', name="a.json")
    file = '{"town": "NA", "price": "7", "rate": 1.234}\n{"price": 8, "town": null}\n'
    assert rows(file, HOMES, "a.jsonl") == [[7, 1.234, "NA"], [8, None, None]]
    assert rows('{"day": "2021-04-03", "n": 1}\n', DATES, "a.jsonl") == [[APRIL_3, 1]]
    assert rows('{"price": 1.125, "rate": "1,5", "town": "x"}\n', HOMES, "a.jsonl") == [[1.125, 1.5, "x"]]
    with pytest.raises(ValueError, match="'n' on some lines and 'N' on others"):
        rows('{"n": 1}\n{"N": 2}\n', DATES[["n"]], "a.jsonl")


def test_a_rows_digest_is_that_which_saved_runs_hold(saved):
    background = DATES.assign(rate=0.5, owner=True, town=["Köln", None], flag=True)
    path = saved("id;flag;town;owner;rate;n;day\n9;1;NA;TRUE;2,0;3;2021-04-03\n")
    content = json.dumps(["2021-04-03", 3, 2, True, None, 1])
    digest = inputs_for(gpuxai.TabularExplainer(len, background), path).describe("0")["sha256"]
    assert digest == hashlib.sha256(content.encode()).hexdigest()
