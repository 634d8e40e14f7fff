"""The hashes behind storage keys, seeds and data splits. Their outputs are part of the stored format."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def hash_json(*values: Any) -> str:
    """Hash JSON values to 16 hexadecimal digits that are equal in every process."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def hash_tensors(*tensors: Tensor | None) -> str:
    """Hash the shapes, dtypes and contents of ``tensors`` to 32 hexadecimal digits."""
    state = hashlib.sha256()
    for tensor in tensors:
        if tensor is None:
            state.update(b"none")
        else:
            state.update(f"{tuple(tensor.shape)}{tensor.dtype}".encode())
            state.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return state.hexdigest()[:32]


def hash_weights(module: torch.nn.Module) -> str:
    """Hash the values of the state dict, in order."""
    return hash_tensors(*(value for value in module.state_dict().values() if isinstance(value, Tensor)))


def hash_file(path: Path) -> str:
    """Hash the content of a file to 16 hexadecimal digits."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
