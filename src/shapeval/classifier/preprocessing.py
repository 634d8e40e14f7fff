"""The resize, crop and normalisation that convert an image to a model's input."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, get_args

import torch
from pydantic import PositiveInt
from torch import Tensor

from shapeval.errors import ShapevalError, make_unknown_name_error
from shapeval.frame import Frame
from shapeval.options import Options

MAX_INPUT_SIDE = 4096
MAX_CHANNEL_COUNT = 16
ResizeMode = Literal["crop", "fit", "squash"]
ValueRange = tuple[float, float]
"""The stored values of black and white."""


class ResizeCrop(Options):
    """A resize followed by a centre crop. The field names and values are stored in runs and checkpoints.

    Attributes:
        size: The model's input, ``(height, width)``.
        resize: The size that the image is scaled to before the crop.
        mode: Whether the scaled image must ``cover`` ``resize``, ``fit`` inside it, or is stretched to it (``squash``).
        interpolation: The resampling filter.
        floors_origin: Whether the crop's origin is rounded down, as in transformers.
    """

    size: tuple[PositiveInt, PositiveInt]
    resize: tuple[PositiveInt, PositiveInt]
    mode: Literal["cover", "fit", "squash"] = "cover"
    interpolation: Literal["bilinear", "bicubic", "lanczos", "nearest"] = "bilinear"
    floors_origin: bool = False

    def to_json(self) -> dict[str, Any]:
        """Return the stored form."""
        return self.model_dump(mode="json", exclude=None if self.floors_origin else {"floors_origin"})

    def with_mode(self, mode: ResizeMode) -> "ResizeCrop":
        """Return the same input size for a ``resize_mode``. ``fit`` and ``squash`` keep the whole image."""
        if mode not in get_args(ResizeMode):
            raise make_unknown_name_error("resize_mode", mode, get_args(ResizeMode))
        if mode == "crop" and self.mode == "cover":
            return self
        return self.model_copy(update={"resize": self.size, "mode": "cover" if mode == "crop" else mode})

    def compute_scaled_size(self, height: int, width: int) -> tuple[int, int]:
        """Return an image's ``(height, width)`` after the resize, rounded as in timm and torchvision."""
        rows, columns = self.resize
        if self.mode == "squash":
            return rows, columns
        if self.mode == "cover" and rows == columns:
            short_side = min(height, width)
            return rows * height // short_side, rows * width // short_side
        ratio = (min if self.mode == "cover" else max)(height / rows, width / columns)
        return max(1, round(height / ratio)), max(1, round(width / ratio))

    def compute_crop_origin(self, height: int, width: int) -> tuple[int, int]:
        """Return the crop's ``(top, left)`` in the scaled image. A negative value means padding."""
        scaled_height, scaled_width = self.compute_scaled_size(height, width)
        return self._halve_margin(scaled_height - self.size[0]), self._halve_margin(scaled_width - self.size[1])

    def compute_frame(self, height: int, width: int) -> Frame:
        """Return the position of the model's input in an image of this size."""
        scaled_height, scaled_width = self.compute_scaled_size(height, width)
        top, left = self.compute_crop_origin(height, width)
        scale_y = height / scaled_height
        scale_x = width / scaled_width
        box = top * scale_y, left * scale_x, (top + self.size[0]) * scale_y, (left + self.size[1]) * scale_x
        return Frame((height, width), box)

    def _halve_margin(self, margin: int) -> int:
        if margin < 0:
            return -(-margin // 2)
        return margin // 2 if self.floors_origin else round(margin / 2)


@dataclass(frozen=True)
class Preprocessing:
    """Everything that is needed to read images for a model.

    Attributes:
        mean: The normalisation mean, one or three values for pixels in [0, 1].
        std: The normalisation standard deviation, one or three values.
        channels: 1 to read files as greyscale, 3 to read them as RGB, or up to 16 to read their bands as they are.
        resize_crop: The resize and crop, or None if images keep their size.
        value_range: The stored values of black and white in image files, or None to follow each file.
        display_channels: The one or three channels that figures show. By default, the first three, or the first of two.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels: int = 3
    resize_crop: ResizeCrop | None = None
    value_range: ValueRange | None = None
    display_channels: tuple[int, ...] | None = None

    def select_display(self, images: Tensor) -> Tensor:
        """Reduce images, with their channels before the last two dimensions, to greyscale or RGB."""
        if self.display_channels is not None:
            return images[..., list(self.display_channels), :, :]
        return images[..., : 1 if images.shape[-3] == 2 else 3, :, :]

    @classmethod
    def from_arguments(
        cls,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        size: int | Sequence[int] | ResizeCrop | None = None,
        resize_mode: ResizeMode | None = None,
        display_channels: Sequence[int] | None = None,
    ) -> "Preprocessing":
        """Validate and convert these arguments of :class:`shapeval.Classifier`."""
        means = tuple(torch.as_tensor(mean, dtype=torch.float64).flatten().tolist())
        stds = tuple(torch.as_tensor(std, dtype=torch.float64).flatten().tolist())
        channel_count = max(len(means), len(stds))
        has_valid_counts = {len(means), len(stds)} <= {1, channel_count} and channel_count <= MAX_CHANNEL_COUNT
        if not (means and has_valid_counts and all(0 <= value <= 1 for value in means)):
            raise ShapevalError(
                f"mean and std must be one number, or one for each of up to {MAX_CHANNEL_COUNT} channels, for pixels "
                f"in [0, 1], but got mean={mean} and std={std}."
            )
        if channel_count in (1, 3):
            channel_count = 1 if torch.as_tensor(mean).shape == (1,) else 3
        if not all(0 < value < math.inf for value in stds):
            raise ShapevalError(f"std must be above 0 and finite, but got std={std}.")
        if size is not None and not isinstance(size, ResizeCrop):
            sides = validate_size(size)
            size = ResizeCrop(size=sides, resize=sides)
        if resize_mode is not None:
            if size is None:
                raise ShapevalError(f"resize_mode='{resize_mode}' needs the model's input size. Pass size.")
            size = size.with_mode(resize_mode)
        if display_channels is None:
            return cls(means, stds, channel_count, size)
        if len(display_channels) not in (1, 3) or not set(display_channels) <= set(range(channel_count)):
            raise ShapevalError(
                f"display_channels must be one or three indices from 0 to {channel_count - 1}, "
                f"but got {display_channels}."
            )
        return cls(means, stds, channel_count, size, display_channels=tuple(display_channels))


def validate_size(size: Any) -> tuple[int, int]:
    """Convert a model's input size to ``(height, width)``.

    Args:
        size: A side length, or ``(height, width)``.

    Returns:
        The two sides.

    Raises:
        ShapevalError: If ``size`` is not one or two integers from 1 to ``MAX_INPUT_SIDE``.
    """
    sides = list(size) if isinstance(size, Iterable) else [size, size]
    if len(sides) != 2 or not all(isinstance(side, Integral) and 1 <= int(side) <= MAX_INPUT_SIDE for side in sides):
        raise ShapevalError(
            f"size (--model.size) must be a side length or [height, width], from 1 to {MAX_INPUT_SIDE} pixels, but got "
            f"size={size}. Pass the input size that the model was trained with."
        )
    return int(sides[0]), int(sides[1])


def validate_value_range(value_range: Any) -> ValueRange | None:
    """Convert the ``value_range`` argument to a pair of floats.

    Args:
        value_range: The stored values of black and white, or None.

    Returns:
        The pair, or None.

    Raises:
        ShapevalError: If ``value_range`` is not two finite numbers in ascending order.
    """
    if value_range is None:
        return None
    with suppress(TypeError, ValueError):
        low, high = map(float, value_range)
        if -math.inf < low < high < math.inf and not isinstance(value_range, str):
            return low, high
    raise ShapevalError(
        f"value_range must be two finite numbers in ascending order, but got value_range={value_range!r}. "
        "Pass the values of black and white, such as [0, 4095]."
    )
