"""Whether a map lies on the object. Maps are ``(T, H, W)``, and the mask is ``(H, W)``."""

from collections.abc import Callable

import torch
from torch import Tensor

from shapeval.errors import ShapevalError
from shapeval.metrics.base import MapOnlyMetric, Measurement
from shapeval.query import Query


def compute_relevance_mass(maps: Tensor, mask: Tensor) -> Tensor:
    """Return the fraction of the positive attribution that is on the object, or 0 if there is none.

    >>> compute_relevance_mass(torch.tensor([[[3.0, 1.0, -5.0]]]), torch.tensor([[True, False, True]])).tolist()
    [0.75]
    """
    positive = maps.double().clamp(min=0)
    return ((positive * mask).sum((1, 2)) / positive.sum((1, 2))).nan_to_num(0)


def compute_pointing_score(maps: Tensor, mask: Tensor) -> Tensor:
    """Return whether the maximum is on the object, averaged over tied maxima."""
    return compute_relevance_mass(maps == torch.amax(maps, (1, 2), keepdim=True), mask)


class LocalisationMetric(MapOnlyMetric):
    """A score of a map against the object mask. A sample with an empty mask gets none."""

    def __init__(self, name: str, compute_score: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__({name: True})
        self.compute_score = compute_score

    def check(self, query: Query) -> None:
        if query.host_sample.mask is None:
            raise ShapevalError(
                f"Metric '{self.label}' requires an object mask, but sample '{query.host_sample.name}' has mask=None. "
                "Set --data.masks to the mask directory, or set --data.boxes."
            )

    def measure(self, query: Query, maps: Tensor) -> Measurement:
        self.check(query)
        mask = query.host_sample.mask
        if mask is None or not mask.any():
            return Measurement()
        return Measurement({self.label: self.compute_score(maps, mask.to(maps.device))})


class Pointing(LocalisationMetric):
    """The pointing game: whether the map's maximum is on the object."""

    cache_name = "Pointing"

    def __init__(self) -> None:
        super().__init__("pointing", compute_pointing_score)


class Mass(LocalisationMetric):
    """The fraction of the positive attribution that is on the object."""

    cache_name = "Mass"

    def __init__(self) -> None:
        super().__init__("mass", compute_relevance_mass)
