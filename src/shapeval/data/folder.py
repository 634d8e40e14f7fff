"""A user's own directory of images."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, Self

import numpy as np

from shapeval.classifier.preprocessing import Preprocessing, validate_value_range
from shapeval.data.boxes import BoxIndex
from shapeval.data.file_discovery import escape_file_name, find_images, require_path
from shapeval.data.image_files import ImageFileData, ImageFileItem
from shapeval.data.items import Item, Split, split_stratified, split_train_val
from shapeval.data.label_table import TABLE_SUFFIXES, read_label_table
from shapeval.data.masks import read_mask_file, validate_mask_values
from shapeval.data.split_directories import find_split_directories
from shapeval.errors import ShapevalError
from shapeval.images.decoding import decode_image
from shapeval.images.regions import align_regions
from shapeval.loading import read_class_names
from shapeval.sample import Sample
from shapeval.text import make_relative_names

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TableItem(ImageFileItem):
    """A row of a CSV file, which may name its own mask."""

    mask_path: Path | None


class Folder(ImageFileData):
    """Read a directory of images: flat or with one subdirectory per class, optionally below train, val and test.

    Args:
        root: The directory, one image, or a CSV file with the columns path and label, and optionally split and mask.
            Without splits, training splits it 70/10/20 and evaluation uses all of it.
        masks: A directory of object masks with the same relative paths as the images, and any image extension. Nonzero
            pixels are the object, unless mask_values is set.
        class_names: A list, or a text file with one name per line. It sets the order of the classes, and names the
            subdirectories that are numbered from 0.
        files: Image files and directories, in place of root.
        mask_values: The values of the object in the masks: grey levels or palette indices, such as [1, 3] for a
            trimap, or colours, such as [[255, 0, 0]].
        value_range: The stored values of black and white, such as [0, 4095] for 12-bit scans. Values beyond them are
            clipped. By default, the range of the checkpoint or of each file.
        boxes: A COCO JSON file, or a directory of Pascal VOC or YOLO files. An image's boxes are its object mask.
        regions: A directory of label images, laid out as masks. They replace the superpixels of lime and kernel-shap,
            and the boxes of shap-*.

    Raises:
        ShapevalError: If ``mask_values`` or ``value_range`` is invalid. On listing, if a path does not exist or has
            no images, no mask matches an image, or a subdirectory is not in ``class_names``.

    Example:
        >>> data = Folder("photos", masks="masks", limit=20).with_split_settings(0, training=False)  # doctest: +SKIP
        >>> sample = data.read(data.select_test_items()[0])  # doctest: +SKIP
    """

    cache_name = "Folder"

    def __init__(
        self,
        root: str | None = None,
        masks: str | None = None,
        class_names: list[str] | str | None = None,
        files: list[str] | None = None,
        mask_values: list[int | list[int]] | None = None,
        value_range: list[float] | None = None,
        boxes: str | None = None,
        regions: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if masks is not None and boxes is not None:
            raise ShapevalError(f"Set data.masks or data.boxes, not both. Got masks='{masks}' and boxes='{boxes}'.")
        self.boxes = boxes
        self.regions = regions
        self._is_table = root is not None and Path(root).suffix.lower() in TABLE_SUFFIXES
        if mask_values is not None:
            validate_mask_values(mask_values)
            if masks is None and not self._is_table:
                raise ShapevalError(f"data.mask_values is {mask_values}, but there are no masks. Set --data.masks.")
        self.root = root
        self.masks = masks
        self.files = files
        self.mask_values = mask_values
        self.value_range = validate_value_range(value_range)
        self._class_names_option = class_names
        self.preprocessing = replace(self.preprocessing, value_range=self.value_range)

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        value_range = self.value_range or preprocessing.value_range
        return super().with_preprocessing(replace(preprocessing, value_range=value_range))

    def get_model_defaults(self) -> dict[str, Any]:
        return {} if self.value_range is None else {"value_range": self.value_range}

    @property
    def output_names(self) -> list[str] | None:
        return self._explicit_class_names

    @property
    def class_names(self) -> list[str] | None:
        return self._explicit_class_names or super().class_names

    def items(self, split: Split) -> Sequence[Item]:
        splits = dict(self._items_by_split_directory)
        if len(splits) == 1:
            all_items = next(iter(splits.values()))
            if self.training:
                return split_stratified(all_items, self.seed)[split]
            return all_items if split == "test" else []
        if "test" not in splits:
            splits["test"] = splits.pop("val")
        if "val" not in splits:  # Early stopping must not use the test images.
            splits = split_train_val(splits["train"], self.seed) | {"test": splits["test"]}
        return splits.get(split, [])

    def read(self, item: ImageFileItem) -> Sample:
        sample = super().read(item)
        if self.regions is not None:
            path = _find_annotation_path(self._region_paths, item.name)
            if path is None:
                raise ShapevalError(f"'{item.name}' has no label image in data.regions '{self.regions}'.")
            sample.regions = align_regions(path, sample)
        return sample

    def read_mask(self, item: ImageFileItem) -> np.ndarray | None:
        if self.boxes is not None:
            return self._box_index.read_mask(item.name, partial(self._read_image_size, item))
        if isinstance(item, TableItem) and item.mask_path is not None:
            return read_mask_file(item.mask_path, self.mask_values)
        if self.masks is None:
            return None
        path = self._find_mask_path(item.name)
        if path is None:
            raise ShapevalError(
                f"'{item.name}' has no mask in data.masks '{self.masks}'. Add one with the same relative path."
            )
        return read_mask_file(path, self.mask_values)

    @cached_property
    def _items_by_split_directory(self) -> dict[Split, list[ImageFileItem]]:
        """The items of each split directory. Without split directories, all items are under one key."""
        sources = self._resolve_sources()
        if self._is_table and sources[0].is_file():
            splits = self._read_table(sources[0])
        elif len(sources) == 1 and sources[0].is_dir():
            splits = self._group_by_split_directory(self._find_images(sources[0]))
        else:
            splits = {"test": self._list_unlabelled_files(sources)}
        names = [item.name for items in splits.values() for item in items]
        if self.masks is not None and not any(map(self._find_mask_path, names)):
            raise ShapevalError(
                f"No file in data.masks '{self.masks}' is named after an image, such as '{names[0]}'. "
                "Give each mask the relative path of its image."
            )
        if self.boxes is not None:
            self._box_index.check_images(names)
        return splits

    def _read_table(self, path: Path) -> dict[Split, list[ImageFileItem]]:
        rows = read_label_table(path)
        labels = self._resolve_labels({_normalize_nfc(row.label) for row in rows if row.label})
        names = make_relative_names([row.name for row in rows])
        splits: dict[Split, list[ImageFileItem]] = {}
        for name, row in zip(names, rows, strict=True):
            label = labels.get(_normalize_nfc(row.label or ""))
            mask_path = None if row.mask is None else path.parent / row.mask
            item = TableItem(name, label, path=path.parent / row.name, mask_path=mask_path)
            splits.setdefault(row.split, []).append(item)
        return splits

    def _read_image_size(self, item: ImageFileItem) -> tuple[int, int]:
        image = decode_image(item.path, self.preprocessing.channels, self.preprocessing.value_range)
        return image.height, image.width

    @cached_property
    def _box_index(self) -> BoxIndex:
        return BoxIndex(require_path(str(self.boxes), "boxes"))

    @cached_property
    def _region_paths(self) -> dict[str, Path]:
        return _index_annotation_files(require_path(str(self.regions), "regions"))

    def _resolve_sources(self) -> list[Path]:
        """Return the distinct paths in ``root`` or ``files``."""
        if self.root is not None and self.files:
            raise ShapevalError(f"Set data.root or data.files, not both. Got files and root='{self.root}'.")
        if self.root is not None:
            return [require_path(str(self.root), "root")]
        if not self.files:
            raise ShapevalError("No images are given. Set --data.root to their directory.")
        paths = [require_path(file, "files") for file in self.files]
        return list({path.absolute(): path for path in paths}.values())

    def _find_images(self, directory: Path) -> dict[str, Path]:
        options = {"masks": self.masks, "regions": self.regions}
        mask_directories = [require_path(path, option) for option, path in options.items() if path is not None]
        if any(map(directory.samefile, mask_directories)):
            raise ShapevalError(
                f"data.masks or data.regions '{directory}' is the image directory. Move them to a separate directory."
            )
        paths = find_images(directory, mask_directories)
        if not paths:
            raise ShapevalError(f"There are no images in '{directory}'. Pass a directory that contains image files.")
        return paths

    def _group_by_split_directory(self, paths: dict[str, Path]) -> dict[Split, list[ImageFileItem]]:
        parts_by_name = {name: name.split("/") for name in paths}
        split_depth, split_directories = _locate_splits(list(parts_by_name.values()))
        splits: dict[Split, dict[str, str | None]] = {}
        ignored_names = []
        for name, parts in parts_by_name.items():
            directories = parts[:-1]
            split: Split = "test"
            if split_directories:
                if parts[split_depth] not in split_directories:
                    ignored_names.append(name)
                    continue
                split = split_directories[parts[split_depth]]
                directories = directories[split_depth + 1 :]
                if len(directories) > 1 and directories[0] == parts[split_depth]:  # An archive's train/train/cat.
                    directories = directories[1:]
            splits.setdefault(split, {})[name] = _normalize_nfc(directories[0]) if directories else None
        if ignored_names:
            logger.warning(
                "Ignoring %d images outside the split directories, such as '%s'.", len(ignored_names), ignored_names[0]
            )
        labels = self._resolve_labels({name for names in splits.values() for name in names.values() if name})
        return {
            split: [
                ImageFileItem(name, labels.get(directory or ""), path=paths[name]) for name, directory in names.items()
            ]
            for split, names in splits.items()
        }

    def _resolve_labels(self, directory_names: set[str]) -> dict[str, str]:
        """Return the label of each class directory. Numbers are either all names or all indices."""
        class_names = self._explicit_class_names
        if class_names is None or directory_names <= set(class_names):
            return {name: name for name in directory_names}
        numbers = {name: int(name) for name in directory_names if name.isdecimal()}
        labels_by_number = {int(name): name for name in class_names if name.isdecimal()}
        if not labels_by_number.keys() >= set(numbers.values()):
            labels_by_number = dict(enumerate(class_names))
        labels = {}
        for name in sorted(directory_names):
            label = labels_by_number.get(numbers[name]) if name in numbers else name
            if label is None or label not in class_names:
                raise ShapevalError(
                    f"The subdirectory '{name}' is neither in data.class_names nor an index below "
                    f"{len(class_names)}. Add it to data.class_names, or rename it."
                )
            labels[name] = label
        return labels

    def _list_unlabelled_files(self, sources: list[Path]) -> list[ImageFileItem]:
        """Name each image by its path from its source onwards. Duplicate names gain parent directories until unique."""
        name_depths: dict[Path, int] = {}
        for source in sources:
            paths = self._find_images(source) if source.is_dir() else {"": source}
            for relative_name, path in paths.items():
                depth = 1 + len(PurePosixPath(relative_name).parts)
                name_depths.setdefault(Path(os.path.normpath(path.absolute())), depth)
        while True:
            names = {path: escape_file_name("/".join(path.parts[1:][-depth:])) for path, depth in name_depths.items()}
            name_counts = Counter(names.values())
            ambiguous_paths = [
                path for path, depth in name_depths.items() if name_counts[names[path]] > 1 and depth < len(path.parts)
            ]
            if not ambiguous_paths:
                return [ImageFileItem(name, path=path) for path, name in names.items()]
            for path in ambiguous_paths:
                name_depths[path] += 1

    @cached_property
    def _explicit_class_names(self) -> list[str] | None:
        """The validated names from the ``class_names`` option."""
        source: list[str] | str | Path | None = self._class_names_option
        if source is None:
            return None
        if isinstance(source, str | Path):
            source = require_path(source, "class_names")
        names = [_normalize_nfc(name) for name in read_class_names(source)]
        if not names:
            raise ShapevalError(f"data.class_names '{source}' is empty. List the classes, or omit the option.")
        for name, count in Counter(names).items():
            if count > 1:
                raise ShapevalError(f"'{name}' is listed twice in data.class_names. List each class once.")
        return names

    @cached_property
    def _mask_paths(self) -> dict[str, Path]:
        return _index_annotation_files(require_path(str(self.masks), "masks"))

    def _find_mask_path(self, image_name: str) -> Path | None:
        return _find_annotation_path(self._mask_paths, image_name)


def _index_annotation_files(directory: Path) -> dict[str, Path]:
    """Return the image files by name, with and without the extension. A PNG takes precedence over other extensions."""
    paths = find_images(directory)
    names = sorted(paths, key=lambda name: name.lower().endswith(".png"))
    return {_normalize_nfc(key): paths[name] for name in names for key in (name.rpartition(".")[0], name)}


def _find_annotation_path(paths: dict[str, Path], image_name: str) -> Path | None:
    image_name = _normalize_nfc(image_name)
    return paths.get(image_name) or paths.get(image_name.rpartition(".")[0])


def _locate_splits(paths: list[list[str]]) -> tuple[int, dict[str, Split]]:
    """Return the depth of the split directories in these split ``paths``, and the split of each directory.

    Directories that contain every image, as the top directory of an archive does, are skipped.
    """
    depth = 0
    while True:
        directory_names = {parts[depth] if len(parts) > depth + 1 else "" for parts in paths}
        split_directories = find_split_directories(directory_names)
        if split_directories or len(directory_names) > 1 or "" in directory_names:
            return depth, split_directories
        depth += 1


def _normalize_nfc(name: str) -> str:
    """Compose accents with their letters. macOS stores file names decomposed, whereas typed names are composed."""
    return unicodedata.normalize("NFC", name)
