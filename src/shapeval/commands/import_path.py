"""Make the working directory importable only for a command that names a module in it.

Libraries try to import optional dependencies, so any file in a directory on ``sys.path`` can be executed.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path

from shapeval.commands.arguments import CONFIG_OPTIONS

CLASS_PATH_PATTERN = re.compile(r"(?<![\w./\\-])([^\W\d]\w*)(?:[.:][^\W\d]\w*)+")
CONFIG_PATH_PATTERN = re.compile(r"[^\s='\"]+\.(?:ya?ml|json)\b")


@contextmanager
def allow_local_imports(arguments: list[str]) -> Iterator[None]:
    """Append the working directory to ``sys.path`` if ``arguments`` or their config files name a module in it."""
    directory = str(Path.cwd())
    names = {name for text in _read_argument_texts(arguments) for name in CLASS_PATH_PATTERN.findall(text)}
    is_required = directory not in sys.path and any(_is_local_module(name, directory) for name in names)
    if is_required:
        sys.path.append(directory)
    try:
        yield
    finally:
        if is_required:
            sys.path.remove(directory)


def _read_argument_texts(arguments: list[str]) -> Iterator[str]:
    """Yield the option values, with the contents of each config file in place of its path."""
    pending = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        option, _, value = argument.partition("=") if argument.startswith("-") else (previous, "", argument)
        if not option.endswith(".boxes"):  # A COCO file is large, and names no class.
            pending.append((value, option in CONFIG_OPTIONS or value.endswith((".yaml", ".yml", ".json"))))
    visited_paths = set()
    while pending:
        value, is_config = pending.pop()
        if not os.path.isfile(value):  # noqa: PTH113  Unlike pathlib, os.path accepts any string.
            yield value
        elif is_config and Path(value).resolve() not in visited_paths:
            visited_paths.add(Path(value).resolve())
            text = Path(value).read_text("utf-8", errors="replace")
            pending += [(str(Path(value).parent / name), True) for name in CONFIG_PATH_PATTERN.findall(text)]
            yield text


def _is_local_module(name: str, directory: str) -> bool:
    spec = PathFinder.find_spec(name, [directory])
    return spec is not None and (spec.origin is not None or any(Path(directory, name).rglob("*.py")))
