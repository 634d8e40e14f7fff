"""The properties that distinguish an artefact from a part of the object."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from shapeval.shortcuts.concepts import Box

ARTEFACT_SIMILARITY = 0.75
"""The pixel similarity from which the page marks a candidate as near-identical."""
MATCH_SIDE = 48
"""Crops are reduced until their shorter side has at most this many pixels."""
REFERENCE_CROP_COUNT = 3
TEMPLATES_PER_CROP = 48
MIN_TEMPLATE_CONTRAST = 0.004
"""The standard deviation of high-pass pixels below which a template is flat, and matches any flat region."""


def measure_pixel_similarity(crops: Tensor) -> float:
    """Return how exactly some detail recurs in the crops ``(N, C, h, w)``, at any offset, from 0 to 1.

    Templates of half the shorter side are cut from the first crops, after a high-pass filter. The result is the
    largest, over the templates, of the median normalised cross-correlation with the best match in each other crop.
    """
    if len(crops) < 2:
        return 0.0
    scale = min(1.0, MATCH_SIDE / min(crops.shape[2:]))
    luminance = crops.mean(1, keepdim=True)
    pixels = functional.interpolate(luminance, scale_factor=scale, mode="bilinear", antialias=True)[:, 0].numpy()
    details = pixels - ndimage.gaussian_filter(pixels, (0, 2, 2))
    side = max(1, min(details.shape[1:]) // 2)
    stride = max(1, side // 4)
    similarity = 0.0
    for index, reference in enumerate(details[:REFERENCE_CROP_COUNT]):
        windows = np.lib.stride_tricks.sliding_window_view(reference, (side, side))[::stride, ::stride]
        templates = windows.reshape(-1, side, side)
        other_crops = np.delete(details, index, axis=0)
        for template in templates[np.argsort(-templates.std(axis=(1, 2)))[:TEMPLATES_PER_CROP]]:
            if template.std() >= MIN_TEMPLATE_CONTRAST:
                matches = [cv2.matchTemplate(crop, template, cv2.TM_CCOEFF_NORMED).max() for crop in other_crops]
                similarity = max(similarity, float(np.median(matches)))
    return min(similarity, 1.0)


def measure_position_consistency(boxes: Sequence[Box]) -> float:
    """Return the fraction of ``boxes`` that overlap the box at their median position by at least three quarters.

    >>> measure_position_consistency([Box(0, 0, 8, 8), Box(0, 1, 8, 8), Box(0, 0, 8, 8), Box(20, 20, 8, 8)])
    0.75
    """
    median_box = Box(*np.median(boxes, axis=0).round().astype(int).tolist())
    return float(np.mean([median_box.compute_overlap(box) >= 0.75 for box in boxes]))


def compute_suspicion(
    effect_per_area: float,
    pixel_similarity: float,
    position_consistency: float,
    misclassified_fraction: float | None,
    off_mask_fraction: float | None,
) -> float:
    """Multiply the effect per area by 1 plus the evidence of an artefact. Missing evidence counts as 0.

    Different photographs reach a ``pixel_similarity`` of about 0.5, so only the part above that counts, fourfold.

    >>> compute_suspicion(2.0, 0.75, 1.0, None, 0.5)
    7.0
    """
    fractions = position_consistency + (misclassified_fraction or 0) + (off_mask_fraction or 0)
    return effect_per_area * (1 + 4 * max(0, pixel_similarity - 0.5) + fractions)
