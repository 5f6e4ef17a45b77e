"""Arrays, preprocessing, segments and fills."""

import numpy as np
import pytest
import skimage.data
import timm.data
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torchvision import transforms
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2
from transformers import ViTImageProcessor

from gpuxai import ImageExplainer, Shap
from gpuxai.maskers.image.regions import neighbours
from tests.oracles import Recorder, conv_net

PLAIN = Shap(estimator="regression")
NORMALISE = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
TRANSFORM = transforms.Compose([transforms.CenterCrop(48), transforms.ToTensor(), NORMALISE])


def energy(batch):
    return batch.float().flatten(1).square().mean(1)


def explain(model, image, *, given=None, preprocessed=False, **options):
    return ImageExplainer(model, **options).explain(image, PLAIN, segments=given, preprocessed=preprocessed)


def planes(photo):
    return transforms.ToTensor()(photo)


def difference(picture, photo):
    return np.abs(picture.numpy().astype(int) - np.asarray(photo)).max()


@pytest.mark.parametrize("channels", [1, 3, 4, 13])
def test_every_layout_reaches_a_conv_net_with_its_own_channels(channels):
    model, image = conv_net(channels), torch.rand(channels, 32, 40)
    last = image.permute(1, 2, 0)
    forms = [image[None], image.numpy(), last, last[None], last.double().numpy()] + [image[0]] * (channels == 1)
    expected = explain(model, image, n_segments=6)
    assert expected.input.shape == (32, 40, 3)
    for form in forms:
        assert_close(explain(model, form, n_segments=6).values, expected.values)


def test_a_model_that_takes_channels_last_gets_them_so(image):
    model = Recorder(energy)
    explain(model, image.permute(1, 2, 0).numpy()[::-1], n_segments=4)
    assert torch.equal(model.first[0], image.permute(1, 2, 0).flip(0))


def test_an_ambiguous_layout_is_named():
    with pytest.raises(ValueError, match="layout='channels_first'"):
        explain(energy, torch.rand(3, 20, 3))
    assert explain(energy, torch.rand(3, 20, 4), layout="channels_last").segments.shape == (3, 20)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (torch.rand(2, 3, 8, 8), "explain_many"),
        ([torch.rand(3, 8, 8)], "explain_many"),
        (torch.rand(8), r"\[H, W\]"),
        (torch.rand(3, 0, 8), "with pixels"),
        (torch.full((3, 8, 8), torch.nan), "NaN"),
        (torch.zeros(1).expand(3, 30_000, 30_000), "limit is 500,000,000"),
        (np.zeros((8, 8, 3), np.uint8), "preprocess="),
        (Image.new("RGB", (8, 8)), "preprocess="),
        (None, "path, PIL image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_images_are_refused(bad, message):
    with pytest.raises((ValueError, TypeError), match=message):
        explain(conv_net(), bad)


@pytest.mark.parametrize(
    "options",
    [
        {"segments": "slik"},
        {"fill": "meen"},
        {"fill": None},
        {"output": "prob"},
        {"precision": "half"},
        {"n_segments": 0},
        {"device": "gpu"},
        {"batch_size": 0},
        {"n_segment": 5},
    ],
)
def test_misspelt_options_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        ImageExplainer(energy, **options)


def test_one_photo_at_any_scale_has_the_same_segments_and_colours(photo):
    unit = planes(photo)
    expected = explain(energy, unit)
    for form in (np.asarray(photo), photo, unit * 255, NORMALISE(unit), unit * 2 - 1):
        result = explain(energy, form)
        assert (result.segments == expected.segments).float().mean() > 0.98
        assert difference(result.input, photo) <= 1


@pytest.mark.parametrize("transform", [TRANSFORM, lambda picture: TRANSFORM(picture).flip(0) * 40 + 7])
def test_masks_apply_to_the_preprocessed_crop_and_colours_are_as_displayed(photo, transform):
    crop = transforms.CenterCrop(48)(photo)
    for form in (photo, np.asarray(photo), planes(photo)):
        for fill in ("red", (255, 0, 0), (1.0, 0.0, 0.0)):
            model = Recorder(energy)
            result = explain(model, form, preprocess=transform, fill=fill, n_segments=4)
            assert difference(result.input, crop) == 0
            assert_close(model.first[0], transform(photo))
            assert_close(model.first[1], transform(Image.new("RGB", (64, 64), "red")), atol=1e-3, rtol=0)


def test_preprocess_runs_once_per_image_after_learning_its_colours(photo):
    calls = []
    explainer = ImageExplainer(energy, lambda picture: calls.append(1) or TRANSFORM(picture))
    for _ in range(3):
        explainer.explain(photo, PLAIN)
    assert len(calls) == 3 + 1


def test_a_tensor_transform_gets_the_tensor_itself(photo):
    unit, model = planes(photo) * 0.999, Recorder(energy)
    result = explain(model, unit, preprocess=transforms.Normalize([0.3] * 3, [0.1] * 3), fill="white")
    assert_close(model.first[0], (unit - 0.3) / 0.1)
    assert_close(model.first[1], torch.full_like(unit, 7))
    assert difference(result.input, photo) <= 1


def test_a_processor_does_not_rescale_floats_twice(photo):
    processor = ViTImageProcessor(size={"height": 32, "width": 32})
    from_floats, from_picture = (explain(energy, form, preprocess=processor) for form in (planes(photo), photo))
    assert_close(from_floats.values, from_picture.values)


def test_normalised_floats_are_not_preprocessed_again(photo):
    with pytest.raises(ValueError, match="preprocessed=True"):
        explain(energy, TRANSFORM(photo), preprocess=TRANSFORM)
    ready = explain(energy, TRANSFORM(photo), preprocess=TRANSFORM, preprocessed=True, fill="black")
    assert_close(ready.values, explain(energy, photo, preprocess=TRANSFORM, fill="black").values)


def test_a_one_channel_model_gets_grey_files(photo):
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.13], [0.31])])
    assert difference(explain(conv_net(1), photo, preprocess=transform).input[:, :, 0], photo.convert("L")) == 0


