"""Removed pixels come from background images, and the model's scores are averaged over those."""

from pydantic import Field
from torch import Tensor

from shapeval.perturbations.base import Filler, Perturbation
from shapeval.reference import MAX_BACKGROUND_COUNT, Reference


class Marginal(Perturbation):
    """Each mask costs one evaluation per background."""

    cache_name = "Marginal"
    host_stage = "setup"

    backgrounds: int = Field(10, ge=1, le=MAX_BACKGROUND_COUNT)

    def count_copies(self, reference: Reference) -> int:
        return reference.count_backgrounds(self.backgrounds)

    def filler(self, image: Tensor, reference: Reference) -> Filler:
        fill = reference.backgrounds(image, self.backgrounds)
        return lambda removed: fill
