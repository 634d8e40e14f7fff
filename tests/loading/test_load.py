import os
import sys

import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

import shapeval
from shapeval import ShapevalError
from shapeval.images import load_sample
from shapeval.loading import CHECKPOINT_KEY, build_checkpoint_metadata

USER_MODEL = {"class_path": "torch.nn.Linear", "init_args": {"in_features": 4, "out_features": 2}, "mean": 0, "std": 1}


def read_pixels(path, classifier):
    return load_sample("", path, classifier.preprocessing).image


def save_checkpoint(classifier, path, **overrides):
    state_dict = {f"model.{key}": value for key, value in classifier.network.model.state_dict().items()}
    torch.save({"state_dict": state_dict, CHECKPOINT_KEY: build_checkpoint_metadata(classifier) | overrides}, path)
    return path


@pytest.mark.parametrize("name", ["resnet18", "vit_tiny_patch16_224"])
def test_load_predictions_equal_timm_pipeline(name, load_pretrained, shared_data_directory):
    import timm

    classifier = load_pretrained(name)
    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted((shared_data_directory / "imagenet-sample").glob("*/*"))[::15]
    paths = [path for path in paths if "icc_profile" not in Image.open(path).info]  # timm ignores colour profiles.
    with torch.no_grad():
        expected = model(torch.stack([transform(Image.open(path).convert("RGB")) for path in paths]))
        logits = classifier.network(torch.stack([read_pixels(path, classifier) for path in paths]))
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    labels = torch.tensor([classifier.classes.get_index(path.parent.name) for path in paths])
    assert (logits.argmax(1) == labels).float().mean() >= 0.6


@pytest.mark.parametrize("name", ["mobilenet_v2", "mobilenet_v2.IMAGENET1K_V1", "efficientnet_b0"])
def test_load_preprocessing_equals_torchvision_transforms(name, shared_data_directory):
    from torchvision.models import get_model_weights
    from torchvision.transforms.functional import normalize

    classifier = shapeval.load(f"torchvision/{name}", pretrained=False)
    architecture, _, tag = name.partition(".")
    transform = get_model_weights(architecture)[tag or "DEFAULT"].transforms()
    for path in sorted((shared_data_directory / "imagenet-sample").glob("*/*"))[::6]:
        pixels = normalize(read_pixels(path, classifier), classifier.preprocessing.mean, classifier.preprocessing.std)
        torch.testing.assert_close(pixels, transform(Image.open(path).convert("RGB")))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cnn", {"mean": [0.5], "std": 0.5, "size": (20, 32)}),
        ("cnn", {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4], "size": 16}),
        ("test_resnet", {"pretrained": False, "size": 32}),
        ("test_vit", {"pretrained": False}),
        ("torchvision/squeezenet1_1", {"pretrained": False, "size": 32}),
        ("torchvision/shufflenet_v2_x0_5", {"pretrained": False, "size": 32}),
    ],
)
def test_load_restores_classifier_from_checkpoint_alone(name, options, tmp_path):
    trained = shapeval.load(name, new_classes=["cat", "dog", "eel"], **options)
    path = save_checkpoint(trained, tmp_path / "best.ckpt")
    pixels = torch.rand(2, len(trained.preprocessing.mean), *trained.preprocessing.resize_crop.size)
    for loaded in shapeval.load(path), shapeval.load(path, new_classes=["cat", "dog", "eel"]):
        assert torch.equal(loaded(pixels), trained(pixels))
        assert loaded.classes.names == ["cat", "dog", "eel"]
        assert loaded.preprocessing.resize_crop == trained.preprocessing.resize_crop
        assert loaded.preprocessing.channels == pixels.shape[1]


def test_load_keeps_backbone_and_replaces_head_for_new_classes(tmp_path):
    trained = shapeval.load("test_resnet", pretrained=False, new_classes=["cat", "dog", "eel"])
    loaded = shapeval.load(save_checkpoint(trained, tmp_path / "best.ckpt"), new_classes=["oak", "elm"])
    assert torch.equal(loaded.network.model.conv1[0].weight, trained.network.model.conv1[0].weight)
    assert loaded(torch.rand(1, 3, 32, 32)).shape == (1, 2)


@pytest.mark.parametrize("kind", ["plain", "wrapped", "lightning", "safetensors"])
def test_load_accepts_each_weights_format_for_user_class(kind, tmp_path):
    state_dict = nn.Linear(4, 2).state_dict()
    path = tmp_path / ("w.safetensors" if kind == "safetensors" else "w.pt")
    wrapped = {f"module._orig_mod.{key}": value for key, value in state_dict.items()}
    content = {"wrapped": wrapped, "lightning": {"state_dict": state_dict, "epoch": 3}}.get(kind, state_dict)
    save_file = safetensors.torch.save_file if kind == "safetensors" else torch.save
    save_file(content, path)
    assert torch.equal(shapeval.load(**USER_MODEL, weights=path).network.model.weight, state_dict["weight"])


