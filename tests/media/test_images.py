import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from omnijax import InputError
from omnijax.media.images import open_image
from tests.media.files import image_file

PHOTO = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


def shown(source):
    image = open_image(source)
    (pixels,) = image.resized(image.height, image.width)
    return pixels


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "BMP", "TIFF"])
def test_every_form_of_an_image_gives_the_same_pixels(kind, tmp_path):
    (path := tmp_path / "misnamed.jpg").write_bytes(data := image_file(PHOTO, kind, lossless=True))
    for source in (data, bytearray(data), path, str(path), *[io.BytesIO(data)] * 2, Image.open(path), PHOTO):
        np.testing.assert_array_equal(shown(source), PHOTO)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_as_a_viewer_turns_it(kind, orientation):
    (exif := Image.Exif())[274] = orientation
    data = image_file(PHOTO, kind, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert upright.shape == ((30, 20, 3) if orientation >= 5 else PHOTO.shape)
    np.testing.assert_array_equal(shown(data), upright)


def test_a_damaged_note_of_the_orientation_is_ignored():
    np.testing.assert_array_equal(shown(image_file(PHOTO, "PNG", exif=b"Exif\0\0nonsense")), PHOTO)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "WEBP", {"lossless": True}, (255, 127, 127)),
        ("LA", (0, 0), "PNG", {}, (255, 255, 255)),
        ("P", 0, "GIF", {"transparency": 0}, (255, 255, 255)),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("I;16", 100 * 257, "PNG", {}, (100, 100, 100)),
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, (255, 0, 0)),
        ("1", 1, "PNG", {}, (255, 255, 255)),
    ],
)
def test_colours_are_those_on_a_white_page(mode, colour, kind, options, expected):
    assert tuple(shown(image_file(Image.new(mode, (8, 8), colour), kind, **options))[0, 0]) == expected


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 60000])
def test_too_many_pixels_are_refused_before_any_is_decoded(side, monkeypatch):
    data = bytearray(image_file(PHOTO, "PNG"))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("it was decoded"))
    with pytest.raises(InputError, match="80,000,000"):
        open_image(data)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"", "empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is no image"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC"),
        (image_file(PHOTO, "PNG")[:-900], "damaged"),
        ("no such file.png", "No such file"),
        (PHOTO / 255, r"must be uint8 \[height, width, 3\], not float64 \[20, 30, 3\]"),
        (PHOTO.transpose(2, 0, 1), r"not uint8 \[3, 20, 30\]"),
        (PHOTO[:0], "30 x 0 pixels"),
    ],
    ids=range(8),
)
def test_what_is_no_image_is_refused(source, words):
    with pytest.raises(InputError, match=words):
        shown(source)


@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF"]), st.integers(0, 700), st.binary(min_size=1, max_size=4))
def test_a_damaged_file_is_read_or_refused(kind, place, junk):
    data = image_file(PHOTO, kind)
    try:
        assert shown(data[:place] + junk + data[place + len(junk) :]).shape[2] == 3
    except InputError as error:
        assert "image" in str(error)
