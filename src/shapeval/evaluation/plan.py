"""The methods, metrics and settings of an evaluation, and the keys that their results are stored under."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar, get_args

from shapeval.classifier import Output, Target
from shapeval.errors import ShapevalError, make_unknown_name_error
from shapeval.explainers import Control, Explainer, get_explainers
from shapeval.explainers.learned import LearnedExplainer
from shapeval.hashing import hash_json
from shapeval.inference import Precision
from shapeval.metrics import Metric, get_metrics
from shapeval.storage import MethodEntry, MetricEntry
from shapeval.storage.schema import TrainingEntry

Component = TypeVar("Component", bound=Explainer | Metric, covariant=True)


class Plan:
    """The validated request for an evaluation. The arguments are those of :func:`shapeval.evaluate`.

    Attributes:
        explainers: The methods by label.
        metrics: The metrics by label.
    """

    def __init__(
        self,
        methods: Iterable[Any],
        metrics: Iterable[Any] = (),
        target: Target = "predicted",
        output: Output = "probability",
        precision: Precision = "auto",
        batch_size: int | None = None,
        seed: int = 0,
        until_decided: bool = False,
        margin: float | None = None,
    ) -> None:
        if margin is not None and not 0 < margin <= 1:
            raise ShapevalError(f"margin must be above 0 and at most 1, but got {margin}.")
        if precision not in get_args(Precision):
            raise make_unknown_name_error("precision", precision, get_args(Precision))
        self.explainers = get_explainers(methods)
        self.metrics = get_metrics(metrics)
        self.target = target
        self.output = output
        self.precision = precision
        self.batch_size = batch_size
        self.seed = seed
        self.until_decided = until_decided
        self.margin = margin


@dataclass(frozen=True)
class Round:
    """The work between two points at which all ranks wait for a decision.

    Attributes:
        sample_names: The samples.
        methods: The labels of the methods that run.
        checks: The pairs of method label and adaptive metric label that run. Every other metric runs on every method.
    """

    sample_names: frozenset[str]
    methods: frozenset[str]
    checks: frozenset[tuple[str, str]]


@dataclass(frozen=True)
class Step(Generic[Component]):
    """A method or metric with its resolved precision.

    Attributes:
        label: Its name in the run.
        component: The explainer or metric.
        precision: The precision in its storage key.
        compute_precision: The precision that it runs in. It is ``precision`` or float32.
        precision_error: The error that ``auto`` measured for the fastest precision, if it tested one.
        dependency_hash: In a stored run, the hash of a plug-in's code and of a changed reference set.
    """

    label: str
    component: Component
    precision: str = "fp32"
    compute_precision: Any = "fp32"
    precision_error: float | None = None
    dependency_hash: str | None = None

    @cached_property
    def key(self) -> str:
        """The hash of everything besides the model and the sample that the results depend on."""
        if self.dependency_hash is not None:
            return hash_json(self.component.describe(), self.precision, self.dependency_hash)
        if isinstance(self.component, Metric) and self.precision == "fp32":
            return hash_json(self.component.describe())
        return hash_json(self.component.describe(), self.precision)


def create_method_entry(step: Step[Explainer]) -> MethodEntry:
    """Describe a method for the manifest."""
    summary = step.component.record.summary if isinstance(step.component, LearnedExplainer) else None
    return MethodEntry(
        training=summary and TrainingEntry(**summary.model_dump()),
        key=step.key,
        control=isinstance(step.component, Control),
        options=step.component.describe(),
        precision=step.precision,
        precision_error=step.precision_error,
        dependency_hash=step.dependency_hash,
    )


def create_metric_entry(step: Step[Metric]) -> MetricEntry:
    """Describe a metric for the manifest."""
    return MetricEntry(
        key=step.key,
        subject=step.component.subject,
        higher_is_better=step.component.higher,
        options=step.component.describe(),
        precision=step.precision,
        precision_error=step.precision_error,
        dependency_hash=step.dependency_hash,
    )
