"""Recognition of the directories that hold a dataset's splits."""

import re
from collections import defaultdict
from collections.abc import Iterable

from shapeval.data.items import Split

SPLIT_WORDS: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validate": "val",
    "validation": "val",
    "dev": "val",
    "eval": "val",
    "evaluation": "val",
    "test": "test",
    "testing": "test",
}
WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
GENERIC_SUFFIX_PATTERN = re.compile(r"(data)?(set)?$|im(age|g)s?$|split$")


def find_split_directories(directory_names: Iterable[str]) -> dict[str, Split]:
    """Select the split directories among the entries of one directory.

    A split's name is a word such as ``Training``, with optional digits and a generic word: ``train2017``,
    ``test_set``. Other words are accepted if two splits share them, as in ``seg_train`` and ``seg_test``.

    Args:
        directory_names: The names of the entries.

    Returns:
        The split of each split directory. It is empty if the entries are classes.

    Example:
        >>> find_split_directories(["Training", "Testing"])
        {'Training': 'train', 'Testing': 'test'}
        >>> find_split_directories(["train", "bus"])
        {}
    """
    names = list(dict.fromkeys(directory_names))
    splits_by_remainder: dict[str, dict[str, Split]] = defaultdict(dict)
    for name in names:
        words = [GENERIC_SUFFIX_PATTERN.sub("", word.lower()) for word in WORD_PATTERN.findall(name)]
        splits = [SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS]
        if len(splits) == 1:
            splits_by_remainder["".join(word for word in words if word not in SPLIT_WORDS)][name] = splits[0]
    for remainder, directories in sorted(splits_by_remainder.items()):
        # A single split name among other directories is a class, such as "train" beside "bus".
        if len(set(directories.values())) > 1 or (not remainder and len(directories) == len(names)):
            return directories
    return {}
