"""The selection of each method's and metric's precision. ``auto`` measures the error on the user's model."""

import math
from collections.abc import Sequence
from statistics import median
from typing import TypeVar

import torch
from torch import Tensor

from shapeval.errors import ShapevalError
from shapeval.evaluation.plan import Step
from shapeval.explainers import Explainer, compute_attributions
from shapeval.hashing import hash_json
from shapeval.inference import ComputePrecision, Precision, PrecisionCheck, gather_tasks, run_lockstep
from shapeval.inference.precision import get_fastest_precision
from shapeval.metrics import Metric
from shapeval.perturbations import get_perturbation
from shapeval.query import Query
from shapeval.seeding import create_generator
from shapeval.storage import MethodEntry, MetricEntry

Component = TypeVar("Component", bound=Explainer | Metric)
ERROR_LIMITS: dict[PrecisionCheck, float] = {"large_removals": 0.02, "small_removals": 0.1, "gradient_map": 0.12}
"""Limits of the relative RMS error. A map with an error of 0.14 has a correlation of 0.99 with the float32 map."""
PROBE_MASK_COUNT = 15
LARGE_GRID_SIZE = 4
SMALL_GRID_SIZE = 14


def create_explicit_step(label: str, component: Component, precision: Precision) -> Step[Component]:
    """Apply a precision that the user chose, to the methods and metrics that tolerate it."""
    check = component.precision_check
    is_score_method = isinstance(component, Explainer) and check in ("large_removals", "small_removals")
    is_reduced = is_score_method or (precision == "fp16" and check is not None)
    compute_precision = precision if is_reduced else "fp32"
    return Step(label, component, compute_precision if isinstance(component, Metric) else precision, compute_precision)


def create_auto_step(
    label: str, component: Component, probes: Sequence[Query], stored: MethodEntry | MetricEntry | None = None
) -> Step[Component]:
    """Select the fastest precision that passes the component's check on ``probes``, or keep the ``stored`` one."""
    predictor = probes[0].predictor
    fastest = get_fastest_precision(predictor.classifier.network.model, predictor.device)
    if stored is not None and (stored.precision == "fp32" or stored.precision_error is not None):
        # On a device that lacks the stored precision, float32 is at least as accurate.
        compute_precision = fastest if stored.precision == fastest else "fp32"
        step = Step(
            label, component, stored.precision, compute_precision, stored.precision_error, stored.dependency_hash
        )
        if step.key == stored.key:
            return step
    check = component.precision_check
    if fastest == "fp32" or check is None or (check == "gradient_map" and fastest != "fp16"):
        return Step(label, component)
    errors = predictor.backend_cache.get_precision_errors(predictor.example_image)
    key = check, fastest, predictor.output, hash_json(component.describe()) if check == "gradient_map" else None
    if key not in errors:
        errors[key] = _measure_error(component, check, probes, fastest)
    precision = fastest if errors[key] <= ERROR_LIMITS[check] else "fp32"
    return Step(label, component, precision, precision, errors[key] if math.isfinite(errors[key]) else None)


def _measure_error(
    component: Explainer | Metric, check: PrecisionCheck, probes: Sequence[Query], precision: ComputePrecision
) -> float:
    """Return the median over ``probes`` of the RMS error, relative to the variation that the component uses."""

    def compute_signals() -> list[Tensor]:
        if check != "gradient_map":
            return [_compute_score_drops(probe, check) for probe in probes]
        assert isinstance(component, Explainer)
        maps = [attribution.values.flatten(1) for attribution in compute_attributions(component, probes)]
        return [values - values.mean(1, keepdim=True) for values in maps]

    try:
        expected_signals = compute_signals()
        with probes[0].predictor.use_precision(precision):
            actual_signals = compute_signals()
    except ShapevalError:  # The model cannot run in this precision, or overflows in it.
        return math.inf
    return median(
        float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num(math.inf, math.inf).max())
        for actual, expected in zip(actual_signals, expected_signals, strict=True)
    )


def _compute_score_drops(query: Query, check: PrecisionCheck) -> Tensor:
    """Return ``(T, masks)``: the drops under fixed masks that remove up to half of a coarse grid, or one fine cell."""
    generator = create_generator(0)
    if check == "large_removals":
        fractions = torch.linspace(0.1, 0.6, PROBE_MASK_COUNT)[:, None]
        cells = torch.rand(PROBE_MASK_COUNT, LARGE_GRID_SIZE**2, generator=generator) < fractions
    else:
        cells = torch.eye(SMALL_GRID_SIZE**2)[
            torch.randperm(SMALL_GRID_SIZE**2, generator=generator)[:PROBE_MASK_COUNT]
        ]
    grids = cells.float().view(PROBE_MASK_COUNT, 1, math.isqrt(cells.shape[1]), -1)
    masks = torch.nn.functional.interpolate(grids, query.image.shape[1:])[:, 0].bool().to(query.image.device)
    remove = get_perturbation("mean").bind(query.image, query.reference)
    task = gather_tasks(query.score_original(), query.score_images(len(masks), lambda items: remove(masks[items])))
    original, scores = run_lockstep(query.predictor, [task])[0]
    return (original - scores).T
