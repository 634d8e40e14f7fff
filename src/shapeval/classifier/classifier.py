"""The classifier to explain."""

import copy
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor

from shapeval.classifier.class_index import ClassIndex, list_class_names, number_classes
from shapeval.classifier.contract import translate_model_errors, verify_contract
from shapeval.classifier.modes import set_fp32_precision, use_eval_mode
from shapeval.classifier.network import Network
from shapeval.classifier.preprocessing import Preprocessing, ResizeCrop, ResizeMode
from shapeval.errors import ShapevalError, make_unknown_name_error

Head = Literal["softmax", "binary", "multilabel", "scores"]
Output = Literal["probability", "logit"]
NON_FINITE_MESSAGE = "The model returned NaN or infinity."


def compute_log_odds(logits: Tensor, targets: Tensor, is_softmax: bool = True) -> Tensor:
    """Return ``ln(p / (1 - p))`` of one target per row of ``logits``, without forming ``p``, which can round to 1.

    >>> compute_log_odds(torch.tensor([[100.0, 0.0]]), torch.tensor([0])).tolist()
    [100.0]
    """
    logits = logits.double()
    target_logits = logits.gather(1, targets[:, None])[:, 0]
    if not is_softmax:
        return target_logits
    return target_logits - logits.scatter(1, targets[:, None], -torch.inf).logsumexp(1)


class Classifier:
    """A model together with its preprocessing and class names. The model stays on its device and is not modified.

    Args:
        module: Takes normalised images ``(N, C, H, W)`` and returns ``(N, K)``.
        mean: The normalisation mean, for pixels in [0, 1]. With a list of one value, files are read as greyscale.
            A list of up to 16 values sets the number of channels.
        std: The normalisation standard deviation.
        size: The model's input size: a side length, ``(height, width)`` or a ``ResizeCrop``. Files are scaled to cover
            it and centre-cropped. Without a size they keep their own.
        class_names: One name per output. By default, classes are named by their indices.
        head: What the module returns: ``softmax`` logits, one ``binary`` logit, ``multilabel`` logits, or ``scores``
            that are explained as they are. A final softmax or sigmoid is detected, and not applied twice.
        name: The model's name in runs and reports. The default is the module's class name.
        resize_mode: ``crop``, ``fit`` (pad the whole image with the mean) or ``squash`` (stretch it).
        display_channels: The one or three channels that figures show.

    Attributes:
        network: The module with the normalisation in front, from pixels in [0, 1] to logits.
        preprocessing: The normalisation, channel count, resize and crop.
        classes: The class names, or None if the model has none.

    Raises:
        ShapevalError: If ``mean``, ``std``, ``size`` or ``head`` is invalid.

    Example:
        >>> from torch import nn
        >>> module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
        >>> classifier = Classifier(module, mean=0.5, std=0.25, size=32, class_names=["cat", "dog"])
        >>> classifier(torch.rand(4, 3, 32, 32)).shape
        torch.Size([4, 2])
    """

    def __init__(
        self,
        module: Callable[[Tensor], Any],
        mean: float | Sequence[float],
        std: float | Sequence[float],
        *,
        size: int | Sequence[int] | ResizeCrop | None = None,
        class_names: Sequence[str] | ClassIndex | None = None,
        head: Head = "softmax",
        name: str | None = None,
        resize_mode: ResizeMode | None = None,
        display_channels: Sequence[int] | None = None,
    ) -> None:
        if head not in get_args(Head):
            raise make_unknown_name_error("head", head, get_args(Head))
        if class_names is not None and not isinstance(class_names, ClassIndex):
            class_names = ClassIndex(list_class_names(class_names))
        self.preprocessing = Preprocessing.from_arguments(mean, std, size, resize_mode, display_channels)
        self.classes = class_names
        self.head = head
        self.name: str = name or getattr(module, "__name__", type(module).__name__)
        self.network = Network(module, self.preprocessing.mean, self.preprocessing.std, binary=head == "binary")

    @property
    def device(self) -> torch.device | None:
        """The device of the weights. It is None for a function, which runs on the device of its input."""
        return next((tensor.device for tensor in chain(self.network.parameters(), self.network.buffers())), None)

    def with_classes(self, classes: ClassIndex) -> Self:
        """Return a classifier for the same model whose outputs are named by ``classes``."""
        classifier = copy.copy(self)
        classifier.classes = classes
        return classifier

    def with_numbered_classes(self, image: Tensor) -> Self:
        """Return a classifier whose ``classes`` is set. Unnamed classes are counted by classifying ``image``."""
        if self.classes is not None:
            return self
        logits = self._run_network(image[None].to(self.device or image.device))
        return self.with_classes(number_classes(logits.shape[1]))

    def get_class_index(self, class_count: int) -> ClassIndex:
        """Return the class names or, if the model has none, the indices of its ``class_count`` outputs as names."""
        return number_classes(class_count) if self.classes is None else self.classes

    def __call__(self, images: Tensor) -> Tensor:
        """Classify a batch of images.

        Args:
            images: ``(N, C, H, W)`` in [0, 1], on the model's device.

        Returns:
            ``(N, K)`` float64 probabilities or, for ``head="scores"``, the model's own scores.

        Raises:
            ShapevalError: If the model fails, or its output contradicts ``head`` or ``class_names``.
        """
        return self.convert_logits(self.compute_logits(images))

    def compute_logits(self, images: Tensor) -> Tensor:
        """Run the unmodified model on one batch, in eval mode and IEEE float32.

        Args:
            images: ``(N, C, H, W)`` in [0, 1], on the model's device.

        Returns:
            The logits, ``(N, K)``.

        Raises:
            ShapevalError: If the model fails, or its output contradicts ``head`` or ``class_names``.
        """
        logits = self._run_network(images)
        if not logits.isfinite().all():
            raise ShapevalError(NON_FINITE_MESSAGE)
        return logits

    def _run_network(self, images: Tensor) -> Tensor:
        model = self.network.model
        with torch.no_grad(), use_eval_mode(model), set_fp32_precision(images.device), translate_model_errors(images):
            self.verify_model(images[0])
            logits = self.network(images)
        self.validate_logits(logits, len(images))
        return logits

    def verify_model(self, image: Tensor) -> None:
        """Test the model's contract on noise like ``image``, once per architecture. Call it in eval mode."""
        verify_contract(self.network, self.head, image)

    def convert_logits(self, logits: Tensor, output: Output = "probability") -> Tensor:
        """Convert logits to the explained scores, in float64 to keep differences between probabilities near 1."""
        if output == "logit" or self.head == "scores":
            return logits.double()
        return logits.double().softmax(-1) if self.head == "softmax" else logits.double().sigmoid()

    def validate_logits(self, logits: Tensor, image_count: int) -> None:
        """Raise a ShapevalError if the shape of ``logits`` contradicts the batch, the head or the class names."""
        if logits.ndim != 2 or len(logits) != image_count:
            raise ShapevalError(
                f"The model must return scores (N, K), but returned {tuple(logits.shape)} for a batch of {image_count}."
            )
        class_count = logits.shape[1]
        if self.head == "softmax" and class_count == 1:
            raise ShapevalError(
                "The model has one output, whose softmax is always 1. "
                "Set head='binary', or head='scores' for a regression."
            )
        if self.head == "binary" and class_count != 2:
            raise ShapevalError(f"head='binary' expects one logit, but the model returns {class_count // 2}.")
        if self.classes is not None and len(self.classes) != class_count:
            raise ShapevalError(f"There are {len(self.classes)} class names, but the model has {class_count} classes.")
