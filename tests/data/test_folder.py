"""Folder, and the behaviour that Data and ImageDataModule provide on top of it."""

import pickle
import threading
import unicodedata
from collections import Counter
from types import SimpleNamespace

import lightning
import numpy as np
import pytest
import torch
from jsonargparse import ArgumentParser
from PIL import Image

from shapeval.classifier import ClassIndex, Preprocessing, ResizeCrop
from shapeval.data import SPLITS, Data, Folder, ImageDataModule, Item, Pets, SampleLoadFailure
from shapeval.data.prefetch import THREAD_NAME_PREFIX
from shapeval.errors import ShapevalError
from shapeval.sample import Sample

CLASSES = ClassIndex(["cat", "dog"])
TRAINER_OPTIONS = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "use_distributed_sampler": False,
}


def write_images(root, *names, size=(8, 8)):
    """Write PNGs, whatever their extension. The left column is white, and the other pixels are the file's index."""
    for index, name in enumerate(names):
        image = np.full((size[1], size[0], 3), index, np.uint8)
        image[:, 0] = 255
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / name, "PNG")
    return root


def write_two_classes(root, cat_count=10, dog_count=10):
    cat_names = [f"cat/{index}.png" for index in range(cat_count)]
    dog_names = [f"dog/{index}.png" for index in range(dog_count)]
    return write_images(root, *cat_names, *dog_names)


def make_folder(root=None, seed=0, training=False, size=8, **options):
    data = Folder(None if root is None else str(root), **options).with_split_settings(seed, training)
    return data.with_preprocessing(Preprocessing.from_arguments([0.5] * 3, 1, size))


def make_datamodule(root, **options):
    return ImageDataModule(make_folder(root, **options), CLASSES)


def get_names(items):
    return [item.name for item in items]


def get_labels(data, split="test"):
    return {item.name: item.label for item in data.items(split)}


def decode_indices(images):
    return [round(float(image[0, 0, 3]) * 255) for image in images]


def read_indices(loader):
    return [index for images, _ in loader for index in decode_indices(images)]


def test_folder_lists_images_and_ignores_other_files(tmp_path):
    expected = {"cat/a.JPG": "cat", "dog/a.JPG": "dog", "dog/old/é b.webp": "dog", "cat/x.tiff": "cat", "top.png": None}
    ignored = ["cat/._a.JPG", ".cache/a.png", "__MACOSX/cat/a.png", "Thumbs.db", ".DS_Store", "cat/notes.txt"]
    write_images(tmp_path, *expected, *ignored, "out/first/samples/a.png", "masks/top.png")
    write_images(tmp_path, "out/first/manifest.json", "out/first/reference.safetensors")
    (tmp_path / "cat" / "cycle").symlink_to(tmp_path)
    (tmp_path / "cat" / "parent").symlink_to(tmp_path.parent)
    (tmp_path / "cat" / "self").symlink_to("self")
    data = make_folder(tmp_path, masks=str(tmp_path / "masks"))
    assert get_labels(data) == expected
    assert data.class_names == ["cat", "dog"]
    assert sorted(read_indices(ImageDataModule(data, CLASSES).build_labelled_loader("test"))) == [0, 1, 2, 3]


def test_folder_follows_symlinks_and_expands_home_directory(tmp_path, monkeypatch):
    write_images(tmp_path, "images/cat/a.png", "elsewhere/b.png")
    (tmp_path / "images" / "dog").symlink_to(tmp_path / "elsewhere")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert get_labels(make_folder("~/images")) == {"cat/a.png": "cat", "dog/b.png": "dog"}


def test_folder_files_get_unique_names_and_no_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(write_images(tmp_path, "a/x.jpg", "b/x.jpg", "y.data", "dir/cat/x.jpg", "dir/z.png"))
    data = make_folder(files=["a/x.jpg", "b/x.jpg", "y.data", "dir", "./y.data", "dir/z.png"])
    assert get_labels(data) == dict.fromkeys(["a/x.jpg", "b/x.jpg", "y.data", "dir/cat/x.jpg", "dir/z.png"])
    assert get_labels(make_folder("a/x.jpg")) == {"x.jpg": None}
    assert get_labels(make_folder(files=["dir"])) == {"cat/x.jpg": "cat", "z.png": None}


