"""Gradient SHAP, also called expected gradients (Erion et al. 2021)."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from shapeval.explainers.backprop import (
    MAX_SAMPLE_COUNT,
    GradientExplainer,
    Span,
    average_over_points,
    differentiate_images,
)
from shapeval.query import Query
from shapeval.reference import MAX_BACKGROUND_COUNT
from shapeval.transfer import upload_tensor


def load_backgrounds(queries: Sequence[Query], max_count: int) -> list[Tensor]:
    """Return each sample's backgrounds. Without reference images, they are blurred on the host pool."""
    futures = [query.predictor.submit_to_host(query.reference.backgrounds, query.image, max_count) for query in queries]
    return [future.result() for future in futures]


class GradientShap(GradientExplainer):
    """The mean of ``gradient * (image - background)`` at random points between the two, drawn as in shap.

    Attributes:
        backgrounds: The maximum number of background images.
        samples: The number of points.
    """

    cache_name = "GradientShap"
    precision_check = "gradient_map"

    backgrounds: int = Field(10, ge=1, le=MAX_BACKGROUND_COUNT)
    samples: int = Field(200, ge=1, le=MAX_SAMPLE_COUNT)

    def check(self, query: Query) -> None:
        if query.reference.images is not None:
            query.reference.backgrounds(query.image, self.backgrounds)  # Raises for backgrounds of another size.
        super().check(query)

    def estimate_evaluations(self, query: Query) -> int:
        return self.samples

    def attribute_group(self, queries: Sequence[Query]) -> list[Tensor]:
        backgrounds = load_backgrounds(queries, self.backgrounds)
        draws = [self._draw_points(query, len(backgrounds[0])) for query in queries]

        def process(spans: list[Span], targets: Tensor) -> Iterator[Tensor]:
            starts = [backgrounds[index][draws[index][0][points]] for index, points in spans]
            differences = torch.cat(
                [queries[index].image - start for (index, _), start in zip(spans, starts, strict=True)]
            )
            fractions = torch.cat([draws[index][1][points] for index, points in spans])
            images = torch.addcmul(torch.cat(starts), fractions[:, None, None, None], differences)
            gradients = differentiate_images(queries[0].predictor, images, targets)
            return ((gradient * differences).sum(1) for gradient in gradients)

        return list(average_over_points(queries, self.samples, process).cpu())

    def _draw_points(self, query: Query, background_count: int) -> tuple[Tensor, Tensor]:
        """Return each point's background index, and its fraction of the way from that background to the image."""
        generator = np.random.RandomState(np.random.RandomState(self.derive_seed(query)).randint(2**31 - 1))
        draws = [(generator.randint(background_count), generator.uniform()) for _ in range(self.samples)]
        indices, fractions = zip(*draws, strict=True)
        device = query.image.device
        return upload_tensor(torch.tensor(indices), device), upload_tensor(torch.tensor(fractions), device)
