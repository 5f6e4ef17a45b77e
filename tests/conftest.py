import matplotlib
import pytest
import skimage.data
import torch
from hypothesis import settings
from PIL import Image

from tests import models

matplotlib.use("Agg")
settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="package")
def photo():
    """A 64 by 64 PIL picture of a cat."""
    return Image.fromarray(skimage.data.chelsea()[:, 75:375]).resize((64, 64))


@pytest.fixture
def image():
    """A 3 by 16 by 16 model input."""
    return torch.rand(3, 16, 16, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def fast_bfloat16(monkeypatch):
    """Any CPU computes bfloat16 correctly, so the tests need not wait for one that computes it fast."""
    monkeypatch.setattr("gpuxai.engine.precision.fast_dtypes", lambda device: [torch.bfloat16])
    monkeypatch.setattr("gpuxai.engine.cost.RENDERING_BOUND", 0)  # nor for a model large enough to gain by it


@pytest.fixture
def bert():
    return models.bert()
