"""Removed pixels take one fixed colour."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from shapeval.errors import ShapevalError
from shapeval.perturbations.base import Filler, Perturbation
from shapeval.reference import Reference
from shapeval.transfer import upload_tensor

Level = Annotated[float, Field(ge=0, le=1)]


class ConstantColour(Perturbation):
    """A grey level or an RGB triple in [0, 1]."""

    cache_name = "Colour"

    colour: Level | tuple[Level, Level, Level]

    def filler(self, image: Tensor, reference: Reference) -> Filler:
        fill = upload_tensor(torch.tensor(self.colour, dtype=image.dtype), image.device).view(-1, 1, 1)
        if len(fill) not in (1, len(image)):
            raise ShapevalError(
                f"The RGB colour={self.colour} cannot fill a greyscale image or one with {len(image)} "
                "channels. Pass one grey level."
            )
        return lambda removed: fill


class MeanColour(Perturbation):
    """The mean colour of the reference set."""

    cache_name = "MeanColour"

    def filler(self, image: Tensor, reference: Reference) -> Filler:
        fill = reference.colour_for(image)
        return lambda removed: fill
