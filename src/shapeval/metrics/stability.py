"""How much a map changes under slight noise in the image."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shapeval.errors import ShapevalError
from shapeval.explainers import Explainer
from shapeval.metrics.base import Measurement, require_integer
from shapeval.metrics.method_metric import MethodMetric, explain_variants
from shapeval.query import Query
from shapeval.seeding import create_generator
from shapeval.transfer import upload_tensor


class Stability(MethodMetric):
    """Max-sensitivity (Yeh et al. 2019): the largest change of the map relative to its norm, at a fixed class and seed.

    Args:
        radius: The bound of the uniform noise on pixels in [0, 1].
        draws: The number of noisy images.

    Raises:
        ShapevalError: If ``radius`` or ``draws`` is out of range.
    """

    cache_name = "Stability"

    def __init__(self, radius: float = 0.02, draws: int = 10) -> None:
        if not (isinstance(radius, int | float) and 0 < radius <= 1):
            raise ShapevalError(f"radius must be above 0 and at most 1, but got {radius!r}.")
        self.radius = radius
        self.draw_count = require_integer("draws", draws, 1, 1000)
        super().__init__({"stability": False}, radius=radius, draws=draws)

    def draw_image(self, query: Query, index: int) -> Tensor:
        """Return the noisy image number ``index`` of a sample."""
        noise = torch.rand(query.image.shape, generator=create_generator(self.derive_seed(query) + index)) * 2 - 1
        return (query.image + self.radius * upload_tensor(noise, query.image.device)).clamp(0, 1)

    def measure_method(
        self, explainer: Explainer, queries: Sequence[Query], maps: Sequence[Tensor]
    ) -> list[Measurement]:
        # The stored maps may come from another precision or, for CPDA, from the file's own resolution.
        originals = torch.stack(
            explain_variants(explainer, [(query, query.create_variant(query.image)) for query in queries])
        )
        changes = torch.zeros(originals.shape[:2])
        for index in range(self.draw_count):
            variants = [(query, query.create_variant(self.draw_image(query, index))) for query in queries]
            changes = changes.maximum((torch.stack(explain_variants(explainer, variants)) - originals).norm(dim=(2, 3)))
        norms = originals.norm(dim=(2, 3))
        return [Measurement({self.label: row}) for row in changes / norms.where(norms > 0, 1)]
