"""Oxford-IIIT Pets (Parkhi, Vedaldi, Zisserman and Jawahar)."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from shapeval.data.image_files import ImageFileItem
from shapeval.data.items import Item, Split, split_train_val
from shapeval.data.public_datasets import PublicDataset
from shapeval.errors import ShapevalError, summarize_error
from shapeval.images import open_image

BASE_URL = "https://www.robots.ox.ac.uk/~vgg/data/pets/"
MD5_CHECKSUMS = {
    "images.tar.gz": "5c4f3ee8e5d25df40f4fd59a7f44e54c",
    "annotations.tar.gz": "95a8c909bbe2e81eed6a22bccdf3f68f",
}
TRIMAP_FOREGROUND = 1
TRIMAP_BORDER = 3


class Pets(PublicDataset):
    """Read Oxford-IIIT Pets. An eighth of trainval is the val split, and a trimap's border is part of the object.

    Example:
        >>> data = Pets("data", download=True).with_split_settings(seed=0, training=True)  # doctest: +SKIP
    """

    cache_name = "Pets"
    directory_name = "oxford-iiit-pet"
    required_paths = ("images", "annotations/trainval.txt", "annotations/test.txt")
    mask_directory = "annotations/trimaps"
    download_instructions = (
        f"Extract images.tar.gz and annotations.tar.gz from {BASE_URL} there, or set --data.download true."
    )

    @property
    def class_names(self) -> list[str]:
        """The breeds in the annotation lists, ordered by class ID."""
        breeds = {
            class_id: _parse_breed(stem)
            for class_ids in self._annotation_lists.values()
            for stem, class_id in class_ids.items()
        }
        return [breeds[class_id] for class_id in sorted(breeds)]

    def items(self, split: Split) -> Sequence[Item]:
        stems = self._annotation_lists["test" if split == "test" else "trainval"]
        items = [self.create_item(f"images/{stem}.jpg", _parse_breed(stem)) for stem in stems]
        return items if split == "test" else split_train_val(items, self.seed)[split]

    def read_object_mask(self, item: ImageFileItem) -> np.ndarray:
        trimap = open_image(self.directory / self.mask_directory / f"{item.path.stem}.png")
        return np.isin(np.asarray(trimap.getchannel(0)), (TRIMAP_FOREGROUND, TRIMAP_BORDER))

    def download_files(self, directory: Path) -> None:
        from torchvision.datasets import utils

        for file_name, md5 in MD5_CHECKSUMS.items():
            utils.download_and_extract_archive(f"{BASE_URL}data/{file_name}", directory, md5=md5)

    @cached_property
    def _annotation_lists(self) -> dict[str, dict[str, int]]:
        """The official lists ``trainval`` and ``test``. Each maps a file stem to its class ID."""
        directory = self.directory / "annotations"
        return {name: _read_annotation_list(directory / f"{name}.txt") for name in ("trainval", "test")}


def _read_annotation_list(path: Path) -> dict[str, int]:
    try:
        rows = [line.split() for line in path.read_text("utf-8").splitlines() if line.strip() and line[0] != "#"]
        return {stem: int(class_id) for stem, class_id, *_ in rows}
    except (OSError, ValueError) as error:
        raise ShapevalError(f"Cannot read the annotation list '{path}': {summarize_error(error)}") from error


def _parse_breed(stem: str) -> str:
    """Convert ``great_pyrenees_1`` to ``Great Pyrenees``."""
    return stem.rpartition("_")[0].replace("_", " ").title()
