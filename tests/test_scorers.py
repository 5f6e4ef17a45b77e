"""Targets that are not classes."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gpuxai import ImageExplainer
from gpuxai.cli.models import explainer_for
from gpuxai.scorers import Box, Region, Similarity


def test_a_box_scores_the_best_query_by_probability_times_overlap():
    boxes = torch.tensor([[[0.9, 0.9, 0.1, 0.1], [0.5, 0.25, 0.5, 0.5], [0.25, 0.25, 0.5, 0.5]]])
    logits = torch.tensor([[[0.99, 0.01], [0.9, 0.1], [0.2, 0.8]]]).log()
    result = SimpleNamespace(logits=logits, pred_boxes=boxes)
    assert [Box(boxes[0, 2], label, sigmoid=False)(result).item() for label in (0, 1)] == pytest.approx([0.9 / 3, 0.8])
    assert Box(boxes[0, 2], 1, sigmoid=True)(result).item() == pytest.approx(0.8 / 1.8)
    with pytest.raises(ValueError, match="sigmoid=True"):
        Box(boxes[0, 2], 1)(result)


def test_a_region_is_explained_by_the_pixels_that_decide_it(image):
    mask = torch.zeros(16, 16, dtype=torch.bool)
    mask[8:, :8] = True
    segmenter = lambda batch: {"out": nn.functional.avg_pool2d(batch, 2) * torch.tensor([1, 5, 1])[:, None, None]}  # noqa: E731
    result = ImageExplainer(segmenter, output=Region(mask, 1), segments="grid", n_segments=4, fill=0.0).explain(image)
    expected = segmenter(image[None])["out"].softmax(1)[0, 1, 4:, :4].mean()
    assert_close(result.values[0], torch.tensor([0, 0, expected - 1 / 3, 0]))
    assert result.output == "Region"


def test_similarity_is_the_cosine(image):
    encoder, other = lambda batch: SimpleNamespace(pooler_output=batch.flatten(1)), torch.rand(1, 3, 16, 16)
    result = ImageExplainer(encoder, output=Similarity(encoder(other)), n_segments=4).explain(image)
    assert_close(result.prediction, torch.cosine_similarity(image.view(1, -1), other.view(1, -1)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Box([10, 10, 50, 50], 1), "each from 0 to 1"),
        (lambda: Box([0.5] * 4, 1)(torch.ones(1, 3)), "needs the model to return logits"),
        (lambda: Region(torch.zeros(4, 4)), "true somewhere"),
        (lambda: Region(torch.ones(4, 4), 7)(torch.ones(1, 3, 4, 4)), "out of range"),
        (lambda: Similarity(torch.ones(5))(torch.ones(1, 6)), "same model"),
    ],
)
def test_bad_scorers_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


class Sharded(nn.Module):
    """Stands in for a model on several devices."""

    def __init__(self):
        super().__init__()
        self.here, self.elsewhere = nn.Linear(768, 2), nn.Linear(2, 2, device="meta")

    def forward(self, batch):
        assert self.elsewhere.weight.is_meta
        return self.here(batch.flatten(1))


def sharded():
    return Sharded(), lambda image: image


def test_a_sharded_model_is_never_moved(image, fast_bfloat16):
    explainer = explainer_for({"model": "tests.test_scorers:sharded", "output": "raw"}, ["image"])
    result = explainer.explain(image)
    assert_close(result.prediction[0], explainer.model(image[None]).max().detach())
    assert [parameter.device.type for parameter in explainer.model.parameters()] == ["cpu", "cpu", "meta", "meta"]
