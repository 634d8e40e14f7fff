"""``shapeval.load``, with one builder per model source."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shapeval.classifier import Classifier, Head, Preprocessing, ResizeCrop
from shapeval.classifier.preprocessing import ResizeMode, validate_size, validate_value_range
from shapeval.errors import ShapevalError, summarize_error
from shapeval.loading.class_paths import check_import_path, import_model_factory, is_model_factory
from shapeval.loading.cnn import TwoBlockCNN
from shapeval.loading.exported import is_exported_model, load_exported_model
from shapeval.loading.hugging_face import create_hugging_face_model, is_hugging_face_model
from shapeval.loading.weights import (
    StateDict,
    extract_hyperparameters,
    extract_weights,
    load_state_dict_strict,
    read_checkpoint,
    read_class_names,
    strip_key_prefixes,
)
from shapeval.loading.zoo import ClassifierArguments, create_zoo_model, is_embedding_model, is_zoo_model, replace_head
from shapeval.options import import_object
from shapeval.transfer import require_supported_device

WEIGHTS_SUFFIXES = (".ckpt", ".pt", ".pth", ".safetensors")
CNN_NAME = "cnn"
MIN_CNN_SIDE = 4
MAX_CNN_SIDE = 1024


@dataclass(frozen=True)
class _WeightsFile:
    """The content of a weights file. Only a checkpoint from ``shapeval train`` has ``metadata``."""

    path: Path
    state_dict: StateDict
    metadata: dict[str, Any] | None
    hyperparameters: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "_WeightsFile":
        checkpoint = read_checkpoint(path)
        return cls(path, *extract_weights(checkpoint, path), extract_hyperparameters(checkpoint))

    def load_into(self, module: nn.Module) -> None:
        load_state_dict_strict(module, self.state_dict, self.path)

    def get_classifier_arguments(self) -> ClassifierArguments:
        if not self.metadata:
            return {}
        arguments = {key: self.metadata[key] for key in ("mean", "std", "class_names", "head")}
        size = self.metadata["size"]
        return arguments | {"size": ResizeCrop(**size) if size else None}


def load(
    name: str | Path | None = None,
    *,
    class_path: str | None = None,
    init_args: dict[str, Any] | None = None,
    weights: str | Path | None = None,
    pretrained: bool = True,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    size: int | Sequence[int] | ResizeCrop | None = None,
    class_names: Sequence[str] | str | Path | None = None,
    head: Head | None = None,
    value_range: Sequence[float] | None = None,
    resize_mode: ResizeMode | None = None,
    display_channels: Sequence[int] | None = None,
    trust_code: bool = False,
    new_classes: Sequence[str] | None = None,
    device: str | torch.device = "cpu",
) -> Classifier:
    """Build a classifier from a model name, a checkpoint or your own class.

    ``mean``, ``std``, ``size``, ``class_names``, ``head`` and ``value_range`` override the values that come with the
    name or the checkpoint.

    Args:
        name: A timm name, ``torchvision/<name>``, ``hf/<repository>`` or a transformers model's directory, ``cnn``, a
            checkpoint from ``shapeval train``, or an ONNX, ``.pt2`` or TorchScript file.
        class_path: The import path of your own ``nn.Module`` or LightningModule, or of a function that returns one.
            A library's function must declare that in its return annotation. It replaces ``name``.
        init_args: The keyword arguments of ``class_path``. They override a Lightning checkpoint's hyperparameters.
        weights: A state dict, safetensors file or Lightning checkpoint. It replaces the pretrained weights.
        pretrained: Whether to use the published weights. With False and no ``weights``, the weights are random.
        mean: The normalisation mean, one value or one per channel, for pixels in [0, 1].
        std: The normalisation standard deviation, likewise.
        size: The model's input size: a side length, ``(height, width)`` or a :class:`ResizeCrop`.
        class_names: One name per output, or the path of a text file with one name per line.
        head: What the model returns: ``softmax`` logits, one ``binary`` logit, ``multilabel`` logits or ``scores``.
        value_range: The stored values of black and white in image files, such as ``(0, 4095)``.
        resize_mode: ``crop``, ``fit`` (pad the whole image with the mean) or ``squash`` (stretch it).
        display_channels: The one or three channels that figures show.
        trust_code: Whether a file may run code: a ``.pt2`` or TorchScript model, or a checkpoint that names classes.
        new_classes: The classes that the model will be trained on. A timm or torchvision model gets a new head.
        device: A CPU or CUDA device.

    Returns:
        A classifier whose module is in eval mode on ``device``.

    Raises:
        ShapevalError: If the model is unknown or is no classifier, the weights are missing or do not match it, its
            normalisation is unknown, or ``device`` is unsupported.

    Example:
        >>> classifier = load("resnet18", pretrained=False, new_classes=["cat", "dog"])
        >>> classifier(torch.rand(1, 3, 64, 64)).shape
        torch.Size([1, 2])
    """
    device = _validate_device(device)
    if size is not None:
        validate_size(size.size if isinstance(size, ResizeCrop) else size)
    if init_args and not class_path:
        raise ShapevalError(f"init_args={init_args!r:.200} applies only to class_path. Set class_path, or remove it.")
    is_exported = name is not None and not class_path and is_exported_model(Path(name).expanduser())
    is_from_hub = name is not None and not class_path and is_hugging_face_model(str(name))
    if (is_exported or is_from_hub) and (weights or new_classes or not pretrained):
        raise ShapevalError(f"name='{name}' has its own weights. It takes no others, and shapeval cannot train it.")
    if name is not None and Path(name).suffix in WEIGHTS_SUFFIXES and not is_exported:
        if weights:
            raise ShapevalError(f"name='{name}' and weights='{weights}' are both weights files. Pass only one.")
        weights = name
        name = None
    weights_file = _WeightsFile.read(Path(weights)) if weights else None
    if weights_file and trust_code and not (name or class_path):
        class_path = weights_file.hyperparameters.get("_class_path")  # LightningCLI stores it.
    name = class_path or str(name or "") or _get_stored_model_name(weights_file)

    if value_range is None and weights_file and weights_file.metadata:
        value_range = weights_file.metadata.get("value_range")
    value_range = validate_value_range(value_range)
    if class_names is not None:
        class_names = read_class_names(class_names)
    overrides = {"mean": mean, "std": std, "size": size, "class_names": new_classes or class_names, "head": head}
    arguments = weights_file.get_classifier_arguments() if weights_file else {}
    arguments |= {key: value for key, value in overrides.items() if value is not None}

    needs_own_weights = pretrained and weights_file is None and not new_classes
    defaults: ClassifierArguments = {}
    module: Any
    if class_path:
        stored_args = _select_stored_args(class_path, weights_file, init_args or {}, trust_code)
        module = _build_user_module(class_path, stored_args | (init_args or {}), weights_file, needs_own_weights)
    elif is_exported:
        module, defaults = load_exported_model(Path(name).expanduser(), trust_code)
    elif is_from_hub:
        module, defaults = create_hugging_face_model(name, class_names)
    elif name == CNN_NAME:
        defaults = {"mean": [0.5], "std": 0.5}
        module = _build_cnn(defaults | arguments, weights_file, needs_own_weights)
    else:
        module, defaults = _build_zoo_module(name, weights_file, pretrained, new_classes)
        has_own_head = new_classes or (weights_file and arguments.get("class_names"))
        if not has_own_head and is_embedding_model(module):
            raise ShapevalError(
                f"The model '{name}' is not a classifier: its {module.num_classes} outputs are an embedding. Choose "
                "weights that are fine-tuned on classes, such as a tag with 'ft_in1k', or train a head with "
                "'shapeval train'."
            )
    arguments = defaults | arguments
    if "mean" not in arguments or "std" not in arguments:
        raise ShapevalError(
            f"Preprocessing is never guessed, but got mean={mean} and std={std}. "
            f"Pass the mean and std that '{name}' was trained with."
        )
    if isinstance(module, nn.Module):
        module = module.to(device) if is_exported else module.eval().to(device)
    classifier = Classifier(module, name=name, resize_mode=resize_mode, display_channels=display_channels, **arguments)
    classifier.preprocessing = replace(classifier.preprocessing, value_range=value_range)
    return classifier


def _validate_device(device: str | torch.device) -> torch.device:
    try:
        parsed_device = torch.device(device)
    except (RuntimeError, TypeError):
        raise ShapevalError(f"device={device!r} is not a valid device. Use 'cpu', 'cuda' or 'cuda:<index>'.") from None
    require_supported_device(parsed_device)
    if parsed_device.type == "cuda" and not torch.cuda.is_available():
        raise ShapevalError(f"device='{device}' requires CUDA, but torch.cuda.is_available() is False. Use 'cpu'.")
    return parsed_device


def _get_stored_model_name(weights_file: _WeightsFile | None) -> str:
    """Return the architecture that a checkpoint names. A file must not choose a module to import or a hub to query."""
    if weights_file is None:
        raise ShapevalError("No model is given. Set name (--model.name) or class_path (--model.class_path).")
    if not weights_file.metadata:
        raise ShapevalError(
            f"The weights file '{weights_file.path}' does not name its architecture. "
            "Set name or class_path, and pass the file as weights."
        )
    name = weights_file.metadata["name"]
    if name != CNN_NAME and not is_zoo_model(name):
        raise ShapevalError(
            f"The checkpoint '{weights_file.path}' was trained from '{name}'. Pass that as class_path (or as name, "
            "for a model from a hub), and the file as weights."
        )
    return name


def _select_stored_args(
    class_path: str, weights_file: _WeightsFile | None, init_args: dict[str, Any], trust_code: bool
) -> dict[str, Any]:
    """Return the checkpoint's hyperparameters that the constructor takes and ``init_args`` does not override."""
    if weights_file is None or weights_file.metadata or not weights_file.hyperparameters:
        return {}
    parameters = inspect.signature(import_model_factory(class_path)).parameters
    accepts_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    arguments = {
        name: value
        for name, value in weights_file.hyperparameters.items()
        if name not in init_args and (name in parameters or (accepts_var_keyword and not name.startswith("_")))
    }
    for name, value in arguments.items():
        if _is_class_spec(value) and not trust_code:
            raise ShapevalError(
                f"The checkpoint '{weights_file.path}' would import '{value['class_path']}' for its argument '{name}'. "
                "If you trust its source, pass trust_code=True (--model.trust_code true)."
            )
    return arguments


