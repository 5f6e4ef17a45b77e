"""A file reaches the user's own `preprocess` in its own mode and depth, and the prediction is their pipeline's."""

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torchvision import transforms
from torchvision.transforms import v2

import gpuxai
from gpuxai import ImageExplainer, audit
from gpuxai.io.images import as_viewed, read_image

GRID = {"segments": "grid", "n_segments": 4}
STATISTICS = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
TO_TENSOR = transforms.ToTensor()
V1 = transforms.Compose([TO_TENSOR, transforms.Normalize(*STATISTICS)])
V2 = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*STATISTICS)])


def net(channels):
    return nn.Sequential(nn.Conv2d(channels, 4, 8, 8), nn.Tanh(), nn.Flatten(), nn.Linear(256, 1)).requires_grad_(False)


class Repeating(nn.Module):
    """Takes one channel or three, as models for X-rays often do."""

    def __init__(self):
        super().__init__()
        self.net = net(3)

    def forward(self, batch):
        return self.net(batch.expand(-1, 3, -1, -1))


def in_mode(photo, mode):
    grey = np.asarray(photo.convert("L"))
    if mode == "I;16":
        return Image.fromarray(grey.astype(np.uint16) * 257 // 2 * 2)
    if mode == "F":
        return Image.fromarray(grey / np.float32(255))
    picture = photo.convert(mode)
    if mode in ("RGBA", "LA"):
        picture.putalpha(Image.linear_gradient("L").resize(photo.size))
    return picture


def saved(photo, mode, folder):
    path = folder / ("a.tif" if mode in ("F", "CMYK") else "a.png")
    in_mode(photo, mode).save(path)
    return path


def sixteen_bits(picture):
    return torch.from_numpy(np.asarray(picture) / 65535).float()[None]


def colours(picture):
    return TO_TENSOR(picture.convert("RGB"))


def difference(shown, picture):
    return np.abs(shown.numpy().astype(int) - np.asarray(picture.convert("RGB"))).max()


@pytest.mark.parametrize(
    ("mode", "preprocess", "make"),
    [
        ("I;16", sixteen_bits, lambda: net(1)),
        ("I;16", sixteen_bits, Repeating),
        ("I;16", lambda picture: sixteen_bits(picture).repeat(3, 1, 1), lambda: net(3)),
        ("F", TO_TENSOR, lambda: net(1)),
        ("RGBA", TO_TENSOR, lambda: net(4)),
        ("RGBA", transforms.Compose([TO_TENSOR, transforms.Normalize([0.5] * 4, [0.2] * 4)]), lambda: net(4)),
        ("LA", TO_TENSOR, lambda: net(2)),
        ("CMYK", TO_TENSOR, lambda: net(4)),
        ("CMYK", colours, lambda: net(3)),
        ("L", TO_TENSOR, lambda: net(1)),
        ("P", colours, lambda: net(3)),
    ],
)
@pytest.mark.parametrize("wrapped", [False, True])
def test_the_prediction_is_the_pipelines_and_the_picture_the_viewers(photo, tmp_path, mode, preprocess, make, wrapped):
    path, model = saved(photo, mode, tmp_path), make()
    explainer = ImageExplainer((lambda batch: model(batch)) if wrapped else model, preprocess, **GRID)
    with Image.open(path) as picture:
        expected = model(preprocess(picture)[None])[0]
        for image in (path, picture):
            result = explainer.explain(image)
            assert_close(result.prediction, expected)
            assert difference(result.input, read_image(path)) <= 1


@pytest.mark.parametrize(
    ("mode", "preprocess", "channels"),
    [
        ("RGB", lambda picture: colours(picture)[1:2], 1),  # the green channel, and not the grey
        ("RGBA", colours, 3),  # the colours under the transparency, and not white
        ("RGBA", lambda picture: TO_TENSOR(picture.getchannel("A")), 1),
        ("P", lambda picture: colours(picture.resize((80, 80)).crop((0, 0, 64, 64))), 3),  # resized by index
        ("P", lambda picture: TO_TENSOR(picture) * len(picture.getpalette()), 1),  # it asks for the indices
    ],
)
def test_a_preprocess_that_picks_channels_gets_them_all(photo, tmp_path, mode, preprocess, channels):
    path, model = saved(photo, mode, tmp_path), net(channels)
    with Image.open(path) as picture:
        expected = model(preprocess(picture)[None])[0]
    assert_close(ImageExplainer(model, preprocess, **GRID).explain(path).prediction, expected)


def test_an_array_becomes_a_picture_of_its_own_channels(photo):
    model, picture = net(1), in_mode(photo, "RGBA")
    green = lambda picture: TO_TENSOR(picture.split()[1])  # noqa: E731
    for image in (photo, picture):
        result = ImageExplainer(model, green, **GRID).explain(np.asarray(image))
        assert_close(result.prediction, model(green(image)[None])[0])


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "I;16", "F"])
@pytest.mark.parametrize("transform", [TO_TENSOR, V1, V2, lambda picture: V2(picture)])
@pytest.mark.parametrize("wrapped", [False, True])
def test_an_ordinary_pipeline_gets_what_a_viewer_shows(photo, tmp_path, mode, transform, wrapped):
    """It must not get a palette's indices, which torchvision's v2 would spread over three channels in silence."""
    path, model = saved(photo, mode, tmp_path), net(3)
    result = ImageExplainer((lambda batch: model(batch)) if wrapped else model, transform, **GRID).explain(path)
    assert_close(result.prediction, model(transform(read_image(path))[None])[0], atol=1e-3, rtol=0)
    assert difference(result.input, read_image(path)) <= 1


