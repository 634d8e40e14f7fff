"""The interface of a metric."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from torch import Tensor

from shapeval.errors import ShapevalError
from shapeval.inference import PrecisionCheck, Purpose, ScoreTask, run_lockstep
from shapeval.options import describe_class, describe_value, is_plugin
from shapeval.perturbations import Perturbation
from shapeval.query import Query
from shapeval.seeding import seed_global_rng
from shapeval.transfer import upload_tensor


@dataclass
class Measurement:
    """The result of a metric for one sample. It is empty where the metric does not apply.

    Attributes:
        scores: By name, one value per target: ``(T,)``.
        curves: By name, one curve per target: ``(T, points)``.
    """

    scores: dict[str, Tensor] = field(default_factory=dict)
    curves: dict[str, Tensor] = field(default_factory=dict)


class Metric(ABC):
    """Score maps. A subclass names its scores in ``__init__`` and implements :meth:`measure`.

    Args:
        higher: For each score that :meth:`measure` returns, whether higher is better. The first is the primary score.
        **options: Whatever else determines the scores, as JSON.

    Example:
        >>> class Sparsity(Metric):
        ...     def __init__(self, threshold=0.1):
        ...         super().__init__({"sparsity": True}, threshold=threshold)
        ...         self.threshold = threshold
        ...
        ...     def measure(self, query, maps):
        ...         return Measurement({"sparsity": (maps.abs() < self.threshold).float().mean((1, 2))})
        >>> Sparsity().label
        'sparsity'
    """

    # These four are as for an Explainer.
    cache_name: ClassVar[str]
    cache_version: ClassVar[int] = 1
    precision_check: ClassVar[PrecisionCheck | None] = None
    backend_purpose: ClassVar[Purpose | None] = "scores"

    subject: str | None = None
    """The perturbation that is scored, for a metric that scores no map."""
    reads_annotations = True
    """Whether the scores depend on the sample's mask, truth or label."""
    is_adaptive = False
    """Whether it is a sanity check that runs on only as many samples as decide it."""
    _constructor_call: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        metric = super().__new__(cls)
        metric._constructor_call = args, kwargs
        return metric

    def __init__(self, higher: dict[str, bool], **options: Any) -> None:
        self.higher = higher
        self.options = options

    @abstractmethod
    def measure(self, query: Query, maps: Tensor) -> Measurement:
        """Score the maps of one sample. The global generators are seeded for it, equally for every method.

        Args:
            query: The sample, with its ``image``, ``targets``, ``classifier``, ``reference`` and ``sample``.
            maps: ``(T, H, W)``, one map per target, on the device of ``query.image``.

        Returns:
            A ``(T,)`` tensor for each name in ``higher``, or an empty Measurement if the metric does not apply.
        """

    def measure_batch(self, queries: Sequence[Query], maps: Sequence[Tensor]) -> list[Measurement]:
        """Score several samples of one shape. The default is a seeded loop over :meth:`measure`.

        Args:
            queries: The samples.
            maps: ``(T, H, W)`` for each sample, on the host.

        Returns:
            One result per query.
        """
        measurements = []
        for query, sample_maps in zip(queries, maps, strict=True):
            with seed_global_rng(self.derive_seed(query), query.image.device):
                measurements.append(self.measure(query, upload_tensor(sample_maps, query.image.device)))
        return measurements

    def check(self, query: Query) -> None:  # noqa: B027
        """Raise a ShapevalError if this metric does not support such a model or sample. It runs before slow work."""

    def estimate_evaluations(self, query: Query) -> int:
        """Return roughly how many images the metric evaluates per sample and method."""
        return 0

    def is_batched(self) -> bool:
        """Return whether :meth:`measure_batch` does more than loop over the samples."""
        return type(self).measure_batch is not Metric.measure_batch

    def derive_seed(self, query: Query) -> int:
        """Return the seed for ``query``. It does not depend on the map, so all methods get the same draws."""
        return query.derive_seed(self.describe())

    @property
    def label(self) -> str:
        """The metric's name in a run."""
        return next(iter(self.higher)) + (f" of {self.subject}" if self.subject else "")

    def describe(self) -> dict[str, Any]:
        """Return everything that determines the scores, as JSON. Storage keys and seeds hash it."""
        description = describe_class(type(self)) | {"scores": list(self.higher)} | self.options
        if is_plugin(type(self)):  # A plug-in may keep a constructor argument without passing it on as an option.
            args, kwargs = self._constructor_call
            arguments = inspect.signature(self.__init__).bind_partial(*args, **kwargs).arguments  # type: ignore[misc]
            description |= {name: value for name, value in arguments.items() if name not in description}
        return describe_value(description)


class MapOnlyMetric(Metric):
    """A built-in metric that needs no model. It runs on the host."""

    backend_purpose = None

    def measure_batch(self, queries: Sequence[Query], maps: Sequence[Tensor]) -> list[Measurement]:
        if is_plugin(type(self)):
            return super().measure_batch(queries, maps)
        return [self.measure(query, sample_maps) for query, sample_maps in zip(queries, maps, strict=True)]


class PerturbationMetric(Metric):
    """A built-in metric that scores perturbed images. It is per-sample code that yields requests."""

    perturbation: Perturbation

    @abstractmethod
    def create_task(self, query: Query, maps: Tensor) -> ScoreTask[Measurement]:
        """Return the task that scores the maps of one sample."""

    def measure(self, query: Query, maps: Tensor) -> Measurement:
        return run_lockstep(query.predictor, [self.create_task(query, maps)])[0]

    def measure_batch(self, queries: Sequence[Query], maps: Sequence[Tensor]) -> list[Measurement]:
        if not self.is_batched():
            return super().measure_batch(queries, maps)
        tasks = [self.create_task(query, sample_maps) for query, sample_maps in zip(queries, maps, strict=True)]
        return run_lockstep(queries[0].predictor, tasks)

    def is_batched(self) -> bool:
        return not (is_plugin(type(self)) or self.perturbation.uses_plugin())


def require_integer(name: str, value: Any, minimum: int, maximum: int) -> int:
    """Return the option ``value``, or raise a ShapevalError if it is not an integer in the inclusive range."""
    if not (isinstance(value, int) and minimum <= value <= maximum):
        raise ShapevalError(f"{name} must be an integer from {minimum} to {maximum:,}, but got {value!r}.")
    return value