def _is_class_spec(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("class_path"), str)


def _build_user_module(
    class_path: str, init_args: dict[str, Any], weights_file: _WeightsFile | None, needs_own_weights: bool
) -> nn.Module:
    module = _instantiate_module(class_path, init_args)
    if needs_own_weights:
        # Two instances have equal parameters only if the class loads its own weights.
        second_module = _instantiate_module(class_path, init_args)
        if not all(map(torch.equal, module.parameters(), second_module.parameters())):
            raise ShapevalError(
                f"class_path '{class_path}' has random weights. Pass its weights, or set pretrained to false."
            )
    if weights_file:
        weights_file.load_into(module)
    return module


def _instantiate_module(class_path: str, init_args: dict[str, Any]) -> nn.Module:
    factory = import_model_factory(class_path)
    submodules = {
        name: _instantiate_module(value["class_path"], value.get("init_args") or {})
        for name, value in init_args.items()
        if _is_class_spec(value) and is_model_factory(import_object(check_import_path(value["class_path"])))
    }
    try:
        module = factory(**init_args | submodules)
    except Exception as error:  # A constructor rejects its arguments with any exception type.
        raise ShapevalError(
            f"Cannot instantiate '{class_path}' with init_args={init_args!r:.200}: {summarize_error(error)}"
        ) from error
    if not isinstance(module, nn.Module):
        raise ShapevalError(f"class_path '{class_path}' must return an nn.Module, but got {type(module).__name__}.")
    return module


