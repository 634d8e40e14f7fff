"""ImageNet-S50 (Gao et al.): 50 ImageNet classes with segmentations."""

import re
from collections.abc import Sequence

import numpy as np

from shapeval.data.file_discovery import find_images
from shapeval.data.image_files import ImageFileItem
from shapeval.data.items import Item, Split, split_train_val
from shapeval.data.public_datasets import PublicDataset
from shapeval.errors import ShapevalError
from shapeval.images import open_image

# A mask's class ID is the 1-based index in this list, even if only some of the class directories are present.
WNIDS = re.findall(
    r"n\d+",
    """
    n01443537 n01491361 n01531178 n01644373 n02104029 n02119022 n02123597 n02133161 n02165456 n02281406
    n02325366 n02342885 n02396427 n02483362 n02504458 n02510455 n02690373 n02747177 n02783161 n02814533
    n02859443 n02917067 n02992529 n03014705 n03047690 n03095699 n03197337 n03201208 n03445777 n03452741
    n03584829 n03630383 n03775546 n03791053 n03874599 n03891251 n04026417 n04335435 n04380533 n04404412
    n04447861 n04507155 n04522168 n04557648 n04562935 n04612504 n06794110 n07749582 n07831146 n12998815
    """,
)


class ImageNetS50(PublicDataset):
    """Read ImageNet-S50, labelled by wnid. Its validation images are the test split, and train is optional.

    Example:
        >>> data = ImageNetS50("data", limit=50).with_split_settings(seed=0, training=False)  # doctest: +SKIP
    """

    cache_name = "ImageNetS50"
    directory_name = "ImageNetS50"
    required_paths = ("validation",)
    mask_directory = "validation-segmentation"
    download_instructions = (
        "ImageNet requires an account, so it cannot be downloaded automatically. Get it from https://image-net.org, "
        "and build that directory with the scripts and masks of https://github.com/LUSSeg/ImageNet-S."
    )

    def items(self, split: Split) -> Sequence[Item]:
        if split == "test":
            return self._list_subdirectory("validation")
        items = self._list_subdirectory("train") if (self.directory / "train").is_dir() else []
        return split_train_val(items, self.seed)[split]

    def read_object_mask(self, item: ImageFileItem) -> np.ndarray:
        """Select the pixels of the item's own class. Other classes and the ignore label are background."""
        wnid = str(item.label)
        path = self.directory / self.mask_directory / wnid / f"{item.path.stem}.png"
        colours = np.asarray(open_image(path).convert("RGB"), dtype=np.int32)
        class_ids = colours[..., 0] + 256 * colours[..., 1]
        return class_ids == 1 + WNIDS.index(wnid)

    def _list_subdirectory(self, subdirectory: str) -> list[ImageFileItem]:
        names = find_images(self.directory / subdirectory)
        items = [self.create_item(f"{subdirectory}/{name}", name.partition("/")[0]) for name in names]
        for item in items:
            if item.label not in WNIDS:
                raise ShapevalError(
                    f"'{item.path}' is not in a directory named after one of ImageNet-S50's wnids. Move or remove it."
                )
        return items
