"""PyTorch datasets and a DataLoader that report unreadable items instead of raising."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from shapeval.data.items import Item, SampleLoadFailure, derive_seed
from shapeval.errors import ShapevalError
from shapeval.sample import Sample


@dataclass
class LoadResult:
    """The output of a worker process, which can report failures only through its result.

    Attributes:
        pairs: ``(pixels, class index)`` pairs: single images before collation, batches after it.
        failures: The items that could not be read.
    """

    pairs: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    failures: list[SampleLoadFailure] = field(default_factory=list)


class SampleDataset(Dataset):
    """Read the samples to explain, and compute their hashes in the reading thread or process."""

    def __init__(self, items: Sequence[Item], read_sample: Callable[[Item], Sample]) -> None:
        self.items = items
        self.read_sample = read_sample

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Sample | SampleLoadFailure:
        item = self.items[index]
        try:
            sample = self.read_sample(item)
        except ShapevalError as error:
            return SampleLoadFailure(item.name, str(error))
        # Both are cached properties.
        _ = sample.digest
        _ = sample.annotations
        return sample


class LabelledDataset(Dataset):
    """Read ``(pixels, class index)`` pairs. ``class_indices`` has one entry per item."""

    def __init__(
        self, items: Sequence[Item], class_indices: Sequence[int], read_pixels: Callable[[Item], Tensor]
    ) -> None:
        self.items = items
        self.class_indices = class_indices
        self.read_pixels = read_pixels

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> LoadResult:
        item = self.items[index]
        try:
            return LoadResult(pairs=[(self.read_pixels(item), torch.tensor(self.class_indices[index]))])
        except ShapevalError as error:
            return LoadResult(failures=[SampleLoadFailure(item.name, str(error))])


class TrainingDataset(Dataset):
    """Add seeded flips to ``dataset``, and replace an unreadable item by the next readable one.

    The replacement gives every rank the same number of steps. The keys come from :class:`EpochSampler`.
    """

    def __init__(self, dataset: LabelledDataset, seed: int, random_flip: bool) -> None:
        self.dataset = dataset
        self.seed = seed
        self.random_flip = random_flip

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, key: tuple[int, int]) -> LoadResult:
        index, epoch = key
        result = LoadResult()
        for offset in range(len(self)):
            attempt = self.dataset[(index + offset) % len(self)]
            result.failures += attempt.failures
            if attempt.pairs:
                result.pairs = attempt.pairs
                break
        if self.random_flip and derive_seed(self.seed, "flip", epoch, index) % 2:
            result.pairs = [(pixels.flip(-1), class_index) for pixels, class_index in result.pairs]
        return result


class EpochSampler(DistributedSampler):
    """Yield ``(index, epoch)``, so that flips do not depend on the number of workers or on resuming."""

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return ((index, self.epoch) for index in super().__iter__())


def collate_by_shape(results: list[LoadResult]) -> LoadResult:
    """Stack the images into one batch per shape. Shapes differ only if the model has no input size."""
    collated = LoadResult()
    pairs_by_shape = defaultdict(list)
    for result in results:
        collated.failures += result.failures
        for pixels, class_index in result.pairs:
            pairs_by_shape[pixels.shape].append((pixels, class_index))
    for pairs in pairs_by_shape.values():
        images, class_indices = zip(*pairs, strict=True)
        collated.pairs.append((torch.stack(images), torch.stack(class_indices)))
    return collated


def collate_unchanged(sample: Any) -> Any:
    """Return ``sample`` as it is. Unlike a lambda, this function can be pickled for a spawned worker."""
    return sample


def silence_transfer_errors(worker_id: int) -> None:
    """Stop a worker from printing a traceback when its parent is interrupted while it receives a tensor.

    In a worker, only multiprocessing's file descriptor server calls ``sys.excepthook``.
    """
    sys.excepthook = lambda *_: None


class SkippingDataLoader(DataLoader):
    """Yield ``(pixels, class indices)`` batches, and skip unreadable items.

    Args:
        dataset: The dataset. With a :class:`TrainingDataset`, every step must produce exactly one batch.
        on_failure: Called in the main process for each unreadable item.
        **kwargs: Further arguments of ``DataLoader``.
    """

    def __init__(
        self, dataset: LabelledDataset | TrainingDataset, on_failure: Callable[[SampleLoadFailure], None], **kwargs: Any
    ) -> None:
        kwargs["collate_fn"] = collate_by_shape
        super().__init__(dataset, **kwargs)
        self.on_failure = on_failure

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:  # type: ignore[override]
        for result in super().__iter__():
            for failure in result.failures:
                self.on_failure(failure)
            if isinstance(self.dataset, TrainingDataset):
                _validate_training_batch(result)
            yield from result.pairs


def _validate_training_batch(result: LoadResult) -> None:
    if not result.pairs:
        raise ShapevalError(f"No training image is readable. {result.failures[0].reason}")
    if len(result.pairs) > 1:
        shapes = [tuple(pixels.shape[1:]) for pixels, _ in result.pairs]
        raise ShapevalError(
            f"The training images differ in shape, for example {shapes[0]} and {shapes[1]}. Set --model.size."
        )
