"""Conversion from an embedded ICC profile to sRGB."""

import io
import itertools
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

SRGB_TOLERANCE = 2
"""A profile is sRGB if it changes no probe colour by more 8-bit levels. Vendors round the primaries differently."""
PROBE_LEVELS = (0, 16, 64, 128, 192, 255)


def convert_image_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert an 8-bit image in mode ``L``, ``RGB`` or ``CMYK``. Return ``image`` itself if it needs no conversion."""
    transform = _build_transform(profile, image.mode) if profile else None
    return image if transform is None else transform.apply(image)


def convert_array_to_srgb(pixels: np.ndarray, profile: bytes | None) -> np.ndarray:
    """Convert ``(H, W, 1 or 3)`` float32 pixels in [0, 1].

    ImageCms transforms only 8-bit pixels, so the result is interpolated between the adjacent 8-bit colours.
    """
    channel_count = pixels.shape[2]
    transform = _build_transform(profile, "L" if channel_count == 1 else "RGB") if profile else None
    if transform is None:
        return pixels
    lower_levels = np.minimum(pixels * 255, 254).astype(np.uint8)
    fractions = pixels * 255 - lower_levels
    result = np.zeros((*pixels.shape[:2], 3), np.float32)
    for corner in itertools.product((0, 1), repeat=channel_count):
        levels = lower_levels + np.array(corner, np.uint8)
        weights = np.where(corner, fractions, 1 - fractions).prod(-1, keepdims=True)
        result += weights * np.asarray(transform.apply(_create_image(levels)))
    return (result / 255).clip(0, 1)


@lru_cache(maxsize=16)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for an sRGB profile, and for one that is corrupt or describes another mode, as image viewers do."""
    try:
        # Without its pixel cache, a transform has no state and threads can share it.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None
    if mode == "CMYK":
        return transform
    colours = np.array([list(itertools.product(PROBE_LEVELS, repeat=len(mode)))], np.uint8)
    difference = np.asarray(transform.apply(_create_image(colours)), int) - colours
    return transform if np.abs(difference).max() > SRGB_TOLERANCE else None


def _create_image(levels: np.ndarray) -> Image.Image:
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
