"""Matching of a dataset's labels to a model's classes."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from shapeval.classifier import ClassIndex
from shapeval.errors import ShapevalError

MIN_NAME_SIMILARITY = 0.8
PLURAL_SUFFIXES = ((r"(?<=\w{2}[^s])s$", ""), (r"(?<=[sxzho])es$", ""), (r"ies$", "y"))


def match_labels(labels: Sequence[str], classes: ClassIndex) -> dict[str, int]:
    """Match labels to classes by name, regardless of letter case, separators, English plurals and leading zeros.

    Args:
        labels: The dataset's class names.
        classes: The model's classes.

    Returns:
        The class index of each label that the model has. It is empty if the two sets of names are unrelated, as pet
        breeds and ImageNet are, because equal names are then a coincidence.

    Raises:
        ShapevalError: If the sets are related, but a label is ambiguous or seems to misname one of the classes.

    Example:
        >>> match_labels(["Dogs", "cats"], ClassIndex(["cat", "dog"]))
        {'Dogs': 1, 'cats': 0}
    """
    candidates = _find_candidates(labels, classes)
    indices = {label: matches[0] for label, matches in candidates.items() if len(matches) == 1}
    unmatched_labels = [label for label in labels if label not in indices]
    if not unmatched_labels:
        return indices
    matched_indices = set(indices.values())
    unmatched_names = [name for index, name in enumerate(classes.names) if index not in matched_indices]
    _check_numbered_labels(labels, classes)
    if len(classes) <= 2 * len(labels):  # The labels may cover most of the classes.
        similar_count = sum(bool(_find_similar_names(label, unmatched_names)) for label in unmatched_labels)
        if unmatched_names and 2 * (len(matched_indices) + similar_count) >= len(classes):
            raise _make_mismatch_error(unmatched_labels[0], candidates[unmatched_labels[0]], unmatched_names)
    if unmatched_names and 2 * sum(map(bool, candidates.values())) <= len(labels):
        return {}
    for label in unmatched_labels:
        if candidates[label] or _find_similar_names(label, unmatched_names):
            raise _make_mismatch_error(label, candidates[label], unmatched_names)
    return indices


def _find_candidates(labels: Sequence[str], classes: ClassIndex) -> dict[str, list[int]]:
    """Return each label's classes. A class that one label names exactly is no candidate for another spelling."""
    candidates = {label: classes.find_indices(label) for label in labels}
    if all(candidates.values()):
        return candidates
    matched_indices = {index for indices in candidates.values() for index in indices}
    indices_by_key = defaultdict(set)
    for index, name in enumerate(classes.names):
        if index not in matched_indices:
            for key in _list_spelling_keys(name):
                indices_by_key[key].add(index)
    return {
        label: indices or sorted({index for key in _list_spelling_keys(label) for index in indices_by_key[key]})
        for label, indices in candidates.items()
    }


def _list_spelling_keys(name: str) -> list[str]:
    """Return ``name`` in lower case without separators, and its possible singular forms."""
    if name.isdecimal():
        return [str(int(name))]
    key = re.sub(r"(?<=[^\W\d])[\s_-]+(?=\w)", "", unicodedata.normalize("NFC", name).casefold())
    return [key, *(re.sub(pattern, suffix, key) for pattern, suffix in PLURAL_SUFFIXES)]


def _find_similar_names(label: str, names: Sequence[str]) -> list[str]:
    if label.isdecimal():
        return []
    return difflib.get_close_matches(label.casefold(), [name.casefold() for name in names], 1, MIN_NAME_SIMILARITY)


def _check_numbered_labels(labels: Sequence[str], classes: ClassIndex) -> None:
    """Reject one numbered label per named class. Numbering starts at 0 or 1, and need not follow the outputs."""
    has_numbered_class = any(name.isdecimal() for name in classes.names)
    if len(labels) == len(classes) and all(label.isdecimal() for label in labels) and not has_numbered_class:
        raise ShapevalError(
            f"The data's classes are numbered ('{labels[0]}', ...), but the model's are named ('{classes.names[0]}', "
            "...). Set --data.class_names to the names of the subdirectories 0, 1, ..., or rename them."
        )


def _make_mismatch_error(label: str, indices: list[int], unmatched_names: list[str]) -> ShapevalError:
    if indices:
        return ShapevalError(
            f"The data's class '{label}' matches the model's classes {indices}. Rename its subdirectory, or give the "
            "outputs distinct names with --model.class_names."
        )
    closest_name = difflib.get_close_matches(label, unmatched_names, 1, cutoff=0)[0]
    return ShapevalError(
        f"The data's class '{label}' is not among the model's classes, and the model's class '{closest_name}' is not "
        "in the data. Rename the subdirectory, or set --model.class_names to the data's names in the order of the "
        "model's outputs."
    )
