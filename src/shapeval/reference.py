"""The reference set: typical images of a dataset."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import cv2
import numpy as np
import torch
from torch import Tensor

from shapeval.errors import ShapevalError

T = TypeVar("T")
BLURRED_BACKGROUND_COUNT = 4
MAX_BACKGROUND_COUNT = 10_000


@dataclass(frozen=True)
class Reference:
    """The reference set: the source of the mean colour, of PDA's patch statistics and of background images.

    Attributes:
        colour: The mean colour, ``(1,)`` or ``(3,)``.
        images: ``(N, C, H, W)`` in [0, 1], or None if there are none.
        cell: The default cell size of ``mdp-cell`` on this data, in pixels.
    """

    colour: Tensor
    images: Tensor | None = None
    cell: int = 16
    _memo: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def from_images(cls, images: Tensor, cell: int = 16) -> "Reference":
        """Build the reference set of ``images``, ``(N, C, H, W)`` in [0, 1]."""
        return cls(images.mean((0, 2, 3), dtype=torch.float64).float(), images, cell)

    @classmethod
    def from_mean(cls, mean: Sequence[float] = (0.5,)) -> "Reference":
        """Use a model's normalisation ``mean`` as the mean colour, or grey if it is 0 and so describes no data."""
        return cls(torch.tensor(mean if any(mean) else (0.5,)))

    def memoize(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the result of ``compute``, which depends only on this reference set and ``key``."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def colour_for(self, image: Tensor) -> Tensor:
        """Return the mean colour as ``(C, 1, 1)``, with the channels and the device of ``image``."""
        channel_count = len(image)

        def convert_colour() -> Tensor:
            colour = self.colour.mean() if channel_count == 1 else self.colour
            return colour.to(image, copy=True).view(-1, 1, 1).expand(channel_count, 1, 1)

        return self.memoize(("colour", channel_count, image.device), convert_colour)

    def count_backgrounds(self, max_count: int) -> int:
        """Return the number of images that :meth:`backgrounds` gives for ``max_count``."""
        return min(max_count, BLURRED_BACKGROUND_COUNT if self.images is None else len(self.images))

    def backgrounds(self, image: Tensor, max_count: int) -> Tensor:
        """Return up to ``max_count`` background images on the device of ``image``.

        They are the first images of the set or, without a set, blurred copies of ``image``.

        Raises:
            ShapevalError: If the set's images differ from ``image`` in shape.
        """
        images = self.images
        if images is None:
            sigmas = torch.logspace(-5, -2, self.count_backgrounds(max_count), base=2) * max(image.shape[1:])
            planes = image.cpu().numpy()
            blurred = np.stack(
                [cv2.GaussianBlur(plane, (0, 0), sigma) for sigma in sigmas.tolist() for plane in planes]
            )
            return torch.from_numpy(blurred).view(-1, *image.shape).to(image).clamp(0, 1)
        if images.shape[1:] != image.shape:
            raise ShapevalError(
                f"The background images have the shape {tuple(images.shape[1:])}, "
                f"but the image has {tuple(image.shape)}. Pass a background of the image's size."
            )
        return self.memoize(("backgrounds", max_count, image.device), lambda: images[:max_count].to(image, copy=True))
