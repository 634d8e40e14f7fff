"""Dataset items, and their seeded ordering and splitting.

The string salts in this module determine the splits and the selected samples of stored runs. Do not change them.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar

from shapeval.hashing import hash_json

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


@dataclass(frozen=True)
class Item:
    """Identify an image without reading it. A subclass adds the fields that ``Data.read`` needs, such as a path.

    Args:
        name: A name that is unique within the dataset. For a file, its path relative to the dataset's directory.
        label: The name of the true class, or None if it is unknown.

    Example:
        >>> Item("cat/0.jpg", label="cat")
        Item(name='cat/0.jpg', label='cat')
    """

    name: str
    label: str | None = None


@dataclass(frozen=True)
class SampleLoadFailure:
    """Report an item that could not be read. The test loader yields it in place of the sample.

    Args:
        name: The item's name.
        reason: The error message.
    """

    name: str
    reason: str


ItemT = TypeVar("ItemT", bound=Item)


def derive_seed(*key: object) -> int:
    """Hash the JSON values ``key`` to a 64-bit integer that is equal in every process."""
    return int(hash_json(*key), 16)


def shuffle_by_hash(items: Iterable[ItemT], *key: object) -> list[ItemT]:
    """Sort ``items`` by a hash of ``key`` and their name. Adding an item does not reorder the others."""
    return sorted(items, key=lambda item: derive_seed(*key, item.name))


def interleave_classes(items: Iterable[ItemT], seed: int) -> list[ItemT]:
    """Shuffle ``items``, and order them round-robin by class so that every prefix is balanced."""
    items_by_sort_key = {
        (index, derive_seed(seed, "class", label)): item
        for label, class_items in _group_by_label(shuffle_by_hash(items, seed, "choice")).items()
        for index, item in enumerate(class_items)
    }
    return [items_by_sort_key[sort_key] for sort_key in sorted(items_by_sort_key)]


def split_stratified(
    items: Iterable[ItemT], seed: int, val_fraction: float = 0.1, test_fraction: float = 0.2
) -> dict[Split, list[ItemT]]:
    """Split every class into train, val and test.

    A nonzero fraction takes at least one item of each class, provided that one remains for training.

    Args:
        items: The items to split.
        seed: The seed of the shuffle.
        val_fraction: The fraction of each class in the validation split.
        test_fraction: The fraction of each class in the test split.

    Returns:
        The items of each split, sorted by name.
    """
    splits: dict[Split, list[ItemT]] = {split: [] for split in SPLITS}
    fractions: dict[Split, float] = {"test": test_fraction, "val": val_fraction}
    for class_items in _group_by_label(shuffle_by_hash(items, seed, "split")).values():
        remaining = class_items
        for split, fraction in fractions.items():
            count = min(max(1, round(fraction * len(class_items))), len(remaining) - 1) if fraction else 0
            splits[split] += remaining[:count]
            remaining = remaining[count:]
        splits["train"] += remaining
    return {split: sorted(split_items, key=lambda item: item.name) for split, split_items in splits.items()}


def split_train_val(items: Iterable[ItemT], seed: int) -> dict[Split, list[ItemT]]:
    """Hold out an eighth of each class for validation, the ratio of a 70/10/20 split. The test split is empty."""
    return split_stratified(items, seed, val_fraction=1 / 8, test_fraction=0)


def _group_by_label(items: Iterable[ItemT]) -> dict[str | None, list[ItemT]]:
    items_by_label = defaultdict(list)
    for item in items:
        items_by_label[item.label].append(item)
    return items_by_label