@pytest.mark.parametrize("ids", [(1, 2, 3, 4), (10, 20, 30, 40), (-7, 0, 5, 10**12)])
def test_the_last_segment_id_gets_its_credit(ids):
    labels = np.kron(np.reshape(ids, (2, 2)), np.ones((4, 4), int))
    result = explain(lambda x: x[:, 0, -1, -1], torch.ones(3, 8, 8), given=labels, fill=0.0)
    assert result.feature_names == tuple(map(str, ids))
    assert_close(result.values[0], torch.tensor([0.0, 0, 0, 1]))


@pytest.mark.parametrize(
    ("labels", "message"), [(np.zeros((4, 4), int), "one id per pixel"), (np.full((16, 16), 0.5), "whole")]
)
def test_a_bad_segment_map_is_refused(image, labels, message):
    with pytest.raises(ValueError, match=message):
        explain(energy, image, given=labels)


@pytest.mark.parametrize("segments", ["slic", "quickshift", "felzenszwalb", "grid"])
@pytest.mark.parametrize("kind", ["digit", "photo", "bands"])
def test_segmenters_make_a_useful_number_of_regions(photo, segments, kind):
    digit = Image.fromarray(~skimage.data.horse()).convert("L").resize((28, 28))
    image = {"digit": planes(digit), "photo": planes(photo), "bands": planes(photo).repeat(3, 1, 1)}[kind]
    result = explain(energy, image, segments=segments)
    assert 8 <= len(result.feature_names) == len(result.segments.unique()) <= 150


@pytest.mark.parametrize("shape", [(3, 64, 64), (1, 28, 28)])
def test_noise_still_gets_many_regions(shape):
    assert len(explain(energy, torch.rand(shape)).feature_names) >= 30


@pytest.mark.filterwarnings("ignore:No mask changed")
@pytest.mark.parametrize("shape", [(3, 1, 1), (1, 5, 5), (3, 1, 90), (3, 900, 2)])
@pytest.mark.parametrize("segments", ["slic", "quickshift", "felzenszwalb", "grid"])
def test_tiny_and_thin_images_work(shape, segments):
    result = explain(energy, torch.rand(shape), segments=segments, layout="channels_first", fill="blur")
    assert_close(result.values.sum(1), result.prediction - result.base)


