"""Bit depth, value range, photometric interpretation, extra bands and colour profiles."""

import struct

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms

import shapeval
from shapeval import ShapevalError
from shapeval.classifier import Preprocessing, ResizeCrop
from shapeval.data import Folder
from shapeval.images import load_pixels, load_sample
from shapeval.loading import CHECKPOINT_KEY, build_checkpoint_metadata

RAMP = np.linspace(0, 1, 24 * 32).reshape(24, 32)
COLOURS = np.dstack([RAMP, RAMP[::-1], RAMP[:, ::-1] ** 2])


def quantize(pixels, maximum=65535, dtype=np.uint16):
    return (pixels * maximum).round().astype(dtype)


def read_pixels(source, value_range=None, channels=3):
    preprocessing = Preprocessing((0.5,), (1.0,), channels, value_range=value_range)
    return load_pixels(source, preprocessing).permute(1, 2, 0).numpy()


def assert_pixels(actual, expected, tolerance=2e-5):
    expected = np.atleast_3d(expected)
    np.testing.assert_allclose(
        actual, np.broadcast_to(expected, (*expected.shape[:2], actual.shape[2])), atol=tolerance
    )


def create_profile(swaps_red_and_blue):
    """Return the sRGB profile, optionally with its red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    if swaps_red_and_blue:
        return profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    return profile


@pytest.mark.parametrize("name", ["grey.png", "grey.pgm", "grey.tif", "grey.jp2", "rgb.png", "rgb.ppm", "rgb.tif"])
def test_16_bit_file_keeps_full_depth(name, tmp_path):
    expected = COLOURS if name.startswith("rgb") else RAMP[..., None]
    if name.endswith("jp2"):
        Image.fromarray(quantize(RAMP)).save(tmp_path / name)
    else:
        cv2.imwrite(str(tmp_path / name), quantize(expected)[..., ::-1])  # OpenCV compresses TIFF with LZW.
    assert_pixels(read_pixels(tmp_path / name), expected)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (quantize(COLOURS), {"byteorder": ">", "compression": "zlib"}, COLOURS),
        (quantize(COLOURS).transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, COLOURS),
        (COLOURS.astype(np.float32), {"photometric": "rgb"}, COLOURS),
        (RAMP, {}, RAMP),
        (quantize(RAMP, 2**32 - 1, np.uint32), {}, RAMP),
        ((RAMP * 65535 - 32768).round().astype(np.int16), {}, RAMP),
        ((RAMP * 255 - 128).round().astype(np.int8), {}, (RAMP * 255).round() / 255),
        (quantize(RAMP), {"photometric": "miniswhite"}, 1 - RAMP),
        (quantize(RAMP, 4095), {"extratags": [(281, "H", 1, 4095)]}, quantize(RAMP, 4095) / 4095),
        (quantize(RAMP, 40000), {"extratags": [(281, "H", 1, 40000)]}, quantize(RAMP, 40000) / 65535),
        (quantize(np.rot90(RAMP)), {"extratags": [(274, "H", 1, 6)]}, RAMP),
        (quantize(np.dstack([COLOURS, RAMP / 2])), {"photometric": "rgb", "extrasamples": [0]}, COLOURS),
    ],
)
def test_tiff_follows_declared_interpretation(values, options, expected, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    assert_pixels(read_pixels(tmp_path / "a.tif"), expected)


def test_packed_12_bit_tiff_uses_declared_depth(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, np.array([[0x10, 0x0F, 0xFF]], np.uint8), metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages.first.tags["BitsPerSample"].overwrite(12)
        file.pages.first.tags["ImageWidth"].overwrite(2)
    assert_pixels(read_pixels(path), np.array([[0x100, 0xFFF]]) / 4095)


def test_ppm_uses_declared_maximum(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 1 1 1023\n" + struct.pack(">3H", 1, 500, 1023))
    assert_pixels(read_pixels(tmp_path / "a.ppm"), np.array([[[1, 500, 1023]]]) / 1023)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_compressed_16_bit_file_applies_orientation_once(suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(quantize(np.rot90(RAMP))).save(tmp_path / f"a.{suffix}", exif=exif, compression="tiff_lzw")
    assert_pixels(read_pixels(tmp_path / f"a.{suffix}"), RAMP)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("uint16", 0, 4095), ("uint16", 29000, 31000), ("int16", -1024, 3071), ("int16", 0, 32767), ("float32", 0, 255)],
)
def test_undeclared_range_requires_value_range(dtype, low, high, tmp_path):
    values = (low + RAMP * (high - low)).astype(dtype)
    tifffile.imwrite(tmp_path / "scan.tif", values)
    with pytest.raises(ShapevalError, match=rf"scan\.tif.*{dtype} values span {low} to {high}.*value_range"):
        read_pixels(tmp_path / "scan.tif")
    assert_pixels(read_pixels(tmp_path / "scan.tif", (low, high)), (values.astype(float) - low) / (high - low))


def test_nan_pixel_is_rejected(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.where(RAMP > 0.5, np.nan, RAMP))
    with pytest.raises(ShapevalError, match=r"a\.tif.*NaN"):
        read_pixels(tmp_path / "a.tif", (0, 1))


def test_value_range_applies_to_8_bit_image_only_within_its_range():
    image = Image.fromarray(np.array([[0, 50, 200]], np.uint8))
    assert_pixels(read_pixels(image, (0, 100)), np.array([[0, 0.5, 1]]))
    assert_pixels(read_pixels(image, (0, 4095)), np.array([[0, 50, 200]]) / 255)


@pytest.mark.parametrize(("dtype", "maximum"), [(np.uint8, 255), (np.uint16, 65535)])
def test_tiff_fourth_band_is_alpha_only_if_it_resembles_alpha(dtype, maximum, tmp_path):
    path = tmp_path / "a.tif"
    opacity = np.minimum(2 * RAMP, 1)[..., None]
    for extra_sample, colours in [("unassalpha", COLOURS), ("assocalpha", COLOURS * opacity)]:
        tifffile.imwrite(path, quantize(np.dstack([colours, opacity]), maximum, dtype), extrasamples=[extra_sample])
        assert_pixels(read_pixels(path), COLOURS * opacity + 1 - opacity, 2 / maximum)
    bands = quantize(np.dstack([COLOURS, RAMP]), maximum, dtype)
    tifffile.imwrite(path, bands)
    with pytest.raises(ShapevalError, match=r"last channel is stored as alpha.*infrared"):
        read_pixels(path)
    tifffile.imwrite(path, bands, extrasamples=["unspecified"])
    assert_pixels(read_pixels(path), COLOURS, 1 / maximum)
    tifffile.imwrite(path, bands, photometric="minisblack", planarconfig="contig")
    with pytest.raises(ShapevalError, match="has 4 channels"):
        read_pixels(path)


def test_16_bit_png_is_composited_over_white(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), quantize(np.dstack([COLOURS[..., ::-1], RAMP])))
    assert_pixels(read_pixels(tmp_path / "a.png"), COLOURS * RAMP[..., None] + 1 - RAMP[..., None], 5e-5)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_profile_is_applied_to_8_bit_image(mode, tmp_path):
    image = Image.fromarray(quantize(COLOURS, 255, np.uint8)).convert(mode)
    image.save(tmp_path / "a.png", icc_profile=create_profile(swaps_red_and_blue=True))
    assert_pixels(read_pixels(tmp_path / "a.png"), np.asarray(image.convert("RGB"))[..., ::-1] / 255, 1.1 / 255)


def test_profile_is_applied_to_16_bit_image_at_full_depth(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", quantize(COLOURS), iccprofile=create_profile(swaps_red_and_blue=True))
    pixels = read_pixels(tmp_path / "a.tif")
    assert_pixels(pixels, COLOURS[..., ::-1], 1 / 255)
    assert len(np.unique(pixels[..., 2])) > 700


@pytest.mark.parametrize("profile", [create_profile(swaps_red_and_blue=False), b"corrupt"], ids=["srgb", "corrupt"])
def test_srgb_or_corrupt_profile_changes_no_pixel(profile, tmp_path):
    levels = quantize(COLOURS, 255, np.uint8)
    Image.fromarray(levels).save(tmp_path / "a.png", icc_profile=profile)
    assert np.array_equal(read_pixels(tmp_path / "a.png"), levels / np.float32(255))


@pytest.mark.parametrize("mean", [[0.2], [0.2, 0.4, 0.6]])
def test_deep_sample_has_geometry_and_padding_of_8_bit_sample(mean, tmp_path):
    cv2.imwrite(str(tmp_path / "deep.png"), quantize(COLOURS))
    cv2.imwrite(str(tmp_path / "shallow.png"), quantize(COLOURS, 255, np.uint8))
    size = ResizeCrop(size=(16, 16), resize=(16, 16), mode="fit", interpolation="bicubic")
    preprocessing = Preprocessing.from_arguments(mean, 1, size)
    sample = load_sample("a", tmp_path / "deep.png", preprocessing)
    expected = load_sample("a", tmp_path / "shallow.png", preprocessing)
    assert expected.original.dtype == torch.uint8
    torch.testing.assert_close(sample.image, expected.image, atol=2 / 255, rtol=0)
    torch.testing.assert_close(sample.original, expected.original / 255, atol=1 / 255, rtol=0)


def test_explain_applies_value_range_to_files_and_arrays(tmp_path):
    values = quantize(RAMP, 4095)
    Image.fromarray(values).save(tmp_path / "a.png")
    for images in (tmp_path / "a.png", Image.fromarray(values), values[None]):
        result = shapeval.explain(lambda pixels: pixels.mean((2, 3)), images, "centre", value_range=(0, 2000))
        assert_pixels(result.images[0].permute(1, 2, 0).numpy(), np.minimum(values / 2000, 1))


def test_value_range_enters_identity_and_checkpoint_only_when_set(tmp_path):
    Image.fromarray(quantize(RAMP, 4095)).save(tmp_path / "a.png")
    options = {"name": "cnn", "size": (24, 32), "new_classes": ["a", "b"]}
    assert "value_range" not in build_checkpoint_metadata(shapeval.load(**options))
    assert Folder(str(tmp_path)).identity() == {"name": "folder"}
    classifier = shapeval.load(**options, **Folder(str(tmp_path), value_range=[0, 4095]).get_model_defaults())
    state_dict = classifier.network.model.state_dict()
    torch.save({"state_dict": state_dict, CHECKPOINT_KEY: build_checkpoint_metadata(classifier)}, tmp_path / "a.ckpt")
    preprocessing = shapeval.load(tmp_path / "a.ckpt").preprocessing
    for value_range, maximum in [(None, 4095), ([0, 8190], 8190)]:
        data = Folder(str(tmp_path), value_range=value_range).with_preprocessing(preprocessing)
        assert data.identity() == {"name": "folder", "value_range": [0, maximum]}
        assert data.read(data.select_test_items()[0]).image.max() == 4095 / maximum


@pytest.mark.parametrize("value_range", [[4095], [5, 5], [9, 0], [0, float("inf")], 4095, "09"])
def test_invalid_value_range_is_rejected(value_range):
    with pytest.raises(ShapevalError, match="value_range must be two finite numbers"):
        Folder(value_range=value_range)
