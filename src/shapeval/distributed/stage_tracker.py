"""Progress and synchronisation of a job's stages across its ranks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from lightning import Trainer

from shapeval.distributed.monitor import ProgressJournal, ProgressMonitor
from shapeval.distributed.process_group import ProcessGroup
from shapeval.progress import ProgressReporter
from shapeval.shortcuts.tasks import StageTracker
from shapeval.storage import RunDirectory


class DistributedStageTracker(StageTracker):
    """Show the progress of all ranks on rank 0, and end each stage at a barrier."""

    def __init__(self, trainer: Trainer, process_group: ProcessGroup, run_directory: RunDirectory) -> None:
        super().__init__(show_progress=trainer.progress_bar_callback is not None)
        self.rank = process_group.rank
        self.world_size = trainer.world_size
        self._process_group = process_group
        self._run_directory = run_directory

    @contextmanager
    def track_stage(self, label: str, image_count: int) -> Iterator[Callable[[int, bool], None]]:
        journal = ProgressJournal(self._run_directory, self.rank)
        monitor = None

        def poll_ranks() -> None:
            self._process_group.check_peers_alive()
            if monitor is not None:
                monitor.poll()

        def advance_progress(finished_count: int, was_cached: bool) -> None:
            journal.append_unnamed_entries(finished_count, was_cached)
            poll_ranks()

        with ExitStack() as stack:
            if self._process_group.is_global_zero:
                progress = stack.enter_context(ProgressReporter(image_count, self.show_progress, label))
                monitor = ProgressMonitor(self._run_directory, self.world_size, progress, loggers=())
            else:
                stack.enter_context(self._run_directory.acquire_rank_lock(self.rank))
            self._process_group.wait_at_barrier()  # Rank 0 has emptied the journals.
            yield advance_progress
            self._process_group.wait_at_barrier(poll_ranks)
            poll_ranks()
