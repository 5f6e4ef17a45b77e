"""Image files load as a viewer shows them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from gpuxai.io.images import read_image


def saved(picture, path, **options):
    picture.save(path, **options)
    return np.asarray(read_image(path)).astype(int)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("P", "png"), ("P", "gif"), ("1", "png"), ("CMYK", "tif"), ("RGBA", "png"), ("LA", "png")],
)
def test_modes(photo, tmp_path, mode, suffix):
    picture = photo.convert(mode)
    assert np.array_equal(saved(picture, tmp_path / f"a.{suffix}"), picture.convert("RGB"))


def test_a_cmyk_jpeg_is_not_inverted(photo, tmp_path):
    assert np.abs(saved(photo.convert("CMYK"), tmp_path / "a.jpg", quality=98) - photo).mean() < 2


@pytest.mark.parametrize(
    ("suffix", "convert"),
    [
        ("png", lambda g: g.astype(np.uint16) * 257),
        ("tif", lambda g: g.astype(">u2") * np.uint16(257)),
        ("tif", lambda g: np.float32(g / 255)),
    ],
)
def test_deep_greys_do_not_turn_white(photo, tmp_path, suffix, convert):
    grey = np.asarray(photo.convert("L"))
    assert np.array_equal(saved(Image.fromarray(convert(grey)), tmp_path / f"a.{suffix}")[:, :, 0], grey)


def test_transparency_lies_over_white(tmp_path):
    assert saved(Image.new("RGBA", (2, 2), (0, 0, 255, 51)), tmp_path / "a.png")[0, 0].tolist() == [204, 204, 255]
    assert saved(Image.new("P", (2, 2), 0), tmp_path / "b.png", transparency=0).min() == 255
    assert saved(Image.new("I;16", (2, 2), 9), tmp_path / "c.png", transparency=9).min() == 255


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(("orientation", "turn"), [(3, 180), (6, 90), (8, 270)])
def test_exif_rotation_is_undone(photo, tmp_path, orientation, turn, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert np.array_equal(saved(photo.rotate(turn), tmp_path / f"a.{suffix}", exif=exif), photo)


def test_broken_files_are_named(photo, tmp_path):
    photo.save(tmp_path / "whole.jpg")
    whole = (tmp_path / "whole.jpg").read_bytes()
    for content, cause in [(whole[: len(whole) // 2], "cut short"), (b"hello", "not an image"), (b"", "not an image")]:
        (tmp_path / "bad.jpg").write_bytes(content)
        with pytest.raises(ValueError, match=f"bad.jpg.*{cause}"):
            read_image(tmp_path / "bad.jpg")
    with pytest.raises(FileNotFoundError, match=r"missing\.jpg"):
        read_image(tmp_path / "missing.jpg")
    with pytest.raises(IsADirectoryError, match="folder"):
        read_image(tmp_path)


@pytest.mark.parametrize(("side", "message"), [(100_000, "limit is 500,000,000"), (14_200, "cut short")])
def test_the_pixel_limit_is_ours_and_is_checked_before_decoding(tmp_path, side, message):
    """A 200-megapixel header gets as far as decoding, which Pillow's own limit would not allow."""
    path, limit = tmp_path / "huge.png", Image.MAX_IMAGE_PIXELS
    Image.new("1", (1, 1)).save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:42])
    with pytest.raises(ValueError, match=f"huge.png.*{message}"):
        read_image(path)
    assert limit == Image.MAX_IMAGE_PIXELS
