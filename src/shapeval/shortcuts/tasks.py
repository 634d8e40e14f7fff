"""The division of a stage into tasks that are stored atomically, and shared among the ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from pydantic import BaseModel

from shapeval.errors import ShapevalError
from shapeval.progress import ProgressReporter
from shapeval.storage import read_json, write_json

Record = TypeVar("Record", bound=BaseModel)


class StageTracker:
    """Report the progress of a job that has one rank. A subclass synchronises several."""

    rank = 0
    world_size = 1

    def __init__(self, show_progress: bool) -> None:
        self.show_progress = show_progress

    @contextmanager
    def track_stage(self, label: str, image_count: int) -> Iterator[Callable[[int, bool], None]]:
        """Yield a function that takes a count of finished images and whether they were cached.

        The ``with`` block ends when all ranks have finished the stage.
        """
        with ProgressReporter(image_count, self.show_progress, label) as reporter:
            yield reporter.advance


class Task(NamedTuple, Generic[Record]):
    """A hash of all inputs of a unit of work, and the function that computes its record."""

    input_hash: str
    compute_record: Callable[[], Record]


class TaskRunner:
    """Run the tasks that ``directory`` has no current record of."""

    def __init__(self, directory: Path, tracker: StageTracker) -> None:
        self.directory = directory
        self.tracker = tracker

    def run_stage(
        self, label: str, record_type: type[Record], image_counts: Sequence[int], create_task: Callable[[int], Task]
    ) -> Iterator[Record]:
        """Run this rank's tasks, and wait for the other ranks.

        Args:
            label: The stage's name in the progress display and in file names.
            record_type: What the tasks return.
            image_counts: The size of each task, for the progress display.
            create_task: Builds the task with an index. Only the rank that owns the task calls it.

        Returns:
            The records of all tasks in order, read one at a time.
        """
        paths = [self.directory / f"{label}-{index}.json" for index in range(len(image_counts))]
        with self.tracker.track_stage(label, sum(image_counts)) as advance_progress:
            for index in range(self.tracker.rank, len(paths), self.tracker.world_size):
                is_cached = _update_record(paths[index], create_task(index))
                advance_progress(image_counts[index], is_cached)
        return (record_type.model_validate(read_json(path)["record"]) for path in paths)


def _update_record(path: Path, task: Task) -> bool:
    """Compute and store the record unless it is current, and return whether it was."""
    with suppress(FileNotFoundError, ShapevalError):
        if read_json(path)["input_hash"] == task.input_hash:
            return True
    write_json(path, {"input_hash": task.input_hash, "record": task.compute_record().model_dump()})
    return False
