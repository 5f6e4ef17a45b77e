"""The front ends take a frame of any library, and match its columns by name."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from gpuxai.compat.lime import LimeTabularExplainer
from gpuxai.compat.shap import KernelExplainer

FRAMES = [pd.DataFrame, pl.DataFrame, pa.table]


def total(rows):
    return rows[:, 0] + 10 * rows[:, 1]


@pytest.mark.parametrize("background", FRAMES)
@pytest.mark.parametrize("rows", FRAMES)
def test_shap(background, rows):
    explainer = KernelExplainer(total, background({"a": [0.0], "b": [0.0]}))
    found = explainer(rows({"b": [2.0], "a": [1.0]}))
    assert found.feature_names == ["b", "a"]
    assert found.values.tolist() == [pytest.approx([20, 1])]


@pytest.mark.parametrize("frame", FRAMES)
def test_lime(frame):
    data = np.random.default_rng(0).random((100, 2))
    explainer = LimeTabularExplainer(frame({"a": data[:, 0], "b": data[:, 1]}), mode="regression")
    found = explainer.explain_instance(frame({"b": [0.9], "a": [0.1]}), total, num_samples=100)
    assert found.predicted_value == pytest.approx(9.1)
