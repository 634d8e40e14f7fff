"""One progress display and one stream of running means for a job with any number of ranks."""

import json
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from lightning.pytorch.loggers import Logger

from shapeval.evaluation import CompletedSample
from shapeval.progress import ProgressReporter
from shapeval.storage import RunDirectory, file_names

LOG_INTERVAL_SECONDS = 5


def _get_journal_path(run_directory: RunDirectory, rank: int) -> Path:
    return run_directory.runtime_directory / f"{rank}{file_names.PROGRESS_SUFFIX}"


class ProgressJournal:
    """Report one rank's finished samples to rank 0 through a file, so that no rank waits for another."""

    def __init__(self, run_directory: RunDirectory, rank: int) -> None:
        self._path = _get_journal_path(run_directory, rank)
        self._score_locations = run_directory.read_manifest().list_score_locations()
        self._lock = threading.Lock()

    def append_entry(self, sample: CompletedSample) -> None:
        """Append the sample's name, whether it was cached, and its mean scores. It is thread-safe."""
        record = sample.record
        means = {
            f"{metric}/{method}": sum(values) / len(values)
            for method, _, key in self._score_locations
            if key in record.scores and not record.error
            for metric, values in record.scores[key].values.items()
        }
        self._append_lines([record.name, not sample.was_computed, means], line_count=1)

    def append_unnamed_entries(self, image_count: int, was_cached: bool) -> None:
        """Append ``image_count`` entries that have no name and no scores."""
        self._append_lines(["", was_cached, {}], image_count)

    def _append_lines(self, entry: list[object], line_count: int) -> None:
        with self._lock, self._path.open("a") as journal:
            journal.write((json.dumps(entry) + "\n") * line_count)


class ProgressMonitor:
    """Follow the journals of all ranks from rank 0. It empties them, so create it before any rank writes.

    Attributes:
        sample_names: The samples that have finished.
    """

    def __init__(
        self, run_directory: RunDirectory, world_size: int, progress: ProgressReporter, loggers: Sequence[Logger]
    ) -> None:
        self.progress = progress
        self.sample_names: set[str] = set()
        self._loggers = loggers
        self._offsets = {_get_journal_path(run_directory, rank): 0 for rank in range(world_size)}
        for path in self._offsets:
            path.write_bytes(b"")
        self._totals: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)
        self._logged_at = float("-inf")
        self._logged_count = 0

    def poll(self) -> None:
        """Read the new entries, and log the running means if they are due."""
        for path, offset in self._offsets.items():
            with path.open("rb") as journal:
                journal.seek(offset)
                for line in journal:
                    if line.endswith(b"\n"):  # A line that is still being written is read next time.
                        self._offsets[path] += len(line)
                        self._add_entry(*json.loads(line))
        completed_count = self.progress.completed
        if completed_count > self._logged_count and time.monotonic() > self._logged_at + LOG_INTERVAL_SECONDS:
            self._logged_at = time.monotonic()
            self._logged_count = completed_count
            means = {f"live/{key}": total / self._counts[key] for key, total in self._totals.items()}
            for logger in self._loggers:
                logger.log_metrics(means | {"live/samples": completed_count}, completed_count)

    def _add_entry(self, sample_name: str, was_cached: bool, means: dict[str, float]) -> None:
        self.progress.advance(cached=was_cached)
        self.sample_names.add(sample_name)
        for key, mean in means.items():
            self._totals[key] += mean
            self._counts[key] += 1
