"""Metrics that score maps and perturbations."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from shapeval.errors import ShapevalError, make_unknown_name_error
from shapeval.metrics.base import Measurement, Metric
from shapeval.metrics.curves import RelevanceGain
from shapeval.metrics.delta_f import DeltaF, create_delta_f_metrics
from shapeval.metrics.faithfulness import Faithfulness, FaithfulnessCorrelation
from shapeval.metrics.grid_pointing import GridPointing
from shapeval.metrics.ground_truth import PositiveResidual, Residual
from shapeval.metrics.localisation import Mass, Pointing
from shapeval.metrics.log_odds import LogOdds
from shapeval.metrics.method_metric import MethodMetric, compute_measurements
from shapeval.metrics.randomisation import Randomisation
from shapeval.metrics.stability import Stability
from shapeval.options import are_equivalent, instantiate_spec

__all__ = [
    "METRICS",
    "DeltaF",
    "Faithfulness",
    "FaithfulnessCorrelation",
    "GridPointing",
    "LogOdds",
    "Mass",
    "Measurement",
    "MethodMetric",
    "Metric",
    "Pointing",
    "PositiveResidual",
    "Randomisation",
    "RelevanceGain",
    "Residual",
    "Stability",
    "compute_measurements",
    "get_metrics",
]

METRICS: dict[str, Callable[..., Metric | list[Metric]]] = {
    "faithfulness": Faithfulness,
    "faithfulness_correlation": FaithfulnessCorrelation,
    "grid_pointing": GridPointing,
    "randomisation": Randomisation,
    "stability": Stability,
    "residual": Residual,
    "residual_positive": PositiveResidual,
    "delta_f": create_delta_f_metrics,
    "log_odds": LogOdds,
    "relevance_gain": RelevanceGain,
    "insertion": RelevanceGain,
    "deletion": RelevanceGain,
    "pointing": Pointing,
    "mass": Mass,
}


def _create_builtin(name: str, **options: Any) -> Any:
    if name not in METRICS:
        raise make_unknown_name_error("metric", name, METRICS)
    valid_options = inspect.signature(METRICS[name]).parameters
    for option in options:
        if option not in valid_options:
            raise ShapevalError(
                f"The metric {name} has no option '{option}' (it has: {', '.join(valid_options) or 'none'})."
            )
    return METRICS[name](**options)


def get_metrics(specs: Iterable[Any]) -> dict[str, Metric]:
    """Return metrics by label, for names, mappings such as ``{name: deletion, fill: black}``, or instances."""
    metrics: dict[str, Metric] = {}
    for spec in specs:
        created = instantiate_spec(spec, Metric, _create_builtin)[1]  # type: ignore[type-abstract]
        for metric in created if isinstance(created, list) else [created]:
            if not are_equivalent(metrics.setdefault(metric.label, metric), metric):
                raise ShapevalError(f"The metric '{metric.label}' is listed twice with different options.")
    return metrics
