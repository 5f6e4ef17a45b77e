"""The examples run, and find what they set out to."""

import runpy

import pytest


@pytest.fixture
def example(pytestconfig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(pytestconfig.rootpath / "examples" / f"{name}.py"))


def test_own_model_looks_at_the_square(example):
    names = example("own_model")
    heatmap, square = names["explanation"].heatmap(), names["images"][0, 0] == 1
    assert heatmap[square].median() == heatmap.max()


def test_the_region_is_explained_by_its_own_coin(example):
    heatmap = example("beyond_classes")["region"]().heatmap()
    assert heatmap[38:45, 65:72].max() == heatmap.max()
