"""The LightningDataModule that builds the loaders of a dataset for one model."""

from typing import Any

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader

from shapeval.classifier import ClassIndex
from shapeval.data.base import Data
from shapeval.data.items import SampleLoadFailure, Split, derive_seed
from shapeval.data.loaders import (
    EpochSampler,
    LabelledDataset,
    SampleDataset,
    SkippingDataLoader,
    TrainingDataset,
    collate_unchanged,
    silence_transfer_errors,
)
from shapeval.data.prefetch import PrefetchLoader
from shapeval.errors import ShapevalError
from shapeval.options import is_plugin
from shapeval.sample import Sample

NO_LABEL = -1
"""The class index of an image without a label among the model's classes, if the data does not require labels."""


class ImageDataModule(LightningDataModule):
    """Load a dataset for training, accuracy and explanation.

    Args:
        data: The dataset, configured with its split settings and the model's preprocessing.
        classes: The model's classes. Labels are matched to them by :meth:`Data.match_classes`.
            With None, no label is matched.
        prefetch_count: The number of samples that the test loader reads ahead on a thread pool. It applies to built-in
            datasets with ``workers=0``. A user's ``read`` is never called from a thread.

    Raises:
        ShapevalError: If ``prefetch_count`` is below 1, or a label misnames one of ``classes``.

    Example:
        >>> from shapeval.data import SHAPEval
        >>> datamodule = ImageDataModule(SHAPEval(limit=2), ClassIndex(["dark", "bright"]))
        >>> [sample.name for sample in datamodule.test_dataloader()]
        ['ramp', 'shuffle-1']
    """

    def __init__(self, data: Data, classes: ClassIndex | None, prefetch_count: int = 1) -> None:
        super().__init__()
        if prefetch_count < 1:
            raise ShapevalError(f"prefetch_count must be at least 1, but got {prefetch_count}.")
        self.data = data
        self.prefetch_count = prefetch_count
        self.skipped: dict[str, str] = {}
        """The error message of each item that the labelled loaders have skipped, by name."""
        self._label_indices = {} if classes is None else data.match_classes(classes)

    def get_label_index(self, label: str | None) -> int | None:
        """Return the model's index of ``label``, or None if the model lacks that class."""
        return None if label is None else self._label_indices.get(label)

    def record_failure(self, failure: SampleLoadFailure) -> None:
        """Add an unreadable item to ``skipped``."""
        self.skipped[failure.name] = failure.reason

    def build_labelled_loader(self, split: Split) -> DataLoader:
        """Build a loader over all labelled items of ``split``. It is not sharded across ranks.

        Returns:
            A loader of ``(pixels, class indices)`` batches. Unreadable items are added to ``skipped``.

        Raises:
            ShapevalError: If the data's classes do not match the model's.
        """
        return self._build_batch_loader(self._build_labelled_dataset(split))

    def train_dataloader(self) -> DataLoader:
        """Build the loader of this rank's shuffled shard of the training split."""
        data = self.data
        dataset = TrainingDataset(self._build_labelled_dataset("train"), data.seed, data.random_flip)
        rank, world_size = self._get_rank_and_world_size()
        sampler = EpochSampler(dataset, world_size, rank, seed=derive_seed(data.seed, "epochs") % 2**32)
        return self._build_batch_loader(dataset, sampler=sampler, persistent_workers=data.workers > 0)

    def val_dataloader(self) -> DataLoader:
        """Build the loader of the validation split, which every rank reads in full."""
        return self.build_labelled_loader("val")

    def test_dataloader(self) -> DataLoader | PrefetchLoader:
        """Build the loader of this rank's items to explain. It yields one ``Sample`` or failure at a time."""
        data = self.data
        rank, world_size = self._get_rank_and_world_size()
        dataset = SampleDataset(data.select_test_items()[rank::world_size], data.read)
        if data.workers == 0 and not is_plugin(type(data)) and data.is_thread_safe:
            return PrefetchLoader(dataset, self.prefetch_count)
        options: dict[str, Any] = {"collate_fn": collate_unchanged, "worker_init_fn": silence_transfer_errors}
        return DataLoader(dataset, batch_size=None, num_workers=data.workers, **options)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Move labelled batches to ``device``. Samples stay on the CPU, and the evaluator moves what it needs."""
        if isinstance(batch, Sample | SampleLoadFailure):
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def _build_labelled_dataset(self, split: Split) -> LabelledDataset:
        items = self.data.get_training_items(split)
        class_indices = []
        for item in items:
            class_index = self.get_label_index(item.label)
            if class_index is None and self.data.requires_labels:
                raise ShapevalError(
                    f"The data's class '{item.label}' does not match exactly one of the model's classes, so the "
                    "labels cannot be used. Set --model.class_names."
                )
            class_indices.append(NO_LABEL if class_index is None else class_index)
        return LabelledDataset(items, class_indices, self.data.read_pixels)

    def _build_batch_loader(self, dataset: LabelledDataset | TrainingDataset, **options: Any) -> DataLoader:
        return SkippingDataLoader(
            dataset, self.record_failure, batch_size=self.data.batch_size, num_workers=self.data.workers, **options
        )

    def _get_rank_and_world_size(self) -> tuple[int, int]:
        if self.trainer is None:
            return 0, 1
        return self.trainer.global_rank, self.trainer.world_size
