"""Decoding of a user's object masks: binary, greyscale, RGB, palette or alpha."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from shapeval.errors import ShapevalError
from shapeval.images import open_image

# Lossy compression causes ringing at edges. In a mask of 0 and 255 the ringing stays below this value.
JPEG_ARTIFACT_THRESHOLD = 100
LOSSY_VALUE_TOLERANCE = 32
MAX_LISTED_VALUES = 6
MAX_MASK_VALUE_COUNT = 1000

MaskValues = Sequence[int | Sequence[int]]
"""Grey levels or palette indices, and ``[red, green, blue]`` colours."""


def validate_mask_values(mask_values: MaskValues) -> None:
    """Raise ShapevalError unless ``mask_values`` lists between 1 and ``MAX_MASK_VALUE_COUNT`` levels or colours."""
    colours = [value for value in mask_values if isinstance(value, Sequence)]
    has_valid_colours = all(len(colour) == 3 and 0 <= min(colour) <= max(colour) <= 255 for colour in colours)
    if not (1 <= len(mask_values) <= MAX_MASK_VALUE_COUNT and has_valid_colours):
        raise ShapevalError(
            f"data.mask_values must list 1 to {MAX_MASK_VALUE_COUNT} values or colours, but got {mask_values!r:.100}. "
            "Pass values as [1, 3], and colours as [[255, 0, 0]]."
        )


def read_mask_file(path: Path, mask_values: MaskValues | None = None) -> np.ndarray:
    """Read an object mask, with its EXIF orientation applied.

    Args:
        path: The mask file.
        mask_values: The values of the object. By default, it is the opaque pixels if the file has transparent ones,
            and otherwise the nonzero pixels.

    Returns:
        ``(H, W)`` bool, true on the object.

    Raises:
        ShapevalError: If the file cannot be decoded, or has no background and ``mask_values`` is None.
    """
    image = open_image(path)
    is_lossy = _has_lossy_format(path)
    if mask_values is not None:
        return _select_values(path, image, mask_values, is_lossy)
    if image.mode in ("P", "PA", "LA", "RGBA") and image.has_transparency_data:
        is_opaque = np.asarray(image.convert("RGBA"))[..., 3] > 0
        if not is_opaque.all():
            return is_opaque
    stored_values = _read_values(image)
    values = stored_values.max(-1)
    if image.mode == "P":
        # Palette index 0 is the background, unless an image editor has assigned black to another index.
        is_coloured = _read_colours(image).max(-1) > 0
        has_other_background = not is_coloured.all() and (values.min() > 0 or is_coloured[values == 0].any())
        mask = is_coloured if has_other_background else values > 0
    elif is_lossy:
        mask = values > min(values.max() / 2, JPEG_ARTIFACT_THRESHOLD)
    else:
        mask = values != 0
    has_background = values.min() <= values.max() / 8 if is_lossy else not mask.all()
    is_full_binary_mask = stored_values.min() == values.max() and values.max() in (1, 255, 2**16 - 1)
    if not has_background and not is_full_binary_mask:
        raise ShapevalError(
            f"The mask '{path}' has no zero pixel, so its background is unknown. Its most frequent values are "
            f"{_list_frequent_values(stored_values)}. Set --data.mask_values to a list of those that are the object."
        )
    return mask


def _read_colours(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("RGBA"))[..., :3]


def _read_values(image: Image.Image) -> np.ndarray:
    """Return ``(H, W, 1)`` levels or palette indices or, if the channels differ, ``(H, W, 3)`` colours."""
    if len(image.getbands()) == 1:
        return np.asarray(image.convert("L") if image.mode == "1" else image)[..., None]
    colours = _read_colours(image)
    return colours[..., :1] if (colours == colours[..., :1]).all() else colours


def _select_values(path: Path, image: Image.Image, mask_values: MaskValues, is_lossy: bool) -> np.ndarray:
    values = _read_values(image)
    tolerance = LOSSY_VALUE_TOLERANCE if is_lossy else 0
    if is_lossy and 0 < np.ptp(values) <= 2 * tolerance:
        raise ShapevalError(
            f"The mask '{path}' has lossy compression, which mixes values as close as {values.min()} and "
            f"{values.max()}, so data.mask_values cannot select them. Export the masks as PNG."
        )
    mask = np.zeros(values.shape[:2], bool)
    for value in mask_values:
        is_colour = isinstance(value, Sequence)
        if not is_colour and values.shape[2] == 3:
            raise ShapevalError(
                f"The mask '{path}' has the colours {_list_frequent_values(values)}, but data.mask_values has the "
                f"single value {value}. Pass a list of colours, such as [[255, 0, 0]]."
            )
        if image.mode == "1" and value == 1:
            value = 255
        pixels = _read_colours(image) if is_colour else values
        mask |= (np.abs(pixels - np.asarray(value, np.int64)) <= tolerance).all(-1)
    return mask


def _list_frequent_values(values: np.ndarray) -> list[int] | list[list[int]]:
    step = max(1, min(values.shape[:2]) // 64)  # Sorting every colour of a large mask takes seconds.
    rows, counts = np.unique(values[::step, ::step].reshape(-1, values.shape[2]), axis=0, return_counts=True)
    rows = rows[np.argsort(-counts, kind="stable")[:MAX_LISTED_VALUES]]
    return (rows[:, 0] if values.shape[2] == 1 else rows).tolist()


def _has_lossy_format(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(64)
    is_jpeg = header.startswith(b"\xff\xd8")
    is_avif = header[4:8] == b"ftyp"
    is_lossy_webp = header[8:12] == b"WEBP" and b"VP8L" not in header
    return is_jpeg or is_avif or is_lossy_webp
