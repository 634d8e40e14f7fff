"""Removed pixels are inpainted by OpenCV."""

from typing import Literal

import cv2
import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from shapeval.perturbations.base import Filler, Perturbation
from shapeval.reference import Reference
from shapeval.transfer import upload_tensor


class Inpaint(Perturbation):
    """Inpaint in uint8, because Telea leaves [0, 1] on floats. With all pixels removed, fill with the image's mean."""

    cache_name = "Inpaint"
    host_stage = "fill"

    algorithm: Literal["telea", "navier-stokes"]
    radius: int = Field(3, ge=1, le=100)

    def filler(self, image: Tensor, reference: Reference) -> Filler:
        pixels = (image * 255).round().byte().permute(1, 2, 0).contiguous().cpu().numpy()
        mean = image.mean((1, 2), keepdim=True)
        flag = cv2.INPAINT_TELEA if self.algorithm == "telea" else cv2.INPAINT_NS

        def inpaint_image(mask: np.ndarray) -> np.ndarray:
            layers = [pixels] if len(image) == 3 else np.moveaxis(pixels, 2, 0).copy()  # OpenCV takes 1 or 3 channels.
            return np.dstack([cv2.inpaint(layer, mask, self.radius, flag) for layer in layers])

        def fill(removed: Tensor) -> Tensor:
            masks = removed.byte().cpu().numpy()
            inpainted = np.stack([inpaint_image(mask) for mask in masks])
            fills = upload_tensor(inpainted, image.device).permute(0, 3, 1, 2) / 255
            return torch.where(removed.all((1, 2))[:, None, None, None], mean, fills)[:, None]

        return fill
