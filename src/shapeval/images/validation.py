"""Validation of the pixel tensors that a user passes."""

import math

import numpy as np
from torch import Tensor

from shapeval.classifier import Preprocessing
from shapeval.errors import ShapevalError


def validate_pixel_range(
    images: Tensor | np.ndarray,
    max_value: float = 1.0,
    *,
    tolerance: float = 1e-5,
    scale_hint: str = "To fix it, pass images / 255.",
    normalisation_hint: str = "To fix it, pass them before normalisation: images * std + mean.",
) -> tuple[float, float]:
    """Check that all pixels are within ``[0, max_value]``.

    Args:
        images: Pixels of any shape, with at least one element.
        max_value: The value of white.
        tolerance: The accepted rounding error, as a fraction of ``max_value``.
        scale_hint: The fix that the error suggests if the pixels appear to be in [0, 255].
        normalisation_hint: The fix that the error suggests otherwise.

    Returns:
        The minimum and the maximum. They can exceed the range by ``tolerance``.

    Raises:
        ShapevalError: If a pixel is NaN or out of range.

    Example:
        >>> validate_pixel_range(np.array([0, 200]), max_value=255)
        (0.0, 200.0)
    """
    extrema = images.detach().aminmax() if isinstance(images, Tensor) else (images.min(), images.max())
    minimum, maximum = map(float, extrema)
    if math.isnan(minimum):
        raise ShapevalError("images contains NaN. Replace those pixels, for example with images.nan_to_num().")
    if not -tolerance <= minimum / max_value <= maximum / max_value <= 1 + tolerance:
        hint = scale_hint if minimum >= 0 and maximum > 10 else normalisation_hint
        raise ShapevalError(
            f"images must be in [0, {max_value:g}], but the values range from {minimum:.3g} to {maximum:.3g}. {hint}"
        )
    return minimum, maximum


def validate_images(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Validate a user's tensor and convert it to a batch of pixels.

    Args:
        images: ``(N, C, H, W)`` or ``(C, H, W)`` in [0, 1], with 1 or 3 channels.
        preprocessing: The model's preprocessing. If it has three means, greyscale images are expanded to RGB.

    Returns:
        A detached float32 ``(N, C, H, W)`` tensor. It is a view of ``images`` if that is float32 and within [0, 1],
        so do not modify it in place.

    Raises:
        ShapevalError: If the shape is invalid, or a pixel is NaN or out of range.

    Example:
        >>> import torch
        >>> validate_images(torch.zeros(1, 4, 4), Preprocessing.from_arguments([0.5] * 3, 0.5)).shape
        torch.Size([1, 3, 4, 4])
    """
    images = images.detach()
    if images.ndim == 3:
        images = images[None]
    channel_counts = (1, 3) if preprocessing.channels in (1, 3) else (preprocessing.channels,)
    if images.ndim != 4 or images.shape[1] not in channel_counts or not images.numel():
        hint = " For channels last, pass images.permute(0, 3, 1, 2)." if images.shape[-1:] in ((1,), (3,)) else ""
        raise ShapevalError(
            f"images must be (N, C, H, W) with {' or '.join(map(str, channel_counts))} channels, "
            f"but got {tuple(images.shape)}.{hint}"
        )
    minimum, maximum = validate_pixel_range(images)
    images = images.float()
    if minimum < 0 or maximum > 1:
        images = images.clamp(0, 1)
    return images.expand(-1, 3, -1, -1) if len(preprocessing.mean) == 3 else images
