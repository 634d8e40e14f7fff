"""The images, labels, masks and names in a user's batch or dataset element."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from shapeval.classifier import Preprocessing
from shapeval.errors import ShapevalError
from shapeval.images import validate_pixel_range

PIXEL_TOLERANCE = 1e-3
FILE_NAME_PATTERN = re.compile(r"\.[A-Za-z][A-Za-z0-9]{2,3}$")
FIELD_KEYS = {
    "images": ("image", "images", "pixel_values", "img", "x", "input", "inputs"),
    "labels": ("label", "labels", "target", "targets", "y"),
    "masks": ("mask", "masks"),
    "names": ("name", "names", "path", "paths", "filename", "file_name", "id", "image_id"),
    "regions": ("regions", "segments"),
}


class BatchFields(NamedTuple):
    """The fields of a batch, or of one element. A field that it lacks is None."""

    images: Any
    labels: Any = None
    masks: Any = None
    names: Any = None
    regions: Any = None


def split_batch(batch: Any) -> BatchFields:
    """Read a mapping by its keys. In a sequence after the images, recognise masks by their size and names as text.

    Raises:
        ShapevalError: If a mapping has no known key for the images.

    Example:
        >>> split_batch({"pixel_values": "pixels", "label": 3})
        BatchFields(images='pixels', labels=3, masks=None, names=None, regions=None)
    """
    if isinstance(batch, Mapping):
        fields = {name: next((batch[key] for key in keys if key in batch), None) for name, keys in FIELD_KEYS.items()}
        if fields["images"] is None:
            raise ShapevalError(
                f"A batch has the keys {list(batch)}, but expected one of {list(FIELD_KEYS['images'])}."
            )
        return BatchFields(**fields)
    if not isinstance(batch, list | tuple):
        return BatchFields(batch)
    images, *others = batch
    size = _get_spatial_size(images)
    masks = [item for item in others if size is not None and _get_spatial_size(item) == size]
    others = [item for item in others if not any(item is mask for mask in masks)]
    texts = [item for item in others if isinstance(_get_first(item), str)]
    names = [item for item in texts if item is not others[0] or FILE_NAME_PATTERN.search(_get_first(item))]
    others = [item for item in others if not any(item is name for name in names)]
    return BatchFields(images, *(items[0] if items else None for items in (others, masks, names)))


def _get_first(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and value else value


def _get_spatial_size(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, Image.Image):
        return value.height, value.width
    shape = getattr(value, "shape", ())
    return tuple(shape[-2:]) if len(shape) > 1 else None


def undo_normalization(images: Tensor, preprocessing: Preprocessing, hint: str) -> Tensor:
    """Convert a model's inputs to pixels, or raise a ShapevalError that ends in ``hint`` if they leave [0, 1]."""
    images = images.float()
    mean, std = (images.new_tensor(values).view(-1, 1, 1) for values in (preprocessing.mean, preprocessing.std))
    pixels = images * std + mean
    validate_pixel_range(pixels, tolerance=PIXEL_TOLERANCE, scale_hint=hint, normalisation_hint=hint)
    return pixels.clamp(0, 1)


def convert_labels(labels: Any) -> list[Any]:
    """Apply :func:`convert_label` to each of ``labels``, or to a single label."""
    is_scalar = np.isscalar(labels) or getattr(labels, "ndim", None) == 0
    return list(map(convert_label, [labels] if is_scalar else labels))


def convert_label(label: Any) -> Any:
    """Unwrap a tensor of one element, and convert a whole number to int. NaN and negative numbers become None."""
    if isinstance(label, Tensor | np.ndarray | np.generic):
        label = label.squeeze().tolist()
    if isinstance(label, list):  # A one-hot row. Of several true classes, none is the label.
        return label.index(1) if sorted(label)[-2:] == [0, 1] else None
    if not isinstance(label, int | float):
        return label
    return None if not label >= 0 else int(label) if float(label).is_integer() else label
