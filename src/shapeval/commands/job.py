"""What the jobs share: validate the input, launch the ranks and stop cleanly. Also the evaluation job."""

import sys
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import yaml

from shapeval.callbacks.evaluation import EvaluationCallback
from shapeval.callbacks.signals import InterruptOnSignal
from shapeval.callbacks.wandb_logger import WandbRunLogger
from shapeval.classifier import Classifier
from shapeval.commands.console import print_run
from shapeval.commands.settings import JobCLI
from shapeval.data import Data
from shapeval.distributed import JobInterrupted, ProcessGroup
from shapeval.distributed.lightning_compat import (
    add_callbacks,
    get_child_processes,
    launch_processes,
    remove_progress_bar,
)
from shapeval.jobs.dataset_evaluation import DatasetEvaluation
from shapeval.jobs.training_images import find_training_images
from shapeval.loading import load
from shapeval.models import ImageClassifier
from shapeval.report.figures import save_sample_values
from shapeval.storage import RunDirectory, create_run_directory, file_names, write_bytes_atomic

EXIT_PARTIAL_FAILURE = 3


class Job(ABC):
    """The work of a command in one run directory, on any number of ranks."""

    is_training = False
    trains_classifier = False
    logger_class: ClassVar[type[WandbRunLogger]] = WandbRunLogger

    def __init__(self, cli: JobCLI) -> None:
        self.cli = cli
        self.config = cli.config
        self.trainer = cli.trainer

    @abstractmethod
    def initialize_run(self, run_directory: RunDirectory) -> None:
        """On rank 0, register the job in the run directory, or raise if that belongs to another run."""

    @abstractmethod
    def run_stages(self, run_directory: RunDirectory, process_group: ProcessGroup) -> int:
        """Do this rank's work, and return the exit code."""

    def load_inputs(self) -> tuple[Classifier, Data]:
        """Return the model on this rank's device, and the data with its splits and the model's preprocessing."""
        data = self.cli.data.with_split_settings(self.cli.plan.seed, self.is_training)
        classifier = self._load_classifier(data)
        classifier.network.to(self.trainer.strategy.root_device)
        return classifier, data.with_preprocessing(classifier.preprocessing)

    def open_directory(self, path: Path) -> AbstractContextManager[RunDirectory]:
        """On rank 0, create or reopen the run directory, and lock it."""
        return RunDirectory(path).open_exclusive()

    def run(self) -> int:
        """Run the job on this rank, and return its exit code."""
        is_global_zero = self.trainer.is_global_zero
        run_path = Path(self.config.out or "").expanduser()
        if is_global_zero and not self.config.out:
            run_path = create_run_directory()
        with InterruptOnSignal(lambda: run_path) as signal_callback, ExitStack() as stack:
            add_callbacks(self.trainer, signal_callback)
            try:
                if is_global_zero:
                    self.initialize_run(stack.enter_context(self.open_directory(run_path)))
                    write_bytes_atomic(run_path / file_names.CONFIG_FILE, self.cli.dump_config().encode())
                launch_processes(self.trainer)
                process_group = ProcessGroup(self.trainer)
                run_path = process_group.broadcast_object(run_path)
                run_directory = RunDirectory(run_path)
                if is_global_zero and self.config.wandb != "disabled":
                    logger = self.logger_class(run_directory, self.config.wandb, yaml.safe_load(self.cli.dump_config()))
                    self.trainer.loggers = [*self.trainer.loggers, stack.enter_context(closing(logger))]
                return self.run_stages(run_directory, process_group)
            except BaseException as error:
                for child_process in get_child_processes(self.trainer):
                    child_process.terminate()
                if not isinstance(error, JobInterrupted):
                    raise
                if is_global_zero:
                    print(f"\n{error}", file=sys.stderr)
                return error.exit_code

    def _load_classifier(self, data: Data) -> Classifier:
        arguments = self.cli.model_config.get_load_arguments()
        if self.trains_classifier:
            return load(**data.get_model_defaults() | arguments, new_classes=data.class_names)
        return data.build_generator() if arguments.get("name") == "generator" else load(**arguments)


class EvaluationJob(Job):
    """An evaluation. The constructor rejects invalid input, before the run directory is created or a rank starts."""

    def __init__(self, cli: JobCLI) -> None:
        super().__init__(cli)
        classifier, data = self.load_inputs()
        is_unfiltered = self.trains_classifier or self.config.include_training_images
        excluded_names = (
            set() if is_unfiltered else find_training_images(data, cli.model_config, cli.plan.explainers.values())
        )
        self.evaluation = DatasetEvaluation(
            cli.plan, classifier, data, self.config.background, excluded_names, prefer_names=True
        )
        self.data = self.evaluation.data
        self.datamodule = self.evaluation.datamodule
        self.module = ImageClassifier(self.evaluation.classifier, cli.model_config.lr, cli.model_config.trunk_lr)

    def initialize_run(self, run_directory: RunDirectory) -> None:
        """On rank 0, register the job in the run directory, or raise if that belongs to another run."""
        self.evaluation.restore_reference(run_directory)
        self.register_evaluation(run_directory)

    def register_evaluation(self, run_directory: RunDirectory) -> None:
        """Add the plan to the manifest, with the precisions that suit this rank's device."""
        self.module.to(self.trainer.strategy.root_device)
        self.evaluation.register_plan(run_directory, self.is_training)

    def run_stages(self, run_directory: RunDirectory, process_group: ProcessGroup) -> int:
        """Evaluate this rank's samples, and return the exit code."""
        # Only rank 0 has restored the run's reference set. The copy omits the tensors cached on its device.
        self.evaluation.reference = process_group.broadcast_object(replace(self.evaluation.reference))
        self.module.to(self.trainer.strategy.root_device)
        evaluator = self.evaluation.create_evaluator(self.trainer.world_size)
        self.datamodule.prefetch_count = evaluator.get_group_size()
        get_label_index = self.datamodule.get_label_index
        with EvaluationCallback(self.trainer, process_group, run_directory, evaluator, get_label_index) as callback:
            remove_progress_bar(self.trainer)
            add_callbacks(self.trainer, callback)
            self.trainer.test(self.module, datamodule=self.datamodule, verbose=False)
            run = callback.finalize_run(self.config.format, self.config.pictures)
        if run is None:
            return 0
        if self.config.save_values:
            save_sample_values(run, run.path / file_names.FIGURES_DIRECTORY)
        print_run(run)
        return EXIT_PARTIAL_FAILURE if len(run.requested_failures) else 0
