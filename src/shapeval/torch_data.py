"""A user's Dataset, DataLoader or LightningDataModule, as parallel sequences."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    default_collate,
)

from shapeval.batches import PIXEL_TOLERANCE, BatchFields, convert_label, split_batch, undo_normalization
from shapeval.classifier import Classifier
from shapeval.errors import ShapevalError, summarize_error
from shapeval.seeding import create_generator, seed_global_rng
from shapeval.text import make_relative_names

PROBE_COUNT = 32
MAX_STREAMED_BYTES = 2**33
MIN_NORMALISED_OVERSHOOT = 0.25
"""Bicubic resampling of pixels leaves [0, 1] by less."""
NORMALISATION_HINT = "Return pixels in [0, 1], or normalise them with the model's mean and std."


class _LazySequence(Sequence[Any]):
    def __init__(self, length: int, read_element: Callable[[int], Any]) -> None:
        self._indices = range(length)
        self._read_element = read_element

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return self._read_element(self._indices[index])


def is_torch_data(source: object) -> bool:
    """Return whether ``source`` is a Dataset, a DataLoader or a LightningDataModule, without importing Lightning."""
    return isinstance(source, Dataset | DataLoader) or hasattr(source, "test_dataloader")


def read_torch_data(
    source: Any, classifier: Classifier, limit: int | None = None, seed: int = 0, is_scaled: bool = True
) -> BatchFields:
    """Return each field as a sequence. A map-style dataset's images and masks are read on demand.

    Tensors are pixels in [0, 1] or, if one of the first 32 leaves that range, normalised as the model takes them.

    Args:
        source: A Dataset, a DataLoader, or a LightningDataModule, whose test or else validation loader is used.
        classifier: The model, for its normalisation and class names.
        limit: The size of a seeded sample. From a stream, the first elements are taken.
        seed: The seed of that sample, and of random transforms.
        is_scaled: Whether tensors follow those conventions. With False they are returned as they are.

    Raises:
        ShapevalError: If there are no images, or their range fits neither convention.
    """
    source = _unwrap_source(source)
    is_stream = isinstance(source, DataLoader | IterableDataset)
    elements = _read_stream(source, limit) if is_stream else source
    indices = torch.randperm(len(elements), generator=create_generator(seed))[:limit].sort().values.tolist()
    if not indices:
        raise ShapevalError(f"The {type(source).__name__} has no images.")

    def read_fields(position: int) -> BatchFields:
        index = indices[position]
        try:
            with seed_global_rng(seed + index, torch.device("cpu")):
                return elements[index] if is_stream else split_batch(elements[index])
        except ShapevalError:
            raise
        except Exception as error:
            raise ShapevalError(f"Cannot read element {index} of the dataset: {summarize_error(error)}") from error

    labels = []
    names = []
    overshoot = 0.0
    present_fields: set[str] = set()
    for position in range(len(indices)):
        fields = BatchFields(None)
        with suppress(ShapevalError):  # It is raised again, as that sample's failure, when the image is read.
            fields = read_fields(position)
        labels.append(convert_label(fields.labels))
        names.append(indices[position] if fields.names is None else fields.names)
        present_fields.update(name for name, value in fields._asdict().items() if value is not None)
        if position < PROBE_COUNT and isinstance(fields.images, Tensor) and fields.images.is_floating_point():
            overshoot = max(overshoot, -float(fields.images.min()), float(fields.images.max()) - 1)
    if is_scaled and PIXEL_TOLERANCE < overshoot < MIN_NORMALISED_OVERSHOOT:
        raise ShapevalError(
            f"The dataset's tensors leave [0, 1] by {overshoot:.2g}, so they may be pixels or normalised. "
            "Return pixels, and clamp them to [0, 1] after resampling."
        )

    def read_image(position: int) -> Any:
        image = read_fields(position).images
        if not is_scaled or not isinstance(image, Tensor):
            return image
        if overshoot <= PIXEL_TOLERANCE:
            return image / 255 if image.dtype == torch.uint8 else image.clamp(0, 1) if _is_in_range(image) else image
        return undo_normalization(image, classifier.preprocessing, NORMALISATION_HINT)

    def view_field(name: str) -> _LazySequence | None:
        view = _LazySequence(len(indices), lambda position: getattr(read_fields(position), name))
        return view if name in present_fields else None

    images = _LazySequence(len(indices), read_image)
    labels = _translate_labels(labels, _find_class_names(source), classifier)
    return BatchFields(images, labels, view_field("masks"), _make_unique_names(names), view_field("regions"))


def _is_in_range(image: Tensor) -> bool:
    return bool(-PIXEL_TOLERANCE <= image.min() <= image.max() <= 1 + PIXEL_TOLERANCE)


def _translate_labels(labels: list[Any], class_names: Sequence[Any] | None, classifier: Classifier) -> list[Any]:
    """Drop a regression's targets, and name the dataset's class indices, which need not be the model's."""
    if classifier.head == "scores" and any(isinstance(label, float) for label in labels):
        return [None] * len(labels)
    if not class_names or classifier.classes is None:
        return labels
    names = dict(enumerate(map(str, class_names)))
    return [names.get(label) if isinstance(label, int) else label for label in labels]


