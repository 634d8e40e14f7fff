import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shapeval
from shapeval.loading import CHECKPOINT_KEY
from shapeval.models import ImageClassifier, ModelConfig

pytestmark = pytest.mark.filterwarnings("ignore")


def fit_one_epoch(module, channels):
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    dataset = TensorDataset(torch.rand(4, channels, 8, 8), torch.tensor([0, 1, 0, 1]))
    trainer.fit(module.train(), DataLoader(dataset, batch_size=4))
    return trainer


def make_batch_norm_classifier():
    module = nn.Sequential(nn.Conv2d(3, 2, 8), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(2, 2))
    return shapeval.Classifier(module, 0.5, 0.5, class_names=["a", "b"])


def test_checkpoint_has_format_1_layout_and_loads(tmp_path):
    classifier = shapeval.load("cnn", size=8, new_classes=["a", "b"])
    fit_one_epoch(ImageClassifier(classifier), channels=1).save_checkpoint(tmp_path / "best.ckpt")
    checkpoint = torch.load(tmp_path / "best.ckpt", weights_only=True)
    assert list(checkpoint["state_dict"]) == [
        f"network.model.{index}.{name}" for index in (0, 3, 7) for name in ("weight", "bias")
    ]
    assert checkpoint[CHECKPOINT_KEY] == {
        "format": 1,
        "name": "cnn",
        "mean": [0.5],
        "std": [0.5],
        "size": {"size": [8, 8], "resize": [8, 8], "mode": "cover", "interpolation": "bilinear"},
        "class_names": ["a", "b"],
        "head": "softmax",
    }
    pixels = torch.rand(2, 1, 8, 8)
    assert torch.equal(shapeval.load(tmp_path / "best.ckpt")(pixels), classifier(pixels))


def test_optimizer_lists_head_group_before_backbone_group():
    classifier = make_batch_norm_classifier()
    head_group, backbone_group = ImageClassifier(classifier, lr=0.1, trunk_lr=0.01).configure_optimizers().param_groups
    assert head_group["lr"] == 0.1
    assert backbone_group["lr"] == 0.01
    assert set(head_group["params"]) == set(classifier.network.model[3].parameters())
    assert set(backbone_group["params"]) == set(classifier.network.model[:3].parameters())


@pytest.mark.parametrize(("trunk_lr", "expected_batch_count"), [(None, 1), (0.01, 0)])
def test_trunk_lr_freezes_batch_norm_statistics(trunk_lr, expected_batch_count):
    classifier = make_batch_norm_classifier()
    fit_one_epoch(ImageClassifier(classifier, trunk_lr=trunk_lr), channels=3)
    assert classifier.network.model[1].num_batches_tracked == expected_batch_count


def test_labelled_batch_with_one_class_is_rejected():
    module = ImageClassifier(shapeval.load("cnn", size=8, new_classes=["a"], head="scores"))
    with pytest.raises(shapeval.ShapevalError, match="at least 2 named classes"):
        module.training_step((torch.rand(1, 1, 8, 8), torch.tensor([0])))


def test_model_config_passes_only_set_options_to_load():
    config = ModelConfig(name="cnn", pretrained=False, mean=0.0, lr=0.1, trunk_lr=0.01)
    assert config.get_load_arguments() == {"name": "cnn", "pretrained": False, "mean": 0.0}
