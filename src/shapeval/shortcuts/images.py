"""Random access to the images of a search, none of which is kept in memory."""

from collections.abc import Iterable

import torch

from shapeval.data import Data, Item, SampleLoadFailure
from shapeval.data.loaders import SampleDataset
from shapeval.data.prefetch import PrefetchLoader
from shapeval.errors import ShapevalError
from shapeval.hashing import hash_json
from shapeval.options import is_plugin
from shapeval.sample import Sample
from shapeval.seeding import seed_global_rng


class ImageReader:
    """Read the test items of ``data`` by their index.

    Attributes:
        items: The items, in their seeded order.
        example: The first readable sample.
        image_size: The ``(height, width)`` of every image.

    Raises:
        ShapevalError: If no image is readable.
    """

    def __init__(self, data: Data) -> None:
        self.items = data.select_test_items()
        self._data = data
        self._uses_threads = data.is_thread_safe and not is_plugin(type(data))
        reason = ""
        for index in range(len(self.items)):
            sample = self.try_read_samples([index])[0]
            if isinstance(sample, Sample):
                self.example = sample
                self.image_size = sample.image.shape[1], sample.image.shape[2]
                return
            reason = sample.reason
        raise ShapevalError(f"No image is readable. {reason}")

    def try_read_samples(self, indices: Iterable[int]) -> list[Sample | SampleLoadFailure]:
        """Return the sample or the failure for each index."""
        dataset = SampleDataset([self.items[index] for index in indices], self._read_item)
        if self._uses_threads:
            return list(PrefetchLoader(dataset, torch.get_num_threads()))
        return [dataset[index] for index in range(len(dataset))]

    def read_samples(self, expected_digests: dict[int, str]) -> list[Sample]:
        """Read the samples at the keys of ``expected_digests``, or raise if one no longer has its digest."""
        samples = []
        for sample, digest in zip(self.try_read_samples(expected_digests), expected_digests.values(), strict=True):
            if not isinstance(sample, Sample) or sample.digest != digest:
                raise ShapevalError(f"The image '{sample.name}' changed during the search. Repeat the search.")
            samples.append(sample)
        return samples

    def _read_item(self, item: Item) -> Sample:
        if self._uses_threads:
            sample = self._data.read(item)
        else:
            with seed_global_rng(self._data.seed, torch.device("cpu")):  # A user's read() may augment at random.
                sample = self._data.read(item)
        return Sample(sample.name, sample.image, label=sample.label, mask=sample.mask)


def hash_samples(samples: list[Sample | SampleLoadFailure]) -> str:
    """Hash the names, pixels, labels and masks, or the reasons of failure."""
    return hash_json(
        [
            (sample.name, sample.digest, sample.annotations) if isinstance(sample, Sample) else vars(sample)
            for sample in samples
        ]
    )
