"""The ``images`` argument of the Python calls, as a dataset."""

from os import PathLike
from typing import Any

from PIL import Image

from shapeval.classifier import Classifier
from shapeval.data import Data, Folder
from shapeval.data.in_memory import InMemoryData
from shapeval.errors import ShapevalError
from shapeval.torch_data import is_torch_data, read_torch_data


def create_data(
    classifier: Classifier,
    images: Any,
    seed: int,
    labels: Any = None,
    masks: Any = None,
    boxes: Any = None,
    regions: Any = None,
    limit: int | None = None,
) -> tuple[Data, bool]:
    """Return the dataset for these arguments of :func:`shapeval.evaluate`, and whether it has object masks."""
    if is_torch_data(images):
        if not all(value is None for value in (labels, masks, boxes, regions)):
            raise ShapevalError(f"A {type(images).__name__} takes no labels, masks, boxes or regions.")
        fields = read_torch_data(images, classifier, limit, seed)
        masks = fields.masks
        data: Data = InMemoryData(*fields)
    else:
        data = _wrap_images(images, labels, masks, boxes, regions, limit)
    data = data.with_split_settings(seed, training=False).with_preprocessing(classifier.preprocessing)
    return data, masks is not None or boxes is not None or bool(getattr(data.get_items("test")[0], "mask_path", None))


def _wrap_images(images: Any, labels: Any, masks: Any, boxes: Any, regions: Any, limit: int | None) -> Data:
    if isinstance(images, Data):
        if not all(value is None for value in (labels, masks, boxes, regions, limit)):
            raise ShapevalError(f"A {type(images).__name__} has its own labels, masks and limit. Omit those arguments.")
        return images
    paths = {
        name: value for name, value in {"masks": masks, "boxes": boxes, "regions": regions}.items() if value is not None
    }
    if not isinstance(images, str | PathLike):
        for name, value in paths.items():
            if isinstance(value, str | PathLike) or name == "boxes":
                raise ShapevalError(f"{name}={value!r:.80} needs images to be a directory or a CSV file.")
        images = [images] if isinstance(images, Image.Image) else images
        return InMemoryData(images, labels, masks, regions=regions, limit=limit)
    if labels is not None or not all(isinstance(value, str | PathLike) for value in paths.values()):
        raise ShapevalError(
            f"images='{images}' has its own labels, and takes its masks and regions from a directory. "
            "To pass one element per image, pass a list of paths as images."
        )
    options: dict[str, Any] = {name: str(value) for name, value in paths.items()}
    return Folder(str(images), **options, limit=limit)
