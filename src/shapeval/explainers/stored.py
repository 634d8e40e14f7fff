"""Maps that another tool computed, so that they can be scored beside the built-in methods."""

from abc import abstractmethod
from pathlib import Path

import numpy as np
import torch
from pydantic import DirectoryPath
from torch import Tensor
from torch.nn.functional import interpolate

from shapeval.errors import ShapevalError
from shapeval.explainers.base import Explainer
from shapeval.hashing import hash_tensors
from shapeval.query import Query


class PrecomputedMaps(Explainer):
    """Maps over the model's input: ``(H, W)``, or ``(T, H, W)`` in the order of the targets.

    A smaller map of the same aspect ratio, such as a CAM's, is upsampled.
    """

    backend_purpose = None

    @abstractmethod
    def read_maps(self, query: Query) -> tuple[Tensor, str]:
        """Return the sample's maps as they were given, and their name in an error message."""

    def get_input_hash(self, query: Query) -> object:
        return hash_tensors(self.attribute(query))

    def attribute(self, query: Query) -> Tensor:
        return query.memoize(
            ("precomputed", id(self)), lambda: resize_maps(query, *self.read_maps(query), len(query.target_indices))
        )


def resize_maps(query: Query, maps: Tensor, source: str, target_count: int) -> Tensor:
    """Upsample ``(H, W)`` or ``(T, H, W)`` to the image, or raise an error that names their ``source``."""
    maps = maps[None] if maps.ndim == 2 else maps
    height, width = query.image.shape[1:]
    if maps.ndim != 3 or len(maps) != target_count or maps.shape[1] * width != maps.shape[2] * height:
        raise ShapevalError(f"{source} has the shape {tuple(maps.shape)}, but expected {target_count, height, width}.")
    return interpolate(maps[None].float(), (height, width), mode="bilinear")[0]


class StoredMaps(PrecomputedMaps):
    """Read ``root/cats/a.npy`` or ``root/cats/a.jpg.npy`` for the sample ``cats/a.jpg``."""

    cache_name = "StoredMaps"

    root: DirectoryPath

    def read_maps(self, query: Query) -> tuple[Tensor, str]:
        name = Path(query.host_sample.name)
        paths = [self.root / f"{name}.npy", self.root / name.with_suffix(".npy")]
        path = next((path for path in paths if path.is_file()), None)
        if path is None:
            raise ShapevalError(f"There is no map for the sample '{name}': expected {paths[1]}.")
        try:
            return torch.from_numpy(np.load(path, allow_pickle=False).astype(np.float32)), str(path)
        except (OSError, ValueError, EOFError) as error:
            raise ShapevalError(f"Cannot read the map '{path}': it must be a .npy file of numbers.") from error
