"""Masks without a zero, ``mask_values``, and objects that the crop or the resize would remove."""

import numpy as np
import pytest
from PIL import Image

from shapeval import ShapevalError
from shapeval.classifier import Preprocessing
from shapeval.data import Folder
from shapeval.data.masks import read_mask_file
from shapeval.images import load_sample

OBJECT = np.zeros((32, 32), bool)
OBJECT[:16, :16] = True
PURPLE = [68, 1, 84]
YELLOW = [253, 231, 37]


def paint_mask(object_value, background_value, palette=None):
    selector = OBJECT[..., None] if isinstance(object_value, list) else OBJECT
    image = Image.fromarray(np.where(selector, object_value, background_value).astype(np.uint8))
    if palette:
        image.putpalette(palette)
    return image


@pytest.mark.parametrize(
    ("name", "image", "mask_values"),
    [
        ("trimap.png", paint_mask(1, 2), [1, 3]),
        ("trimap_rgb.png", paint_mask(1, 2).convert("RGB"), [1]),
        ("colours.png", paint_mask(YELLOW, PURPLE), [YELLOW]),
        ("colours.jpg", paint_mask(YELLOW, PURPLE), [YELLOW]),
        ("palette.png", paint_mask(1, 2, [0, 0, 0, *YELLOW, *PURPLE]), [1]),
        ("palette_colour.png", paint_mask(1, 2, [0, 0, 0, *YELLOW, *PURPLE]), [YELLOW]),
        ("signed.tif", Image.fromarray(np.where(OBJECT, 1, -1).astype(np.int32)), [1]),
    ],
)
def test_mask_without_zero_requires_mask_values(name, image, mask_values, tmp_path):
    image.save(tmp_path / name, quality=95, subsampling=0) if name.endswith("jpg") else image.save(tmp_path / name)
    with pytest.raises(ShapevalError, match=r"has no zero pixel.*--data\.mask_values"):
        read_mask_file(tmp_path / name)
    assert np.array_equal(read_mask_file(tmp_path / name, mask_values), OBJECT)


def test_uniform_mask_is_full_only_with_binary_value(tmp_path):
    Image.new("L", (4, 4), 255).save(tmp_path / "full.png")
    Image.new("L", (4, 4), 2).save(tmp_path / "background.png")
    assert read_mask_file(tmp_path / "full.png").all()
    with pytest.raises(ShapevalError, match=r"values are \[2\]"):
        read_mask_file(tmp_path / "background.png")


@pytest.mark.parametrize(
    ("name", "image", "message"),
    [("a.jpg", paint_mask(1, 2), "lossy compression"), ("a.png", paint_mask(YELLOW, PURPLE), "list of colours")],
)
def test_mask_values_that_cannot_select_object_are_rejected(name, image, message, tmp_path):
    image.save(tmp_path / name, quality=100)
    with pytest.raises(ShapevalError, match=message):
        read_mask_file(tmp_path / name, [1])


def test_folder_selects_black_object_with_mask_values(tmp_path):
    (tmp_path / "masks").mkdir()
    Image.new("RGB", (32, 32)).save(tmp_path / "a.png")
    paint_mask(0, 255).save(tmp_path / "masks" / "a.png")
    data = Folder(str(tmp_path), masks=str(tmp_path / "masks"), mask_values=[0])
    assert np.array_equal(data.read(data.select_test_items()[0]).mask, OBJECT)


@pytest.mark.parametrize(
    ("columns", "expected_pixels", "is_outside"), [([], [], False), ([5], [], True), ([50], [[0, 2]], False)]
)
def test_load_sample_distinguishes_empty_cropped_and_small_objects(columns, expected_pixels, is_outside):
    mask = np.zeros((64, 128), bool)
    mask[1, columns] = True
    sample = load_sample("a", Image.new("RGB", (128, 64)), Preprocessing.from_arguments(0, 1, size=8), mask=mask)
    assert sample.mask.nonzero().tolist() == expected_pixels
    assert sample.is_object_outside_crop == is_outside


def test_run_reports_object_outside_crop(workspace, capsys):
    (workspace.path / "wide").mkdir()
    (workspace.path / "masks").mkdir()
    Image.new("RGB", (96, 32), "grey").save(workspace.path / "wide" / "a.png")
    Image.fromarray(np.pad(OBJECT, ((0, 0), (0, 64)))).save(workspace.path / "masks" / "a.png")
    options = ["--data.root", "wide", "--data.masks", "masks", "--methods", "[centre]", "--metrics", "[mass]"]
    assert workspace.run_evaluate("run", *options) == 0
    assert workspace.load_run("run").samples["mask"].tolist() == ["outside"]
    assert "outside the model's crop" in capsys.readouterr().out
