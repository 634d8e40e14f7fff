"""Control maps that ignore the model. A method must score better than they do to be informative."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from shapeval.explainers.base import BatchedExplainer
from shapeval.query import Query
from shapeval.seeding import create_generator


class Control(BatchedExplainer):
    """A map that is computed without the model."""

    backend_purpose = None

    @abstractmethod
    def create_map(self, query: Query, height: int, width: int) -> Tensor:
        """Return a tensor that broadcasts to ``(T, height, width)``."""

    def attribute_group(self, queries: Sequence[Query]) -> list[Tensor]:
        height, width = queries[0].image.shape[1:]
        return [self.create_map(query, height, width).expand(len(query.target_indices), -1, -1) for query in queries]


class Zero(Control):
    """All zeros."""

    cache_name = "Zero"

    def create_map(self, query: Query, height: int, width: int) -> Tensor:
        return torch.zeros(height, width)


class Random(Control):
    """Uniform noise on [-1, 1]."""

    cache_name = "Random"

    def create_map(self, query: Query, height: int, width: int) -> Tensor:
        generator = create_generator(self.derive_seed(query))
        return torch.rand(len(query.target_indices), height, width, generator=generator) * 2 - 1


class Centre(Control):
    """A centred Gaussian whose standard deviation is a quarter of each side."""

    cache_name = "Centre"

    def create_map(self, query: Query, height: int, width: int) -> Tensor:
        rows = (torch.arange(height) - (height - 1) / 2) * 4 / height
        columns = (torch.arange(width) - (width - 1) / 2) * 4 / width
        return torch.exp(-(rows[:, None] ** 2 + columns**2) / 2)
