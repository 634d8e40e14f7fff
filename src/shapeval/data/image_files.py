"""The base class of datasets that are read from image files."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from shapeval.data.base import Data
from shapeval.data.items import Item
from shapeval.images import load_pixels, load_sample
from shapeval.sample import Sample


@dataclass(frozen=True, kw_only=True)
class ImageFileItem(Item):
    """An item that is stored in the image file ``path``."""

    path: Path


class ImageFileData(Data):
    """Read items from image files. Only :meth:`read` loads masks, so training accepts an image without one."""

    random_flip = True

    @abstractmethod
    def read_mask(self, item: ImageFileItem) -> np.ndarray | None:
        """Read the ``(H, W)`` bool object mask of the upright image, or return None if the data has no masks."""

    def read(self, item: ImageFileItem) -> Sample:
        return load_sample(item.name, item.path, self.preprocessing, item.label, self.read_mask(item))

    def read_pixels(self, item: ImageFileItem) -> Tensor:
        return load_pixels(item.path, self.preprocessing)

    def identity(self) -> dict[str, Any]:
        value_range = self.preprocessing.value_range
        return super().identity() | ({} if value_range is None else {"value_range": list(value_range)})
