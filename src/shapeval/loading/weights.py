"""Weights files, checkpoint metadata and class name lists. No function here executes code from a file."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from shapeval.classifier import Classifier
from shapeval.classifier.class_index import list_class_names
from shapeval.errors import ShapevalError, summarize_error

CHECKPOINT_KEY = "shapeval"
CHECKPOINT_FORMAT_VERSION = 1
STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")
StateDict = dict[str, Tensor]


def build_checkpoint_metadata(classifier: Classifier) -> dict[str, Any]:
    """Return the plain values that :func:`shapeval.load` needs, besides the weights, to rebuild ``classifier``."""
    preprocessing = classifier.preprocessing
    resize_crop = preprocessing.resize_crop
    metadata: dict[str, Any] = {
        "format": CHECKPOINT_FORMAT_VERSION,
        "name": classifier.name,
        # One mean per channel, because a list of one mean denotes a greyscale model.
        "mean": list(preprocessing.mean) * (preprocessing.channels // len(preprocessing.mean)),
        "std": list(preprocessing.std),
        "size": None if resize_crop is None else resize_crop.to_json(),
        "class_names": None if classifier.classes is None else classifier.classes.names,
        "head": classifier.head,
    }
    if preprocessing.value_range is not None:
        metadata["value_range"] = list(preprocessing.value_range)
    return metadata


def read_checkpoint(path: Path) -> Any:
    """Deserialize a safetensors or PyTorch file onto the CPU, with ``weights_only=True``.

    Raises:
        ShapevalError: If the file is missing or corrupt, or contains pickled objects.
    """
    if not path.is_file():
        raise ShapevalError(f"The weights file '{path}' does not exist.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace, type(path)]):  # Common types of hyperparameters.
            return torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # Each deserializer has its own exception types.
        reason = summarize_error(error).split(". ")[0].split(", ")[0]
        raise ShapevalError(
            f"The weights file '{path}' is corrupt, or contains objects that would run code when loaded ({reason}). "
            "Save only the tensors: torch.save(model.state_dict(), path)."
        ) from error


def read_weights(path: Path) -> tuple[StateDict, dict[str, Any] | None]:
    """Read a state dict, a safetensors file or a Lightning checkpoint.

    Returns:
        The state dict, and the result of :func:`build_checkpoint_metadata` if the file contains one.

    Raises:
        ShapevalError: If the file is unreadable, contains no state dict, or has a newer format version.
    """
    return extract_weights(read_checkpoint(path), path)


def extract_hyperparameters(checkpoint: Any) -> dict[str, Any]:
    """Return the constructor arguments that Lightning's ``save_hyperparameters`` stored, if there are any."""
    stored = checkpoint.get("hyper_parameters", {})
    argument_name = checkpoint.get("hparams_name")
    if argument_name not in (None, "kwargs"):  # The constructor takes them as one object.
        return {argument_name: stored}
    return dict(
        stored.get("init_args", {}) | {"_class_path": stored["class_path"]} if "class_path" in stored else stored
    )


def extract_weights(checkpoint: Any, path: Path) -> tuple[StateDict, dict[str, Any] | None]:
    """Return the result of :func:`read_weights` for the content of the file ``path``."""
    state_dict = checkpoint
    if isinstance(checkpoint, dict):
        state_dict = next((checkpoint[key] for key in STATE_DICT_KEYS if key in checkpoint), checkpoint)
    if not _is_state_dict(state_dict):
        raise ShapevalError(
            f"The weights file '{path}' contains no state dict. Save it with torch.save(model.state_dict(), path)."
        )
    metadata = checkpoint.get(CHECKPOINT_KEY)
    if metadata is not None and metadata["format"] > CHECKPOINT_FORMAT_VERSION:
        raise ShapevalError(
            f"The checkpoint '{path}' has format {metadata['format']}, but this version reads up to format "
            f"{CHECKPOINT_FORMAT_VERSION}. Upgrade shapeval."
        )
    return state_dict, metadata


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(isinstance(entry, Tensor) for entry in value.values())


def strip_key_prefixes(state_dict: StateDict, module: nn.Module) -> StateDict:
    """Remove the prefixes, such as ``module.``, that DDP, torch.compile or a LightningModule add to every key.

    Returns:
        A state dict with the keys of ``module``, or ``state_dict`` itself if no common prefix explains the difference.
    """
    expected_keys = module.state_dict().keys()
    stripped = state_dict
    while stripped.keys() != expected_keys:
        prefixes = {key.partition(".")[0] for key in stripped}
        if len(prefixes) > 1 or not all("." in key for key in stripped):
            return state_dict
        stripped = {key.partition(".")[2]: value for key, value in stripped.items()}
    return stripped


def load_state_dict_strict(module: nn.Module, state_dict: StateDict, path: str | Path) -> None:
    """Load ``state_dict``, which was read from ``path``, into ``module``.

    Raises:
        ShapevalError: If a key is missing or unexpected, or a shape differs.
    """
    try:
        module.load_state_dict(strip_key_prefixes(state_dict, module))
    except RuntimeError as error:
        mismatches = "; ".join(line.strip()[:140] for line in str(error).splitlines()[1:3])
        raise ShapevalError(f"The weights in '{path}' do not match the model: {mismatches}") from error


def read_class_names(class_names: Sequence[str] | str | Path) -> list[str]:
    """Convert a sequence of names, or the path of a text file with one name per line, to a list.

    Raises:
        ShapevalError: If the file cannot be read as UTF-8.
    """
    if not isinstance(class_names, str | Path):
        return list_class_names(class_names)
    try:
        lines = Path(class_names).expanduser().read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ShapevalError(
            f"Cannot read class_names='{class_names}' as a UTF-8 text file: {summarize_error(error)}"
        ) from error
    return [line.strip() for line in lines if line.strip()]
