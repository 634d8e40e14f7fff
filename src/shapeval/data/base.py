"""The base class of all datasets: listing, sample selection and the reference set."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from shapeval.classifier import Classifier, ClassIndex, Preprocessing
from shapeval.data.items import SPLITS, Item, SampleLoadFailure, Split, interleave_classes, shuffle_by_hash
from shapeval.data.labels import match_labels
from shapeval.errors import ShapevalError
from shapeval.options import describe_class
from shapeval.reference import Reference
from shapeval.sample import Sample

DEFAULT_PREPROCESSING = Preprocessing(mean=(0.0,), std=(1.0,))
"""RGB at the file's own size."""
MAX_LIMIT = 10_000_000
MAX_BATCH_SIZE = 65_536
MAX_WORKERS = 256


class Data(ABC):
    """Describe a dataset. A subclass implements :meth:`items` and :meth:`read`.

    An instance is not modified after construction. :meth:`with_split_settings` and :meth:`with_preprocessing` return
    configured copies, and :class:`ImageDataModule` builds the loaders.

    Args:
        limit: The number of test images to explain: a seeded sample that is balanced across the classes. The sample of
            a larger limit contains that of a smaller one. At most 10,000,000.
        batch_size: The number of images per batch, for training and accuracy. At most 65,536.
        workers: The number of DataLoader worker processes. At most 256.

    Raises:
        ShapevalError: If an option is out of range.

    Example:
        >>> class Greys(Data):
        ...     def items(self, split):
        ...         return [Item(f"{split}-{label}", label) for label in ("black", "white")]
        ...
        ...     def read(self, item):
        ...         return Sample(item.name, torch.full((3, 8, 8), float(item.label == "white")), label=item.label)
        >>> Greys().with_split_settings(seed=0, training=True).class_names
        ['black', 'white']
    """

    cache_name: ClassVar[str]
    """The name of a built-in class in a run's identity. It stays when the class is renamed."""
    reference_size: ClassVar[int] = 32
    """The maximum number of images in the reference set."""
    mdp_cell_size: ClassVar[int] = 16
    """The default side length of the cells of ``mdp-cell``, in pixels."""
    random_flip: ClassVar[bool] = False
    """Whether training flips images horizontally at random."""
    is_thread_safe = True
    """Whether a built-in class may be read from several threads."""
    requires_labels = True
    """Whether training uses only labelled images. :meth:`with_optional_labels` clears it."""

    def __init__(self, limit: int | None = None, batch_size: int = 32, workers: int = 0) -> None:
        require_in_range("limit", limit, 1, MAX_LIMIT)
        require_in_range("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        require_in_range("workers", workers, 0, MAX_WORKERS)
        self.limit = limit
        self.batch_size = batch_size
        self.workers = workers
        self.seed = 0
        self.training = False
        self.preprocessing = DEFAULT_PREPROCESSING
        self._excluded_names: Collection[str] = ()
        self._ordered_items: list[Item] | None = None
        self._item_cache: dict[Split, Sequence[Item]] = {}

    @abstractmethod
    def items(self, split: Split) -> Sequence[Item]:
        """List a split without reading its images.

        Args:
            split: ``train``, ``val`` or ``test``.

        Returns:
            Items with unique names. They may depend on ``self.seed`` and ``self.training``.
        """

    @abstractmethod
    def read(self, item: Any) -> Sample:
        """Read an item as the input of a model with ``self.preprocessing``.

        Args:
            item: An element of :meth:`items`.

        Returns:
            A sample with the item's name. :func:`shapeval.images.load_sample` builds one from a file.

        Raises:
            ShapevalError: If the item is unreadable. The job records the failure and continues.
        """

    def read_pixels(self, item: Any) -> Tensor:
        """Read only the ``(C, H, W)`` image, for training, accuracy and the reference set."""
        return self.read(item).image

    def with_split_settings(self, seed: int, training: bool) -> Self:
        """List and validate the splits that a job needs. This requires no model.

        Args:
            seed: The seed of the splits, the sample selection and the reference set.
            training: Whether the job trains, and therefore needs all three splits.

        Returns:
            A copy with these settings.

        Raises:
            ShapevalError: If a required split is empty, or training has fewer than two classes.
        """
        data = copy.copy(self)
        data.seed = seed
        data.training = training
        data._item_cache = {}
        data._ordered_items = None
        data._validate_splits()
        return data

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """Return a copy that reads images for a model with this ``preprocessing``. It reuses the listed items."""
        data = copy.copy(self)
        data.preprocessing = preprocessing
        return data

    def with_optional_labels(self) -> Self:
        """Return a copy for training a learned explainer, which also uses images without a label."""
        data = copy.copy(self)
        data.requires_labels = False
        return data

    def get_training_items(self, split: Split) -> list[Item]:
        """Return the items of ``split`` that training can use."""
        return [item for item in self.get_items(split) if item.label is not None or not self.requires_labels]

    def without_test_items(self, names: Collection[str]) -> Self:
        """Return a copy whose :meth:`select_test_items` omits the items with these ``names``."""
        data = copy.copy(self)
        data._excluded_names = names
        data._ordered_items = None
        return data

    def get_items(self, split: Split) -> Sequence[Item]:
        """Return the cached result of :meth:`items`.

        Raises:
            ShapevalError: If two items have the same name.
        """
        if split not in self._item_cache:
            items = self.items(split)
            names = set()
            for item in items:
                if item.name in names:
                    raise ShapevalError(
                        f"{type(self).__name__}.items('{split}') lists the name '{item.name}' twice. "
                        "Give each item a unique name."
                    )
                names.add(item.name)
            self._item_cache[split] = items
        return self._item_cache[split]

    @property
    def class_names(self) -> list[str] | None:
        """The class names in the output order of a model trained on this data, or None without labels."""
        labels = {item.label for split in SPLITS for item in self.get_items(split) if item.label is not None}
        return sorted(labels) or None

    @property
    def output_names(self) -> list[str] | None:
        """The class names if the user has listed them in the order of a model's outputs, otherwise None."""
        return None

    def match_classes(self, classes: ClassIndex) -> dict[str, int]:
        """Match the labels to a model's classes by name.

        Args:
            classes: The model's classes.

        Returns:
            The class index of each label that the model has.

        Raises:
            ShapevalError: If a label is ambiguous, or seems to misname one of ``classes``.
        """
        return match_labels(self.class_names or (), classes)

    def get_model_defaults(self) -> dict[str, Any]:
        """Return the arguments of :func:`shapeval.load` that this data implies for a model trained on it."""
        return {}

    def build_generator(self) -> Classifier:
        """Build the model ``generator``: the function that assigned the labels.

        Raises:
            ShapevalError: If the data is not synthetic.
        """
        raise ShapevalError(
            f"{type(self).__name__} has no generator. --model.name generator requires --data SHAPEval or --data Task."
        )

    def identity(self) -> dict[str, Any]:
        """Return the JSON values that a resumed run must match. They exclude the data's location and ``limit``."""
        description = describe_class(type(self))
        return {"name": description.pop("class").lower()} | description

    def select_test_items(self) -> list[Item]:
        """Return the items to explain: up to ``limit`` test items, round-robin by class."""
        if self._ordered_items is None:
            items = [item for item in self.get_items("test") if item.name not in self._excluded_names]
            self._ordered_items = interleave_classes(items, self.seed)
        return self._ordered_items[: self.limit]

    def list_reference_candidates(self) -> list[Item]:
        """Return the items in the order in which the reference set takes them."""
        return shuffle_by_hash(self.get_items("train") or self.get_items("test"), self.seed, "reference")

    def build_reference(
        self, on_failure: Callable[[SampleLoadFailure], None] | None = None, items: Sequence[Item] | None = None
    ) -> Reference:
        """Build the reference set from a seeded sample of the training split or, if that is empty, the test split.

        Args:
            on_failure: Called for each unreadable item, which is skipped.
            items: The candidates. The default is :meth:`list_reference_candidates`.

        Returns:
            Up to ``reference_size`` images and their mean colour. If their sizes differ, only the colour.

        Raises:
            ShapevalError: If no image is readable.
        """
        images: list[Tensor] = []
        last_error = ""
        for item in items or self.list_reference_candidates():
            try:
                images.append((self.read_pixels(item) * 255).round() / 255)
            except ShapevalError as error:
                last_error = str(error)
                if on_failure is not None:
                    on_failure(SampleLoadFailure(item.name, last_error))
            if len(images) == self.reference_size:
                break
        if not images:
            raise ShapevalError(f"No image is readable. {last_error}")
        if len({image.shape for image in images}) > 1:
            mean_colour = torch.stack([image.mean((1, 2)) for image in images]).mean(0)
            return Reference(mean_colour, cell=self.mdp_cell_size)
        return Reference.from_images(torch.stack(images), self.mdp_cell_size)

    def _validate_splits(self) -> None:
        required_splits: Sequence[Split] = ("test",)
        hint = ""
        if self.training:
            class_names = self.class_names or []
            if len(class_names) < 2 and self.requires_labels:
                raise ShapevalError(
                    f"Training requires labelled images of at least two classes, but the classes are {class_names}. "
                    "Put each class in its own subdirectory."
                )
            required_splits = SPLITS
            hint = " Training requires at least three images of a class."
        for split in required_splits:
            if not (self.get_items(split) if split == "test" else self.get_training_items(split)):
                raise ShapevalError(f"{type(self).__name__} has no images for its {split} split.{hint}")


def require_in_range(name: str, value: float | None, minimum: int, maximum: int) -> None:
    """Raise ShapevalError if the data's option ``name`` is NaN or outside the inclusive range. None is accepted."""
    if value is not None and not minimum <= value <= maximum:
        raise ShapevalError(f"data.{name} must be at least {minimum} and at most {maximum:,}, but got {value}.")