def _build_cnn(arguments: ClassifierArguments, weights_file: _WeightsFile | None, needs_own_weights: bool) -> nn.Module:
    if needs_own_weights:
        raise ShapevalError("The model 'cnn' has no pretrained weights. Train it, and pass its checkpoint.")
    size = arguments.get("size")
    class_names = arguments.get("class_names")
    preprocessing = Preprocessing.from_arguments(arguments["mean"], arguments["std"], size or None)
    if preprocessing.resize_crop is None or not class_names:
        raise ShapevalError(
            f"The model 'cnn' requires size and class_names, but got size={size} and class_names={class_names}."
        )
    if not all(MIN_CNN_SIDE <= side <= MAX_CNN_SIDE for side in preprocessing.resize_crop.size):
        raise ShapevalError(
            f"The model 'cnn' takes sides from {MIN_CNN_SIDE} to {MAX_CNN_SIDE} pixels, but got size={size}. "
            "Set --model.size within that range."
        )
    module = TwoBlockCNN(preprocessing.channels, *preprocessing.resize_crop.size, len(class_names))
    if weights_file:
        weights_file.load_into(module)
    return module


def _build_zoo_module(
    name: str, weights_file: _WeightsFile | None, pretrained: bool, new_classes: Sequence[str] | None
) -> tuple[nn.Module, ClassifierArguments]:
    module, defaults = create_zoo_model(name, pretrained and weights_file is None)
    trained_classes = None
    if weights_file:
        class_count = _infer_class_count(weights_file.state_dict, module)
        if class_count:
            replace_head(module, class_count)
        weights_file.load_into(module)
        trained_classes = weights_file.get_classifier_arguments().get("class_names")
    if new_classes and list(new_classes) != trained_classes:
        replace_head(module, len(new_classes))
    if getattr(module, "num_classes", None) == 0:
        raise ShapevalError(f"The model '{name}' is a backbone without a classification head. Fine-tune it first.")
    return module, defaults


