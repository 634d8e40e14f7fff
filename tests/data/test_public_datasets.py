import shutil
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
from PIL import Image
from torchvision import datasets
from torchvision.transforms import v2

from shapeval.classifier import Preprocessing, ResizeCrop
from shapeval.data import SPLITS, Flowers, ImageDataModule, ImageNetS50, Pets
from shapeval.data.imagenet_s import WNIDS
from shapeval.errors import ShapevalError
from shapeval.loading.zoo import build_imagenet_class_index


def configure_data(data, size=None, training=False):
    return data.with_split_settings(0, training).with_preprocessing(Preprocessing.from_arguments(0, 1, size))


def save_image(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path)


@pytest.mark.parametrize("subdirectory", ["", "oxford-iiit-pet"])
def test_pets_items_equal_torchvision(shared_data_directory, subdirectory):
    data = configure_data(Pets(str(shared_data_directory / subdirectory)), training=True)
    assert data.class_names == datasets.OxfordIIITPet(shared_data_directory).classes
    assert [len(data.items(split)) for split in SPLITS] == [105, 15, 61]
    for official_split, splits in [("trainval", SPLITS[:2]), ("test", SPLITS[2:])]:
        oracle = datasets.OxfordIIITPet(shared_data_directory, official_split)
        breeds = dict(zip([0, 1, 5], oracle.classes, strict=True))
        expected = {path: breeds[label] for path, label in zip(oracle._images, oracle._labels, strict=True)}
        assert {item.path: item.label for split in splits for item in data.items(split)} == expected


def test_pets_trimap_is_cropped_with_image(shared_data_directory):
    data = configure_data(Pets(str(shared_data_directory), limit=6), ResizeCrop(size=(96, 96), resize=(110, 110)))
    transform = v2.Compose([v2.Resize(110, v2.InterpolationMode.NEAREST), v2.CenterCrop(96)])
    for sample in ImageDataModule(data, None).test_dataloader():
        with Image.open(
            shared_data_directory / "oxford-iiit-pet/annotations/trimaps" / f"{Path(sample.name).stem}.png"
        ) as trimap:
            assert np.array_equal(sample.mask, np.asarray(transform(trimap)) != 2)


def test_pets_reads_files_with_wrong_extension(shared_data_directory):
    data = configure_data(Pets(str(shared_data_directory)), 16)
    samples = {item.path.stem: data.read(item) for split in SPLITS for item in data.items(split)}
    assert samples["Abyssinian_5"].image.shape == (3, 16, 16)  # An RGBA PNG.
    assert 0.3 < np.median([sample.mask.float().mean() for sample in samples.values()]) < 0.7


def test_pets_breeds_do_not_match_imagenet_classes(shared_data_directory):
    data = configure_data(Pets(str(shared_data_directory)))
    datamodule = ImageDataModule(data, build_imagenet_class_index())
    assert [datamodule.get_label_index(name) for name in data.class_names] == [None] * 3


@pytest.fixture
def flowers_directory(shared_data_directory, tmp_path):
    directory = tmp_path / "flowers-102"
    (directory / "jpg").mkdir(parents=True)
    for file_name in ("imagelabels.mat", "setid.mat"):
        shutil.copyfile(shared_data_directory / "flowers-102" / file_name, directory / file_name)
    return directory


def test_flowers_items_equal_torchvision(flowers_directory):
    data = configure_data(Flowers(str(flowers_directory.parent), masks=False), training=True)
    assert [len(data.items(split)) for split in SPLITS] == [1020, 1020, 6149]
    for split in SPLITS:
        oracle = datasets.Flowers102(flowers_directory.parent, split)
        labels = [oracle.classes[label] for label in oracle._labels]
        expected = dict(zip(oracle._image_files, labels, strict=True))
        assert {item.path: item.label for item in data.items(split)} == expected
    limited_data = configure_data(Flowers(str(flowers_directory), masks=False, limit=102))
    assert len({item.label for item in limited_data.select_test_items()}) == 102


