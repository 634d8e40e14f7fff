"""The position of a model's input within the image that it was cropped from."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Frame:
    """A rectangle in the pixels of an upright image. It extends beyond the image where the input is padded.

    Attributes:
        size: The image's ``(height, width)``.
        box: The input's ``(top, left, bottom, right)``, as pixel edges.
    """

    size: tuple[int, int]
    box: tuple[float, float, float, float]

    @classmethod
    def from_image_size(cls, height: int, width: int) -> "Frame":
        """Return the frame of an input that is the whole image."""
        return cls((height, width), (0, 0, height, width))

    @property
    def kept_fraction(self) -> float:
        """The part of the image's area that the input contains."""
        top, left, bottom, right = self.box
        height, width = self.size
        return (min(bottom, height) - max(top, 0)) * (min(right, width) - max(left, 0)) / (height * width)

    def project_to_image(self, maps: Tensor) -> Tensor:
        """Resample ``(T, H, W)`` over the input bilinearly to the image's pixels, with NaN outside the input.

        >>> Frame((1, 3), (0, 1, 1, 3)).project_to_image(torch.tensor([[[4.0, 8.0]]])).tolist()
        [[[nan, 4.0, 8.0]]]
        """
        for axis in 0, 1:
            count = maps.shape[1 + axis]
            start, stop = self.box[axis::2]
            centres = (torch.arange(self.size[axis], dtype=torch.float64) + 0.5 - start) * count / (stop - start)
            positions = (centres - 0.5).clamp(0, count - 1)
            weights = positions.frac().masked_fill((centres < 0) | (centres > count), torch.nan)
            lower, upper = (maps.index_select(1 + axis, side.long()) for side in (positions.floor(), positions.ceil()))
            maps = lower.lerp_(upper, weights.to(maps.dtype).view(-1, *[1] * (1 - axis)))
        return maps

    def project_to_input(self, labels: Tensor, size: tuple[int, ...], padding_label: int) -> Tensor:
        """Sample ``labels``, which cover the whole image at any scale, at the pixel centres of an input of ``size``."""
        indices = []
        for axis in 0, 1:
            start, stop = self.box[axis::2]
            centres = start + (torch.arange(size[axis], dtype=torch.float64) + 0.5) * (stop - start) / size[axis]
            indices.append(
                (centres * labels.shape[axis] / self.size[axis]).floor().long().clamp(-1, labels.shape[axis])
            )
        padded = torch.nn.functional.pad(labels, (1, 1, 1, 1), value=padding_label)
        return padded[indices[0][:, None] + 1, indices[1] + 1]
