"""The images, labels and masks of a Python call, as a dataset."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from shapeval.batches import convert_labels
from shapeval.classifier import ClassIndex
from shapeval.data.base import Data
from shapeval.data.file_discovery import escape_file_name
from shapeval.data.items import Item, Split
from shapeval.data.masks import read_mask_file
from shapeval.errors import ShapevalError
from shapeval.images import load_sample, validate_images
from shapeval.images.regions import align_regions
from shapeval.sample import Sample
from shapeval.text import make_relative_names
from shapeval.transfer import convert_to_tensor


@dataclass(frozen=True, kw_only=True)
class IndexedItem(Item):
    """The element ``index`` of the caller's sequences."""

    index: int


class InMemoryData(Data):
    """Parallel sequences of images, labels and masks. Files are named by their path, and other images by their index.

    Args:
        images: Paths, Pillow images, or a tensor or array ``(N, C, H, W)`` in [0, 1].
        labels: One class index or name per image. None, NaN or a negative index marks an unlabelled image.
        masks: One path or ``(H, W)`` array of 0 and 1 per image, over the whole image.
        names: One unique name per image.
        regions: One label image per image, as a path or an ``(H, W)`` array.

    Raises:
        ShapevalError: If there is no image, a file is listed twice, or the lengths differ.
    """

    cache_name = "InMemory"

    def __init__(
        self,
        images: Any,
        labels: Any = None,
        masks: Any = None,
        names: Sequence[str] | None = None,
        regions: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.is_thread_safe = names is None  # Named images come from a user's Dataset.
        self.names = names
        self.regions = regions
        is_array = isinstance(images, Tensor | np.ndarray)
        self.images = (
            images[None]
            if is_array and images.ndim == 3
            else images
            if is_array or isinstance(images, Sequence)
            else list(images)
        )
        if not len(self.images):
            raise ShapevalError("images must be at least one image: paths, Pillow images, or a tensor (N, C, H, W).")
        self.masks = masks if masks is None or isinstance(masks, Tensor | np.ndarray | Sequence) else list(masks)
        self.labels: list[Any] = [None] * len(self.images) if labels is None else convert_labels(labels)
        for name, values in ("labels", self.labels), ("masks", self.masks), ("regions", regions):
            if values is not None and len(values) != len(self.images):
                raise ShapevalError(f"There are {len(self.images):,} images, but {name} has {len(values):,} elements.")
        label_types = {type(label) for label in self.labels if label is not None}
        if label_types not in (set(), {int}, {str}):
            raise ShapevalError(f"labels must be all class indices or all names, but got {self.labels!r:.80}.")
        self._has_index_labels = label_types == {int}

    def items(self, split: Split) -> Sequence[Item]:
        if split != "test":
            return []
        names = self.names or [str(index) for index in range(len(self.images))]
        if self.names is None and all(isinstance(image, str | os.PathLike) for image in self.images):
            paths = [os.path.abspath(image) for image in self.images]  # noqa: PTH100  It removes "..".
            names = list(map(escape_file_name, make_relative_names(paths)))
        labels = [None if label is None else str(label) for label in self.labels]
        return [
            IndexedItem(name, label, index=index) for index, (name, label) in enumerate(zip(names, labels, strict=True))
        ]

    def match_classes(self, classes: ClassIndex) -> dict[str, int]:
        if not self._has_index_labels:
            return super().match_classes(classes)
        return {str(label): classes.get_index(int(label)) for label in set(self.labels) - {None}}

    def read(self, item: IndexedItem) -> Sample:
        sample = self._read_image(item)
        if self.regions is not None:
            sample.regions = align_regions(self.regions[item.index], sample)
        return sample

    def _read_image(self, item: IndexedItem) -> Sample:
        source = self.images[item.index]
        mask = None if self.masks is None else self.masks[item.index]
        if isinstance(source, str | os.PathLike | Image.Image):
            return load_sample(
                item.name,
                source,
                self.preprocessing,
                item.label,
                None if mask is None else convert_mask(mask, item.name),
            )
        if not isinstance(source, Tensor | np.ndarray):
            raise ShapevalError(
                f"An image must be a path, a Pillow image or a tensor, but got a {type(source).__name__}."
            )
        image = validate_images(convert_to_tensor(source)[None].cpu(), self.preprocessing)[0]
        return Sample(
            item.name,
            image,
            label=item.label,
            mask=None if mask is None else torch.from_numpy(convert_mask(mask, item.name, image.shape[1:])),
        )


def convert_mask(mask: Any, name: str, size: tuple[int, ...] | None = None) -> np.ndarray:
    """Convert a path or an array to ``(H, W)`` bool, which must be binary and of ``size``."""
    if isinstance(mask, str | os.PathLike):
        mask = read_mask_file(Path(mask))
    values = mask.detach().cpu().numpy() if isinstance(mask, Tensor) else np.asarray(mask)
    values = values[0] if values.ndim == 3 and len(values) == 1 else values
    if values.ndim != 2 or not np.isin(values, (0, 1, 255)).all():
        raise ShapevalError(
            f"The mask of image {name} must be (H, W) with 0 off the object and 1 on it, but it has the shape "
            f"{values.shape} and values from {values.min()} to {values.max()}."
        )
    if size is not None and values.shape != size:
        raise ShapevalError(f"The mask of image {name} is {values.shape}, but the image is {tuple(size)}.")
    return values != 0
