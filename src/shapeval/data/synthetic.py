"""The base classes of synthetic data, whose label function and ground-truth attributions are known."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from shapeval.classifier import Classifier
from shapeval.data.base import Data
from shapeval.data.items import Item, Split, derive_seed, split_stratified
from shapeval.sample import Sample

MAX_SAMPLE_COUNT = 100_000


class LabelFunction(nn.Module, ABC):
    """Map pixels to the two class scores ``(-margin, margin)``, with ``margin = (value - threshold) / scale``.

    A run's identity hashes the state dict, so adding a buffer makes stored runs impossible to resume.

    Args:
        threshold: The result of :meth:`compute_value` at the decision boundary.
        scale: The divisor of the margin.
    """

    threshold: Tensor

    def __init__(self, threshold: float, scale: float) -> None:
        super().__init__()
        self.register_buffer("threshold", torch.tensor(threshold))
        self.scale = scale

    @abstractmethod
    def compute_value(self, images: Tensor) -> Tensor:
        """Compute ``(N,)`` values from ``images``, ``(N, C, H, W)`` in [0, 255]."""

    def forward(self, pixels: Tensor) -> Tensor:
        margin = (self.compute_value(pixels * 255) - self.threshold) / self.scale
        return torch.stack([-margin, margin], dim=1)


class SyntheticData(Data):
    """Generate images of two classes, split 70/10/20. They have ``image_shape`` whatever the preprocessing."""

    reference_size = 256
    label_names: ClassVar[tuple[str, str]]
    image_shape: tuple[int, int, int]

    @abstractmethod
    def generate_items(self) -> Sequence[Item]:
        """Generate the items of all three splits."""

    @abstractmethod
    def read_pixels(self, item: Any) -> Tensor:
        """Render the ``(C, H, W)`` image of ``item``."""

    @abstractmethod
    def compute_ground_truth(self, item: Any) -> Tensor:
        """Compute the ``(H, W)`` ground-truth attribution of class 1, scaled to a maximum magnitude of 1."""

    @abstractmethod
    def build_label_function(self) -> LabelFunction:
        """Build the module that assigns the labels."""

    def items(self, split: Split) -> Sequence[Item]:
        return split_stratified(self.generate_items(), self.seed)[split]

    def read(self, item: Item) -> Sample:
        truth = self.compute_ground_truth(item)
        return Sample(item.name, self.read_pixels(item), label=item.label, truth=torch.stack([-truth, truth]))

    @property
    def class_names(self) -> list[str]:
        return list(self.label_names)

    def get_model_defaults(self) -> dict[str, Any]:
        channels, *size = self.image_shape
        return {"mean": [0.5] * channels, "std": [0.5] * channels, "size": size}

    def build_generator(self) -> Classifier:
        channels, *size = self.image_shape
        return Classifier(
            self.build_label_function().eval(),
            mean=[0] * channels,
            std=1,
            size=size,
            class_names=self.label_names,
            head="scores",
            name="generator",
        )

    def create_rng(self, *key: object) -> np.random.Generator:
        """Create a random number generator that depends only on ``self.seed`` and ``key``."""
        return np.random.default_rng(derive_seed(self.seed, *key))
