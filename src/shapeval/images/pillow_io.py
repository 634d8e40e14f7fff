"""Access to image files through Pillow, with the size limit and the translation of decoder errors."""

import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from typing import Any

from PIL import Image, ImageOps

from shapeval.errors import ShapevalError, summarize_error

MAX_FILE_PIXELS = 150_000_000
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")

ImagePath = str | PathLike[str]
ImageSource = ImagePath | Image.Image
"""The path of an image file, or a Pillow image."""

_PILLOW_WARNING_FILTER = ("ignore", None, Warning, re.compile(r"PIL\."), 0)
# A Pillow image decodes lazily from one file handle, and the caller may pass the same object to several threads.
_PILLOW_IMAGE_LOCK = threading.Lock()


def open_image(source: ImageSource) -> Image.Image:
    """Decode an image in its own mode and apply its EXIF orientation.

    Args:
        source: A path or a Pillow image. The format is detected from the file's content, not its extension.

    Returns:
        A new, fully decoded image.

    Raises:
        ShapevalError: If the file cannot be decoded, or has more than ``MAX_FILE_PIXELS`` pixels.
    """
    with translate_decoder_errors(source):
        if isinstance(source, Image.Image):
            with _PILLOW_IMAGE_LOCK:
                return ImageOps.exif_transpose(source)
        with Image.open(source, formats=IMAGE_FORMATS) as image:
            check_pixel_count(*image.size)
            return ImageOps.exif_transpose(image)


def check_pixel_count(width: int, height: int) -> None:
    """Reject a file above ``MAX_FILE_PIXELS``. Call it within :func:`translate_decoder_errors`, before decoding."""
    if width * height > MAX_FILE_PIXELS:
        raise Image.DecompressionBombError


@contextmanager
def translate_decoder_errors(source: ImageSource) -> Iterator[None]:
    """Convert every error within the block to a ShapevalError that names ``source``."""
    try:
        with _ignore_pillow_warnings():
            yield
    except Image.DecompressionBombError:
        raise ShapevalError(
            f"The image '{source}' is above the limit of {MAX_FILE_PIXELS // 10**6} megapixels. Downscale it."
        ) from None
    except Exception as error:  # The decoders raise many exception types on corrupt files.
        raise ShapevalError(f"Cannot read the image '{source}': {summarize_error(error)}") from error


@contextmanager
def _ignore_pillow_warnings() -> Iterator[None]:
    """Ignore Pillow's warnings about large images and corrupt metadata.

    ``warnings.catch_warnings`` replaces and restores the global filter list, so overlapping threads would restore
    each other's lists. Inserting one entry and removing it from the same list is correct in any order.
    """
    filters: Any = warnings.filters
    filters.insert(0, _PILLOW_WARNING_FILTER)
    try:
        yield
    finally:
        with suppress(ValueError):  # Another thread called warnings.resetwarnings().
            filters.remove(_PILLOW_WARNING_FILTER)
