"""Split directories, numbered directories, and the matching of labels to a model's classes."""

import pytest

from shapeval import ShapevalError
from shapeval.classifier import ClassIndex
from shapeval.data import SPLITS, Folder, SHAPEval, Task
from shapeval.data.labels import match_labels
from shapeval.loading.zoo import build_imagenet_class_index


def create_files(root, directories):
    for directory in directories:
        (root / directory).mkdir(parents=True)
        for index in range(3):
            (root / directory / f"{index}.png").touch()


@pytest.mark.parametrize(
    ("train_directory", "test_directory"),
    [
        ("Training", "Testing"),
        ("training_set", "test_set"),
        ("TrainData", "TestData"),
        ("trainset", "testset"),
        ("Train Images", "Test Images"),
        ("train2017", "val2017"),
        ("1_train", "2_eval"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/train", "archive/test"),
    ],
)
def test_split_directories_are_not_classes(train_directory, test_directory, tmp_path):
    create_files(tmp_path, [f"{split}/{name}" for split in (train_directory, test_directory) for name in ("a", "b")])
    data = Folder(str(tmp_path)).with_split_settings(0, training=True)
    assert data.class_names == ["a", "b"]
    directories = [{item.name.rsplit("/", 2)[0] for item in data.get_items(split)} for split in SPLITS]
    assert directories == [{train_directory}, {train_directory}, {test_directory}]


@pytest.mark.parametrize(
    "names", [["test_tube", "train_station"], ["invalid", "valid"], ["bullet_train", "freight_train"], ["test tube"]]
)
def test_classes_that_contain_split_words_stay_classes(names, tmp_path):
    create_files(tmp_path, names)
    assert Folder(str(tmp_path)).class_names == names


@pytest.mark.parametrize(
    ("directories", "expected"),
    [(["0", "1", "2"], ["1", "2", "3"]), (["1", "2", "3"], ["1", "2", "3"]), (["01", "02"], ["1", "2"])],
)
def test_numbered_directories_are_not_shifted_by_numeric_class_names(directories, expected, tmp_path):
    create_files(tmp_path, directories)
    items = Folder(str(tmp_path), class_names=["1", "2", "3"]).get_items("test")
    assert [item.label for item in items[::3]] == expected


@pytest.mark.parametrize(
    ("labels", "names", "expected"),
    [
        (["cats", "Dogs"], ["dog", "cat"], [1, 0]),
        (["puppy", "fox"], ["foxes", "puppies"], [1, 0]),
        (["sea-lion", "SeaHorse"], ["sea horse", "sea_lion"], [1, 0]),
        (["sea lion", "cat"], ["cat", "sea\N{NO-BREAK SPACE}lion"], [1, 0]),
        (["01", "00"], ["0", "1"], [1, 0]),
        (["glass", "glasses"], ["glasses", "glass"], [1, 0]),
        (["cat", "dog", "other"], ["cat", "dog"], [0, 1, None]),
        (["cat", "dog"], ["0", "1"], [None, None]),
    ],
)
def test_match_labels_accepts_other_spellings(labels, names, expected):
    indices = match_labels(labels, ClassIndex(names))
    assert [indices.get(label) for label in labels] == expected


@pytest.mark.parametrize(
    ("labels", "names", "message"),
    [
        (["cat", "canine"], ["cat", "dog"], "'canine' is not among.*'dog'"),
        (["pnuemonia", "normall"], ["normal", "pneumonia"], "'pnuemonia' is not among.*'pneumonia'"),
        (["1", "2", "3"], ["0", "1", "2"], "'3' is not among.*'0'"),
        (["0", "1"], ["cat", "dog"], "numbered.*data.class_names"),
        (["cat", "dog"], ["cat", "dog", "dog"], r"'dog' matches the model's classes \[1, 2\]"),
    ],
)
def test_match_labels_rejects_near_miss(labels, names, message):
    with pytest.raises(ShapevalError, match=message):
        match_labels(labels, ClassIndex(names))


def test_match_labels_with_imagenet():
    classes = build_imagenet_class_index()
    assert match_labels(["cat", "dog"], classes) == {}
    assert match_labels(["beagle", "Abyssinian", "Bengal"], classes) == {}
    assert match_labels(["tench", "goldfish", "unsorted"], classes) == {"tench": 0, "goldfish": 1}
    with pytest.raises(ShapevalError, match=r"'great wite shark'.*'great white shark'"):
        match_labels(["tench", "goldfish", "great wite shark"], classes)


@pytest.mark.parametrize(
    ("data_class", "option"),
    [(Folder, "limit"), (Folder, "batch_size"), (Folder, "workers"), (Task, "samples"), (SHAPEval, "shuffles")],
)
def test_count_option_above_limit_is_rejected(data_class, option):
    with pytest.raises(ShapevalError, match=f"data.{option} must be .* at most .*, but got 1000000000"):
        data_class(**{option: 10**9})
