"""The LightningModule that trains and tests any classifier from :func:`shapeval.load`."""

from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot
from torchmetrics.classification import MulticlassAccuracy

from shapeval.classifier import Classifier
from shapeval.classifier.network import list_weighted_layers
from shapeval.errors import ShapevalError
from shapeval.loading import CHECKPOINT_KEY, build_checkpoint_metadata
from shapeval.models.config import ModelConfig

TRAINING_IMAGES_KEY = "training_images"
"""The key, in a checkpoint's metadata, of the space-separated hashes of the training and validation images."""


class ImageClassifier(LightningModule):
    """Train a classifier with Adam, and log its loss and accuracy.

    Its checkpoints include the preprocessing and class names, so :func:`shapeval.load` needs only their path.

    Args:
        classifier: The classifier, whose weights are updated in place. Labelled batches require named classes.
        lr: Adam's learning rate.
        trunk_lr: A separate learning rate for the backbone (all but the last layer). It also freezes the batch norm
            statistics.

    Example:
        >>> from shapeval import load
        >>> module = ImageClassifier(load("cnn", size=8, new_classes=["dark", "bright"]), lr=1e-3)
        >>> module(torch.rand(5, 1, 8, 8)).shape
        torch.Size([5, 2])
    """

    def __init__(self, classifier: Classifier, lr: float = ModelConfig.lr, trunk_lr: float | None = None) -> None:
        super().__init__()
        self.classifier = classifier
        self.network = classifier.network  # The attribute's name is the prefix of the stored state-dict keys.
        self.lr = lr
        self.trunk_lr = trunk_lr
        self.training_image_hashes: set[str] | None = None
        self.allow_zero_length_dataloader_with_multiple_devices = True  # There may be more ranks than samples.
        self.class_count = 0 if classifier.classes is None else len(classifier.classes)
        self.accuracy = nn.ModuleDict()
        if self.class_count > 1:
            for split in ("train", "val", "test"):
                # Only the training split is sharded across ranks. The suffix avoids a clash with nn.Module.train.
                self.accuracy[f"{split}_split"] = MulticlassAccuracy(
                    self.class_count, average="micro", sync_on_compute=split == "train"
                )

    def forward(self, pixels: Tensor) -> Tensor:
        """Compute the logits ``(N, K)`` of ``pixels``, ``(N, C, H, W)`` in [0, 1]."""
        return self.network(pixels)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Log and return the loss of a ``(pixels, labels)`` batch."""
        return self._compute_and_log_loss(*batch, "train")

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        """Log the loss and accuracy of a ``(pixels, labels)`` batch."""
        self._compute_and_log_loss(*batch, "val")

    def test_step(self, batch: Any) -> None:
        """Log the loss and accuracy of a ``(pixels, labels)`` batch. Single samples are left to the callbacks."""
        if isinstance(batch, list | tuple):
            self._compute_and_log_loss(batch[0], batch[1], "test")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Create Adam. With ``trunk_lr``, the head's group precedes the backbone's, as in stored checkpoints."""
        if self.trunk_lr is None:
            return torch.optim.Adam(self.parameters(), self.lr)
        _, head = list_weighted_layers(self)[-1]
        head_parameters = set(head.parameters())
        backbone_parameters = [parameter for parameter in self.parameters() if parameter not in head_parameters]
        groups: list[dict[str, Any]] = [
            {"params": head.parameters()},
            {"params": backbone_parameters, "lr": self.trunk_lr},
        ]
        return torch.optim.Adam(groups, self.lr)

    def on_train_epoch_start(self) -> None:
        """Freeze the batch norm statistics if ``trunk_lr`` is set."""
        if self.trunk_lr is None:
            return
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
                module.eval()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the metadata from which :func:`shapeval.load` rebuilds the classifier."""
        checkpoint[CHECKPOINT_KEY] = build_checkpoint_metadata(self.classifier)
        if self.training_image_hashes is not None:
            checkpoint[CHECKPOINT_KEY][TRAINING_IMAGES_KEY] = " ".join(sorted(self.training_image_hashes))

    def _compute_and_log_loss(self, pixels: Tensor, labels: Tensor, split: str) -> Tensor:
        if self.class_count < 2:
            raise ShapevalError(
                f"Labelled batches require at least 2 named classes, but the classifier has {self.class_count}. "
                "Set its class_names."
            )
        logits = self(pixels)
        if self.classifier.head in ("binary", "multilabel"):
            loss = binary_cross_entropy_with_logits(logits, one_hot(labels, logits.shape[1]).to(logits))
        else:
            loss = cross_entropy(logits, labels)
        accuracy = self.accuracy[f"{split}_split"]
        accuracy(logits, labels)
        log_options: dict[str, Any] = {"on_step": False, "on_epoch": True, "prog_bar": True, "batch_size": len(labels)}
        self.log(f"{split}/loss", loss, sync_dist=True, **log_options)
        self.log(f"{split}/accuracy", accuracy, **log_options)  # type: ignore[arg-type]
        return loss
