"""A user's own regions of an image, such as object segments."""

from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shapeval.errors import ShapevalError
from shapeval.images.pillow_io import open_image
from shapeval.images.samples import require_aspect_ratio
from shapeval.sample import Sample
from shapeval.transfer import convert_to_tensor

MAX_REGION_COUNT = 10_000


def align_regions(source: Any, sample: Sample) -> Tensor:
    """Resize and crop a label image as the sample's image was.

    Args:
        source: ``(H, W)`` integers over the whole image at any scale, or the path of a lossless image file. Each
            value or colour is one region.
        sample: The sample that it belongs to.

    Returns:
        ``(H, W)`` over the model's input, numbered from 0. Padding is a region of its own.

    Raises:
        ShapevalError: If ``source`` is not such an image, or has under 2 or over 10,000 regions in the input.
    """
    if isinstance(source, str | PathLike):
        image = open_image(source)
        bands = np.atleast_3d(np.asarray(image)).astype(np.int64)
        source = bands @ 256 ** np.arange(bands.shape[2])
    labels = convert_to_tensor(source).cpu()
    if labels.ndim != 2 or (labels.is_floating_point() and labels.frac().any()):
        raise ShapevalError(
            f"The regions of '{sample.name}' must be (H, W) integers, but are {labels.dtype} {tuple(labels.shape)}."
        )
    frame = sample.get_frame()
    require_aspect_ratio(f"The label image of '{sample.name}'", labels.shape, frame.size)
    labels = labels.long()
    values, regions = frame.project_to_input(labels, sample.image.shape[1:], int(labels.max()) + 1).unique(
        return_inverse=True
    )
    if not 2 <= len(values) <= MAX_REGION_COUNT:
        raise ShapevalError(
            f"The label image of '{sample.name}' has {len(values):,} regions in the model's input, but needs 2 to "
            f"{MAX_REGION_COUNT:,}. Save it without lossy compression."
        )
    return regions.to(torch.int64)