def _infer_class_count(state_dict: StateDict, module: nn.Module) -> int | None:
    """Return the number of classes in a fine-tuned ``state_dict``, or None if its head matches that of ``module``."""
    state_dict = strip_key_prefixes(state_dict, module)
    expected = module.state_dict()
    if getattr(module, "num_classes", None) == 0:  # The head that was added to a backbone has additional keys.
        head_tensors = [tensor for key, tensor in state_dict.items() if not key.endswith(tuple(expected))]
    else:
        shared_keys = [key for key in expected if key in state_dict]
        head_tensors = [state_dict[key] for key in shared_keys if state_dict[key].shape != expected[key].shape]
    return len(head_tensors[-1]) if head_tensors and head_tensors[-1].ndim else None


def to_classifier(model: str | Path | Classifier | Callable[..., Any]) -> Classifier:
    """Convert the ``model`` argument of :func:`shapeval.explain` to a classifier.

    Args:
        model: A classifier, which is returned as it is; a name or checkpoint, which is loaded onto the GPU if there
            is one; or a function from pixels in [0, 1] to scores, which are explained without a softmax.

    Raises:
        ShapevalError: If ``model`` is a bare ``nn.Module``, whose normalisation is unknown, or is not callable.
    """
    if isinstance(model, Classifier):
        return model
    if isinstance(model, str | Path):
        return load(model, device="cuda" if torch.cuda.is_available() else "cpu")
    if isinstance(model, nn.Module):
        raise ShapevalError(
            f"model is a bare nn.Module ({type(model).__name__}), whose normalisation is unknown. "
            "Pass shapeval.Classifier(module, mean=..., std=...), with mean=0, std=1 if it takes pixels in [0, 1]."
        )
    if not callable(model):
        raise ShapevalError(
            f"model must be a name, a shapeval.Classifier or a function, but got {type(model).__name__}."
        )
    return Classifier(model, 0, 1, head="scores")
