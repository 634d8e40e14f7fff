"""The callback that feeds test samples to the evaluator, and finalises the run."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Self

from lightning import Callback, LightningModule, Trainer

from shapeval.analysis import iterate_rounds
from shapeval.callbacks.wandb_logger import WandbRunLogger
from shapeval.data import SampleLoadFailure
from shapeval.distributed import ProcessGroup
from shapeval.distributed.lightning_compat import stop_test_loop
from shapeval.distributed.monitor import ProgressJournal, ProgressMonitor
from shapeval.evaluation import Evaluator, ResultWriter, Round, RunEvaluator
from shapeval.evaluation.registration import load_registered_steps
from shapeval.progress import ProgressReporter
from shapeval.report import write_run_outputs
from shapeval.results import EvaluationRun, finish_run
from shapeval.sample import Sample
from shapeval.storage import RunDirectory

POLL_INTERVAL_SECONDS = 0.1


class EvaluationCallback(Callback):
    """Evaluate each test batch as one sample of a registered run.

    Every rank enters it as a context manager, and calls :meth:`finalize_run` after the test loop. That is not a hook,
    because a rank without samples skips the hooks of the loop.

    Args:
        trainer: The trainer, for its loggers and its progress bar setting.
        process_group: The job's ranks.
        run_directory: A run in which rank 0 has registered the plan.
        evaluator: The evaluator, with the run's reference set. It is None on a rank without samples.
        get_label_index: Maps a sample's label to the model's class index.
    """

    def __init__(
        self,
        trainer: Trainer,
        process_group: ProcessGroup,
        run_directory: RunDirectory,
        evaluator: Evaluator | None,
        get_label_index: Callable[[str | None], int | None],
    ) -> None:
        self.process_group = process_group
        self.run_directory = run_directory
        self.evaluator = evaluator
        self.get_label_index = get_label_index
        self.loggers = trainer.loggers
        self._stack = ExitStack()
        self._writer = ResultWriter()
        self._polled_at = 0.0
        manifest = run_directory.read_manifest()
        self._monitor = None
        if process_group.is_global_zero:
            sample_count = len(manifest.requested.samples)
            progress = ProgressReporter(
                sample_count or None, trainer.progress_bar_callback is not None and sample_count > 0
            )
            self._monitor = ProgressMonitor(run_directory, trainer.world_size, progress, self.loggers)
        self._has_listed_samples = bool(manifest.requested.samples)
        self._rounds = self._share_rounds()
        self._run_evaluator = None
        if evaluator is not None:
            journal = ProgressJournal(run_directory, process_group.rank)
            methods, metrics = load_registered_steps(evaluator, manifest)
            self._run_evaluator = RunEvaluator(
                evaluator, methods, metrics, run_directory.path, self._writer, journal.append_entry, self._rounds
            )
            evaluator.on_progress = self._report_progress

    def __enter__(self) -> Self:
        self.process_group.wait_at_barrier()  # Rank 0 has emptied the journals.
        if self._monitor is None:
            self._stack.enter_context(self.run_directory.acquire_rank_lock(self.process_group.rank))
        else:
            self._stack.enter_context(self._monitor.progress)
        self._stack.enter_context(self._writer)
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._stack.__exit__(*exception_info)

    def on_test_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, *_: Any) -> None:
        assert self._run_evaluator is not None
        if not self._run_evaluator.advance_to_sample(batch.name):
            stop_test_loop()
        self.add_sample(batch)

    def on_test_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Evaluate the last group while the model is still on its device."""
        if self._run_evaluator is not None:
            self._run_evaluator.flush()

    def add_sample(self, sample: Sample | SampleLoadFailure) -> None:
        """Queue a sample for evaluation, or record that it is unreadable."""
        assert self._run_evaluator is not None
        if isinstance(sample, SampleLoadFailure):
            self._run_evaluator.record_sample_failure(sample.name, sample.reason)
        else:
            self._run_evaluator.add_sample(sample, self.get_label_index(sample.label))
        self._poll_if_due()

    def finalize_run(self, figure_format: str = "png", figure_limit: int | None = 20) -> EvaluationRun | None:
        """Wait for the other ranks. Rank 0 then writes the tables, figures and report, and returns the run."""
        for _ in self._rounds:  # The other ranks may have samples in later rounds.
            pass
        monitor = self._monitor
        self.process_group.wait_at_barrier(None if monitor is None else monitor.poll)
        if monitor is None:
            return None
        monitor.poll()
        monitor.progress.close()
        run = finish_run(self.run_directory, self.evaluator.backends if self.evaluator else (), monitor.sample_names)
        rankings = run.rankings
        write_run_outputs(run, figure_format, figure_limit)
        means = {
            f"{ranking.metric}/{method}": mean for ranking in rankings for method, mean in ranking.table["mean"].items()
        }
        for logger in self.loggers:
            logger.log_metrics(means, len(run.requested_samples))
            if isinstance(logger, WandbRunLogger):
                logger.log_run(run)
            logger.save()
        return run

    def _share_rounds(self) -> Iterator[Round]:
        """Yield the rounds that rank 0 decides. Each step is a collective operation, after the round before it."""
        if self.evaluator is None or not self._has_listed_samples:
            return
        rounds = iterate_rounds(self.run_directory, self.evaluator.plan)
        while True:
            self.process_group.wait_at_barrier(None if self._monitor is None else self._monitor.poll)
            next_round = self.process_group.broadcast_object(next(rounds, None) if self._monitor else None)
            if next_round is None:
                return
            yield next_round

    def _report_progress(self, sample_count: float) -> None:
        self._poll_if_due()
        if self._monitor is not None:
            self._monitor.progress.set_partial(sample_count)

    def _poll_if_due(self) -> None:
        if time.monotonic() > self._polled_at + POLL_INTERVAL_SECONDS:
            self._polled_at = time.monotonic()
            self.process_group.check_peers_alive()
            if self._monitor is not None:
                self._monitor.poll()
