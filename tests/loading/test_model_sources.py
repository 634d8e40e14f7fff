"""Embedding models, hub class names, the callables that ``class_path`` accepts, and the limits of model options."""

import json

import pytest
import safetensors.torch
import timm
from torch import nn

import shapeval
from shapeval import ShapevalError

MODEL_OPTIONS = {"mean": 0, "std": 1, "pretrained": False}
EMBEDDING_MODEL = "fastvit_mci0.apple_mclip"


def build_unannotated():
    return nn.Flatten()


def build_annotated() -> nn.Module:
    return nn.Flatten()


def create_marker(path) -> None:
    path.touch()


def save_hub_model(directory, class_count, **config):
    model = timm.create_model("test_resnet", num_classes=class_count)
    safetensors.torch.save_file(model.state_dict(), directory / "model.safetensors")
    config |= {"architecture": "test_resnet", "num_classes": class_count, "pretrained_cfg": model.pretrained_cfg}
    (directory / "config.json").write_text(json.dumps(config))
    return f"local-dir:{directory}"


def test_embedding_model_is_rejected_unless_it_gets_new_head():
    with pytest.raises(ShapevalError, match="not a classifier: its 512 outputs are an embedding"):
        shapeval.load(EMBEDDING_MODEL, pretrained=False)
    classifier = shapeval.load(EMBEDDING_MODEL, pretrained=False, new_classes=["a", "b"])
    assert classifier.network.model.get_classifier().out_features == 2


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"label_names": ["x", "y", "z"]}, ["x", "y", "z"]),
        ({"label_names": {"2": "z", "0": "x"}}, ["x", "1", "z"]),
        ({"label_names": ["x", "y", "z"], "label_descriptions": {"x": "cat", "z": "eel"}}, ["cat", "y", "eel"]),
    ],
)
def test_hub_model_keeps_class_names(config, expected, tmp_path):
    classes = shapeval.load(save_hub_model(tmp_path, 3, **config)).classes
    assert classes.names == expected
    assert classes.get_index("z") == 2


def test_hub_copy_of_imagenet_model_keeps_class_names(tmp_path):
    assert shapeval.load(save_hub_model(tmp_path, 1000)).classes.names[1] == "goldfish"


@pytest.mark.parametrize(
    "class_path", [f"{__name__}.build_unannotated", f"{__name__}.build_annotated", "torchvision.models.squeezenet1_1"]
)
def test_class_path_accepts_model_factory(class_path):
    assert isinstance(shapeval.load(class_path=class_path, **MODEL_OPTIONS).network.model, nn.Module)


@pytest.mark.parametrize(
    ("class_path", "argument_name", "other_arguments"),
    [
        ("os.mkdir", "path", {}),
        ("torch.os.makedirs", "name", {}),
        ("numpy.savetxt", "fname", {"X": [1]}),
        ("torch.save", "f", {"obj": 1}),
        ("tifffile.TiffWriter", "file", {}),
        ("shapeval.storage.write_bytes_atomic", "path", {"content": b""}),
        (f"{__name__}.create_marker", "path", {}),
    ],
)
def test_class_path_does_not_call_other_callables(class_path, argument_name, other_arguments, tmp_path):
    init_args = {argument_name: tmp_path / "marker"} | other_arguments
    with pytest.raises(ShapevalError, match=r"standard library|must be an nn\.Module subclass"):
        shapeval.load(class_path=class_path, init_args=init_args, **MODEL_OPTIONS)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 20000}, r"--model\.size.*4096.*size=20000"),
        ({"size": [3, 224, 224]}, r"--model\.size.*\[height, width\]"),
        ({"size": 2, "name": "cnn", "new_classes": ["a", "b"]}, "from 4 to 1024"),
        ({"std": float("nan")}, "std must be"),
        ({"mean": [0.5, float("nan"), 0.5]}, "mean and std must be"),
        ({"init_args": {"num_classes": 2}}, "applies only to class_path"),
    ],
)
def test_invalid_model_option_is_named(options, message):
    with pytest.raises(ShapevalError, match=message):
        shapeval.load(**{"name": "test_resnet", "pretrained": False} | options)