def test_folder_splits_each_class_70_10_20_for_training(tmp_path):
    data = make_folder(write_two_classes(tmp_path, cat_count=20), training=True)
    assert [Counter(get_labels(data, split).values()) for split in SPLITS] == [
        {"cat": 14, "dog": 7},
        {"cat": 2, "dog": 1},
        {"cat": 4, "dog": 2},
    ]
    assert len({name for split in SPLITS for name in get_labels(data, split)}) == 30
    assert get_labels(data) == get_labels(make_folder(tmp_path, training=True))
    assert get_labels(data) != get_labels(make_folder(tmp_path, seed=1, training=True))
    assert len(data.with_split_settings(0, False).select_test_items()) == 30


def test_configured_copies_leave_original_unchanged(tmp_path):
    data = make_folder(write_two_classes(tmp_path), training=True)
    items = data.select_test_items()
    copy = data.with_split_settings(1, False).with_preprocessing(Preprocessing.from_arguments([0.5], 1, 4))
    assert len(copy.select_test_items()) == 20
    assert copy.read(items[0]).image.shape == (1, 4, 4)
    assert data.select_test_items() == items
    assert data.read(items[0]).image.shape == (3, 8, 8)


@pytest.mark.parametrize(
    ("directories", "expected_sources"),
    [
        (["train", "valid", "Test"], ["train", "valid", "Test"]),
        (["train", "test"], ["train", "train", "test"]),
        (["train", "val"], ["train", "train", "val"]),
    ],
)
def test_folder_keeps_split_directories_disjoint(tmp_path, directories, expected_sources):
    for directory in directories:
        write_two_classes(tmp_path / directory, 3, 3)
    data = make_folder(tmp_path, training=True)
    sources = [{name.split("/")[0] for name in get_labels(data, split)} for split in SPLITS]
    assert sources == [{source} for source in expected_sources]
    assert not set(get_labels(data, "train")) & set(get_labels(data, "val"))
    assert data.class_names == ["cat", "dog"]


def test_folder_accepts_class_named_train(tmp_path):
    assert make_folder(write_images(tmp_path, "bus/a.png", "train/a.png")).class_names == ["bus", "train"]


def test_class_names_order_classes_and_name_numbered_directories(tmp_path):
    write_images(tmp_path, "numbered/0/a.png", "numbered/1/a.png", f"named/{unicodedata.normalize('NFD', 'é')}/a.png")
    (tmp_path / "names.txt").write_text("dog\né\n", "utf-8")
    data = make_folder(tmp_path / "numbered", class_names=str(tmp_path / "names.txt"))
    assert get_labels(data) == {"0/a.png": "dog", "1/a.png": "é"}
    assert data.class_names == ["dog", "é"]
    assert list(get_labels(make_folder(tmp_path / "named", class_names=["dog", "é"])).values()) == ["é"]
    with pytest.raises(ShapevalError, match="subdirectory '1' is neither"):
        make_folder(tmp_path / "numbered", class_names=["dog"])


@pytest.mark.parametrize(
    ("directories", "classes", "expected"),
    [
        (["cat", "dog"], ClassIndex(["dog", "fish", "Cat"]), [2, 0]),
        (["cat", "dog"], ClassIndex(["oak", "fish"]), [None, None]),
        (["cat", "dog"], None, [None, None]),
        (["0", "1"], ClassIndex(["cat", "dog", "eel"]), [None, None]),
        (["n01", "n02"], ClassIndex(["cat", "dog"], [["n02"], ["n01"]]), [1, 0]),
    ],
)
def test_label_indices_match_classes_by_name(tmp_path, directories, classes, expected):
    write_images(tmp_path, *(f"{directory}/a.png" for directory in directories))
    datamodule = ImageDataModule(make_folder(tmp_path), classes)
    assert [datamodule.get_label_index(directory) for directory in directories] == expected
    if None in expected:
        with pytest.raises(ShapevalError, match="does not match exactly one of the model's classes"):
            datamodule.build_labelled_loader("test")
    else:
        _, labels = next(iter(datamodule.build_labelled_loader("test")))
        assert labels.tolist() == expected


def test_limit_is_nested_balanced_and_stable(tmp_path):
    def select_names(**options):
        return get_names(make_folder(tmp_path, **options).select_test_items())

    write_two_classes(tmp_path, cat_count=20, dog_count=4)
    all_names = select_names()
    for limit in (1, 6, 12, 99):
        assert select_names(limit=limit) == all_names[:limit]
    assert Counter(name[:3] for name in all_names[:8]) == {"cat": 4, "dog": 4}
    assert select_names(seed=1) != all_names
    write_images(tmp_path, "cat/new.png")
    assert len(set(select_names(limit=6)) & set(all_names[:6])) >= 5


