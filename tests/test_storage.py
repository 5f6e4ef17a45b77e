"""Saved explanations and runs open whole."""

import dataclasses
import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

import gpuxai
from tests import models
from tests.oracles import classifier_game

FIXTURES = Path(__file__).parent / "fixtures"


def assert_identical(one, other):
    for field in dataclasses.fields(one):
        ours, theirs = getattr(one, field.name), getattr(other, field.name)
        assert type(ours) is type(theirs)
        assert (torch.equal(ours, theirs) and ours.dtype == theirs.dtype) if torch.is_tensor(ours) else ours == theirs


@pytest.mark.filterwarnings("ignore:No mask changed")
@pytest.mark.parametrize(
    "make",
    [
        lambda photo: models.explainer().explain(photo, gpuxai.Lime(top_k=2), target=["c<i>", 0], budget=100),
        lambda photo: gpuxai.ImageExplainer(lambda x: x.sum((1, 2, 3)), segments="grid", n_segments=400).explain(
            torch.rand(1, 20, 20), gpuxai.Shap(estimator="regression"), budget=900
        ),
        lambda photo: gpuxai.explain_game(classifier_game(3), 3, feature_names=["好😡", "\udcff", "=1+1"]),
        lambda photo: gpuxai.explain_game(lambda masks: torch.ones(len(masks)), 3),
    ],
)
def test_a_round_trip_loses_nothing(make, photo, tmp_path):
    original = make(photo)
    original.save(tmp_path / "a.safetensors")
    assert_identical(gpuxai.load(tmp_path / "a.safetensors"), original)
    assert os.listdir(tmp_path) == ["a.safetensors"]


def test_format_1_opens_and_plots(tmp_path):
    result = gpuxai.load(FIXTURES / "format-1.safetensors")
    assert result.values.flatten().tolist() == pytest.approx([1, 0, 0, -3, 0, 0, 0, 2], abs=1e-6)
    assert (result.targets, result.target_names, result.predicted) == ((0, 1), ("left", "right"), (1, "right", 2.0))
    assert (result.feature_names, result.output, result.prediction.tolist()) == (("0", "1", "2", "3"), "raw", [-2, 2])
    assert (result.record.method, result.record.stop, result.record.masking["fill"]) == ("shap", "enumerated", 0.0)
    assert result.segments[[0, 0, 7, 7], [0, 7, 0, 7]].tolist() == [0, 1, 2, 3]
    assert result.input.unique().tolist() == [255]
    assert result.plot(path=tmp_path / "a.png").subfigs[0].get_suptitle() == "left: output -2"


def test_a_format_1_run_opens():
    run = gpuxai.open_run(FIXTURES / "run-1")
    assert (list(run), list(run.failures), run.settings["method"]) == (["cats/a.png"], ["bad.jpg"], "shap")
    result = run["cats/a.png"]
    assert result.values.shape == (1, 9)
    assert result.values.sum().item() == pytest.approx((result.prediction - result.base).item(), abs=1e-6)


def test_other_files_are_refused_by_name(tmp_path):
    whole, path = (FIXTURES / "format-1.safetensors").read_bytes(), tmp_path / "bad.safetensors"
    for content in (whole[:-5], whole[:40], b"", b"hello", safetensors.torch.save({"weight": torch.ones(2)})):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"bad\.safetensors.*not a gpuxai explanation"):
            gpuxai.load(path)
    path.write_bytes(safetensors.torch.save({}, {"gpuxai": json.dumps({"format": 99})}))
    with pytest.raises(ValueError, match="Upgrade gpuxai"):
        gpuxai.load(path)
    with pytest.raises(FileNotFoundError, match="open_run"):
        gpuxai.load(tmp_path)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "a").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space left"):
        gpuxai.load(FIXTURES / "format-1.safetensors").save(tmp_path / "a")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_text_and_a_row_of_format_1_open_whole():
    text, row = (gpuxai.load(FIXTURES / f"format-1-{kind}.safetensors") for kind in ("text", "row"))
    assert text.input == ("not 好 unread", ((0, 3, 0), (4, 5, 1)), (0, 5))
    assert [leaf.value for leaf in text.trees[0].leaves] == [0, 1, 1, 0]
    assert text.interactions[0][0].value == pytest.approx(-2)
    assert row.input == (("Bonn", None), ("town = Bonn", "rate is missing"))
    assert (row.rule.conditions, row.rule.coverage, row.rule.found) == (("town = Bonn",), 0.5, True)


def test_format_2_keeps_a_classifiers_labels():
    result = gpuxai.load(FIXTURES / "format-2.safetensors")
    assert (result.record.class_labels, result.targets, result.target_names) == ((1, 2), (1,), ("2",))
    assert result.top(1, target=2)[0].name == "a"
    assert gpuxai.load(FIXTURES / "format-1-row.safetensors").record.class_labels is None
