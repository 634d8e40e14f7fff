"""Evaluate samples into a run directory, computing only the results that it lacks."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from shapeval.errors import summarize_error
from shapeval.evaluation.evaluator import MAX_GROUP_BYTES, Evaluator
from shapeval.evaluation.plan import Round, Step
from shapeval.evaluation.result_writer import ResultWriter
from shapeval.evaluation.sample_state import SampleState
from shapeval.explainers import Explainer
from shapeval.metrics import Metric
from shapeval.query import Query
from shapeval.sample import Sample
from shapeval.storage import SampleRecord, make_score_key

SAVE_INTERVAL_SECONDS = 2.0
"""Within a group, finished steps are stored at most this often: each record write costs an ``fsync``."""
logger = logging.getLogger(__name__)


@dataclass
class CompletedSample:
    """A sample whose results are all on disk. It ``was_computed`` unless they were all stored by an earlier job."""

    record: SampleRecord
    was_computed: bool


@dataclass
class _Member:
    query: Query
    state: SampleState


class RunEvaluator:
    """Collect samples into groups, evaluate each group, and store the results in the background.

    An error of a method or metric is recorded, and the next job tries again. A failed write is raised.

    Args:
        evaluator: Runs the steps.
        methods: The methods to run.
        metrics: The metrics to run.
        run_path: The run directory.
        writer: Runs the file operations.
        on_completed: Called on a writer thread for each finished sample.
        rounds: The job's rounds, for :meth:`advance_to_sample`. Without them, every step runs on every sample.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        methods: Sequence[Step[Explainer]],
        metrics: Sequence[Step[Metric]],
        run_path: Path,
        writer: ResultWriter,
        on_completed: Callable[[CompletedSample], None] = lambda sample: None,
        rounds: Iterable[Round] = (),
    ) -> None:
        self.evaluator = evaluator
        self.all_methods = methods
        self.methods = methods
        self.metrics = metrics
        self.run_path = run_path
        self.writer = writer
        self.on_completed = on_completed
        self.group_size = evaluator.get_group_size()
        self._rounds = iter(rounds)
        self._round: Round | None = None
        self._checks: frozenset[tuple[str, str]] | None = None
        self._samples: list[Sample] = []
        self._labels: list[int | None] = []
        self._seen_names: set[str] = set()
        self._saved_at = time.monotonic()

    def advance_to_sample(self, name: str) -> bool:
        """Finish the rounds before that of the sample ``name``. Return False if the job ends without that sample."""
        while self._round is None or name not in self._round.sample_names:
            self.flush()
            self._round = next(self._rounds, None)
            if self._round is None:
                return False
            self.methods = [method for method in self.all_methods if method.label in self._round.methods]
            keys = {method.label: method.key for method in self.methods}
            self._checks = frozenset((keys[method], metric) for method, metric in self._round.checks if method in keys)
        return True

    def add_sample(self, sample: Sample, label: int | None = None) -> None:
        """Queue a sample, and evaluate the group once it is full. ``label`` is the true class as the model's index."""
        if sample.name in self._seen_names:  # A DistributedSampler repeats samples.
            return
        self._seen_names.add(sample.name)
        if self._samples and sample.image.shape != self._samples[0].image.shape:
            self._evaluate_group()
        self._samples.append(sample)
        self._labels.append(label)
        if (
            len(self._samples) >= self.group_size
            or sum(sample.byte_count for sample in self._samples) > MAX_GROUP_BYTES
        ):
            self._evaluate_group()

    def record_sample_failure(self, sample_name: str, error_message: str) -> None:
        """Record that a sample cannot be read."""
        state = SampleState(self.run_path, sample_name)
        state.set_error(error_message)
        self._complete_sample(state)

    def flush(self) -> None:
        """Evaluate the queued samples, and wait until all results are stored."""
        if self._samples:
            self._evaluate_group()
        self.writer.wait_until_idle()

    def _evaluate_group(self) -> None:
        samples = self._samples
        labels = self._labels
        self._samples = []
        self._labels = []
        states = [SampleState(self.run_path, sample.name) for sample in samples]
        with self.evaluator.open_group(samples, labels) as queries:
            members = self._update_predictions([_Member(*pair) for pair in zip(queries, states, strict=True)])
            try:
                self._run_steps(members)
            except BaseException:
                with suppress(OSError):  # Keep the finished steps of an interrupted group.
                    self._save_members(members)
                raise
        for state in states:
            self._complete_sample(state)

    def _update_predictions(self, members: list[_Member]) -> list[_Member]:
        """Classify the samples that have no current record, and return all that have one afterwards."""
        new_members = []
        for member in members:
            if member.state.is_current(member.query):
                member.query.target_indices = member.state.record.targets  # A near tie can differ between devices.
                member.state.set_error(None)
                member.state.restore_inputs(member.query)
            else:
                new_members.append(member)
        for index, outcome in self.evaluator.predict([member.query for member in new_members]):
            if outcome.error is None:
                new_members[index].state.set_prediction(new_members[index].query)
            else:
                new_members[index].state.set_error(summarize_error(outcome.error))
                logger.debug("The model failed on %r.", new_members[index].state.record.name, exc_info=outcome.error)
        return [member for member in members if member.state.record.error is None]

    def _run_steps(self, members: list[_Member]) -> None:
        missing_maps = {
            step.key: [
                member for member in members if not member.state.has_maps(step.key, _get_input_hash(step, member))
            ]
            for step in self.methods
        }
        self._announce_work(members, missing_maps)
        for method in {step.key: step for step in self.methods}.values():
            new_maps = self._explain_members(method, missing_maps[method.key])
            for metric in self.metrics:
                is_due = self._checks is None or (method.key, metric.label) in self._checks
                if not metric.component.subject and (is_due or not metric.component.is_adaptive):
                    self._score_members(metric, members, method, new_maps)
        for metric in self.metrics:
            if metric.component.subject:
                self._score_members(metric, members, None, {})

    def _announce_work(self, members: list[_Member], missing_maps: dict[str, list[_Member]]) -> None:
        work: list[tuple[Step[Explainer | Metric], list[Query]]] = [
            (method, [member.query for member in missing_maps[method.key]]) for method in self.methods
        ]
        for metric in self.metrics:
            keys = [make_score_key(metric.key, key) for key in ([""] if metric.component.subject else missing_maps)]
            queries = [member.query for member in members for key in keys if key not in member.state.record.scores]
            work.append((metric, queries))
        self.evaluator.announce_work(work, len(members))

    def _explain_members(self, step: Step[Explainer], members: list[_Member]) -> dict[str, Tensor]:
        """Compute and record maps, and return them by sample name."""
        new_maps = {}
        for index, outcome in self.evaluator.explain(step, [member.query for member in members]):
            member = members[index]
            member.state.add_maps(step.key, outcome, _get_input_hash(step, member))
            if outcome.value is not None:
                new_maps[member.state.record.name] = outcome.value.values
        self._save_if_due(members)
        return new_maps

    def _score_members(
        self, step: Step[Metric], members: list[_Member], method: Step[Explainer] | None, new_maps: dict[str, Tensor]
    ) -> None:
        method_key = "" if method is None else method.key
        key = make_score_key(step.key, method_key)
        members = [member for member in members if key not in member.state.record.scores]
        maps = None
        if method_key:
            members = [member for member in members if method_key in member.state.record.maps]
            for member in members:
                if member.state.record.name not in new_maps:
                    new_maps[member.state.record.name] = member.state.read_maps(method_key)
            maps = [new_maps[member.state.record.name] for member in members]
        for index, outcome in self.evaluator.measure(step, [member.query for member in members], maps, method):
            members[index].state.add_scores(key, outcome, step.component.reads_annotations)
        self._save_if_due(members)

    def _save_if_due(self, members: list[_Member]) -> None:
        self.writer.raise_if_failed()
        if members and time.monotonic() > self._saved_at + SAVE_INTERVAL_SECONDS:
            self._save_members(members)

    def _save_members(self, members: list[_Member]) -> None:
        for member in members:
            self.writer.submit(member.state.record.name, member.state.take_operations())
        self._saved_at = time.monotonic()

    def _complete_sample(self, state: SampleState) -> None:
        notify = partial(self.on_completed, CompletedSample(state.record, state.was_computed))
        self.writer.submit(state.record.name, [*state.take_operations(), notify])
        self._saved_at = time.monotonic()


def _get_input_hash(step: Step[Explainer], member: _Member) -> object:
    with suppress(Exception):  # The method raises it again, and then it is recorded.
        return step.component.get_input_hash(member.query)
    return None