def test_ranks_shard_samples_and_build_equal_references(tmp_path):
    expected_names = get_names(make_folder(write_two_classes(tmp_path, 20, 20), limit=3).select_test_items())
    expected_images = make_folder(tmp_path).build_reference().images
    shards = []
    for rank in range(4):
        datamodule = make_datamodule(tmp_path, limit=3)
        datamodule.trainer = SimpleNamespace(global_rank=rank, world_size=4)
        shards.append(get_names(datamodule.test_dataloader()))
        assert torch.equal(datamodule.data.build_reference().images, expected_images)
    assert shards == [[name] for name in expected_names] + [[]]


def test_reference_uses_training_split_and_skips_corrupt_files(tmp_path):
    datamodule = make_datamodule(write_two_classes(tmp_path, 30, 30), training=True)
    corrupt_items = datamodule.data.items("train")[:10]
    for item in corrupt_items:
        item.path.write_text("corrupt")
    reference = datamodule.data.build_reference(datamodule.record_failure)
    assert set() < datamodule.skipped.keys() <= set(get_names(corrupt_items))
    assert sorted(decode_indices(reference.images)) == sorted(read_indices(datamodule.build_labelled_loader("train")))
    assert len(reference.images) == 32
    assert reference.cell == 16


def test_mixed_image_sizes_give_reference_colour_but_reject_training(tmp_path):
    write_images(write_two_classes(tmp_path, 5, 0), *(f"dog/{index}.png" for index in range(5)), size=(4, 4))
    datamodule = make_datamodule(tmp_path, size=None)
    reference = datamodule.data.build_reference()
    assert reference.images is None
    assert float(reference.colour[0]) == pytest.approx((3 / 8 + 13 / 8 * 2 / 255) / 2)
    assert len(read_indices(datamodule.build_labelled_loader("test"))) == 10
    with pytest.raises(ShapevalError, match=r"differ in shape.*--model\.size"):
        list(make_datamodule(tmp_path, training=True, size=None).train_dataloader())


@pytest.mark.parametrize("workers", [0, 1])
def test_loaders_report_corrupt_file_and_continue(tmp_path, workers):
    (write_two_classes(tmp_path, 2, 2) / "cat" / "1.png").write_text("corrupt")
    datamodule = make_datamodule(tmp_path, workers=workers, batch_size=1)
    assert read_indices(datamodule.build_labelled_loader("test")) == [0, 2, 3]
    assert list(datamodule.skipped) == ["cat/1.png"]
    failures = [sample for sample in datamodule.test_dataloader() if not isinstance(sample, Sample)]
    assert failures == [SampleLoadFailure("cat/1.png", datamodule.skipped["cat/1.png"])]
    assert "Cannot read the image" in failures[0].reason


def test_datasets_pickle_without_trainer_for_spawned_workers(tmp_path):
    datamodule = make_datamodule(write_two_classes(tmp_path), size=4, training=True, workers=1)
    datamodule.trainer = SimpleNamespace(global_rank=0, world_size=1, unpicklable=lambda: None)
    samples = datamodule.test_dataloader().dataset
    assert pickle.loads(pickle.dumps(samples))[0].digest == samples[0].digest
    pairs = datamodule.train_dataloader().dataset
    torch.testing.assert_close(pickle.loads(pickle.dumps(pairs))[0, 0].pairs, pairs[0, 0].pairs)


