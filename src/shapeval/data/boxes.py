"""Bounding boxes in the formats of COCO, Pascal VOC and YOLO, as object masks."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

import numpy as np

from shapeval.data.file_discovery import read_annotation_file
from shapeval.errors import ShapevalError, summarize_error
from shapeval.images.pillow_io import check_pixel_count


@dataclass
class ImageBoxes:
    """The ``(left, top, right, bottom)`` edges of an upright image's objects.

    They are pixels of an image of ``size``, ``(height, width)``, or fractions of the image if ``size`` is None.
    """

    size: tuple[int, int] | None
    boxes: list[Sequence[float]] = field(default_factory=list)

    def draw_mask(self, get_image_size: Callable[[], tuple[int, int]]) -> np.ndarray:
        """Return the union of the boxes as ``(H, W)`` bool."""
        height, width = self.size or get_image_size()
        check_pixel_count(width, height)
        scales = (1, 1, 1, 1) if self.size else (width, height, width, height)
        mask = np.zeros((height, width), bool)
        for box in self.boxes:
            if not all(map(math.isfinite, box)) or box[2] < box[0] or box[3] < box[1]:
                raise ValueError(f"the box {list(box)} has a negative or undefined side")
            left, top, right, bottom = (max(0, round(edge * scale)) for edge, scale in zip(box, scales, strict=True))
            mask[top : max(bottom, top + 1), left : max(right, left + 1)] = True
        return mask


class BoxIndex:
    """The boxes of a COCO file, or of a directory of VOC ``.xml`` or YOLO ``.txt`` files.

    An image matches the annotation with which it shares the most trailing path components, without the extension.

    Raises:
        ShapevalError: If ``source`` has no annotations, or is a COCO file with a missing key.
    """

    def __init__(self, source: Path) -> None:
        self.source = source
        self._entries: dict[str, list[tuple[list[str], Path | ImageBoxes]]] = defaultdict(list)
        if source.is_dir():
            paths = [path for path in source.rglob("*") if path.suffix.lower() in (".xml", ".txt")]
            entries: list[tuple[str, Any]] = [(path.relative_to(source).as_posix(), path) for path in paths]
        else:
            entries = _read_coco(source)
        for name, entry in entries:
            parts = _split_name(name)
            self._entries[parts[0]].append((parts, entry))

    def check_images(self, names: Sequence[str]) -> None:
        """Raise a ShapevalError if no image has an annotation, or two images would share one."""
        owners: dict[int, str] = {}
        for name in names:
            entries = self._find_entries(name)
            if len(entries) == 1 and owners.setdefault(id(entries[0]), name) != name:
                raise ShapevalError(
                    f"'{owners[id(entries[0])]}' and '{name}' match the same annotation in data.boxes "
                    f"'{self.source}'. Give each annotation the relative path of its image."
                )
        if not owners:
            raise ShapevalError(f"data.boxes '{self.source}' has no annotation for any image, such as '{names[0]}'.")

    def _find_entries(self, name: str) -> list[Path | ImageBoxes]:
        parts = _split_name(name)
        matches = [
            (min(len(parts), len(other)), entry)
            for other, entry in self._entries.get(parts[0], ())
            if parts[: len(other)] == other[: len(parts)]
        ]
        longest = max((length for length, _ in matches), default=0)
        return [entry for length, entry in matches if length == longest]

    def read_mask(self, name: str, get_image_size: Callable[[], tuple[int, int]]) -> np.ndarray:
        """Return the union of the boxes of the image ``name``.

        Raises:
            ShapevalError: If it has no annotation or several, or the annotation is invalid.
        """
        entries = self._find_entries(name)
        if len(entries) != 1:
            raise ShapevalError(
                f"'{name}' has {len(entries)} annotations in data.boxes '{self.source}', but needs one."
            )
        entry = entries[0]
        try:
            if isinstance(entry, Path):
                entry = (_parse_voc if entry.suffix.lower() == ".xml" else _parse_yolo)(read_annotation_file(entry))
            return entry.draw_mask(get_image_size)
        except ShapevalError:
            raise
        except Exception as error:
            source = entries[0] if isinstance(entries[0], Path) else self.source
            raise ShapevalError(f"Cannot read the boxes of '{name}' in '{source}': {summarize_error(error)}") from error


def _split_name(name: str) -> list[str]:
    """Return the file's stem, followed by its directories from the innermost."""
    path = PurePosixPath(name.replace("\\", "/"))
    return [path.stem, *reversed(path.parent.parts)]


def _read_coco(path: Path) -> list[tuple[str, ImageBoxes]]:
    content = read_annotation_file(path)
    try:
        document = json.loads(content)
        images = {
            image["id"]: (image["file_name"], ImageBoxes((int(image["height"]), int(image["width"]))))
            for image in document["images"]
        }
        for annotation in document["annotations"]:
            left, top, width, height = map(float, annotation["bbox"])
            images[annotation["image_id"]][1].boxes.append((left, top, left + width, top + height))
    except (KeyError, TypeError, ValueError) as error:
        reason = f"the key or image id {error} is missing" if isinstance(error, KeyError) else summarize_error(error)
        raise ShapevalError(f"data.boxes '{path}' is not a COCO file: {reason}.") from error
    return list(images.values())


def _parse_voc(content: bytes) -> ImageBoxes:
    """VOC numbers pixels from 1, and includes the last."""

    def read_numbers(element: ElementTree.Element, *tags: str) -> list[float]:
        for tag in tags:
            if element.findtext(tag) is None:
                raise ValueError(f"<{tag}> is missing")
        return [float(element.findtext(tag, "")) for tag in tags]

    root = ElementTree.fromstring(content)
    height, width = read_numbers(root, "size/height", "size/width")
    if min(height, width) < 1:
        raise ValueError(f"<size> is {width:g} x {height:g}")
    corners = [read_numbers(box, "xmin", "ymin", "xmax", "ymax") for box in root.findall("object/bndbox")]
    return ImageBoxes(
        (int(height), int(width)), [(left - 1, top - 1, right, bottom) for left, top, right, bottom in corners]
    )


def _parse_yolo(content: bytes) -> ImageBoxes:
    boxes = ImageBoxes(None)
    for number, line in enumerate(content.decode("utf-8-sig").splitlines(), start=1):
        values = [float(cell) for cell in line.split()[1:]]
        if line.strip() and (len(values) != 4 or not all(-0.01 <= value <= 1.01 for value in values)):
            raise ValueError(f"line {number} must be a class and four fractions: x, y, width and height")
        if values:
            x, y, width, height = values
            boxes.boxes.append((x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    return boxes
