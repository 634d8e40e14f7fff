import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from shapeval import ShapevalError
from shapeval.classifier import Preprocessing, ResizeCrop
from shapeval.images import load_sample, read_image, validate_images, validate_pixel_range

RGB_PREPROCESSING = Preprocessing.from_arguments(0, 1)
PNG_NAMES = ["basn0g01", "basn0g08", "basn0g16", "basn2c08", "basn2c16", "basn3p08", "basn4a08", "basn6a08", "tbrn2c08"]


@pytest.fixture
def rgb_image():
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8)).resize((64, 48))


def compute_difference(image, expected):
    return np.abs(np.asarray(image, float) - np.asarray(expected, float))


@pytest.mark.parametrize("name", PNG_NAMES)
def test_read_image_png_equals_opencv_over_white(name, shared_data_directory):
    path = shared_data_directory / "formats" / f"{name}.png"
    raw = np.atleast_3d(cv2.imread(str(path), cv2.IMREAD_UNCHANGED))
    values = raw / np.iinfo(raw.dtype).max
    alpha = values[..., 3:] if values.shape[2] == 4 else 1
    assert compute_difference(read_image(path), 255 * (values[..., 2::-1] * alpha + 1 - alpha)).max() <= 1


@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_read_image_applies_jpeg_orientation(orientation, shared_data_directory):
    image = read_image(shared_data_directory / "formats" / f"Landscape_{orientation}.jpg")
    expected = read_image(shared_data_directory / "formats" / "Landscape_1.jpg")
    assert (
        compute_difference(image, expected).mean() < 4
    )  # The files show different digits and were compressed separately.


@pytest.mark.parametrize(
    ("name", "mode", "options", "tolerance"),
    [
        ("cmyk.jpg", "CMYK", {"quality": 100}, 2),
        ("cmyk.tif", "CMYK", {}, 0),
        ("a.webp", "RGB", {"lossless": True}, 0),
        ("a.tiff", "RGB", {"compression": "tiff_lzw"}, 0),
        ("png inside é.JPG", "RGBA", {"format": "PNG"}, 0),
        ("no extension", "RGB", {"format": "BMP"}, 0),
    ],
)
def test_read_image_decodes_other_formats(name, mode, options, tolerance, rgb_image, tmp_path):
    rgb_image.convert(mode).save(tmp_path / name, **options)
    assert compute_difference(read_image(tmp_path / name), rgb_image).max() <= tolerance


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_read_image_scales_16_bit_greyscale(suffix, rgb_image, tmp_path):
    grey = rgb_image.convert("L")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / f"a.{suffix}")
    assert compute_difference(read_image(tmp_path / f"a.{suffix}", channels=1), grey).max() == 0


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
def test_read_image_applies_orientation_once_in_other_formats(suffix, rgb_image, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    rgb_image.rotate(90, expand=True).save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    assert compute_difference(read_image(tmp_path / f"a.{suffix}"), rgb_image).max() == 0
    assert compute_difference(read_image(Image.open(tmp_path / f"a.{suffix}")), rgb_image).max() == 0


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_read_image_rejects_huge_image_from_header(side, rgb_image, tmp_path):
    rgb_image.save(tmp_path / "a.png")
    content = bytearray((tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(ShapevalError, match="above the limit of 150 megapixels"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize("length", [0, 10, 700])
def test_read_image_error_names_truncated_file(length, rgb_image, tmp_path):
    rgb_image.save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:length])
    with pytest.raises(ShapevalError, match=r"Cannot read the image .*cut\.jpg"):
        read_image(tmp_path / "cut.jpg")


@pytest.mark.parametrize("mode", ["cover", "fit", "squash"])
def test_load_sample_aligns_mask_and_original_with_input(mode):
    mask = np.zeros((300, 500), bool)
    mask[60:170, 200:330] = True
    preprocessing = Preprocessing.from_arguments([0], 1, size=ResizeCrop(size=(56, 56), resize=(64, 64), mode=mode))
    sample = load_sample("a", Image.fromarray(mask), preprocessing, mask=mask)
    original = torch.nn.functional.interpolate(sample.original[None] / 255, (56, 56), mode="area")[0]
    assert sample.mask.sum() > 150
    for view in sample.image, original:
        assert (sample.mask != (view[0] > 0.5)).sum() <= 0.02 * sample.mask.sum()


def test_load_sample_rejects_mask_with_other_aspect_ratio(rgb_image):
    with pytest.raises(ShapevalError, match="is 48 x 64, but the image is 64 x 48"):
        load_sample("a", rgb_image, RGB_PREPROCESSING, mask=np.ones((64, 48), bool))


def test_read_image_on_threads_ignores_pillow_warnings_and_restores_filters(rgb_image, tmp_path, monkeypatch):
    rgb_image.save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2000)  # Pillow warns above this size, and raises above twice it.
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(8) as executor:
        expected_filters = list(warnings.filters)
        images = list(executor.map(read_image, [tmp_path / "a.png"] * 200))
        assert warnings.filters == expected_filters
        with pytest.raises(Image.DecompressionBombWarning):
            Image.open(tmp_path / "a.png")
    assert all(image.tobytes() == rgb_image.tobytes() for image in images)


def test_read_image_on_threads_accepts_shared_lazy_image(rgb_image, tmp_path):
    expected = rgb_image.resize((1024, 768))
    expected.save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as lazy_image, ThreadPoolExecutor(8) as executor:
        images = list(executor.map(read_image, [lazy_image] * 8))
    assert all(image.tobytes() == expected.tobytes() for image in images)


def test_validate_images_does_not_copy_valid_float32():
    images = torch.rand(2, 3, 4, 4, requires_grad=True)
    validated = validate_images(images, RGB_PREPROCESSING)
    assert validated.data_ptr() == images.data_ptr()
    assert not validated.requires_grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_validate_images_clamps_rounding_error_without_modifying_input(dtype):
    images = torch.tensor([[[-1e-6, 1 + 1e-6]]], dtype=dtype)
    validated = validate_images(images, RGB_PREPROCESSING)
    assert validated.dtype == torch.float32
    assert validated.tolist() == [[[[0, 1]]]]
    assert images.min() < 0


@pytest.mark.parametrize("convert", [torch.tensor, np.array])
@pytest.mark.parametrize(
    ("values", "message"),
    [([0, 255], "pass images / 255"), ([-2.0, 2.0], "from -2 to 2.*before normalisation"), ([0, np.nan], "NaN")],
)
def test_validate_pixel_range_names_cause(convert, values, message):
    with pytest.raises(ShapevalError, match=message):
        validate_pixel_range(convert(values))
