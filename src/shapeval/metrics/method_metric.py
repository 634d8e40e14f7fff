"""The interface of a metric that runs the method again, on other images or weights."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from shapeval.errors import ShapevalError
from shapeval.explainers import Explainer, compute_attributions
from shapeval.explainers.learned import LearnedExplainer
from shapeval.explainers.stored import PrecomputedMaps
from shapeval.metrics.base import Measurement, Metric
from shapeval.query import Query


class MethodMetric(Metric):
    """A built-in metric that needs the method itself. Precomputed maps get no score."""

    backend_purpose = None
    reads_annotations = False

    # Whether it runs in the method's precision, and otherwise in float32.
    uses_method_precision: ClassVar[bool] = False

    @abstractmethod
    def measure_method(
        self, explainer: Explainer, queries: Sequence[Query], maps: Sequence[Tensor]
    ) -> list[Measurement]:
        """Score ``explainer``, whose maps of ``queries`` are ``maps``."""

    def measure(self, query: Query, maps: Tensor) -> Measurement:
        raise ShapevalError(f"The metric {self.label} needs the method, not only its maps. Use shapeval.evaluate().")

    def is_batched(self) -> bool:
        return True


def explain_variants(explainer: Explainer, variants: Sequence[tuple[Query, Query]]) -> list[Tensor]:
    """Return the maps of each pair's second query, and add their cost to the first, from which it is derived."""
    if not variants:
        return []
    if isinstance(explainer, LearnedExplainer):
        explainer = explainer.with_any_target()
    attributions = compute_attributions(explainer, [variant for _, variant in variants])
    for query, variant in variants:
        query.evaluation_count += variant.evaluation_count
        variant.evaluation_count = 0
    return [attribution.values for attribution in attributions]


def compute_measurements(
    metric: Metric, queries: Sequence[Query], maps: Sequence[Tensor] | None = None, explainer: Explainer | None = None
) -> list[Measurement]:
    """Run ``metric`` on the ``maps`` of ``explainer``, and validate its results. With a ``subject``, omit both."""
    maps = [torch.empty(0)] * len(queries) if maps is None else maps
    if not isinstance(metric, MethodMetric) or explainer is None:
        measurements = metric.measure_batch(queries, maps)
    elif isinstance(explainer, PrecomputedMaps):
        measurements = [Measurement() for _ in queries]
    else:
        measurements = metric.measure_method(explainer, queries, maps)
    for query, measurement in zip(queries, measurements, strict=True):
        for name, values in measurement.scores.items():
            if values.shape != (len(query.target_indices),) or not values.isfinite().all():
                raise ShapevalError(f"The score '{name}' must be one finite number per target, not {values.tolist()}.")
    return measurements