def _find_class_names(source: Any) -> Sequence[Any] | None:
    """Return the ``classes`` of the dataset inside any loaders, subsets and concatenations."""
    if isinstance(source, DataLoader | Subset):
        return _find_class_names(source.dataset)
    if not isinstance(source, ConcatDataset):
        return getattr(source, "classes", None)
    first, *others = map(_find_class_names, source.datasets)
    if any(names != first for names in others):
        raise ShapevalError("The parts of the ConcatDataset have different classes, so its labels are ambiguous.")
    return first


def _unwrap_source(source: Any) -> Any:
    if hasattr(source, "test_dataloader"):
        loader_names = {
            name
            for name in ("test_dataloader", "val_dataloader")
            if not getattr(source, name).__qualname__.startswith("DataHooks.")  # Lightning's default raises.
        }
        if not loader_names:
            raise ShapevalError(f"{type(source).__name__} has neither test_dataloader nor val_dataloader.")
        has_test_loader = "test_dataloader" in loader_names
        source.prepare_data()
        source.setup("test" if has_test_loader else "validate")
        source = source.test_dataloader() if has_test_loader else source.val_dataloader()
    if isinstance(source, DataLoader) and source.collate_fn is default_collate:
        sampler = source.batch_sampler.sampler if type(source.batch_sampler) is BatchSampler else None
        if type(sampler) in (SequentialSampler, RandomSampler):  # The loader adds nothing, and its order may be random.
            return source.dataset
    if not isinstance(source, DataLoader | Dataset):
        raise ShapevalError(f"Expected one DataLoader, but got a {type(source).__name__}. Pass the one to evaluate.")
    return source


def _read_stream(source: Any, limit: int | None) -> list[BatchFields]:
    def split_elements(batch: Any) -> list[BatchFields]:
        fields = split_batch(batch)
        if not isinstance(source, DataLoader) or getattr(fields.images, "ndim", 4) != 4:
            return [fields]
        return [
            BatchFields(*(None if field is None else field[row] for field in fields))
            for row in range(len(fields.images))
        ]

    elements = []
    byte_count = 0
    for element in islice((element for batch in source for element in split_elements(batch)), limit):
        elements.append(element)
        byte_count += getattr(element.images, "nbytes", 0)
        if byte_count > MAX_STREAMED_BYTES:
            raise ShapevalError(
                f"The stream exceeds {MAX_STREAMED_BYTES >> 30} GiB after {len(elements):,} images. "
                "Pass limit, or a map-style Dataset."
            )
    return elements


def _make_unique_names(names: list[Any]) -> list[str]:
    """Drop the directories that all absolute paths share, and number the names that repeat."""
    texts = make_relative_names([str(name.item() if isinstance(name, Tensor) else name) for name in names])
    counts = Counter(texts)
    return [text if counts[text] == 1 else f"{text} ({index})" for index, text in enumerate(texts)]
