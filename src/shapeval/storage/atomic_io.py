"""Atomic file I/O: after a crash or on a full disk, a file has its old or its new content. All of it is thread-safe."""

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from shapeval.errors import ShapevalError, summarize_error


def write_bytes_atomic(path: Path, content: bytes) -> None:
    """Write ``content`` to a uniquely named temporary file, flush it to disk and rename it to ``path``."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    """Write ``value`` atomically as JSON. Objects that JSON cannot represent are converted with ``str``."""
    write_bytes_atomic(path, json.dumps(value, indent=indent, default=str).encode())


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write ``tensors`` atomically as safetensors. They may be on any device, and may share memory."""
    copies = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_bytes_atomic(path, safetensors.torch.save(copies))


def read_json(path: Path) -> Any:
    """Parse the JSON file at ``path``.

    Raises:
        ShapevalError: the file is not valid JSON.
    """
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise _make_corrupt_file_error(path, error) from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Load the safetensors file at ``path`` onto the CPU.

    Raises:
        ShapevalError: the file is not valid safetensors.
    """
    try:
        return safetensors.torch.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise _make_corrupt_file_error(path, error) from error


def is_tensor_file_complete(path: Path) -> bool:
    """Return whether a safetensors file exists and has the size that its header declares. It reads only the header."""
    try:
        with safetensors.safe_open(path, "numpy"):
            return True
    except (OSError, safetensors.SafetensorError):
        return False


def _make_corrupt_file_error(path: Path, error: Exception) -> ShapevalError:
    return ShapevalError(f"'{path}' is corrupt ({summarize_error(error)}). Restore or delete the file.")
