"""Encode images, maps, score columns and tables as the JSON that the page's scripts decode."""

import math
import zlib
from base64 import b64encode
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from PIL import Image

from shapeval.analysis.mean_maps import limit_shape, resize_map
from shapeval.plotting import compute_colour_limit

MAX_PIXEL_COUNT = 256 * 256
"""Larger images and maps are downscaled to this area."""
MAX_LOSSLESS_PIXEL_COUNT = 80 * 80
MAX_CODE = 127
NOISY_MAX_CODE = 31
MAX_SMOOTH_STEP = 4
"""A map is noisy if its codes differ between neighbours by more than this on average."""


def encode_data_uri(image_format: str, content: bytes) -> str:
    """Encode ``content`` as a data URI of the MIME type ``image/<image_format>``."""
    return f"data:image/{image_format};base64,{b64encode(content).decode()}"


def encode_image(image: Image.Image, max_pixel_count: int = MAX_PIXEL_COUNT) -> dict[str, Any]:
    """Encode ``image`` as PNG if it is small, and otherwise as JPEG of at most about ``max_pixel_count`` pixels."""
    image_format = "png" if image.width * image.height <= MAX_LOSSLESS_PIXEL_COUNT else "jpeg"
    height, width = limit_shape((image.height, image.width), max_pixel_count)
    buffer = BytesIO()
    image.resize((width, height), Image.Resampling.HAMMING).save(buffer, image_format, quality=85)
    return {"source": encode_data_uri(image_format, buffer.getvalue()), "width": width, "height": height}


def encode_map(values: ArrayLike) -> dict[str, Any]:
    """Quantise a map ``(H, W)``, so that the page can colour it on any scale and show its values.

    A value is ``maximum * code * abs(code) / maxCode ** 2``. The square keeps small values apart beside an outlier.
    A large noisy map compresses badly, so it gets fewer levels. A smooth map stores the differences of its codes.

    Returns:
        The deflated int8 ``codes`` in base64, the parameters to decode them, and the colour ``limit``.
    """
    array = np.nan_to_num(np.asarray(values, np.float32), posinf=0, neginf=0)
    array = resize_map(array, limit_shape(array.shape, MAX_PIXEL_COUNT))
    maximum = float(np.abs(array).max())
    roots = np.copysign(np.sqrt(np.abs(array) / (maximum or 1)), array).ravel()
    is_smooth = bool(np.abs(np.diff(roots)).sum() * MAX_CODE <= MAX_SMOOTH_STEP * roots.size)
    max_code = MAX_CODE if is_smooth or roots.size <= MAX_LOSSLESS_PIXEL_COUNT else NOISY_MAX_CODE
    codes = np.rint(roots * max_code).astype(np.int8)
    if is_smooth:
        codes = np.diff(codes, prepend=np.int8(0))  # An overflow wraps, and the decoder's sum wraps back.
    compressor = zlib.compressobj(strategy=zlib.Z_DEFAULT_STRATEGY if is_smooth else zlib.Z_HUFFMAN_ONLY)
    return {
        "codes": b64encode(compressor.compress(codes.tobytes()) + compressor.flush()).decode(),
        "height": array.shape[0],
        "width": array.shape[1],
        "isDelta": is_smooth,
        "maxCode": max_code,
        "maximum": round_for_json(maximum),
        "limit": round_for_json(compute_colour_limit(array)),
    }


def encode_column(values: ArrayLike) -> str:
    """Encode ``values`` as little-endian float32 in base64, without the trailing NaNs."""
    array = np.asarray(values, "<f4")
    length = np.flatnonzero(~np.isnan(array)).max(initial=-1) + 1
    return b64encode(array[:length].tobytes()).decode()


def encode_table(table: pd.DataFrame) -> dict[str, Any]:
    """Return the ``columns`` and ``rows`` of ``table``, with None for a missing or infinite value."""
    rows = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    return {
        "columns": list(table.columns),
        "rows": [[round_for_json(value) if isinstance(value, float) else value for value in row] for row in rows],
    }


def round_for_json(value: float, digit_count: int = 6) -> float | None:
    """Round to ``digit_count`` significant digits. JSON has neither NaN nor infinity, so they become None."""
    return float(f"{value:.{digit_count}g}") if math.isfinite(value) else None