@pytest.mark.parametrize("name", ["named_in_file.Net", "named_in_file:Net", "local-dir:somewhere"])
def test_load_never_imports_class_named_in_checkpoint(name, tmp_path, monkeypatch):
    (tmp_path / "named_in_file.py").write_text("from torch.nn import Linear as Net")
    monkeypatch.syspath_prepend(tmp_path)
    trained = shapeval.load(**USER_MODEL, pretrained=False, class_names=["a", "b"])
    path = save_checkpoint(trained, tmp_path / "best.ckpt", name=name)
    with pytest.raises(ShapevalError, match=f"trained from '{name}'.*class_path.*file as weights"):
        shapeval.load(path)
    assert "named_in_file" not in sys.modules
    loaded = shapeval.load(class_path=USER_MODEL["class_path"], init_args=USER_MODEL["init_args"], weights=path)
    assert torch.equal(loaded.network.model.weight, trained.network.model.weight)
    assert loaded.classes.names == ["a", "b"]


def test_load_rejects_pickled_code_without_running_it(tmp_path):
    marker = tmp_path / "ran"

    class RunsOnLoad:
        def __reduce__(self):
            return marker.touch, ()

    torch.save({"weight": RunsOnLoad()}, tmp_path / "w.pt")
    with pytest.raises(ShapevalError, match="would run code"):
        shapeval.load(**USER_MODEL, weights=tmp_path / "w.pt")
    assert not marker.exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (nn.Linear(5, 2).state_dict(), "do not match.*size mismatch"),
        (nn.Linear(4, 2, bias=False).state_dict(), "do not match.*Missing"),
        (nn.Linear(4, 2).state_dict() | {"more": torch.ones(1)}, "do not match.*Unexpected"),
        ([1, 2], "no state dict"),
        (nn.Linear(4, 2), "would run code"),
    ],
)
def test_load_rejects_mismatched_weights(content, message, tmp_path):
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(ShapevalError, match=message):
        shapeval.load(**USER_MODEL, weights=tmp_path / "w.pt")


def test_load_rejects_weights_of_other_architecture(tmp_path):
    torch.save(shapeval.load("test_vit", pretrained=False).network.model.state_dict(), tmp_path / "w.pt")
    with pytest.raises(ShapevalError, match="do not match"):
        shapeval.load("test_resnet", weights=tmp_path / "w.pt")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "No model is given"),
        ({"name": "resnet19"}, "Unknown model 'resnet19'. Did you mean"),
        ({"name": "alexnet"}, "torchvision/alexnet"),
        ({"name": "torchvision/resnet18.V9"}, "IMAGENET1K_V1"),
        ({"name": "absent.ckpt"}, "'absent.ckpt' does not exist"),
        ({"name": "cnn", "size": 8, "class_names": ["a", "b"]}, "no pretrained weights"),
        ({"name": "cnn", "new_classes": ["a", "b"]}, "requires size and class_names"),
        ({"class_path": "torch.nn.Flatten"}, "never guessed"),
        ({"class_path": "torch.nn.Absent"}, "Cannot import"),
        ({"class_path": "torch.nn.Linear"}, "init_args"),
        ({"name": "a.ckpt", "weights": "b.pt"}, "both weights files"),
        ({"name": "absent.ckpt", "device": "mps"}, "device='mps' is not supported.*float64"),
        ({"name": "absent.ckpt", "device": torch.device("meta")}, "device='meta' is not supported"),
        ({"name": "absent.ckpt", "device": "gpu"}, "device='gpu' is not a valid device"),
    ],
)
def test_load_rejects_invalid_arguments(options, message):
    with pytest.raises(ShapevalError, match=message):
        shapeval.load(**options)


def test_load_rejects_cuda_when_unavailable(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ShapevalError, match="device='cuda:0' requires CUDA"):
        shapeval.load("absent.ckpt", device="cuda:0")


def test_load_disables_hub_telemetry_only_during_call(monkeypatch):
    import timm
    from huggingface_hub import constants

    create_model = timm.create_model
    observed_settings = []

    def record_setting(*args, **kwargs):
        observed_settings.append(constants.HF_HUB_DISABLE_TELEMETRY)
        return create_model(*args, **kwargs)

    monkeypatch.setattr(timm, "create_model", record_setting)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    environment = dict(os.environ)
    shapeval.load("test_resnet", pretrained=False)
    assert observed_settings == [True]
    assert constants.HF_HUB_DISABLE_TELEMETRY is False
    assert os.environ == environment
