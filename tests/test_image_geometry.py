"""Axes and masks are never taken for what they are not: the frames of a clip, and a region under a crop."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torchvision import transforms
from torchvision.transforms import v2

from gpuxai import ImageExplainer
from gpuxai.scorers import Region

GRID = {"segments": "grid", "n_segments": 4}


def total(batch):
    return batch.flatten(1).square().mean(1)


@pytest.mark.parametrize("shape", [(8, 3, 16, 16), (8, 1, 16, 16), (16, 3, 16, 16), (3, 3, 16, 16), (2, 16, 16, 4)])
def test_an_ambiguous_volume_asks_for_its_layout(shape):
    with pytest.raises(ValueError, match="layout='channels_"):
        ImageExplainer(total, volume=True).explain(torch.rand(shape))


@pytest.mark.parametrize(("shape", "depth"), [((3, 8, 16, 16), 8), ((8, 16, 16, 3), 8), ((1, 3, 16, 16), 3)])
def test_a_plain_volume_needs_no_layout(shape, depth):
    assert ImageExplainer(total, volume=True, **GRID).explain(torch.rand(shape)).segments.shape == (depth, 16, 16)


@pytest.mark.parametrize("method", ["shap", "integrated_gradients"])
@pytest.mark.parametrize("fill", [0.0, torch.zeros(8, 3, 16, 16), torch.zeros(2, 8, 3, 16, 16)])
def test_a_clip_is_explained_by_its_frames(method, fill):
    def model(batch):
        frames = batch.view(-1, 3, 16, 16)
        return frames[:, 1].mean((1, 2)).view(-1, 8) @ torch.arange(8.0)

    clip, frames = torch.rand(8, 3, 16, 16), np.broadcast_to(np.arange(8)[:, None, None], (8, 16, 16))
    explainer = ImageExplainer(model, volume=True, layout="channels_second", fill=fill)
    result = explainer.explain(clip, method, segments=frames)
    assert_close(result.values[0], clip[:, 1].mean((1, 2)) * torch.arange(8))
    assert result.input.shape == (8, 16, 16, 3)


def segmenter(batch):
    return 20 * (batch[:, :1] - 0.5)


def photo_and_mask(height, width):
    mask = np.zeros((height, width), bool)
    mask[height // 4 : height // 2, width // 4 : width // 2] = True
    return Image.fromarray(mask).convert("RGB"), mask


def crop(side):
    return transforms.Compose([transforms.Resize(side), transforms.CenterCrop(56), transforms.ToTensor()])


def explain(mask, preprocess, image, **options):
    return ImageExplainer(segmenter, preprocess, output=Region(mask), **GRID).explain(image, **options)


@pytest.mark.parametrize(
    ("size", "side"), [((80, 160), 64), ((80, 160), 56), ((128, 128), 64), ((128, 128), 58), ((32, 32), 64)]
)
def test_a_mask_over_a_photo_that_is_cropped_is_refused(size, side, tmp_path):
    photo, mask = photo_and_mask(*size)
    photo.save(tmp_path / "a.png")
    for image in (photo, tmp_path / "a.png", np.asarray(photo)):
        with pytest.raises(ValueError, match="same resize and crop"):
            explain(mask, crop(side), image)
    cropped = crop(side)(Image.fromarray(mask).convert("L"))[0] > 0.5
    assert explain(cropped, crop(side), photo).prediction > 0.9
    coarse = Region(cropped[::2, ::2], over_input=True)
    assert ImageExplainer(segmenter, crop(side), output=coarse, **GRID).explain(photo).prediction > 0.9


@pytest.mark.parametrize(("size", "step"), [((56, 56), 1), ((96, 96), 2)])
def test_a_mask_that_would_suit_the_photo_and_the_input_is_refused(size, step):
    photo, mask = photo_and_mask(*size)
    with pytest.raises(ValueError, match="over_input=True"):
        explain(mask[::step, ::step], crop(64), photo)


@pytest.mark.parametrize("change", [lambda x: x**2.2, lambda x: (x > 0.3).float(), lambda x: (4 * x - 1).clamp(0, 1)])
def test_a_change_of_brightness_is_no_crop(change):
    photo, mask = photo_and_mask(80, 160)
    resize = transforms.Compose([transforms.Resize((40, 40)), transforms.ToTensor(), change])
    assert explain(mask, resize, photo).prediction > 0.9


def test_a_mask_that_does_not_fit_a_ready_input_is_refused():
    photo, mask = photo_and_mask(80, 160)
    for preprocess in (None, crop(64)):
        with pytest.raises(ValueError, match="80 by 160"):
            explain(mask, preprocess, crop(64)(photo), preprocessed=True)


def test_a_mask_over_a_photo_that_is_only_resized_follows_it():
    photo, mask = photo_and_mask(80, 160)
    resize = v2.Compose([v2.Resize((32, 32)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    for image in (photo, photo.convert("L"), np.asarray(photo), transforms.ToTensor()(photo)):
        assert explain(mask, resize, image).prediction > 0.99
    assert explain(mask, resize, resize(photo), preprocessed=True).prediction > 0.99
    with pytest.raises(ValueError, match="160 by 80"):  # as when the photo was turned upright, and the mask was not
        explain(mask.T, resize, photo)


def test_a_mask_over_a_volume_that_is_cropped_is_refused():
    volume = torch.rand(1, 16, 16, 16)
    model, scorer = nn.Conv3d(1, 2, 1), Region(torch.ones(16, 16, 16))
    with pytest.raises(ValueError, match="same resize and crop"):
        ImageExplainer(model, lambda x: x[:, 2:14, 2:14, 2:14], output=scorer, volume=True).explain(volume)
