"""`gpuxai.maskers.Image` on its own, and in a plain `Explainer`."""

import pickle
from dataclasses import dataclass

import pytest
import torch
from PIL import Image as Picture
from torch import nn
from torch.testing import assert_close
from torchvision import transforms

import gpuxai
from gpuxai import Explainer, ImageExplainer, audit
from gpuxai.maskers import Image
from gpuxai.maskers.tensors import Part, TensorsMasker
from tests import oracles

GRID = {"segments": "grid", "n_segments": 4}


@dataclass
class LeaveOneOut(gpuxai.Method):
    """Unhashable, and with a required argument."""

    scale: float
    note: str = ""

    def attribute(self, game):
        whole = game(torch.ones(1, game.n_features, dtype=torch.bool))
        return self.scale * (whole - game(~torch.eye(game.n_features, dtype=torch.bool))).T


@pytest.mark.parametrize("channel_axis", [0, 2])
def test_an_unbound_masker_renders_the_models_batch(image, channel_axis):
    masker = Image(fill=0.0, **GRID)(image.movedim(0, channel_axis))
    masks = torch.rand(6, 4) < 0.5
    expected = image * masks[:, masker.segments][:, None]
    assert masker.feature_names == ("0", "1", "2", "3")
    assert_close(masker.render(masks), expected.movedim(1, channel_axis + 1))


def test_a_grid_method_gets_cells(image):
    assert Image()(image, gpuxai.Occlusion(cells=4)).features.geometry.grid == (4, 4)
    assert Image(**GRID)(image).features.geometry.grid is None


def test_dropping_tokens_needs_a_model(image):
    with pytest.raises(ValueError, match="Explainer"):
        Image(fill="drop")(image)


@pytest.mark.filterwarnings("ignore:No mask changed")
def test_one_masker_serves_models_of_one_and_three_channels():
    picture = Picture.new("RGB", (16, 16), "red")
    factory = Image(transforms.ToTensor(), fill=[picture, picture], **GRID)
    grey = Explainer(nn.Conv2d(1, 2, 16), factory)
    colour = Explainer(nn.Conv2d(3, 2, 16), grey.masker)
    assert factory(picture).render(torch.ones(1, 4, dtype=torch.bool)).shape[1] == 3
    for explainer, shown in ((grey, picture.convert("L")), (colour, picture)):
        expected = explainer.model(transforms.ToTensor()(shown)).max()
        result = explainer.explain(picture)
        assert_close(result.prediction[0], expected)


def test_a_masker_pickles_without_its_caches(image):
    masker = Image(properties="sharpness", **GRID)(image)
    size = len(pickle.dumps(masker))
    masks = torch.rand(6, masker.features.count) < 0.5
    batch = masker.render(masks)
    assert len(pickle.dumps(masker)) < size + 100  # torch's own pickles vary a little
    assert torch.equal(pickle.loads(pickle.dumps(masker)).render(masks), batch)


def test_tensors_share_a_batch_only_with_the_very_same_extras():
    def key(extra):
        return TensorsMasker((Part.of(torch.ones(1, 3), torch.zeros(3), torch.arange(3)),), 3, (extra,), None).batch_key

    extra = [torch.ones(2)]
    assert key(extra) == key(extra)
    assert key(extra) != key([torch.ones(2)])


def test_a_plain_explainer_is_audited_like_an_image_explainer(image):
    model = oracles.conv_net().eval()
    plain, convenient = Explainer(model, Image(**GRID)), ImageExplainer(model, **GRID)
    heatmap = plain.explain(image)
    assert_close(audit.curves(plain, image, heatmap).deletion, audit.curves(convenient, image, heatmap).deletion)
    assert audit.robustness(plain, image, repeats=1) == audit.robustness(convenient, image, repeats=1)


def test_a_method_of_ones_own_is_compared(image):
    explainer = Explainer(oracles.conv_net().eval(), Image(**GRID))
    methods = [LeaveOneOut(1.0), LeaveOneOut(2.0, "twice"), gpuxai.Occlusion(cells=4, window=1)]
    comparison = audit.compare(explainer, [image], methods, budget=8)  # too few for occlusion, which keeps its own
    labels = ["LeaveOneOut scale=1.0", "LeaveOneOut scale=2.0 note=twice", "occlusion cells=4 window=1", "random order"]
    assert [score.method for score in comparison.scores] == labels
    assert audit.stability(explainer, image, LeaveOneOut(1.0)) == pytest.approx(1)
    with pytest.raises(ValueError, match="only once"):
        audit.compare(explainer, [image], [LeaveOneOut(1.0), LeaveOneOut(1.0)])


@pytest.mark.parametrize("check", [audit.curves, audit.stability, audit.robustness, audit.compare])
def test_heatmaps_are_judged_only_for_images(image, check):
    table = gpuxai.TabularExplainer(lambda rows: rows.sum(1), torch.rand(5, 3))
    for explainer in (table, oracles.conv_net()):
        with pytest.raises(TypeError, match="images"):
            check(explainer, image, "shap")
