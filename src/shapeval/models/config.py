"""The ``--model.*`` options. Their names are stored in every run's ``config.yaml``."""

from dataclasses import dataclass
from typing import Any

from shapeval.classifier import Head
from shapeval.classifier.preprocessing import ResizeMode
from shapeval.errors import ShapevalError

OPTIMIZER_OPTIONS = ("lr", "trunk_lr")
MAX_LEARNING_RATE = 10


@dataclass(frozen=True)
class ModelConfig:
    """Select the model to train or explain.

    Args:
        name: A timm name, torchvision/<name>, hf/<repository> or its directory, a checkpoint from training, an ONNX,
            .pt2 or TorchScript file, cnn (the MDP paper's small CNN), or generator (the label function of a
            ground-truth task).
        class_path: The import path of your own nn.Module or LightningModule, or of a function that returns one. A
            library's function must declare that in its return annotation. It replaces name.
        init_args: The keyword arguments of class_path.
        weights: A state dict, safetensors file or Lightning checkpoint.
        pretrained: Whether a named model starts from its published weights.
        mean: The normalisation mean, for pixels in [0, 1]. By default, that of the named model or the checkpoint.
        std: The normalisation standard deviation. By default, that of the named model or the checkpoint.
        size: The model's input size, as a side length or [height, width]. Each side is at most 4096.
        class_names: One name per output, as a list or a text file with one name per line.
        head: What the model returns: softmax logits, one binary logit, multilabel logits or plain scores.
        resize_mode: crop, or one that keeps the whole image: fit pads it with the mean, and squash stretches it.
        display_channels: The one or three channels that figures show.
        trust_code: Whether a file may run code: a .pt2 or TorchScript model, or a checkpoint that names classes.
        lr: Adam's learning rate, at most 10.
        trunk_lr: A separate learning rate for the backbone (all but the last layer). It also freezes the batch norm
            statistics.

    Raises:
        ShapevalError: If a learning rate is out of range, or an option is set that ``generator`` would ignore.

    Example:
        >>> ModelConfig(name="resnet18", lr=0.01).get_load_arguments()
        {'name': 'resnet18', 'pretrained': True}
    """

    name: str | None = None
    class_path: str | None = None
    init_args: dict[str, Any] | None = None
    weights: str | None = None
    pretrained: bool = True
    mean: float | list[float] | None = None
    std: float | list[float] | None = None
    size: int | list[int] | None = None
    class_names: list[str] | str | None = None
    head: Head | None = None
    resize_mode: ResizeMode | None = None
    display_channels: list[int] | None = None
    trust_code: bool | None = None
    lr: float = 1e-4
    trunk_lr: float | None = None

    def __post_init__(self) -> None:
        for option in OPTIMIZER_OPTIONS:
            rate = getattr(self, option)
            if rate is not None and not 0 <= rate <= MAX_LEARNING_RATE:
                raise ShapevalError(f"model.{option} must be from 0 to {MAX_LEARNING_RATE}, but got {rate}.")
        if self.name == "generator":
            for option, value in self.get_load_arguments().items():
                if option not in ("name", "pretrained"):
                    raise ShapevalError(f"model.{option}={value!r} does not apply to the model 'generator'. Remove it.")

    def get_load_arguments(self) -> dict[str, Any]:
        """Return the options that are set, as keyword arguments of :func:`shapeval.load`."""
        return {key: value for key, value in vars(self).items() if value is not None and key not in OPTIMIZER_OPTIONS}