def test_a_large_image_is_segmented_at_a_capped_size(photo, monkeypatch):
    from skimage import segmentation

    shapes, slic = [], segmentation.slic
    monkeypatch.setattr(segmentation, "slic", lambda x, *args, **kw: shapes.append(x.shape) or slic(x, *args, **kw))
    result = explain(energy, planes(photo.resize((1500, 1000))), n_segments=4)
    assert result.segments.shape == (1000, 1500)
    assert shapes[0][0] * shapes[0][1] < 70_000


@pytest.mark.parametrize("method", ["shap", "lime"])
def test_a_flat_square_that_decides_gets_the_credit(photo, method):
    image = planes(photo)
    image[:, 20:36, 20:36] = torch.tensor([0.0, 0.0, 1.0])[:, None, None]
    model = nn.Sequential(nn.Threshold(0.95, 0), nn.Flatten(), nn.AdaptiveAvgPool1d(1))
    heatmap = ImageExplainer(model).explain(image, method).heatmap()
    assert heatmap[22:34, 22:34].min() > 0
    assert heatmap[40:].abs().max() < 1e-3 * heatmap.max()


def test_fills(image):
    def hidden(fill):
        model = Recorder(energy)
        explain(model, image, segments="grid", n_segments=4, fill=fill)
        return model.first[1]

    quarters = nn.functional.avg_pool2d(image, 8).repeat_interleave(8, 1).repeat_interleave(8, 2)
    assert_close(hidden("mean"), image.mean((1, 2), keepdim=True).expand_as(image))
    assert_close(hidden("segment_mean"), quarters)
    assert_close(hidden(-image[None]), -image)
    assert_close(hidden(-2), torch.full_like(image, -2))
    assert_close(hidden("white"), torch.ones_like(image))
    assert hidden("blur").std() < image.std() / 2
    assert_close(hidden("blur").mean(), image.mean())
    with pytest.raises(ValueError, match="fill has shape"):
        hidden(torch.zeros(3, 5, 5))


def test_neighbours_share_a_border():
    assert neighbours(torch.tensor([[0, 1, 1], [2, 3, 1]]), 4).tolist() == [[0, 1], [0, 2], [1, 3], [2, 3]]


@pytest.mark.parametrize(
    "transform",
    [
        transforms.Compose([transforms.Resize(40), transforms.CenterCrop(32), transforms.ToTensor(), NORMALISE]),
        v2.Compose(
            [
                v2.Resize(40),
                v2.CenterCrop(32),
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize([0.5] * 3, [0.2] * 3),
            ]
        ),
        timm.data.create_transform(32),
        ResNet18_Weights.DEFAULT.transforms(crop_size=32, resize_size=40),
    ],
)
def test_library_transforms_give_one_input_from_every_form_of_a_photo(photo, transform):
    pixels, grey = np.array(photo), photo.convert("L")
    forms = [pixels, pixels.astype(int), pixels / 255, pixels.astype(np.float32), planes(photo), planes(photo) * 255]
    for form, picture in [*((form, photo) for form in forms), (np.array(grey), grey.convert("RGB"))]:
        model = Recorder(energy)
        explain(model, form, preprocess=transform, n_segments=2)
        assert_close(model.first[0].float(), transform(picture), atol=0.06, rtol=0)


def test_a_random_transform_gives_one_answer_and_leaves_the_generator_alone(photo):
    transform, state = (
        transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()]),
        torch.get_rng_state(),
    )
    assert torch.equal(*(explain(energy, photo, preprocess=transform).values for _ in range(2)))
    assert torch.equal(state, torch.get_rng_state())


def test_a_callable_gets_float32_if_it_rejects_float64(image):
    net = conv_net().eval()
    assert_close(
        explain(lambda batch: net(batch), image.double().permute(1, 2, 0).numpy(), n_segments=4).values,
        explain(net, image, n_segments=4).values,
    )


@pytest.mark.parametrize("method", ["shap", "partition"])
def test_a_flat_image_gets_zeros_and_a_warning_not_rounding_noise(method):
    explainer = ImageExplainer(
        timm.create_model("resnet10t"), TRANSFORM, fill="mean", output="softmax", n_segments=12, batch_size=50
    )
    with pytest.warns(UserWarning, match="No mask changed"):
        assert not explainer.explain(Image.new("RGB", (64, 64), "blue"), method, budget=100).values.any()
