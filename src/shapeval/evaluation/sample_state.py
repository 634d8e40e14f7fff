"""One sample's stored results, and the writes that are needed to bring them up to date."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from torch import Tensor

from shapeval.errors import ShapevalError, summarize_error
from shapeval.evaluation.evaluator import Outcome
from shapeval.explainers import Attribution
from shapeval.metrics import Measurement
from shapeval.query import Query
from shapeval.sample import Sample
from shapeval.storage import MapEntry, SampleDirectory, SampleRecord, ScoreEntry, archive_stale_results, make_score_key
from shapeval.storage.atomic_io import is_tensor_file_complete

logger = logging.getLogger(__name__)


class SampleState:
    """A sample's record in memory, with the file operations that have not been submitted yet.

    A file counts only once the record lists it, so :meth:`take_operations` puts the record last.
    """

    def __init__(self, run_path: Path, name: str) -> None:
        self.run_path = run_path
        self.directory = SampleDirectory(run_path, name)
        self.was_computed = False
        self._operations: list[Callable[[], object]] = []
        self._is_modified = False
        self.record = SampleRecord(name=name)
        try:
            self.record = self.directory.read_record() or self.record
        except ShapevalError:
            self._queue_archive(self.directory.path)

    def is_current(self, query: Query) -> bool:
        """Return whether the record belongs to the pixels and annotations of ``query``."""
        sample = query.host_sample
        return (self.record.digest, self.record.annotations) == (sample.digest, sample.annotations)

    def restore_inputs(self, query: Query) -> None:
        """Write the image and the annotations of a current record again, if one of their files is damaged."""
        if self.record.frame is None:  # Format 1 did not store it.
            self.record.frame = query.host_sample.get_frame()
            self._is_modified = True
        damaged_paths = self.directory.list_damaged_inputs(query.host_sample)
        if damaged_paths or query.predictor.classifier.preprocessing.display_channels:
            self._queue_archive(*damaged_paths)
            self._queue_inputs(query)

    def set_error(self, message: str | None) -> None:
        """Mark the sample as unreadable or unclassifiable. Its results stay stored until the error is cleared."""
        self._is_modified |= self.record.error != message
        self.record.error = message

    def set_prediction(self, query: Query) -> None:
        """Start a new record. It keeps the maps if only the annotations have changed, and otherwise archives them."""
        stored = self.record
        self.record = _create_record(query)
        if (stored.digest, stored.targets) == (self.record.digest, self.record.targets):
            self.record.maps = stored.maps
            self.record.scores = {key: entry for key, entry in stored.scores.items() if not entry.reads_annotations}
            self._queue_record(annotations=None)  # Until the new mask is stored.
        elif stored.digest:
            self._queue_archive(self.directory.path)
        self._queue_inputs(query)
        self._mark_computed()

    def has_maps(self, method_key: str, input_hash: object) -> bool:
        """Return whether valid maps are stored. Outdated or damaged ones are archived, and their scores are dropped."""
        entry = self.record.maps.get(method_key)
        if entry is None:
            return False
        path = self.directory.get_map_path(method_key)
        if entry.input_hash == input_hash and is_tensor_file_complete(path):
            return True
        del self.record.maps[method_key]
        prefix = make_score_key("", method_key)
        self.record.scores = {key: entry for key, entry in self.record.scores.items() if not key.startswith(prefix)}
        self._queue_record()  # Before the file is replaced.
        self._queue_archive(path)
        return False

    def read_maps(self, method_key: str) -> Tensor:
        """Read maps that an earlier job stored."""
        return self.directory.read_maps(method_key)["values"]

    def add_maps(self, method_key: str, outcome: Outcome[Attribution], input_hash: object) -> None:
        """Record a method's maps, or its error."""
        self._set_failure(method_key, outcome.error)
        if outcome.value is not None:
            tensors = {"values": outcome.value.values} | outcome.value.extras
            self._operations.append(partial(self.directory.write_maps, method_key, tensors))
            self.record.maps[method_key] = MapEntry(
                evaluation_count=outcome.evaluation_count, seconds=outcome.seconds, input_hash=input_hash
            )

    def add_scores(self, score_key: str, outcome: Outcome[Measurement], reads_annotations: bool) -> None:
        """Record a metric's scores, or its error."""
        self._set_failure(score_key, outcome.error)
        if outcome.value is not None:
            self.record.scores[score_key] = ScoreEntry(
                values={name: values.tolist() for name, values in outcome.value.scores.items()},
                curves={name: curve.tolist() for name, curve in outcome.value.curves.items()},
                evaluation_count=outcome.evaluation_count,
                seconds=outcome.seconds,
                reads_annotations=reads_annotations,
            )

    def take_operations(self) -> list[Callable[[], object]]:
        """Return the pending file operations in order, and forget them."""
        if self._is_modified:
            self._queue_record()
            self._is_modified = False
        operations = self._operations
        self._operations = []
        return operations

    def _set_failure(self, key: str, error: Exception | None) -> None:
        self.record.failures.pop(key, None)
        if error is not None:
            self.record.failures[key] = summarize_error(error)
            logger.debug("A method or metric failed on %r.", self.record.name, exc_info=error)
        self._mark_computed()

    def _mark_computed(self) -> None:
        self.was_computed = True
        self._is_modified = True

    def _queue_inputs(self, query: Query) -> None:
        sample = query.host_sample
        display = query.predictor.classifier.preprocessing.select_display(sample.image)
        self._operations.append(partial(self.directory.write_sample, replace(sample, image=display)))

    def _queue_archive(self, *paths: Path) -> None:
        self._operations.append(partial(archive_stale_results, self.run_path, *paths))

    def _queue_record(self, **changes: object) -> None:
        """Queue a snapshot, because the record changes while the writer's thread encodes it."""
        tables = {name: dict(getattr(self.record, name)) for name in ("maps", "scores", "failures")}
        self._operations.append(partial(self.directory.write_record, self.record.model_copy(update=tables | changes)))


def _create_record(query: Query) -> SampleRecord:
    sample = query.host_sample
    classifier = query.predictor.classifier
    confidence, predicted = classifier.convert_logits(query.logits).max(0)
    names = classifier.get_class_index(len(query.logits)).names
    return SampleRecord(
        name=sample.name,
        digest=sample.digest,
        annotations=sample.annotations,
        label=sample.label if query.label is None else names[query.label],
        prediction=names[predicted],
        confidence=float(confidence),
        correct=None if query.label is None else query.label == int(predicted),
        targets=query.target_indices,
        target_names=[names[target] for target in query.target_indices],
        frame=sample.get_frame(),
        mask=_classify_mask(sample),
    )


def _classify_mask(sample: Sample) -> Literal["none", "empty", "outside", "object"]:
    if sample.mask is None:
        return "none"
    if sample.mask.any():
        return "object"
    return "outside" if sample.is_object_outside_crop else "empty"
