"""The stored values of an image that is deeper than 8 bits, and their conversion to pixels in [0, 1]."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from shapeval.classifier.preprocessing import ValueRange
from shapeval.errors import ShapevalError
from shapeval.images.colour_profiles import convert_array_to_srgb

MIN_USED_RANGE_FRACTION = 0.25
"""Values that span less of their type's range, as 14-bit data does in 16 bits, have an unknown scale."""
FLOAT_TOLERANCE = 0.01
MIN_BINARY_ALPHA_FRACTION = 0.25


@dataclass(frozen=True)
class Raster:
    """Stored values, with what their file declares about them.

    Attributes:
        values: ``(H, W, C)`` of any numeric type: grey or RGB, followed by alpha if ``alpha`` is set.
        declared_range: The values of black and white, if the file states more than the type of ``values``.
        alpha: Whether the colours are ``premultiplied`` by the last channel. None if there is no alpha channel.
        is_inverted: Whether the minimum is white.
        profile: The ICC profile.
        orientation: The EXIF orientation that remains to be applied.
    """

    values: np.ndarray
    declared_range: ValueRange | None = None
    alpha: Literal["straight", "premultiplied"] | None = None
    is_inverted: bool = False
    profile: bytes | None = None
    orientation: int = 1

    def convert_to_pixels(self, value_range: ValueRange | None) -> np.ndarray:
        """Return ``(H, W, 1 or 3)`` float32 sRGB in [0, 1], composited over white. Values are clipped to the range.

        Raises:
            ShapevalError: If a value is NaN, or neither ``value_range`` nor the file determines the scale.
        """
        colours = self.values if self.alpha is None else self.values[..., :-1]
        if np.isnan(colours.min()):
            raise ShapevalError("it contains NaN. Replace those pixels with a number.")
        pixels = _scale_values(colours, value_range or self.declared_range or _infer_value_range(colours))
        if self.is_inverted:
            pixels = 1 - pixels
        if self.alpha is None:
            return convert_array_to_srgb(pixels, self.profile)
        opacity = self.compute_opacity()
        if self.alpha == "premultiplied":
            pixels = np.divide(pixels, opacity, out=np.zeros_like(pixels), where=opacity > 0).clip(0, 1)
        return convert_array_to_srgb(pixels, self.profile) * opacity + (1 - opacity)

    def compute_opacity(self) -> np.ndarray:
        """Return the last channel as ``(H, W, 1)`` in [0, 1]."""
        maximum = (self.declared_range or _get_type_range(self.values.dtype))[1]
        return _scale_values(self.values[..., -1:], (0, maximum))


def check_tiff_alpha(opacity: np.ndarray) -> None:
    """Reject an alpha channel in [0, 1] that resembles a measurement. TIFF writers label any fourth band as alpha."""
    is_binary = (opacity == 0) | (opacity == 1)
    if is_binary.mean() < MIN_BINARY_ALPHA_FRACTION or opacity.max() < 1:
        raise ShapevalError(
            f"its last channel is stored as alpha, but only {(opacity == 1).mean():.0%} of the pixels are opaque, so "
            "it may be a data band such as infrared. If it is, remove it or set the TIFF tag ExtraSamples to "
            "unspecified. If it is transparency, save the image as PNG."
        )


def _scale_values(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    low, high = value_range
    values = values.astype(np.result_type(values.dtype, np.float32))
    return ((values - low) / (high - low)).clip(0, 1).astype(np.float32, copy=False)


def _get_type_range(dtype: np.dtype) -> ValueRange:
    return (0, 1) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _infer_value_range(values: np.ndarray) -> ValueRange:
    """Return the range of the values' type, provided that they use enough of it."""
    low, high = _get_type_range(values.dtype)
    minimum = float(values.min())
    maximum = float(values.max())
    min_span = MIN_USED_RANGE_FRACTION * (high - low)
    is_uniform = minimum == maximum  # Without a span, the level is the only evidence.
    uses_range = maximum - minimum >= min_span or (is_uniform and (maximum == 0 or maximum >= min_span))
    is_within_range = low - FLOAT_TOLERANCE <= minimum and maximum <= high + FLOAT_TOLERANCE
    has_ambiguous_black = low < 0 <= minimum  # Black could be 0 or the type's minimum.
    if not uses_range or not is_within_range or has_ambiguous_black:
        raise ShapevalError(
            f"its {values.dtype.name} values span {minimum:g} to {maximum:g}, not {low} to {high}, and it does not "
            "declare their range. Set value_range (--data.value_range) to the values of black and white, such as "
            f"[0, 4095] for 12-bit data or [{low}, {high}] to use the values as they are."
        )
    return low, high