def test_train_dataloader_gives_ranks_equal_steps_despite_corrupt_file(tmp_path):
    datamodule = make_datamodule(write_two_classes(tmp_path), training=True, batch_size=3)
    corrupt_item = datamodule.data.items("train")[0]
    corrupt_item.path.write_text("corrupt")
    seen_indices = set()
    for rank in range(2):
        datamodule.trainer = SimpleNamespace(global_rank=rank, world_size=2)
        batches = list(datamodule.train_dataloader())
        indices = read_indices(batches)
        assert [len(labels) for _, labels in batches] == [3, 3, 1]
        assert torch.cat([labels for _, labels in batches]).tolist() == [index // 10 for index in indices]
        seen_indices.update(indices)
    assert len(seen_indices) == 13
    assert list(datamodule.skipped) == [corrupt_item.name]


class BatchRecorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.images_by_epoch = {}
        self.test_samples = []

    def training_step(self, batch):
        self.images_by_epoch[self.current_epoch] = batch[0]
        return self.weight * 1

    def test_step(self, sample):
        self.test_samples.append(sample)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.filterwarnings("ignore")
def test_train_dataloader_repeats_order_and_flips_after_resume(tmp_path):
    def fit_recorder(epoch_count, workers=0, **options):
        recorder = BatchRecorder()
        trainer = lightning.Trainer(max_epochs=epoch_count, **TRAINER_OPTIONS)
        trainer.fit(recorder, make_datamodule(tmp_path, training=True, workers=workers), **options)
        return recorder

    write_two_classes(tmp_path)
    fit_recorder(1).trainer.save_checkpoint(tmp_path / "first.ckpt")
    uninterrupted = fit_recorder(2).images_by_epoch
    resumed = fit_recorder(2, workers=1, ckpt_path=tmp_path / "first.ckpt").images_by_epoch
    assert list(resumed) == [1]
    assert torch.equal(resumed[1], uninterrupted[1])
    assert decode_indices(uninterrupted[0]) != decode_indices(uninterrupted[1])
    flipped_count = (uninterrupted[0][:, 0, 0, -1] == 1).sum()
    assert 0 < flipped_count < 14


@pytest.mark.filterwarnings("ignore")
def test_trainer_passes_samples_and_failures_to_test_step(tmp_path):
    (write_two_classes(tmp_path) / "cat" / "0.png").write_text("corrupt")
    recorder = BatchRecorder()
    lightning.Trainer(**TRAINER_OPTIONS).test(recorder, make_datamodule(tmp_path), verbose=False)
    assert Counter(map(type, recorder.test_samples)) == {Sample: 19, SampleLoadFailure: 1}


@pytest.mark.filterwarnings("ignore")
def test_trainer_exception_stops_prefetch_threads(tmp_path):
    threads = []

    class FailingModule(lightning.LightningModule):
        def test_step(self, sample):
            threads.extend(thread for thread in threading.enumerate() if thread.name.startswith(THREAD_NAME_PREFIX))
            raise ZeroDivisionError

    datamodule = ImageDataModule(make_folder(write_two_classes(tmp_path)), CLASSES, prefetch_count=4)
    trainer = lightning.Trainer(**TRAINER_OPTIONS)
    with pytest.raises(ZeroDivisionError) as caught:  # The traceback keeps the test loop's frames alive.
        trainer.test(FailingModule(), datamodule, verbose=False)
    assert caught.tb is not None
    assert threads
    for thread in threads:
        thread.join(timeout=10)
        assert not thread.is_alive()


OBJECT_MASK = np.zeros((48, 80), bool)
OBJECT_MASK[5:27, 21:45] = True


def make_palette_image(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(colours)
    return image


def make_rgba_image(grey, alpha):
    return Image.fromarray(np.dstack([grey] * 3 + [alpha]).astype(np.uint8))


@pytest.mark.parametrize(
    ("file_name", "mask"),
    [
        ("a.png", Image.fromarray(OBJECT_MASK)),
        ("a.jpg.png", Image.fromarray(OBJECT_MASK.astype(np.uint8))),
        ("a.TIF", Image.fromarray(OBJECT_MASK.astype(np.uint16))),
        ("a.png", Image.fromarray(OBJECT_MASK.astype(np.uint16) * 256)),
        ("a.jpg", Image.fromarray(OBJECT_MASK.astype(np.uint8) * 255)),
        ("a.webp", Image.fromarray(OBJECT_MASK.astype(np.uint8) * 255)),
        ("a.bmp", Image.fromarray((OBJECT_MASK[..., None] * [0, 0, 1]).astype(np.uint8))),
        ("a.png", make_palette_image(OBJECT_MASK, [0, 0, 0, 128, 0, 0])),
        ("a.png", make_palette_image(OBJECT_MASK, [68, 1, 84, 250, 230, 30])),
        ("a.png", make_palette_image(~OBJECT_MASK, [255, 255, 255, 0, 0, 0])),
        ("a.png", make_rgba_image(OBJECT_MASK * 0, OBJECT_MASK * 255)),
        ("a.png", make_rgba_image(OBJECT_MASK * 255, OBJECT_MASK * 0 + 255)),
    ],
)
def test_mask_is_decoded_from_each_encoding(tmp_path, file_name, mask):
    (write_images(tmp_path, "a.jpg", size=(80, 48)) / "masks").mkdir()
    mask.save(tmp_path / "masks" / file_name)
    samples = list(make_datamodule(tmp_path, size=None, masks=str(tmp_path / "masks")).test_dataloader())
    assert len(samples) == 1
    assert np.array_equal(samples[0].mask, OBJECT_MASK)


@pytest.mark.parametrize(("image_orientation", "mask_orientation"), [(1, 1), (6, 6), (6, 1), (3, 8)])
def test_mask_stays_aligned_through_rotation_resize_and_crop(tmp_path, image_orientation, mask_orientation):
    for name, orientation, scale in [("a.jpg", image_orientation, 2), ("masks/a.png", mask_orientation, 1)]:
        exif = Image.Exif()
        exif[0x0112] = orientation
        pixels = np.rot90(np.kron(OBJECT_MASK, np.full((scale, scale), 255)), {1: 0, 6: 1, 3: 2, 8: 3}[orientation])
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / name, exif=exif)
    size = ResizeCrop(size=(80, 80), resize=(96, 96))
    samples = list(make_datamodule(tmp_path, size=size, masks=str(tmp_path / "masks")).test_dataloader())
    expected = torch.zeros(80, 80, dtype=torch.bool)
    expected[2:46, 2:50] = True  # Scaled by 2, then cropped by 8 rows and 40 columns.
    assert len(samples) == 1
    assert torch.equal(samples[0].mask, expected)
    assert torch.equal(samples[0].image[0] > 0.5, expected)


def test_mask_that_is_missing_or_mismatched_fails_only_its_sample(tmp_path):
    write_images(tmp_path, "cat/missing.png", "cat/wide.png", "cat/empty.png")
    write_images(tmp_path, "masks/cat/wide.png", size=(16, 8))
    Image.new("L", (8, 8)).save(tmp_path / "masks/cat/empty.jpg")
    datamodule = make_datamodule(tmp_path, masks=str(tmp_path / "masks"))
    samples = {sample.name: sample for sample in datamodule.test_dataloader()}
    assert "'cat/missing.png' has no mask" in samples["cat/missing.png"].reason
    assert "16 x 8" in samples["cat/wide.png"].reason
    assert samples["cat/empty.png"].mask.sum() == 0
    assert len(datamodule.data.build_reference().images) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "No images are given"),
        ({"root": "absent"}, "root 'absent' does not exist"),
        ({"root": "empty"}, "no images in 'empty'"),
        ({"files": ["flat/a.png", "absent.png"]}, "files 'absent.png' does not exist"),
        ({"root": "flat", "files": ["flat"]}, "not both"),
        ({"root": "flat", "masks": "absent"}, "masks 'absent' does not exist"),
        ({"root": "flat", "masks": "empty"}, "No file in data.masks 'empty' is named after an image"),
        ({"root": "flat", "masks": "flat"}, "to a separate directory"),
        ({"root": "few", "class_names": ["cat", "dog", "cat"]}, "'cat' is listed twice"),
        ({"root": "flat", "training": True}, "at least two classes"),
        ({"root": "few", "training": True}, "at least three images of a class"),
    ],
)
def test_folder_rejects_invalid_options_without_model(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(write_images(tmp_path, "flat/a.png", "empty/notes.txt", "few/cat/a.png", "few/dog/a.png"))
    with pytest.raises(ShapevalError, match=message):
        make_folder(**options)


class CustomData(Data):
    def __init__(self, labels=("dog", "cat"), **kwargs):
        super().__init__(**kwargs)
        self.labels = labels
        self.read_threads = set()

    def items(self, split):
        return [Item(f"{split}-{label}", label) for label in self.labels]

    def read(self, item):
        self.read_threads.add(threading.current_thread())
        return Sample(item.name, torch.full((3, 8, 8), 0.301), label=item.label)


def test_data_subclass_needs_only_items_and_read():
    data = CustomData(limit=1).with_split_settings(0, True)
    datamodule = ImageDataModule(data, CLASSES)
    _, labels = next(iter(datamodule.val_dataloader()))
    assert data.class_names == ["cat", "dog"]
    assert labels.tolist() == [1, 0]
    assert data.build_reference().images.unique() == torch.tensor(77) / 255
    assert len(list(datamodule.test_dataloader())) == 1
    with pytest.raises(ShapevalError, match="CustomData has no generator"):
        data.build_generator()


def test_data_subclass_is_read_on_calling_thread():
    data = CustomData()
    assert len(list(ImageDataModule(data, CLASSES, prefetch_count=8).test_dataloader())) == 2
    assert data.read_threads == {threading.current_thread()}


def test_data_subclass_with_duplicate_names_is_rejected():
    with pytest.raises(ShapevalError, match="lists the name 'test-cat' twice"):
        CustomData(labels=("cat", "cat")).with_split_settings(0, False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_parser_exposes_inherited_options():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(Data, "data")
    config = parser.parse_args(["--data", "Pets", "--data.root", "x", "--data.limit", "20"])
    data = parser.instantiate_classes(config).data
    assert type(data) is Pets
    assert data.root == "x"
    assert data.limit == 20
