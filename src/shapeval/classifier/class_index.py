"""Class names, and the selection of the classes to explain."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from shapeval.errors import ShapevalError, make_unknown_name_error

Target = int | str | Sequence[int | str]
"""``predicted``, ``label``, ``top-K``, ``positive``, a class index or name, or a list of these."""


class ClassIndex:
    """The names of a model's outputs.

    Args:
        names: One name per output.
        aliases: Further names per output, such as ImageNet's WordNet IDs.
    """

    def __init__(self, names: Sequence[str], aliases: Sequence[Sequence[str]] = ()) -> None:
        self.names = list(names)
        self._indices_by_name: dict[str, set[int]] = defaultdict(set)
        self._indices_by_alias: dict[str, set[int]] = defaultdict(set)
        for index, name in enumerate(names):
            self._indices_by_name[name].add(index)
            for alias in (name, *(aliases[index] if aliases else ())):
                self._indices_by_alias[_normalize_name(alias)].add(index)

    def __len__(self) -> int:
        return len(self.names)

    def find_indices(self, name: str) -> list[int]:
        """Return the classes with exactly this name or, if there is none, with this alias in any letter case."""
        return sorted(self._indices_by_name.get(name) or self._indices_by_alias.get(_normalize_name(name), set()))

    def get_index(self, target: int | str) -> int:
        """Return the index of one class, given by its index or name."""
        if isinstance(target, str):
            indices = self.find_indices(target)
            if len(indices) == 1:
                return indices[0]
            if indices:
                raise ShapevalError(f"target '{target}' names the classes {indices}. Pass one of these indices.")
            if not target.isdecimal():
                raise make_unknown_name_error("class", target, self._indices_by_alias)
        elif isinstance(target, bool) or not isinstance(target, Integral):
            raise ShapevalError(f"target must be a class index or name, but got {target!r}.")
        if not 0 <= int(target) < len(self):
            hint = (
                f" For the class named {target}, pass the string '{target}'." if self.find_indices(str(target)) else ""
            )
            raise ShapevalError(
                f"Class {target} is out of range: the model has the classes 0 to {len(self) - 1}.{hint}"
            )
        return int(target)

    def prefer_names(self, target: Target) -> Target:
        """Replace each number in a command's ``target`` that is the name of a class at another index by that name.

        The command line cannot tell ``1`` from ``"1"``. Without this, the classes 1, 2, 3 would shift by one.
        """
        if isinstance(target, int):
            return str(target) if self.find_indices(str(target)) not in ([], [target]) else target
        if isinstance(target, str):
            return target
        return [str(item) if isinstance(self.prefer_names(item), str) else item for item in target]

    def select_targets(self, target: Target, logits: Tensor, label: int | None = None) -> list[int]:
        """Resolve ``target`` for an image with these ``(K,)`` logits and the true class ``label``."""
        match = re.fullmatch(r"predicted|top-?(\d+)", target) if isinstance(target, str) else None
        if match:
            count = int(match[1] or 1)
            if not 1 <= count <= len(self):
                raise ShapevalError(f"Target '{target}' is out of range: the model has {len(self)} classes.")
            if count == 1:
                return [int(logits.argmax())]
            return logits.argsort(descending=True, stable=True)[:count].tolist()
        if target == "positive" and not self.find_indices(target):
            return self.select_targets(f"top-{max(1, int((logits > 0).sum()))}", logits)
        if target == "label":
            if label is None:
                raise ShapevalError(
                    "Target 'label' needs an image whose label is among the model's class names. "
                    "Name the model's outputs with class_names, or fine-tune it on this data."
                )
            return [self.get_index(label)]
        if isinstance(target, str) or not isinstance(target, Sequence):
            return [self.get_index(target)]
        if not target:
            raise ShapevalError("target=[] is empty. Pass at least one class.")
        indices = []
        for item in target:
            is_keyword = isinstance(item, str) and not self.find_indices(item)
            indices += self.select_targets(item, logits, label) if is_keyword else [self.get_index(item)]
        return list(dict.fromkeys(indices))


def is_contrast(target: object) -> bool:
    """Return whether ``target`` asks why the model predicts its class and not the true one."""
    return isinstance(target, list | tuple) and list(target) == ["predicted", "label"]


def split_image_targets(target: Target | Tensor | np.ndarray, image_count: int) -> tuple[Target, list[int] | None]:
    """Interpret the ``target`` of a Python call. As in captum, a 1-D tensor or array has one class per image.

    Args:
        target: A target for all images, or a tensor or array of class indices.
        image_count: The number of images.

    Returns:
        The target for all images, and None. For one class per image, ``"label"`` and each image's class index.

    Raises:
        ShapevalError: If a tensor or array does not have one integer, or one per image.

    Example:
        >>> split_image_targets(np.array([2, 0]), image_count=2)
        ('label', [2, 0])
    """
    if not isinstance(target, Tensor | np.ndarray):
        return target, None
    indices = target.reshape(-1).tolist()
    has_valid_shape = len(indices) == 1 or tuple(target.shape) in ((image_count,), (image_count, 1))
    if not has_valid_shape or not all(type(index) is int for index in indices):
        raise ShapevalError(
            f"A target tensor must hold one integer class index per image, but got shape {tuple(target.shape)} and "
            f"dtype {target.dtype} for {image_count} images. To explain several classes on every image, pass a list."
        )
    return (indices[0], None) if len(indices) == 1 else ("label", indices)


def list_class_names(class_names: Iterable[Any]) -> list[str]:
    """Convert class names to strings in the order of the outputs.

    Args:
        class_names: The names in order, a mapping from index to name such as ``id2label``, or one from name to index
            such as ``class_to_idx``.

    Returns:
        One name per output.

    Raises:
        ShapevalError: If ``class_names`` is a string or a set, or a mapping whose indices are not 0, 1, 2 and so on.

    Example:
        >>> list_class_names({"dog": 1, "cat": 0})
        ['cat', 'dog']
    """
    if isinstance(class_names, Tensor | np.ndarray):
        class_names = class_names.tolist()
    if isinstance(class_names, Mapping):
        names_by_key = {str(key): str(value) for key, value in class_names.items()}
        names_by_value = {value: key for key, value in names_by_key.items()}
        indices = [str(index) for index in range(len(class_names))]
        # In class_to_idx of numbered directories, both sides are numbers, but only the indices are integers.
        has_index_values = all(isinstance(value, Integral) for value in class_names.values())
        for names in (names_by_value, names_by_key) if has_index_values else (names_by_key,):
            if names.keys() == set(indices):
                return [names[index] for index in indices]
    if isinstance(class_names, str | Mapping | set | frozenset):
        raise ShapevalError(
            f"class_names={class_names!r:.80} does not assign a name to each output index from 0. Pass a list of names."
        )
    return [str(name) for name in class_names]


@lru_cache(maxsize=8)
def number_classes(class_count: int) -> ClassIndex:
    """Name the outputs of a model without class names by their indices."""
    return ClassIndex([str(index) for index in range(class_count)])


def _normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())
