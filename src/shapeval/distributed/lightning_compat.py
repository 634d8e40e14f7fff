"""Every use of Lightning's private or undocumented API.

No function here has a fallback, and each has a contract test, so a change in Lightning fails visibly.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from subprocess import Popen
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ProgressBar
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from torch import Tensor


def get_start_method(strategy: DDPStrategy) -> str:
    """Return how ``strategy`` starts its processes: ``popen``, ``spawn``, ``fork`` or ``forkserver``."""
    return strategy._start_method


def launch_processes(trainer: Trainer) -> None:
    """Start and connect the ranks of ``trainer`` now, instead of in its first loop.

    Every rank must call it. It does nothing on a single device.
    """
    strategy = trainer.strategy
    if strategy.launcher is not None:
        with use_relaunchable_main_module():
            strategy.launcher.launch(strategy.setup_environment, trainer=trainer)


@contextmanager
def use_relaunchable_main_module() -> Iterator[None]:
    """Give Lightning a command that starts this program again.

    Lightning runs ``python -m`` with the name of the main module. A Windows console script is a zip application, in
    which that name is ``__main__``. Any other zip application or directory is started by its path.
    """
    main_module = sys.modules["__main__"]
    spec = main_module.__spec__
    if spec is not None and spec.name == "__main__":
        is_console_script = Path(sys.argv[0]).stem.lower() == "shapeval"
        main_module.__spec__ = find_spec("shapeval.__main__") if is_console_script else None
    try:
        yield
    finally:
        main_module.__spec__ = spec


class _ExplicitCheckpointConnector(_CheckpointConnector):
    """Load only the checkpoint that ``ckpt_path`` names."""

    @property
    def _hpc_resume_path(self) -> None:
        return None


def disable_slurm_checkpoints(trainer: Trainer) -> None:
    """Stop a new ``trainer`` from writing and loading ``hpc_ckpt_*.ckpt`` in ``default_root_dir`` under SLURM.

    Every job in that directory would load the file, whichever job wrote it. A job resumes from its run directory.
    """
    trainer._checkpoint_connector = _ExplicitCheckpointConnector(trainer)
    environment = trainer._accelerator_connector.cluster_environment
    if isinstance(environment, SLURMEnvironment):
        environment.auto_requeue = False


def get_child_processes(trainer: Trainer) -> list[Popen]:
    """Return the subprocesses that this rank launched, ordered by local rank from 1.

    The list is empty on the other local ranks, under torchrun or SLURM, and for strategies that spawn or fork.
    """
    launcher = trainer.strategy.launcher
    return list(launcher.procs) if isinstance(launcher, _SubprocessScriptLauncher) else []


def add_callbacks(trainer: Trainer, *callbacks: Callback) -> None:
    """Append ``callbacks`` to a constructed ``trainer``. They run in this order, after the existing ones."""
    _get_callbacks(trainer).extend(callbacks)


@contextmanager
def use_callbacks(trainer: Trainer, *callbacks: Callback) -> Iterator[None]:
    """Append ``callbacks`` to ``trainer``, and restore its previous callbacks on exit."""
    previous_callbacks = list(_get_callbacks(trainer))
    add_callbacks(trainer, *callbacks)
    try:
        yield
    finally:
        _get_callbacks(trainer)[:] = previous_callbacks


def remove_progress_bar(trainer: Trainer) -> None:
    """Remove Lightning's progress bar from a constructed ``trainer``."""
    callbacks = _get_callbacks(trainer)
    callbacks[:] = [callback for callback in callbacks if not isinstance(callback, ProgressBar)]


def stop_test_loop() -> None:
    """End this rank's test loop from a batch hook, as if its loader were exhausted."""
    raise StopIteration


def restore_best_score(callback: ModelCheckpoint, score: Tensor) -> None:
    """Set the state of ``callback`` as if it had saved its one checkpoint file with the monitored value ``score``."""
    checkpoint_path = callback.format_checkpoint_name({})
    callback.best_model_path = checkpoint_path
    callback.best_model_score = score
    callback.kth_best_model_path = checkpoint_path
    callback.kth_value = score
    callback.best_k_models = {checkpoint_path: score}


def get_wait_count(checkpoint: dict[str, Any], callback: EarlyStopping) -> int:
    """Return how many epochs without improvement ``callback`` had counted when ``checkpoint`` was saved."""
    return checkpoint["callbacks"][callback.state_key]["wait_count"]


def _get_callbacks(trainer: Any) -> list[Callback]:
    return trainer.callbacks  # Trainer does not declare this attribute.
