"""Average one method's maps per predicted class, in a single pass that holds one map in memory at a time."""

from collections import Counter

import cv2
import numpy as np
import pandas as pd

from shapeval.errors import ShapevalError
from shapeval.storage import Run, SampleDirectory

MAX_CELLS_PER_MAP = 56 * 56
MAX_TOTAL_CELL_COUNT = 3_200_000
"""The mean maps of all classes together. Beyond 1,000 classes, each gets a coarser grid."""
CORNERS = ("top left", "top right", "bottom left", "bottom right")
CORNER_DIVISOR = 4
"""A corner spans a quarter of the height and a quarter of the width."""
EVIDENCE_COLUMNS = ["on_object", "object_area", *CORNERS]


def compute_mean_maps(run: Run, method: str | None) -> tuple[dict[str, np.ndarray], pd.DataFrame]:
    """Average the evidence for the predicted class over all requested samples.

    The evidence is the positive part of a map, divided by its mean, so that all samples have the same weight. A sample
    is skipped if its prediction is not an explained class, or its map is missing, corrupt or nowhere positive.

    Args:
        run: A finished or unfinished run.
        method: A label in ``run.methods``. With None, both results are empty.

    Returns:
        The mean map of each predicted class, in which 1 is the uniform level, and a table with a row per averaged
        sample. Its columns are the fraction of the evidence ``on_object`` and the mask's ``object_area``, which are
        NaN without a mask, and the fraction in each of ``CORNERS``.
    """
    has_map = run.samples.index.isin(run.costs.loc[run.costs["method"] == method, "sample"])
    samples = run.samples[has_map & run.samples.index.isin(run.requested_samples)]
    cell_count = min(MAX_CELLS_PER_MAP, MAX_TOTAL_CELL_COUNT // max(1, samples["prediction"].nunique()))
    sums: dict[str, np.ndarray] = {}
    counts: Counter[str] = Counter()
    rows = {}
    for sample, prediction, mask_status in zip(samples.index, samples["prediction"], samples["mask"], strict=True):
        if prediction not in run.target_names[sample]:
            continue
        directory = SampleDirectory(run.path, sample)
        try:
            maps = directory.read_maps(run.manifest.methods[str(method)].key)["values"]
            mask = directory.read_annotations().get("mask") if mask_status == "object" else None
        except (OSError, ShapevalError):  # Users delete map files to save space.
            continue
        positive = np.maximum(maps.numpy()[run.target_names[sample].index(prediction)], 0)
        shape = sums[prediction].shape if prediction in sums else limit_shape(positive.shape, cell_count)
        evidence = resize_map(positive, shape).astype(np.float64)
        if not 0 < evidence.sum() < np.inf:
            continue
        evidence /= evidence.mean()
        sums[prediction] = sums.get(prediction, 0) + evidence
        counts[prediction] += 1
        rows[sample] = [*_measure_object(positive, None if mask is None else mask.numpy()), *_measure_corners(evidence)]
    table = pd.DataFrame(list(rows.values()), index=list(rows), columns=EVIDENCE_COLUMNS, dtype=float)
    return {name: total / counts[name] for name, total in sums.items()}, table


def limit_shape(shape: tuple[int, ...], max_area: int) -> tuple[int, int]:
    """Scale ``(height, width)`` down to about ``max_area`` cells, and keep its aspect ratio.

    >>> limit_shape((224, 224), 56 * 56), limit_shape((12, 8), 56 * 56)
    ((56, 56), (12, 8))
    """
    height, width = shape
    scale = min(1, (max_area / (height * width)) ** 0.5)
    return max(1, round(height * scale)), max(1, round(width * scale))


def resize_map(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resample ``values`` ``(H, W)`` to ``shape``. Each cell is the mean of the area that it covers."""
    return cv2.resize(values, shape[::-1], interpolation=cv2.INTER_AREA)


def _measure_object(positive: np.ndarray, mask: np.ndarray | None) -> tuple[float, float]:
    if mask is None:
        return np.nan, np.nan
    return float((positive * mask).sum() / positive.sum()), np.count_nonzero(mask) / mask.size


def _measure_corners(evidence: np.ndarray) -> list[float]:
    if min(evidence.shape) < CORNER_DIVISOR:
        return [np.nan] * len(CORNERS)
    blocks = resize_map(evidence, (CORNER_DIVISOR, CORNER_DIVISOR)) / CORNER_DIVISOR**2
    return [blocks[0, 0], blocks[0, -1], blocks[-1, 0], blocks[-1, -1]]
