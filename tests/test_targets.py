"""Target tensors, class name mappings, and the labels of the callback's batches."""

import numpy as np
import pytest
import torch
from lightning import LightningModule, Trainer
from torch.utils.data import DataLoader

import shapeval
from shapeval import ShapevalError
from shapeval.callbacks import Explain
from shapeval.evaluation import Evaluator

# The scores of image 0 descend by class, and those of image 1 ascend.
IMAGES = torch.tensor([[0.9, 0.5, 0.1], [0.1, 0.5, 0.9]])[..., None, None].repeat(1, 1, 8, 8)


class ChannelMeans(LightningModule):
    def forward(self, images):
        return 4 * images.mean((2, 3))

    def test_step(self, batch):
        pass


def explain_channels(images, target):
    return shapeval.explain(lambda pixels: pixels.mean((2, 3)), images, "gradient", target=target, progress=False)


def run_callback(labels, output_directory, **options):
    callback = Explain(0, 1, ["centre"], [], out=output_directory, class_names=["r", "g", "b"], **options)
    trainer = Trainer(accelerator="cpu", callbacks=[callback], logger=False, enable_progress_bar=False)
    trainer.test(ChannelMeans(), DataLoader(list(zip(IMAGES, labels, strict=True)), batch_size=2), verbose=False)
    samples = callback.run.samples.set_index("prediction")
    return samples["label"].fillna("")[["r", "b"]].tolist()


@pytest.mark.parametrize("convert", [torch.tensor, np.array])
def test_target_tensor_has_one_class_per_image_across_groups(convert, monkeypatch):
    monkeypatch.setattr(Evaluator, "get_group_size", lambda self: 3)
    result = explain_channels(IMAGES.repeat(2, 1, 1, 1), convert([2, 0, 1, 1]))
    assert result.targets.tolist() == [[2], [0], [1], [1]]
    assert result.scores[:, 0].tolist() == pytest.approx([0.1, 0.1, 0.5, 0.5])


def test_target_list_and_single_element_tensor_apply_to_every_image():
    assert explain_channels(IMAGES, [2, 0]).targets.tolist() == [[2, 0], [2, 0]]
    assert explain_channels(IMAGES, torch.tensor([2])).targets.tolist() == [[2], [2]]


@pytest.mark.parametrize(
    ("target", "message"),
    [([0, 1, 2], "pass a list"), ([0.0, 1.0], "integer"), ([0, 3], "3 is out of range"), ([0, -1], "out of range")],
)
def test_invalid_target_tensor_is_rejected(target, message):
    with pytest.raises(ShapevalError, match=message):
        explain_channels(IMAGES, torch.tensor(target))


@pytest.mark.parametrize(
    ("class_names", "expected"),
    [
        ({1: "dog", 0: "cat"}, ["cat", "dog"]),
        ({"1": "dog", "0": "cat"}, ["cat", "dog"]),
        ({"dog": 1, "cat": 0}, ["cat", "dog"]),
        ({"0": 0, "1": 1, "10": 2, "2": 3}, ["0", "1", "10", "2"]),
        (torch.tensor([5, 7]), ["5", "7"]),
    ],
)
def test_classifier_orders_class_names_by_index(class_names, expected):
    assert shapeval.Classifier(ChannelMeans(), 0, 1, class_names=class_names).classes.names == expected


@pytest.mark.parametrize("class_names", [{1: "cat", 2: "dog"}, {"cat", "dog"}, "ab"])
def test_classifier_rejects_class_names_without_order(class_names):
    with pytest.raises(ShapevalError, match="does not assign a name to each output"):
        shapeval.Classifier(ChannelMeans(), 0, 1, class_names=class_names)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (torch.tensor([[0, 1, 0], [1, 0, 0]]), ["g", "r"]),
        ([[0, 1, 0], [1, 0, 0]], ["g", "r"]),
        (torch.tensor([[0.3, 0.4, 0.3], [0.8, 0.1, 0.1]]), ["g", "r"]),
        (torch.tensor([[0, 1, 1], [1, 0, 1]]), ["g", "b"]),
        (torch.tensor([[0, 0, 0], [1, 0, 0]]), ["", "r"]),
        (["g", "r"], ["g", "r"]),
        ([-100, 1], ["", "g"]),
    ],
)
def test_callback_reads_each_label_encoding(labels, expected, tmp_path):
    assert run_callback(labels, tmp_path) == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("labels", "message"), [([1, 3], "has the label 3"), (torch.tensor([[0, 1, 1], [1, 0, 0]]), "is ambiguous")]
)
def test_callback_rejects_unusable_labels(labels, message, tmp_path):
    with pytest.raises(ShapevalError, match=message):
        run_callback(labels, tmp_path, target="label")
