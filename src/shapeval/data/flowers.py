"""Flowers-102 (Nilsback and Zisserman)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shapeval.data.image_files import ImageFileItem
from shapeval.data.items import Item, Split
from shapeval.data.public_datasets import PublicDataset
from shapeval.errors import ShapevalError, summarize_error
from shapeval.images import read_image

BASE_URL = "https://www.robots.ox.ac.uk/~vgg/data/flowers/102/"
MD5_CHECKSUMS = {
    "102flowers.tgz": "52808999861908f626f3c1f4e79d11fa",
    "imagelabels.mat": "e0620be6f572b9609742df49c70aed4d",
    "setid.mat": "a5357ecc9cb78c4bef273ce3793fc85c",
}
SEGMENTATION_ARCHIVE = "102segmentations.tgz"
SPLIT_KEYS = {"train": "trnid", "val": "valid", "test": "tstid"}
BACKGROUND_COLOUR = (0, 0, 254)
MAX_BACKGROUND_DISTANCE = 150


class Flowers(PublicDataset):
    """Read Flowers-102 in its official splits, with torchvision's class names.

    Example:
        >>> data = Flowers("data", download=True).with_split_settings(seed=0, training=True)  # doctest: +SKIP
    """

    cache_name = "Flowers"
    directory_name = "flowers-102"
    required_paths = ("jpg", "imagelabels.mat", "setid.mat")
    mask_directory = "segmim"
    download_instructions = (
        f"Put imagelabels.mat and setid.mat from {BASE_URL} there and extract 102flowers.tgz and "
        f"{SEGMENTATION_ARCHIVE} beside them, or set --data.download true."
    )

    @property
    def class_names(self) -> list[str]:
        from torchvision.datasets import Flowers102

        return list(Flowers102.classes)

    def items(self, split: Split) -> Sequence[Item]:
        class_names = self.class_names
        class_ids = self._read_mat_array("imagelabels.mat", "labels")  # Class and image IDs start at 1.
        image_ids = sorted(self._read_mat_array("setid.mat", SPLIT_KEYS[split]))
        return [
            self.create_item(f"jpg/image_{image_id:05}.jpg", class_names[class_ids[image_id - 1] - 1])
            for image_id in image_ids
        ]

    def read_object_mask(self, item: ImageFileItem) -> np.ndarray:
        """Extract the mask from a segmentation, which is a JPEG of the image with a blue background.

        A threshold that tolerates JPEG artifacts would also remove blue petals. A pixel is therefore background only
        if it is also closer to the background colour than to the original image.
        """
        segmentation = read_image(self.directory / self.mask_directory / item.path.name.replace("image", "segmim"))
        image = read_image(item.path).resize(segmentation.size)
        colours = np.asarray(segmentation, dtype=np.float32)
        background_distance = np.linalg.norm(colours - np.asarray(BACKGROUND_COLOUR), axis=-1)
        image_distance = np.linalg.norm(colours - np.asarray(image), axis=-1)
        return background_distance > np.minimum(image_distance, MAX_BACKGROUND_DISTANCE)

    def download_files(self, directory: Path) -> None:
        from torchvision.datasets import utils

        for file_name, md5 in MD5_CHECKSUMS.items():
            download = utils.download_and_extract_archive if file_name.endswith(".tgz") else utils.download_url
            download(BASE_URL + file_name, directory, md5=md5)
        if self.masks:
            # This archive has no checksum, so torchvision would accept a partial file from an interrupted download.
            (directory / SEGMENTATION_ARCHIVE).unlink(missing_ok=True)
            utils.download_and_extract_archive(BASE_URL + SEGMENTATION_ARCHIVE, directory)

    def _read_mat_array(self, file_name: str, key: str) -> list[int]:
        from scipy.io import loadmat

        path = self.directory / file_name
        try:
            return loadmat(path)[key].flatten().tolist()
        except Exception as error:  # SciPy raises many exception types on corrupt files.
            raise ShapevalError(f"Cannot read '{key}' from '{path}': {summarize_error(error)}") from error
