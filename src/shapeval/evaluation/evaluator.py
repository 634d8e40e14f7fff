"""Run methods and metrics on groups of samples, one step at a time, and measure their cost."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor

from shapeval.classifier import Classifier
from shapeval.errors import NonFiniteMapError, ShapevalError
from shapeval.evaluation.plan import Plan, Step
from shapeval.evaluation.precision_check import create_auto_step, create_explicit_step
from shapeval.explainers import Attribution, Explainer, compute_attributions
from shapeval.explainers.defaults import expand_default_methods
from shapeval.inference import ComputePrecision, Predictor
from shapeval.metrics import Measurement, MethodMetric, Metric, compute_measurements
from shapeval.query import Query, create_queries, predict_queries
from shapeval.reference import Reference
from shapeval.sample import Sample
from shapeval.storage import BackendEntry, Manifest

T = TypeVar("T")
MAX_GROUP_BYTES = 2**30
"""A group ends early if its samples take more host memory, as 24-megapixel originals do."""
MIN_BATCHES_PER_GROUP = 64
MAX_BATCHES_PER_GROUP = 1024
REFERENCE_PROBE_COUNT = 2
MIN_EVALUATIONS_TO_REDUCE = 16
"""With fewer, checking that a reduced backend still matches the model costs more than it saves."""


@dataclass
class Outcome(Generic[T]):
    """The result of one step for one sample, or its error, with its share of the cost."""

    value: T | None = None
    error: Exception | None = None
    evaluation_count: int = 0
    seconds: float = 0

    def get_value(self) -> T:
        """Return the result, or raise the error."""
        if self.error is not None:
            raise self.error
        assert self.value is not None
        return self.value


class Evaluator:
    """Run a plan on a classifier. It stores nothing.

    Args:
        plan: The methods, metrics and settings. Its ``auto`` is replaced with the methods that suit the model.
        classifier: The model. It must not change while the evaluator is in use.
        reference: The reference set.
        example: A typical sample, for checks and estimates.
        example_label: Its true class, as an index of the model's outputs.
        sample_count: The number of samples to come, if known. Backends are optimised if that much work repays it.

    Attributes:
        on_progress: Called after every batch with the progress within the group, in samples.
        backends: The backends that have run.
    """

    def __init__(
        self,
        plan: Plan,
        classifier: Classifier,
        reference: Reference,
        example: Sample,
        example_label: int | None = None,
        sample_count: int | None = None,
    ) -> None:
        self.plan = plan
        self.classifier = classifier
        self.reference = reference
        self.sample_count = sample_count
        self.on_progress: Callable[[float], None] = lambda sample_count: None
        self._group_size = 0
        self._expected_evaluation_count = 0
        self._done_evaluation_count = 0
        self.backends: list[BackendEntry] = []
        self._announced_keys: set[str] = set()
        self.predictor = self._create_predictor(example)
        with self.predictor.activate():
            self.example = self._create_queries([example], [example_label])[0]
            plan.explainers = expand_default_methods(plan.explainers, self.example)

    def check_plan(self) -> None:
        """Raise one ShapevalError that lists every method and metric that does not support the example."""
        messages = []
        components: list[tuple[str, Explainer | Metric]] = [*self.plan.explainers.items(), *self.plan.metrics.items()]
        with self.example.predictor.activate():
            predict_queries([self.example])
            self.example.target_indices  # noqa: B018  An invalid target is not the error of one method.
            for label, component in components:
                try:
                    component.check(self.example)
                    self._check_explicit_precision(label, component)
                except ShapevalError as error:
                    messages.append(f"Cannot use {label}: {error}")
        if messages:
            raise ShapevalError("\n".join(messages))

    def create_steps(self, manifest: Manifest | None = None) -> tuple[list[Step[Explainer]], list[Step[Metric]]]:
        """Resolve the precision of each method and metric. Under ``auto``, those in ``manifest`` keep theirs."""
        if self.plan.precision != "auto":
            return (
                [create_explicit_step(*item, self.plan.precision) for item in self.plan.explainers.items()],
                [create_explicit_step(*item, self.plan.precision) for item in self.plan.metrics.items()],
            )
        stored_methods = manifest.methods if manifest else {}
        stored_metrics = manifest.metrics if manifest else {}
        predictor = self.example.predictor
        evaluation_count = predictor.evaluation_count
        with predictor.activate():
            probes = self._create_probes()
            methods = [
                create_auto_step(label, explainer, probes, stored_methods.get(label))
                for label, explainer in self.plan.explainers.items()
            ]
            metrics = [
                create_auto_step(label, metric, probes, stored_metrics.get(label))
                for label, metric in self.plan.metrics.items()
            ]
        predictor.evaluation_count = evaluation_count  # Like the verification of a backend, this is set-up.
        return methods, metrics

    def prepare_single_method(self) -> Step[Explainer]:
        """Check the plan's only method, and fit the batch size and the precision to a job that may be very short."""
        label, explainer = next(iter(self.plan.explainers.items()))
        sample_count = self.sample_count or 1
        with self.predictor.activate():
            explainer.check(self.example)
            self.predictor.fit_batch_size(sample_count * explainer.estimate_round_size(self.example))
            evaluation_count = sample_count * explainer.estimate_evaluations(self.example)
        if self.plan.precision == "auto" and evaluation_count < MIN_EVALUATIONS_TO_REDUCE:
            return Step(label, explainer)
        return self.create_steps()[0][0]

    def get_group_size(self) -> int:
        """Return how many samples to evaluate together: enough to fill batches, and so few that a kill loses little."""
        explainers = self.plan.explainers.values()
        with self.example.predictor.activate():
            evaluation_count = sum(explainer.estimate_evaluations(self.example) for explainer in explainers)
            for metric in self.plan.metrics.values():
                evaluation_count += metric.estimate_evaluations(self.example) * (
                    1 if metric.subject else len(explainers)
                )
        batch_size = self.predictor.get_batch_size()
        samples_per_batch = batch_size / max(1, evaluation_count)
        # A round of Partition SHAP then fills a dozen batches on a GPU, where a partial batch is padded.
        size = batch_size // (4 if self.predictor.device.type == "cuda" else 8)
        size = max(size, int(MIN_BATCHES_PER_GROUP * samples_per_batch))
        return max(1, min(size, int(MAX_BATCHES_PER_GROUP * samples_per_batch), max(64, min(batch_size, 256))))

    @contextmanager
    def open_group(
        self, samples: Sequence[Sample], labels: Sequence[int | None] | None = None
    ) -> Iterator[list[Query]]:
        """Activate the predictor, and yield the queries of ``samples``, which must have one shape."""
        if samples[0].image.shape != self.predictor.example_image.shape:
            self.predictor = self._create_predictor(samples[0])
            self.sample_count = None  # Each shape needs its own backends.
            self._announced_keys.clear()
        self._group_size = 0
        with self.predictor.activate():
            yield self._create_queries(samples, labels)
        for backend in self.predictor.backends.values():
            device = self.predictor.device.type
            entry = BackendEntry(
                name=backend.name, precision=backend.precision, device=device, fallback_reason=backend.fallback_reason
            )
            if entry not in self.backends:
                self.backends.append(entry)

    def announce_work(self, work: Sequence[tuple[Step[Explainer | Metric], Sequence[Query]]], group_size: int) -> None:
        """Declare the steps of the open group with their queries, to select backends and to show progress.

        It also starts the methods' host work, such as segmentation.
        """
        self._group_size = group_size
        self._done_evaluation_count = 0
        self._expected_evaluation_count = 0
        for step, queries in work:
            if not queries:
                continue
            with suppress(Exception):  # The step raises it again for the samples that cause it.
                if isinstance(step.component, Explainer):
                    for query in queries:
                        step.component.prefetch(query)
                evaluation_count = len(queries) * step.component.estimate_evaluations(queries[0])
                self._expected_evaluation_count += evaluation_count
                self._expect_evaluations(step, evaluation_count, group_size)

    def _expect_evaluations(self, step: Step[Explainer | Metric], evaluation_count: int, group_size: int) -> None:
        """Pass on a step's work: for the whole job with its first group or, if the job's size is unknown, by group."""
        purpose = step.component.backend_purpose
        if purpose is None or step.key in self._announced_keys:
            return
        if self.sample_count is not None:
            self._announced_keys.add(step.key)
            evaluation_count = evaluation_count * self.sample_count // group_size
        self.predictor.expect_evaluations(step.compute_precision, purpose, evaluation_count)

    def predict(self, queries: Sequence[Query]) -> Iterator[tuple[int, Outcome[list[int]]]]:
        """Classify the samples and select their targets. Yield each query's index with its outcome."""

        def select_targets(indices: slice) -> list[list[int]]:
            predict_queries(queries[indices])
            return [query.target_indices for query in queries[indices]]

        return self._run_isolated(select_targets, queries, "fp32", is_batched=True)

    def explain(self, step: Step[Explainer], queries: Sequence[Query]) -> Iterator[tuple[int, Outcome[Attribution]]]:
        """Run one method. Yield each query's index with its outcome."""
        return self._run_isolated(
            lambda indices: compute_attributions(step.component, queries[indices]),
            queries,
            step.compute_precision,
            step.component.is_batched(),
        )

    def measure(
        self,
        step: Step[Metric],
        queries: Sequence[Query],
        maps: Sequence[Tensor] | None,
        method: Step[Explainer] | None = None,
    ) -> Iterator[tuple[int, Outcome[Measurement]]]:
        """Run one metric on the ``maps`` of ``method``. Yield each query's index with its outcome."""
        metric = step.component
        explainer = None if method is None else method.component
        precision = step.compute_precision
        if method is not None and isinstance(metric, MethodMetric) and metric.uses_method_precision:
            precision = method.compute_precision
        return self._run_isolated(
            lambda indices: compute_measurements(metric, queries[indices], maps and maps[indices], explainer),
            queries,
            precision,
            metric.is_batched(),
        )

    def _run_isolated(
        self,
        compute: Callable[[slice], Sequence[T]],
        queries: Sequence[Query],
        precision: ComputePrecision,
        is_batched: bool,
    ) -> Iterator[tuple[int, Outcome[T]]]:
        """Run the whole group or, if that fails, each sample alone, so that one sample's error is only its own."""
        if is_batched and len(queries) > 1:
            outcomes = self._run_and_measure_cost(compute, queries, slice(None), precision)
            if outcomes[0].error is None:
                yield from enumerate(outcomes)
                return
            del outcomes  # The traceback holds device memory.
        for index in range(len(queries)):
            outcome = self._run_and_measure_cost(compute, queries, slice(index, index + 1), precision)[0]
            if isinstance(outcome.error, NonFiniteMapError) and precision != "fp32":
                outcome = self._run_and_measure_cost(compute, queries, slice(index, index + 1), "fp32")[0]
            yield index, outcome

    def _run_and_measure_cost(
        self,
        compute: Callable[[slice], Sequence[T]],
        queries: Sequence[Query],
        indices: slice,
        precision: ComputePrecision,
    ) -> list[Outcome[T]]:
        queries = queries[indices]
        previous_counts = [query.evaluation_count for query in queries]
        start = time.perf_counter() - self.predictor.setup_seconds
        try:
            with self.predictor.use_precision(precision):
                values = compute(indices)
        except Exception as error:
            return [Outcome(error=error)]
        seconds = (time.perf_counter() - self.predictor.setup_seconds - start) / len(queries)
        return [
            Outcome(value, None, query.evaluation_count - previous_count, seconds)
            for value, query, previous_count in zip(values, queries, previous_counts, strict=True)
        ]

    def _check_explicit_precision(self, label: str, component: Explainer | Metric) -> None:
        """Build the backend of a half precision that the user chose, which raises if the model cannot run in it."""
        if self.plan.precision in ("fp16", "bf16"):
            precision = create_explicit_step(label, component, self.plan.precision).compute_precision
            if precision != "fp32" and component.backend_purpose is not None:
                with self.predictor.use_precision(precision):
                    self.predictor.get_backend(component.backend_purpose)

    def _create_predictor(self, sample: Sample) -> Predictor:
        return Predictor(self.classifier, sample.image, self.plan.output, self.plan.batch_size, self._report_batch)

    def _report_batch(self, image_count: int) -> None:
        self._done_evaluation_count += image_count
        fraction = self._done_evaluation_count / max(1, self._expected_evaluation_count, self._done_evaluation_count)
        self.on_progress(0.99 * fraction * self._group_size)

    def _create_queries(self, samples: Sequence[Sample], labels: Sequence[int | None] | None) -> list[Query]:
        return create_queries(self.predictor, samples, self.reference, self.plan.target, labels, self.plan.seed)

    def _create_probes(self) -> list[Query]:
        """Return the example and a few reference images, on which ``auto`` measures its error."""
        example = self.example
        images: Any = () if self.reference.images is None else self.reference.images[:REFERENCE_PROBE_COUNT]
        samples = [Sample("probe", image) for image in images if image.shape == example.image.shape]
        return [example, *(Query(example.predictor, sample, self.reference, seed=example.seed) for sample in samples)]
