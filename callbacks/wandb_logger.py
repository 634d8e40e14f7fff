"""The Weights & Biases logger. It mirrors the run directory, and its errors never fail a job."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from lightning.pytorch.loggers import Logger

from shapeval.analysis import AnalysedRun
from shapeval.callbacks.wandb_media import build_wandb_media
from shapeval.errors import summarize_error
from shapeval.storage import RunDirectory, file_names
from shapeval.text import redact_config

DEFAULT_PROJECT = "shapeval"
STEP_METRICS = {"live/*": "live/samples", "train/*": "epoch", "val/*": "epoch"}
"""The x-axis of each group of W&B charts."""
PRIVACY_SETTINGS: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "host": "",
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
"""By default, W&B records the terminal output, the repository, the machine and the installed packages."""

logger = logging.getLogger(__name__)


class WandbRunLogger(Logger):
    """Log a run to W&B from rank 0, without ever prompting. Call :meth:`close` when the job ends.

    Args:
        run_directory: an open run. W&B writes its files into the run's ``wandb/``.
        mode: ``online`` or ``offline``. Without a login, ``online`` falls back to ``offline``.
        config: the job's resolved configuration.

    Example:
        .. code-block:: python

            with contextlib.closing(WandbRunLogger(run_directory, "offline", config)) as wandb_logger:
                wandb_logger.log_run(run)
    """

    def __init__(self, run_directory: RunDirectory, mode: Literal["offline", "online"], config: dict[str, Any]) -> None:
        super().__init__()
        self.run_directory = RunDirectory(run_directory.path.resolve())
        self._wandb_run: Any = None
        wandb_directory = str(self.run_directory.path / file_names.WANDB_DIRECTORY)
        environment = {
            "WANDB_SILENT": "true",  # No other setting suppresses the login prompt.
            "WANDB_ERROR_REPORTING": "false",
            # By default, W&B stages tables outside the run directory.
            "WANDB_DATA_DIR": wandb_directory,
            "WANDB_CACHE_DIR": wandb_directory,
        }
        self._saved_environment = {name: os.environ.get(name) for name in environment}
        os.environ.update(environment)
        self._start_wandb_run(mode, config)
        if self._wandb_run is None and mode == "online":
            self._start_wandb_run("offline", config)
        self._is_active = self._wandb_run is not None

    @property
    def name(self) -> str:
        """The experiment name that Lightning reports."""
        return DEFAULT_PROJECT

    @property
    def version(self) -> str:
        """An empty string, so that Lightning's progress bar shows no version."""
        return ""

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Ignore ``params``, because the constructor has already logged the full configuration."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Log ``metrics``. ``step`` is ignored, because each group of charts has its axis in ``STEP_METRICS``."""
        if self._is_active:
            with self._suppress_wandb_errors("W&B failed, and is disabled for the rest of this job"):
                self._wandb_run.log(dict(metrics))

    def log_run(self, run: AnalysedRun) -> None:
        """Log the charts and tables of a finished ``run``."""
        if self._is_active:
            with self._suppress_wandb_errors("W&B failed to build the tables") as wandb:
                self.log_metrics(build_wandb_media(wandb, run))

    def close(self) -> None:
        """Finish the W&B run and restore the environment variables. Further calls have no effect."""
        try:
            if self._wandb_run is not None:
                with self._suppress_wandb_errors("W&B failed to finish") as wandb:
                    self._wandb_run.finish()
                    wandb.teardown()
        finally:
            self._wandb_run = None
            self._is_active = False
            self._restore_environment()

    def _start_wandb_run(self, mode: str, config: dict[str, Any]) -> None:
        with self._suppress_wandb_errors(f"W&B did not start with mode='{mode}'") as wandb:
            resume_options = {}
            if mode == "online":
                resume_options = {"id": self.run_directory.read_manifest().id, "resume": "allow"}
            self._wandb_run = wandb.init(
                mode=mode,
                config=redact_config(config),
                settings=wandb.Settings(**PRIVACY_SETTINGS),
                project=os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT),
                name=self.run_directory.path.name,
                dir=self.run_directory.path,
                **resume_options,
            )
            for pattern, step_metric in STEP_METRICS.items():
                self._wandb_run.define_metric(pattern, step_metric=step_metric)
            if mode == "online":
                print(f"Dashboard: {self._wandb_run.url}")

    def _restore_environment(self) -> None:
        for name, value in self._saved_environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self._saved_environment = {}

    @contextmanager
    def _suppress_wandb_errors(self, message: str) -> Iterator[Any]:
        """Yield the ``wandb`` module. On an exception, warn with ``message`` and stop logging."""
        import wandb

        try:
            yield wandb
        except Exception as error:
            self._is_active = False
            logger.warning("%s (%s). The run directory is not affected.", message, summarize_error(error))
