"""The collections that a run takes, and how the commands tell what their input holds."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor
from typer.testing import CliRunner

import gpuxai
from gpuxai.cli import app
from gpuxai.cli.options import parse_targets
from tests import models

TEXTS = ["good film", "bad"]
VALUES = [[[2, 0]], [[-1]]]
COLUMNS = {"stars": [5, 1], "review": TEXTS}


def values(run):
    assert not run.failures
    return [explanation.values.round(decimals=4).tolist() for explanation in run.values()]


def command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.fixture
def photos(photo, tmp_path):
    paths = [tmp_path / "photos" / name for name in ("cats/a.png", "dogs/b.png")]
    for path, turn in zip(paths, (0, 90), strict=True):
        path.parent.mkdir(parents=True)
        photo.rotate(turn).save(path)
    return paths


@pytest.mark.parametrize(
    ("inputs", "column"),
    [
        (pd.DataFrame(COLUMNS, index=[7, 3]), "review"),
        (pl.DataFrame(COLUMNS), "review"),
        (pl.LazyFrame(COLUMNS), "review"),
        (pa.table(COLUMNS), "review"),
        (COLUMNS, "review"),
        (pd.DataFrame(COLUMNS).to_dict(), "review"),
        (pd.DataFrame(COLUMNS).to_dict("records"), "review"),
        (pd.DataFrame({"review": TEXTS}), None),
        ({"review": TEXTS}, None),
        ({"review": tuple(TEXTS)}, "review"),
        (pd.Series(TEXTS, index=[1, 0]), None),
        (pl.Series(TEXTS), None),
        (pa.array(TEXTS), None),
        (np.array(TEXTS), None),
        (list(zip(TEXTS, [1, 0], strict=True)), None),
        ([{"text": text} for text in TEXTS], None),
    ],
)
def test_a_tables_column_of_texts(inputs, column, tmp_path):
    for _ in ("begin", "resume"):
        run = gpuxai.run(gpuxai.TextExplainer(models.sentiment), inputs, tmp_path, column=column)
        assert (list(run), values(run)) == (["0", "1"], VALUES)


def test_a_dicts_values_are_named_by_their_keys(tmp_path):
    explainer = gpuxai.TextExplainer(models.sentiment)
    run = gpuxai.run(explainer, {"a": TEXTS[0], "b": TEXTS[1]}, tmp_path)
    assert (list(run), values(run)) == (["a", "b"], VALUES)
    with pytest.raises(ValueError, match="differ"):
        gpuxai.run(explainer, {"a": "good film!"}, tmp_path)


def test_a_listed_text_file_that_changes_is_noticed(tmp_path):
    explainer, path = gpuxai.TextExplainer(models.sentiment), tmp_path / "a.txt"
    path.write_text("good film")
    gpuxai.run(explainer, [path], tmp_path / "out")
    path.write_text("good play")
    with pytest.raises(ValueError, match="differ"):
        gpuxai.run(explainer, [path], tmp_path / "out")


@pytest.mark.parametrize(
    ("inputs", "column", "cause"),
    [
        (pd.DataFrame(COLUMNS), None, r"column=: one of \['stars', 'review'\]"),
        (pa.table(COLUMNS), "text", "column=: one of"),
        (COLUMNS, None, "column=: one of"),
        ({"review": tuple(TEXTS)}, None, "two texts, or one and its label"),
        (TEXTS, "review", "Leave it out"),
        ("a good film", None, "no file 'a good film'"),
        (b"a good film", None, "not a bytes"),
        (set(TEXTS), None, "no fixed order"),
        (DataLoader(TEXTS, batch_size=2), None, "dataset"),
        ([["a", "good", "film"]], None, "3 values"),
        ({1: "a", "1": "b"}, None, "written alike"),
    ],
)
def test_no_collection_is_read_as_something_else(inputs, column, cause, tmp_path):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=cause):
        gpuxai.run(gpuxai.TextExplainer(models.sentiment), inputs, tmp_path, column=column)


@pytest.mark.parametrize(
    "rows",
    [
        {"b": [2, 4], "a": [1, 3]},
        {"x": {"b": 2, "a": 1}, "y": [3, 4]},
        pl.DataFrame({"b": [2, 4], "a": [1, 3]}),
        TensorDataset(torch.tensor([[1, 2], [3, 4]]), torch.tensor([0, 1])),
    ],
)
def test_collections_of_rows(rows, tmp_path):
    explainer = gpuxai.TabularExplainer(lambda t: t.a + 10.0 * t.b, pd.DataFrame({"a": [0], "b": [0]}))
    assert values(gpuxai.run(explainer, rows, tmp_path)) == [[[1, 20]], [[3, 40]]]
    for row in ({"a": 1, "b": 2}, pd.Series({"a": 1, "b": 2}), [1, 2]):
        with pytest.raises(ValueError, match="one row"):
            gpuxai.run(explainer, row, tmp_path)


def test_sparse_rows_resume_and_notice_changes(tmp_path):
    explainer = gpuxai.TabularExplainer(lambda rows: rows @ np.array([1.0, 10.0]), sparse.csr_matrix((1, 2)))
    rows = sparse.csr_matrix([[1.0, 2.0], [3.0, 4.0]])
    gpuxai.run(explainer, rows[:1], tmp_path)
    assert values(gpuxai.run(explainer, rows, tmp_path)) == [[[1, 20]], [[3, 40]]]
    with pytest.raises(ValueError, match="2 of the rows differ"):
        gpuxai.run(explainer, rows * 2, tmp_path)


@pytest.mark.parametrize(
    ("collect", "names"),
    [
        (lambda paths: ImageFolder(paths[0].parents[1]), ["cats/a.png", "dogs/b.png"]),
        (lambda paths: Subset(ImageFolder(paths[0].parents[1]), [0, 1]), ["0", "1"]),
        (lambda paths: [f"photos/{path.parent.name}/{path.name}" for path in paths], None),
        (lambda paths: dict(zip("xy", paths, strict=True)), ["x", "y"]),
        (lambda paths: [image for image, _ in ImageFolder(paths[0].parents[1])], ["0", "1"]),
    ],
)
def test_collections_of_images(collect, names, photos, photo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    explainer = models.explainer()
    for _ in ("begin", "resume"):
        run = gpuxai.run(explainer, collect(photos), "out")
    assert list(run) == (names or collect(photos))
    for explanation, path in zip(run.values(), photos, strict=True):
        torch.testing.assert_close(explanation.values, explainer.explain(path).values)
    photo.rotate(180).save(photos[1])
    with pytest.raises(ValueError, match="1 of the images differ"):
        gpuxai.run(explainer, collect(photos), "out")


def test_a_batch_of_tensors(photo, tmp_path):
    explainer = gpuxai.ImageExplainer(models.pair()[0], segments="grid", n_segments=4)
    batch = torch.stack([to_tensor(photo.resize((16, 16)).rotate(turn)) for turn in (0, 90)])
    torch.testing.assert_close(gpuxai.run(explainer, batch, tmp_path)["1"].values, explainer.explain(batch[1]).values)
    with pytest.raises(ValueError, match="2 of the images differ"):
        gpuxai.run(explainer, batch.flip(0), tmp_path)
    with pytest.raises(ValueError, match="one image"):
        gpuxai.run(explainer, batch[0], tmp_path)


def test_an_image_folder_is_transformed_once(photos, tmp_path):
    dataset = ImageFolder(tmp_path / "photos", to_tensor)
    for given in (dataset, Subset(dataset, [0])):
        with pytest.raises(ValueError, match="go through both"):
            gpuxai.run(models.explainer(), given, tmp_path / "out")


def test_an_image_that_a_dataset_cannot_load_does_not_end_the_run(photos, tmp_path):
    photos[0].write_text("no image")
    run = gpuxai.run(models.explainer(), ImageFolder(tmp_path / "photos"), tmp_path / "out")
    assert list(run) == ["dogs/b.png"]
    assert "cannot identify" in run.failures["cats/a.png"]


def test_the_model_tells_what_a_folder_or_file_holds(photo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mixed").mkdir()
    photo.save("mixed/logo.png")
    for name, text in zip("ab", TEXTS, strict=True):
        (tmp_path / "mixed" / f"{name}.txt").write_text(text)
    pd.DataFrame({"text": TEXTS, "label": [1, 0]}).to_json("texts.jsonl", orient="records", lines=True)
    (tmp_path / "lines").write_text("\n".join(TEXTS))
    for source in ("mixed", "texts.jsonl", "lines"):
        command(f"run {source} --model tests.models:reviewer --out {source}.out")
        assert values(gpuxai.open_run(f"{source}.out")) == VALUES
    command("explain texts.jsonl --row 1 --model tests.models:reviewer --save one")
    assert gpuxai.load("one").values.tolist() == VALUES[1]

    for part in models.bert():
        part.save_pretrained("saved")
    expected = {"tests.models:pair": ["logo.png"], "tests.models:bert": ["a.txt", "b.txt"], "saved": ["a.txt", "b.txt"]}
    for index, (model, names) in enumerate(expected.items()):
        command(f"run mixed --model {model} --out {index} --budget 200")
        assert list(gpuxai.open_run(str(index))) == names
    pd.DataFrame({"review": TEXTS}).to_csv("one.csv", index=False)
    command("run one.csv --model saved --out one.out --budget 200")
    assert list(gpuxai.open_run("one.out")) == ["0", "1"]


def bag_of_words():
    return make_pipeline(CountVectorizer(), LinearRegression()).fit(["good", "film", "bad", "so"], [2, 0, -1, 0])


def test_a_pipeline_of_texts_reads_a_csv_as_texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(COLUMNS).to_csv("two.csv", index=False)
    with pytest.raises(ValueError, match="--column"):
        command("run two.csv --model tests.test_run_inputs:bag_of_words --out out")
    pd.DataFrame({"review": TEXTS}).to_csv("one.csv", index=False)
    command("run one.csv --model tests.test_run_inputs:bag_of_words --out out")
    predictions = [explanation.prediction.item() for explanation in gpuxai.open_run("out").values()]
    assert predictions == pytest.approx(bag_of_words().predict(TEXTS), abs=1e-5)


CODES = pd.DataFrame({"zip": ["02139", "10001"] * 2, "country": ["NA", "NA", "DE", "DE"], "age": [1, 2, 5, 3]})


def coded():
    encode = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore"))
    columns = make_column_transformer((encode, ["zip", "country"]), remainder="passthrough")
    return make_pipeline(columns, LinearRegression()).fit(CODES, [1, 4, 2, 8])


@pytest.mark.parametrize("name", ["codes.csv", "codes.jsonl"])
def test_a_pipelines_encoders_tell_which_columns_are_text(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CODES.assign(label=1).to_csv("codes.csv", index=False)
    CODES.assign(label=1).to_json("codes.jsonl", orient="records", lines=True)
    command(f"run {name} --model tests.test_run_inputs:coded --out out")
    predictions = [explanation.prediction.item() for explanation in gpuxai.open_run("out").values()]
    assert predictions == pytest.approx([1, 4, 2, 8], abs=1e-4)


def one_score():
    return lambda texts: [0.99 * ("good" in text) for text in texts]


@pytest.mark.parametrize(("scores", "expected"), [("logits", 0.729), ("probabilities", 0.99)])
def test_the_commands_take_scores(scores, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command(
        f"explain --text good --model tests.test_run_inputs:one_score --output probability --scores {scores} --save a"
    )
    assert gpuxai.load("a").prediction.item() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("class_names", [None, ["low", "high"]])
@pytest.mark.parametrize("labels", [[1, 2], [1.0, 2.0]])
def test_a_number_on_the_command_line_is_a_classifiers_label(labels, class_names):
    rows = np.array([[0.0], [1.0]])
    explainer = gpuxai.TabularExplainer(LogisticRegression().fit(rows, labels), rows, class_names=class_names)
    assert list(explainer.explain([1.0], target=parse_targets(["1", "2"], explainer)).targets) == [0, 1]
