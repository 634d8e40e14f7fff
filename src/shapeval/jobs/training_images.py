"""Identify the images that a checkpoint was trained on, so that an evaluation can exclude them."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from shapeval.data import Data, Item
from shapeval.data.image_files import ImageFileItem
from shapeval.errors import ShapevalError
from shapeval.explainers import Explainer
from shapeval.explainers.learned import LearnedExplainer
from shapeval.hashing import hash_file, hash_json, hash_tensors
from shapeval.loading.weights import read_weights
from shapeval.models import ModelConfig
from shapeval.models.image_classifier import TRAINING_IMAGES_KEY
from shapeval.seeding import seed_global_rng
from shapeval.storage import RunDirectory

CHECKPOINT_SUFFIXES = (".ckpt", ".pt", ".pth")
INCLUDE_OPTION = "--include_training_images true"


def hash_items(data: Data, items: Sequence[Item]) -> list[str]:
    """Hash each item's file or, if it has none, its name and pixels. An unreadable item gives an empty string."""

    def hash_item(item: Item) -> str:
        with suppress(OSError, ShapevalError):
            if isinstance(item, ImageFileItem):
                return hash_file(item.path)
            with seed_global_rng(0, torch.device("cpu")):  # A user's read() may apply random augmentation.
                return hash_json(item.name, hash_tensors(data.read_pixels(item)))
        return ""

    if not all(isinstance(item, ImageFileItem) for item in items):
        return [hash_item(item) for item in items]
    with ThreadPoolExecutor() as executor:
        return list(executor.map(hash_item, items))


def hash_training_names(data: Data) -> str:
    """Hash the names and labels of the training split."""
    return hash_json([(item.name, item.label) for item in data.get_items("train")])


def read_training_hashes(model_config: ModelConfig) -> set[str]:
    """Return the hashes that the model's checkpoint lists, or an empty set if it lists none."""
    _, metadata = _read_checkpoint_metadata(model_config)
    return set(metadata.get(TRAINING_IMAGES_KEY, "").split())


def find_training_images(data: Data, model_config: ModelConfig, explainers: Iterable[Explainer] = ()) -> set[str]:
    """Return the names of the test items that ``shapeval train`` used for the model or for a learned explainer.

    Raises:
        ShapevalError: If that is every item, or it cannot be determined for a checkpoint of version 0.1.
    """
    path, metadata = _read_checkpoint_metadata(model_config)
    learned_explainers = [explainer for explainer in explainers if isinstance(explainer, LearnedExplainer)]
    paths = [*([path] if metadata else []), *(explainer.checkpoint for explainer in learned_explainers)]
    if not paths:
        return set()
    items = data.get_items("test")
    names = set()
    if metadata and TRAINING_IMAGES_KEY not in metadata:
        names = _reconstruct_training_names(data, path, metadata["class_names"] or [])
    training_hashes = set(metadata.get(TRAINING_IMAGES_KEY, "").split())
    training_hashes.update(*(explainer.record.training_images.split() for explainer in learned_explainers))
    if training_hashes:
        item_hashes = zip(items, hash_items(data, items), strict=True)
        names |= {item.name for item, item_hash in item_hashes if item_hash in training_hashes}
    if all(item.name in names for item in items):
        sources = " or ".join(f"'{checkpoint_path}'" for checkpoint_path in paths)
        raise ShapevalError(
            f"The checkpoint {sources} was trained on all {len(items)} images of the data. "
            f"Pass held-out images, or set {INCLUDE_OPTION}."
        )
    return names


def _read_checkpoint_metadata(model_config: ModelConfig) -> tuple[Path, dict[str, Any]]:
    path = Path(model_config.weights or model_config.name or "")
    if path.suffix in CHECKPOINT_SUFFIXES:
        with suppress(ShapevalError):  # The file is not a state dict, so training did not write it.
            return path, read_weights(path)[1] or {}
    return path, {}


def _reconstruct_training_names(data: Data, path: Path, class_names: list[str]) -> set[str]:
    """Repeat the split of the run that contains the checkpoint, which does not list its images."""
    if data.get_items("train") or not data.class_names or not set(data.class_names) <= set(class_names):
        return set()  # The data has its own test split, or other classes.
    with suppress(ShapevalError):
        recipe = RunDirectory(path.resolve().parent.parent).read_manifest().training or {}
        training_data = data.with_split_settings(recipe.get("seed", 0), training=True)
        if hash_training_names(training_data) == recipe.get("training images"):
            return {item.name for item in (*training_data.get_items("train"), *training_data.get_items("val"))}
    raise ShapevalError(
        f"The checkpoint '{path}' does not list its training images, and the data may contain them. Keep the "
        "checkpoint in its run directory and pass the unchanged training directory, or train again. "
        f"If the images are held out, set {INCLUDE_OPTION}."
    )
