"""Render images and attribution maps as PIL images at their own resolution."""

from functools import cache
from typing import Literal, get_args

import matplotlib
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from shapeval.errors import ShapevalError, make_unknown_name_error

Style = Literal["overlay", "map", "transparency"]
"""A heatmap over the faded image, the heatmap alone, or the image with the positive attribution as its opacity."""

OVERLAY_CONTRAST = 0.28
"""The fraction of its contrast that an image keeps under a heatmap."""
COLOUR_BAR_STEPS = 63


def compute_colour_limit(values: ArrayLike) -> float:
    """Compute the magnitude at which the colour scale saturates.

    Args:
        values: attribution values of any shape.

    Returns:
        The largest magnitude, or the 99th percentile of the non-zero magnitudes if the largest is an outlier.

    Example:
        >>> compute_colour_limit([1] * 999 + [-500])
        1.0
    """
    magnitudes = np.abs(np.asarray(values, np.float32))
    magnitudes = magnitudes[magnitudes > 0]
    if not magnitudes.size:
        return 0.0
    maximum = float(magnitudes.max())
    percentile = float(np.quantile(magnitudes, 0.99, method="higher"))
    return maximum if maximum <= 1.5 * percentile else percentile


def render_image_tile(image: ArrayLike, mask: ArrayLike | None = None) -> Image.Image:
    """Render an input image.

    Args:
        image: ``(C, H, W)``, in [0, 1] or uint8.
        mask: ``(H, W)``, true on the object. Pixels outside it are faded to grey.

    Returns:
        An RGB image of ``H`` by ``W`` pixels.
    """
    pixels = _to_rgb_array(image)
    if mask is not None:
        faded_pixels = 1 - OVERLAY_CONTRAST * (1 - _compute_luminance(pixels))
        pixels = np.where(np.asarray(mask, bool)[..., None], pixels, faded_pixels)
    return _to_pil_image(pixels)


def render_map_tile(
    image: ArrayLike, values: ArrayLike, style: Style = "overlay", limit: float | None = None
) -> Image.Image:
    """Render an attribution map. Red is positive attribution, and blue is negative.

    Args:
        image: ``(C, H, W)``, in [0, 1] or uint8.
        values: the map, ``(H, W)``.
        style: ``overlay``, ``map`` or ``transparency``.
        limit: the magnitude at which the colours saturate. The default is :func:`compute_colour_limit`.

    Returns:
        An RGB image of ``H`` by ``W`` pixels.

    Raises:
        ShapevalError: ``style`` is unknown, or the shapes of ``values`` and ``image`` differ.
    """
    if style not in get_args(Style):
        raise make_unknown_name_error("style", style, get_args(Style))
    pixels = _to_rgb_array(image)
    attribution = np.asarray(values, np.float64)
    if attribution.shape != pixels.shape[:2]:
        raise ShapevalError(f"Expected values with the image's shape {pixels.shape[:2]}, but got {attribution.shape}.")
    if limit is None:
        limit = compute_colour_limit(attribution)
    normalised = (attribution / (limit or 1)).clip(-1, 1).astype(np.float32)
    if style == "transparency":
        return _to_pil_image(1 - (1 - pixels) * normalised.clip(0)[..., None])
    colours = _build_colour_table().take(np.rint(127 * normalised).astype(np.intp) + 127, axis=0)
    if style == "overlay":  # Darken pale colours and lighten saturated ones, so that the image shows under both.
        luminance = _compute_luminance(pixels)
        magnitude = np.abs(normalised)[..., None]
        colours *= 1 - OVERLAY_CONTRAST * (1 - luminance) * (1 - magnitude)
        colours += (1 - colours) * (OVERLAY_CONTRAST * luminance * magnitude)
    return _to_pil_image(colours)


def render_colour_bar(signed: bool = True) -> Image.Image:
    """Render the colour scale as one row of pixels: diverging if ``signed``, else the ``transparency`` style's."""
    ramp = np.linspace(-1 if signed else 0, 1, COLOUR_BAR_STEPS)[None]
    return render_map_tile(np.zeros((1, *ramp.shape)), ramp, "map" if signed else "transparency", limit=1)


@cache
def _build_colour_table() -> np.ndarray:
    """Sample an odd number of colours, so that zero has its own. The darkest ends look alike, and are excluded."""
    return matplotlib.colormaps["RdBu_r"](np.linspace(0.03, 0.97, 255))[:, :3].astype(np.float32)


def _to_rgb_array(image: ArrayLike) -> np.ndarray:
    channels = np.asarray(image)
    pixels = channels.astype(np.float32).transpose(1, 2, 0) / (255 if channels.dtype == np.uint8 else 1)
    return np.broadcast_to(pixels, (*pixels.shape[:2], 3))


def _compute_luminance(pixels: np.ndarray) -> np.ndarray:
    return 0.299 * pixels[..., :1] + 0.587 * pixels[..., 1:2] + 0.114 * pixels[..., 2:]


def _to_pil_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(np.rint(pixels * 255).astype(np.uint8))
