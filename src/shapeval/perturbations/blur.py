"""Removed pixels come from a blurred copy of the image."""

from abc import abstractmethod

import cv2
import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor

from shapeval.perturbations.base import Filler, Perturbation
from shapeval.reference import Reference


class Blur(Perturbation):
    """Fill with a copy of the image that is blurred with a ``kernel`` x ``kernel`` filter."""

    host_stage = "setup"

    kernel: int = Field(ge=1, le=4095)

    @abstractmethod
    def blur_plane(self, plane: np.ndarray) -> np.ndarray:
        """Blur one ``(H, W)`` channel."""

    def filler(self, image: Tensor, reference: Reference) -> Filler:
        planes = np.stack([self.blur_plane(plane) for plane in image.cpu().numpy()])
        fill = torch.from_numpy(planes).to(image).clamp(0, 1)
        return lambda removed: fill


class GaussianBlur(Blur):
    """A Gaussian kernel with OpenCV's default sigma."""

    cache_name = "Gaussian"

    @field_validator("kernel")
    @classmethod
    def _require_odd_kernel(cls, kernel: int) -> int:
        if kernel % 2 == 0:
            raise ValueError("a Gaussian kernel must be odd")
        return kernel

    def blur_plane(self, plane: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(plane, (self.kernel, self.kernel), 0)


class BoxBlur(Blur):
    """A box filter, which is what shap calls ``blur(k, k)``."""

    cache_name = "Box"

    def blur_plane(self, plane: np.ndarray) -> np.ndarray:
        return cv2.blur(plane, (self.kernel, self.kernel))
