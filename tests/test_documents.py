"""Text and CSV files, through the readers, runs and commands."""

import json
import re

import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import gpuxai
from gpuxai.cli import app
from gpuxai.io.table_files import read_table
from tests.models import lender, loans, sentiment

CLEAN = 'age,rate,town\n30,1.5,Köln\n41,,"a, b"\n'


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",,\n"),
        'age, rate ,town\n30, 1.5, Köln \n41,, "a, b"',
        "age;rate;town\r\n30;1,5;Köln\r\n;;\r\n41;;a, b\r\n",
        "age;rate;town\n30;1.5;Köln\n41;;a, b\n",
        "age\trate\ttown\n30\t1.5\tKöln\n41\t\ta, b\n",
        "sep=;\nage;rate;town\n30;1,5;Köln\n41;;a, b\n",
        '"Loans, March",\n\nage,rate,town,\n30,1.5,"Köln"  ,\n41,,"a, b" ,\n',
        ',age,rate,town\n0,30,"1,5",Köln\n1,41,,"a, b"\n',
    ],
)
def test_a_csv_as_it_is_really_saved(saved, tmp_path):
    (tmp_path / "clean.csv").write_text(CLEAN, "utf-8")
    (tmp_path / "saved.csv").write_bytes(saved.encode())
    pd.testing.assert_frame_equal(read_table(tmp_path / "saved.csv"), pd.read_csv(tmp_path / "clean.csv"))


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16-le"), "not UTF-8"),
        (b"a,b\n", "no rows"),
        (b"a,b\n1,2,3\n", "Line 2"),
        (b"a,a\n1,2\n", "name of its own"),
        (b"0,1\n1,2\n", "name of its own"),
        (b"a;b\n1,234;2\n", "decimals or thousands"),
        (b"a;b\n1.25;2,5\n", "Write all numbers alike"),
    ],
)
def test_an_unclear_csv_names_its_cause(saved, cause, tmp_path):
    (tmp_path / "saved.csv").write_bytes(saved)
    with pytest.raises(ValueError, match=cause):
        read_table(tmp_path / "saved.csv")


def test_a_cell_that_should_be_a_number_is_named(tmp_path):
    (tmp_path / "saved.csv").write_text("a,b\n1,x\n#DIV/0!,y\n")
    with pytest.raises(ValueError, match=r"Line 3 .* has '#DIV/0!' in column 'a'"):
        gpuxai.run(gpuxai.TabularExplainer(len, pd.DataFrame({"a": [0]})), tmp_path / "saved.csv", tmp_path / "out")


def test_explain_takes_a_row_and_a_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table, labels = loans()
    table.assign(label=labels).to_csv("loans.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    command("explain", "loans.csv", "--model", "tests.models:lender", "--row", 7, "--save", "row")
    torch.testing.assert_close(
        gpuxai.load("row").values, gpuxai.TabularExplainer(lender(), table).explain(table.iloc[7]).values
    )
    assert (tmp_path / "loans-7-shap.png").exists()
    assert re.search(r"good +\+2", command("explain", "--text", "so good", "--model", "tests.models:reviewer").output)
    assert ">good</span>" in (tmp_path / "text-shap.html").read_text("utf-8")
    with pytest.raises(ValueError, match="from 0 to 119"):
        command("explain", "loans.csv", "--model", "tests.models:lender", "--row", 120)
    with pytest.raises(ValueError, match="--segments has no meaning"):
        command("explain", "loans.csv", "--model", "tests.models:lender", "--segments", "grid")


def test_a_run_of_rows_resumes_and_notices_changes(tmp_path):
    table, _ = loans()
    explainer, out = gpuxai.TabularExplainer(lender(), table[:10]), tmp_path / "out"
    gpuxai.run(explainer, table[:5], out)
    table[:12].assign(note="x").to_csv(tmp_path / "rows.csv", index=False)
    run = gpuxai.run(explainer, tmp_path / "rows.csv", out)
    assert list(run) == [str(place) for place in range(12)]
    torch.testing.assert_close(run["11"].values, explainer.explain(table.iloc[11]).values)
    page = run.report().read_text("utf-8")
    assert "a<b>c" not in page
    assert (
        json.loads(re.search(r'class="overall">(.*?)</script>', page)[1])["bars"][0][0]
        == gpuxai.summarise(run).top()[0].name
    )
    with pytest.raises(ValueError, match="12 of the rows differ"):
        gpuxai.run(explainer, table[12:24], out)
    with pytest.raises(ValueError, match="background"):
        gpuxai.run(gpuxai.TabularExplainer(lender(), table[:11]), table[:12], out)


def test_texts_come_from_a_folder_lines_or_a_column(tmp_path):
    texts = ["good, fun", "not good"]
    (tmp_path / "texts").mkdir()
    for name, text in zip("ab", texts, strict=True):
        (tmp_path / "texts" / f"{name}.txt").write_text(text, "utf-8-sig")
    (tmp_path / "texts" / "c.txt").write_bytes(b"caf\xe9")
    (tmp_path / "lines.txt").write_bytes("\r\n\r\n".join(texts).encode())
    pd.DataFrame({"id": [1, 2], "review": texts}).to_csv(tmp_path / "table.csv", index=False)
    expected = [one.values.tolist() for one in gpuxai.TextExplainer(sentiment).explain_many(texts)]
    for source, *more in (["texts"], ["lines.txt"], ["table.csv", "--column", "review"]):
        command(
            "run", tmp_path / source, "--model", "tests.models:reviewer", "--out", tmp_path / f"{source}.out", *more
        )
        assert [one.values.tolist() for one in gpuxai.open_run(tmp_path / f"{source}.out").values()] == expected
    run = gpuxai.open_run(tmp_path / "texts.out")
    assert "not UTF-8" in run.failures["c.txt"]
    assert '["good",[214,96,77],false]' in run.report().read_text("utf-8")


def test_another_model_is_told_by_the_runs_own_texts(tmp_path):
    gpuxai.run(gpuxai.TextExplainer(lambda texts: [text.count("gut") for text in texts]), ["sehr gut"], tmp_path)
    with pytest.raises(ValueError, match="other scores for '0'"):
        gpuxai.run(
            gpuxai.TextExplainer(lambda texts: [-text.count("gut") for text in texts]), ["sehr gut", "gut"], tmp_path
        )
