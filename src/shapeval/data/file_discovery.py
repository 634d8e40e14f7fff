"""Recursive search for image files, which skips hidden files, system directories, runs' outputs and symlink cycles."""

# os.path returns False where pathlib raises: on a directory without permissions, or a file named "~x.jpg".
# ruff: noqa: PTH110, PTH111, PTH112

import logging
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from shapeval.errors import ShapevalError

IMAGE_SUFFIX_PATTERN = re.compile(
    r"\.(jpe?g|jpe|jfif|png|webp|tiff?|bmp|gif|p[pgb]m|avif|jp2|hei[cf]|dcm|npy)", re.IGNORECASE
)
MAX_ANNOTATION_BYTES = 2**30
SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
RUN_SUBDIRECTORIES = ("samples", "pictures", "replaced", "wandb")
"""The directories in which a run stores images. Any other image in a run directory is the user's."""
logger = logging.getLogger(__name__)


def require_path(path: str | Path, option: str) -> Path:
    """Expand ``~`` in ``path``, the value of the data's ``option``.

    Raises:
        ShapevalError: If the path does not exist.
    """
    expanded_path = Path(os.path.expanduser(path))
    if not str(path) or not os.path.exists(expanded_path):
        raise ShapevalError(f"data.{option} '{path}' does not exist. Pass an existing file or directory.")
    return expanded_path


def find_images(directory: Path, excluded_directories: Collection[Path] = ()) -> dict[str, Path]:
    """Return the image files at any depth, keyed by their POSIX path relative to ``directory``.

    ``.npy`` files count only if there is no other image, because beside images they hold labels or features.
    """
    paths = list(_walk_directory(directory, {path.resolve() for path in excluded_directories}))
    paths = [path for path in paths if path.suffix.lower() != ".npy"] or paths
    return {escape_file_name(path.relative_to(directory).as_posix()): path for path in paths}


def read_annotation_file(path: Path) -> bytes:
    """Read a table or a file of boxes, or raise a ShapevalError if it exceeds 1 GiB."""
    if path.stat().st_size > MAX_ANNOTATION_BYTES:
        raise ShapevalError(f"'{path}' is above the limit of {MAX_ANNOTATION_BYTES >> 30} GiB. Split it.")
    return path.read_bytes()


def escape_file_name(name: str) -> str:
    """Escape the bytes of a file name that are not valid UTF-8, which CSV and HTML files cannot store."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _walk_directory(directory: Path, excluded_directories: set[Path]) -> Iterator[Path]:
    resolved_directory = directory.resolve()
    # A symlink to this directory or to an ancestor is a cycle.
    excluded_directories = excluded_directories | {resolved_directory, *resolved_directory.parents}
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        logger.warning("Skipping the directory '%s': %s.", directory, error.strerror)
        return
    skipped_names = SYSTEM_DIRECTORIES + (RUN_SUBDIRECTORIES if _is_run_directory(directory) else ())
    for entry in entries:
        if entry.name.startswith(".") or entry.name in skipped_names:
            continue
        path = directory / entry.name
        is_directory = os.path.isdir(path) if entry.is_symlink() else entry.is_dir()
        if is_directory:
            if path.resolve() not in excluded_directories:
                yield from _walk_directory(path, excluded_directories)
        elif IMAGE_SUFFIX_PATTERN.fullmatch(path.suffix) and (entry.is_symlink() or entry.is_file()):
            yield path


def _is_run_directory(directory: Path) -> bool:
    """Require two files of a run, because a dataset can have its own ``manifest.json``."""
    return sum(os.path.exists(directory / name) for name in ("manifest.json", "reference.safetensors", ".live")) >= 2
