"""Conversion of a decoded image and its object mask to a model's input."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from shapeval.classifier import Preprocessing, ResizeCrop
from shapeval.classifier.preprocessing import MAX_INPUT_SIDE
from shapeval.errors import ShapevalError
from shapeval.frame import Frame
from shapeval.images.decoding import DecodedImage, decode_image
from shapeval.images.pillow_io import MAX_FILE_PIXELS, ImageSource
from shapeval.sample import Sample

MAX_INPUT_PIXELS = MAX_INPUT_SIDE**2
MAX_ASPECT_RATIO_ERROR = 0.02
MIN_KEPT_FRACTION = 0.5
OVERVIEW_DIMMING = 0.35


def load_pixels(source: ImageSource, preprocessing: Preprocessing) -> Tensor:
    """Decode an image and convert it to a model's input.

    Args:
        source: A path or a Pillow image.
        preprocessing: The model's preprocessing.

    Returns:
        ``(C, H, W)`` float32 in [0, 1].

    Raises:
        ShapevalError: If the image cannot be read, or is too large.
    """
    return _convert_to_input(decode_image(source, preprocessing.channels, preprocessing.value_range), preprocessing)


def load_sample(
    name: str,
    source: ImageSource,
    preprocessing: Preprocessing,
    label: str | None = None,
    mask: np.ndarray | None = None,
) -> Sample:
    """Decode an image and convert it, with its object mask, to a model's input.

    Args:
        name: The sample's name.
        source: A path or a Pillow image.
        preprocessing: The model's preprocessing.
        label: The name of the true class.
        mask: ``(H, W)`` bool at any scale, aligned with the image after its EXIF orientation is applied.

    Returns:
        A sample. Its ``original`` is the same crop at the file's resolution, or None if the model has no input size.

    Raises:
        ShapevalError: If the image cannot be read, or ``mask`` has another aspect ratio.

    Example:
        >>> sample = load_sample("a", Image.new("RGB", (60, 40)), Preprocessing.from_arguments(0.5, 0.5, size=8))
        >>> tuple(sample.image.shape), tuple(sample.original.shape)
        ((3, 8, 8), (3, 40, 40))
    """
    image = decode_image(source, preprocessing.channels, preprocessing.value_range)
    sample = Sample(name, _convert_to_input(image, preprocessing), label=label)
    if preprocessing.resize_crop is not None:
        sample.frame = preprocessing.resize_crop.compute_frame(image.height, image.width)
        top, left, bottom, right = map(round, sample.frame.box)
        sample.original = image.crop((left, top, right, bottom), preprocessing.mean).to_tensor()
        if sample.frame.kept_fraction < MIN_KEPT_FRACTION:
            sample.overview = _render_overview(image, sample.frame, preprocessing)
    if mask is not None:
        sample.mask = _align_mask(name, mask, image, preprocessing.resize_crop)
        sample.is_object_outside_crop = not sample.mask.any() and bool(mask.any())
    return sample


def _convert_to_input(image: DecodedImage, preprocessing: Preprocessing) -> Tensor:
    resize_crop = preprocessing.resize_crop
    if resize_crop is not None:
        image = _resize_and_crop(image, resize_crop, resize_crop.interpolation, preprocessing.mean)
    elif image.width * image.height > MAX_INPUT_PIXELS:
        raise ShapevalError(
            f"An image of {image.width} x {image.height} is too large for a model with size=None. Set the model's size."
        )
    pixels = image.to_tensor()
    # Bicubic and Lanczos resampling overshoot at edges, and Pillow clips only 8-bit results.
    return pixels.clamp(0, 1) if pixels.is_floating_point() else pixels / 255


def _resize_and_crop(
    image: DecodedImage, resize_crop: ResizeCrop, interpolation: str, fill: Sequence[float]
) -> DecodedImage:
    height, width = resize_crop.compute_scaled_size(image.height, image.width)
    if height * width > MAX_FILE_PIXELS:
        raise ShapevalError(
            f"Scaling an image of {image.width} x {image.height} to cover size={resize_crop.size} gives {width} x "
            f"{height}, above the limit of {MAX_FILE_PIXELS // 10**6} megapixels. Reduce size, or crop the image."
        )
    top, left = resize_crop.compute_crop_origin(image.height, image.width)
    box = (left, top, left + resize_crop.size[1], top + resize_crop.size[0])
    return image.resize(width, height, interpolation).crop(box, fill)


def _render_overview(image: DecodedImage, frame: Frame, preprocessing: Preprocessing) -> Tensor:
    """Shrink the whole image to the input's size, and darken what lies outside the crop."""
    assert preprocessing.resize_crop is not None
    overview_crop = preprocessing.resize_crop.with_mode("fit")
    pixels = _resize_and_crop(image, overview_crop, "bilinear", (1,)).to_tensor()
    pixels = preprocessing.select_display(pixels.clamp(0, 1) if pixels.is_floating_point() else pixels / 255)
    height, width = overview_crop.compute_scaled_size(*frame.size)
    kept = Frame((height, width), tuple(edge * width / frame.size[1] for edge in frame.box))  # type: ignore[arg-type]
    is_kept = kept.project_to_image(torch.zeros(1, 1, 1))[0].isfinite()
    is_kept = overview_crop.compute_frame(height, width).project_to_input(is_kept.long(), overview_crop.size, 1).bool()
    return (pixels.where(is_kept, pixels * OVERVIEW_DIMMING) * 255).round().byte()


def require_aspect_ratio(subject: str, size: Sequence[int], image_size: Sequence[int]) -> None:
    """Raise a ShapevalError if the ``(height, width)`` of an annotation does not fit that of its image."""
    if abs(size[1] / size[0] * image_size[0] / image_size[1] - 1) > MAX_ASPECT_RATIO_ERROR:
        raise ShapevalError(
            f"{subject} is {size[1]} x {size[0]}, but the image is {image_size[1]} x {image_size[0]}. "
            "Their aspect ratios must be equal."
        )


def _align_mask(name: str, mask: np.ndarray, image: DecodedImage, resize_crop: ResizeCrop | None) -> Tensor:
    """Apply the resize and crop of ``image`` to its ``mask``."""
    require_aspect_ratio(f"The mask of '{name}'", mask.shape, (image.height, image.width))
    mask_image = DecodedImage([Image.fromarray(mask.astype(np.uint8))]).resize(image.width, image.height, "nearest")
    if resize_crop is not None:
        mask_image = _resize_and_crop(mask_image, resize_crop, "nearest", (0,))
    aligned_mask = mask_image.to_tensor()[0] > 0
    if not aligned_mask.any():
        _mark_object_pixels(aligned_mask, mask, image, resize_crop)
    return aligned_mask


def _mark_object_pixels(
    aligned_mask: Tensor, mask: np.ndarray, image: DecodedImage, resize_crop: ResizeCrop | None
) -> None:
    """Set the pixels that contain a pixel of ``mask``. Nearest-neighbour sampling can miss a small object."""
    scaled_size = (image.height, image.width)
    origin = (0, 0)
    if resize_crop is not None:
        scaled_size = resize_crop.compute_scaled_size(image.height, image.width)
        origin = resize_crop.compute_crop_origin(image.height, image.width)
    coordinates = ((np.argwhere(mask) + 0.5) * scaled_size / mask.shape).astype(int) - origin
    is_inside = ((coordinates >= 0) & (coordinates < tuple(aligned_mask.shape))).all(1)
    rows, columns = torch.from_numpy(coordinates[is_inside]).T
    aligned_mask[rows, columns] = True
