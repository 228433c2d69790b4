import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from input_files import assert_rejected, encode_image
from PIL import Image, ImageFile

from pytest_leakage.data.images import LazyImage, to_image, to_upright_rgb
from pytest_leakage.data.items import are_images, compute_content_key

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 16, 3), dtype=np.uint8)
COLOUR = Image.fromarray(PIXELS)
GREY = COLOUR.convert("L")
PALETTE = COLOUR.quantize(16)
GREY_16_BIT = Image.fromarray(np.array(GREY).astype(np.uint16) * 257)
DARK = Image.new("L", (4, 4), 1)


def decode_item(item):
    return LazyImage(item, 0, compute_content_key(item, 0)).decode()


def assert_pixels_equal(image, expected):
    assert image.mode == "RGB"
    np.testing.assert_array_equal(np.array(image), np.array(expected.convert("RGB")))


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize(
    ("orientation", "transpose_method"),
    [
        (2, Image.Transpose.FLIP_LEFT_RIGHT),
        (3, Image.Transpose.ROTATE_180),
        (4, Image.Transpose.FLIP_TOP_BOTTOM),
        (5, Image.Transpose.TRANSPOSE),
        (6, Image.Transpose.ROTATE_90),
        (7, Image.Transpose.TRANSVERSE),
        (8, Image.Transpose.ROTATE_270),
    ],
)
def test_exif_orientation_is_applied_once(tmp_path, suffix, orientation, transpose_method):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = orientation
    COLOUR.transpose(transpose_method).save(path, exif=exif, lossless=True)
    assert_pixels_equal(decode_item(path), COLOUR)
    assert_pixels_equal(to_upright_rgb(decode_item(path)), COLOUR)
    with Image.open(path) as opened:
        assert_pixels_equal(decode_item(opened), COLOUR)


def test_exif_orientation_is_applied_despite_a_tag_of_the_wrong_type(tmp_path):
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    COLOUR.save(tmp_path / "a.jpg", exif=exif)
    assert decode_item(tmp_path / "a.jpg").size == (12, 16)


IMAGES_WITH_EXPECTED = {
    "grey.png": (GREY, GREY),
    "grey-alpha.png": (GREY.convert("LA"), GREY),
    "grey.pgm": (GREY, GREY),
    "palette.gif": (PALETTE, PALETTE),
    "palette.PNG": (PALETTE, PALETTE),
    "alpha.png": (COLOUR.convert("RGBA"), COLOUR),
    "cmyk.TIFF": (COLOUR.convert("CMYK"), COLOUR),
    "colour.webp": (COLOUR, COLOUR),
    "colour.BMP": (COLOUR, COLOUR),
    "16-bit.png": (GREY_16_BIT, GREY),
    "16-bit.tif": (GREY_16_BIT, GREY),
    "16-bit.pgm": (GREY_16_BIT, GREY),
    "16-bit-dark.png": (Image.new("I;16", (4, 4), 200), DARK),
    "16-bit-dark.pgm": (Image.new("I;16", (4, 4), 200), DARK),
    "32-bit.tif": (GREY_16_BIT.convert("I"), GREY),
    "float.tif": (Image.fromarray(np.array(GREY, dtype=np.float32) / 255), GREY),
}


@pytest.mark.parametrize("name", IMAGES_WITH_EXPECTED)
def test_every_mode_decodes_to_the_equivalent_8_bit_rgb(tmp_path, name):
    image, expected = IMAGES_WITH_EXPECTED[name]
    image.save(tmp_path / name, lossless=True)
    assert are_images([tmp_path / name])
    assert_pixels_equal(decode_item(tmp_path / name), expected)
    assert_pixels_equal(decode_item(str(tmp_path / name)), expected)
    assert_pixels_equal(decode_item(image), expected)


def test_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.new("RGB", (8, 8), (200, 90, 40)).convert("CMYK").save(tmp_path / "a.jpg")
    assert decode_item(tmp_path / "a.jpg").getpixel((4, 4)) == pytest.approx((200, 90, 40), abs=3)


def test_to_image_requires_uint8_channels_last():
    assert_pixels_equal(decode_item(PIXELS), COLOUR)
    for invalid_array in (PIXELS / 255, PIXELS.transpose(2, 0, 1)):
        assert_rejected(to_image, invalid_array, match="uint8 array")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [9_000, 10_000, 100_000])
def test_decompression_bomb_is_rejected_from_its_header(tmp_path, side):
    data, path = encode_image(GREY), tmp_path / "bomb.png"
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    assert_rejected(decode_item, path, match="80,000,000 pixels", private="bomb.png")
    assert are_images([path.rename(tmp_path / "bomb")])
    if side == 9_000:
        with Image.open(tmp_path / "bomb") as opened:
            assert_rejected(decode_item, opened, match="80,000,000 pixels", private="bomb")


@pytest.mark.parametrize("path_type", [str, Path])
def test_missing_file_error_names_the_file_privately(tmp_path, path_type):
    assert_rejected(
        decode_item, path_type(tmp_path / "missing.jpg"), match="is missing", private="missing.jpg"
    )


@pytest.mark.parametrize("load_truncated", [False, True])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "PPM", "BMP"])
def test_truncated_file_is_rejected_regardless_of_pillow_flag(
    tmp_path, monkeypatch, image_format, load_truncated
):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", load_truncated)
    data = encode_image(COLOUR.resize((128, 128)), image_format)
    (tmp_path / "truncated.jpg").write_bytes(data[: len(data) * 2 // 3])
    assert_rejected(
        decode_item, tmp_path / "truncated.jpg", match="cannot be read", private="truncated.jpg"
    )
    assert ImageFile.LOAD_TRUNCATED_IMAGES is load_truncated


@pytest.mark.parametrize("content", [b"", b"<html>404</html>"])
def test_non_image_content_is_rejected(tmp_path, content):
    (tmp_path / "page.jpg").write_bytes(content)
    assert_rejected(decode_item, tmp_path / "page.jpg", match="cannot be read", private="page.jpg")


def test_file_modified_after_hashing_is_rejected(tmp_path):
    COLOUR.save(path := tmp_path / "a.png")
    key = compute_content_key(path, 0)
    GREY.save(path)
    assert_rejected(
        LazyImage, path, 0, key, match="cannot be read", private="changed during the run"
    )


def test_content_key_depends_only_on_content(tmp_path):
    for name in ("a.png", "b.png"):
        COLOUR.save(tmp_path / name)
    assert compute_content_key(tmp_path / "a.png", 0) == compute_content_key(
        str(tmp_path / "b.png"), 1
    )
    recoloured = PALETTE.copy()
    recoloured.putpalette(PALETTE.getpalette()[::-1])
    items = [COLOUR, GREY, PALETTE, recoloured, PIXELS, PIXELS.reshape(16, 12, 3), "1", 1, b"1"]
    items += [["1"], {"a": 1}, {"a": 2}, lambda: 1, lambda: 2]
    assert len({compute_content_key(item, 0) for item in items}) == len(items)


def test_are_images_uses_the_majority_of_items():
    assert not are_images(["a sentence", "x" * 5000, "nul\0", "", "see photo.jpg"])
    assert are_images(["a.jpg", "b.JPG", "notes.txt"])


def test_heic_error_names_the_format_and_the_fix(tmp_path):
    (path := tmp_path / "ann.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64))
    key = compute_content_key(path, 0)
    assert_rejected(LazyImage, path, 0, key, match="register_heif_opener", private="ann.heic")