@pytest.mark.parametrize("petal_colour", [(240, 200, 30), (40, 40, 210)], ids=["yellow", "blue"])
def test_flowers_mask_tolerates_jpeg_artifacts(flowers_directory, petal_colour):
    with pytest.raises(ShapevalError, match=r"lacks segmim.*102segmentations.tgz.*--data.masks false"):
        configure_data(Flowers(str(flowers_directory)))
    (flowers_directory / "segmim").mkdir()
    data = configure_data(Flowers(str(flowers_directory), limit=1))
    item = data.select_test_items()[0]
    radius = np.hypot(*np.mgrid[-50:70, -90:70])
    expected = radius < 40
    noise = np.random.default_rng(0).integers(-9, 9, (120, 160, 3))
    image = np.where(expected[..., None], petal_colour, (30, 120, 40)) + noise
    segmentation = np.where(expected[..., None], image, (0, 0, 254))
    save_image(image, item.path)
    save_image(segmentation, flowers_directory / "segmim" / f"segmim_{item.name[-9:]}")
    is_far_from_edge = abs(radius - 40) > 3  # JPEG's chroma subsampling blurs the edge.
    assert np.array_equal(data.read(item).mask.numpy()[is_far_from_edge], expected[is_far_from_edge])


def test_imagenet_s_uses_official_mask_ids_and_wnid_labels(shared_data_directory, tmp_path):
    wnids = sorted((shared_data_directory / "imagenet-s/ImageNetS_categories_im50.txt").read_text().split())
    assert wnids == WNIDS
    rows = [
        line.split()
        for line in (shared_data_directory / "imagenet-s/ImageNetS_im50_validation.txt").read_text().splitlines()
    ]
    expected_indices = {wnids[0]: 1, wnids[4]: 222, wnids[-1]: 992}
    for wnid in expected_indices:
        image_name, mask_name = next(row for row in rows if row[0].startswith(wnid))
        class_id = 1 + wnids.index(wnid)
        class_ids = np.tile([0, class_id, class_id, 1000, 7, class_id + 256], (4, 1))
        mask = np.dstack([class_ids % 256, class_ids // 256, class_ids * 0])
        save_image(np.zeros((4, 6)), tmp_path / "ImageNetS50/validation" / image_name)
        save_image(mask, tmp_path / "ImageNetS50/validation-segmentation" / mask_name)
    data = configure_data(ImageNetS50(str(tmp_path)))
    datamodule = ImageDataModule(data, build_imagenet_class_index())
    masks = [sample.mask.int().tolist() for sample in datamodule.test_dataloader()]
    assert masks == [[[0, 1, 1, 0, 0, 0]] * 4] * 3
    assert {name: datamodule.get_label_index(name) for name in data.class_names} == expected_indices
    with pytest.raises(ShapevalError, match="no images for its train split"):
        data.with_split_settings(0, True)


@pytest.mark.parametrize(
    ("data_class", "message"),
    [(Pets, "annotations.tar.gz"), (Flowers, "102flowers.tgz"), (ImageNetS50, "LUSSeg/ImageNet-S")],
)
def test_missing_dataset_error_names_directory_and_download(tmp_path, data_class, message):
    with pytest.raises(ShapevalError, match=f"{tmp_path / data_class.directory_name}.*{message}"):
        data_class(str(tmp_path)).with_split_settings(0, False)


def test_download_is_repeated_only_after_interruption(tmp_path, monkeypatch):
    downloads = []

    def fake_download(url, directory, md5):
        downloads.append((url, md5))
        for subdirectory in ("images", "annotations/trimaps"):
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        for name in ("trainval", "test"):
            (directory / "annotations" / f"{name}.txt").write_text("great_pyrenees_1 16 2 7\n")
        if len(downloads) == 1:
            raise URLError("no route")

    monkeypatch.setattr(datasets.utils, "download_and_extract_archive", fake_download)
    with pytest.raises(ShapevalError, match=r"Cannot download.*no route"):
        configure_data(Pets(str(tmp_path), download=True))
    for _ in range(2):
        assert configure_data(Pets(str(tmp_path), download=True)).class_names == ["Great Pyrenees"]
    assert [url.rpartition("/")[2] for url, _ in downloads] == ["images.tar.gz", "images.tar.gz", "annotations.tar.gz"]
    assert set(downloads) == set(datasets.OxfordIIITPet._RESOURCES)


def test_flowers_download_includes_segmentations(flowers_directory, monkeypatch):
    downloads = []

    def fake_download(url, directory, md5=None):
        downloads.append((url.rpartition("/")[2], md5))
        (directory / "segmim").mkdir(exist_ok=True)

    for function_name in ("download_and_extract_archive", "download_url"):
        monkeypatch.setattr(datasets.utils, function_name, fake_download)
    configure_data(Flowers(str(flowers_directory), download=True))
    file_names = sorted(file_name for file_name, _ in downloads)
    assert file_names == ["102flowers.tgz", "102segmentations.tgz", "imagelabels.mat", "setid.mat"]
    assert set(datasets.Flowers102._file_dict.values()) <= set(downloads)