def test_one_band_is_not_spread_over_three_in_its_own_units(photo):
    counts, model = Image.fromarray(np.asarray(photo.convert("L"), np.float32) * 16), net(3)
    result = ImageExplainer(model, V2, **GRID).explain(counts)
    assert_close(result.prediction, model(V2(as_viewed(counts))[None])[0])


@pytest.mark.parametrize("mode", ["RGB", "P", "RGBA"])
def test_a_grey_model_gets_grey_where_its_transform_keeps_the_channels(photo, tmp_path, mode):
    path, model = saved(photo, mode, tmp_path), net(1)
    result = ImageExplainer(model, TO_TENSOR, **GRID).explain(path)
    assert_close(result.prediction, model(TO_TENSOR(read_image(path).convert("L"))[None])[0])


def test_a_model_that_takes_no_mode_fails_with_its_error_on_the_likeliest(photo):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        ImageExplainer(net(1), TO_TENSOR).explain(photo.convert("L").resize((32, 32)))


def test_a_file_is_turned_upright_in_its_own_mode(photo, tmp_path):
    exif, picture, model = Image.Exif(), in_mode(photo, "I;16"), net(1)
    exif[0x0112] = 6
    picture.rotate(90).save(tmp_path / "a.png", exif=exif)
    result = ImageExplainer(model, sixteen_bits, **GRID).explain(tmp_path / "a.png")
    assert_close(result.prediction, model(sixteen_bits(picture)[None])[0])


def test_files_of_several_modes_are_explained_together_audited_and_run(photo, tmp_path):
    modes = ["RGB", "L", "RGBA", "P", "L"]
    paths = [tmp_path / f"{index}.png" for index in range(len(modes))]
    for mode, path in zip(modes, paths, strict=True):
        in_mode(photo, mode).save(path)
    explainer = ImageExplainer(net(3), TO_TENSOR, fill=paths[:2], **GRID)
    for path, result in zip(paths, explainer.explain_many(paths), strict=True):
        assert_close(result.values, explainer.explain(path).values)
        assert audit.curves(explainer, path, result).deletion[0] == pytest.approx(float(result.prediction), abs=1e-5)
    assert audit.stability(explainer, paths[2]) == pytest.approx(1)


@pytest.mark.parametrize(("mode", "preprocess", "channels"), [("RGBA", TO_TENSOR, 4), ("I;16", sixteen_bits, 1)])
def test_a_run_takes_a_model_that_no_rgb_picture_suits(photo, tmp_path, mode, preprocess, channels):
    (tmp_path / "in").mkdir()
    saved(photo, mode, tmp_path / "in")
    model = nn.Sequential(nn.Conv2d(channels, 1, 8), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    for _ in range(2):
        run = gpuxai.run(ImageExplainer(lambda x: model(x), preprocess, **GRID), tmp_path / "in", tmp_path / "out")
        assert_close(run["a.png"].prediction, model(preprocess(in_mode(photo, mode))[None])[0])


@pytest.mark.parametrize("mode", ["L", "I;16", "F"])
def test_a_min_is_white_tiff_is_as_a_viewer_shows_it(photo, tmp_path, mode):
    """The file is written as min-is-black, and its tag is then changed."""
    path = tmp_path / "a.tif"
    in_mode(photo, mode).save(path)
    entry = b"\x06\x01\x03\x00\x01\x00\x00\x00"  # PhotometricInterpretation, one short
    path.write_bytes(path.read_bytes().replace(entry + b"\x01", entry + b"\x00", 1))
    expected = 255 - np.asarray(photo.convert("L"))
    assert np.array_equal(np.asarray(read_image(path))[:, :, 0], expected)

    white = {"L": 255, "I;16": 65535, "F": 1}[mode]
    explainer = ImageExplainer(lambda batch: batch.flatten(1)[:, 0], lambda x: np.asarray(x) / white, **GRID)
    assert explainer.explain(path).prediction == pytest.approx(expected[0, 0] / 255, abs=1e-4)


@pytest.mark.parametrize("first_step", [transforms.Grayscale(3), lambda picture: picture.convert("RGB")])
def test_a_pipeline_that_would_clip_16_bits_to_white_gets_the_viewers_picture(photo, first_step):
    pipeline = transforms.Compose([first_step, transforms.ToTensor()])
    explainer = ImageExplainer(lambda batch: batch.mean((1, 2, 3)), pipeline, **GRID)
    expected = np.asarray(photo.convert("L")).mean() / 255
    assert explainer.explain(in_mode(photo, "I;16")).prediction == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("mode", ["LAB", "YCbCr"])
def test_torchvision_gets_rgb_for_another_colour_space(photo, mode):
    explainer = ImageExplainer(lambda batch: batch[:, 2].mean((1, 2)), transforms.ToTensor(), **GRID)
    expected = np.asarray(photo)[:, :, 2].mean() / 255
    assert explainer.explain(photo.convert(mode)).prediction == pytest.approx(expected, abs=0.01)


def test_a_min_is_white_tiff_of_unknown_depth_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.arange(4096, dtype=np.uint16).reshape(64, 64), photometric="miniswhite")
    explainer = ImageExplainer(lambda batch: batch.flatten(1).mean(1), lambda x: np.asarray(x) / 4095, **GRID)
    with pytest.raises(ValueError, match="12-bit"):
        explainer.explain(tmp_path / "a.tif")
