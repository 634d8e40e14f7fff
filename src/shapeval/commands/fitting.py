"""Fit a LightningModule with early stopping, in a directory of checkpoints from which it resumes."""

import zipfile
from pathlib import Path

from lightning import LightningDataModule, LightningModule, Trainer

from shapeval.callbacks.checkpoints import AtomicCheckpointIO, RelocatableModelCheckpoint, ResumableEarlyStopping
from shapeval.distributed import ProcessGroup
from shapeval.distributed.lightning_compat import get_wait_count, use_callbacks
from shapeval.errors import ShapevalError
from shapeval.loading.weights import load_state_dict_strict, read_checkpoint, read_weights
from shapeval.storage import archive_stale_results, file_names, write_bytes_atomic


def get_checkpoint_paths(checkpoint_directory: Path) -> tuple[Path, Path]:
    """Return the paths of the best and of the last checkpoint."""
    return (
        checkpoint_directory / file_names.BEST_CHECKPOINT_FILE,
        checkpoint_directory / file_names.LAST_CHECKPOINT_FILE,
    )


def fit_module(
    trainer: Trainer,
    module: LightningModule,
    datamodule: LightningDataModule,
    checkpoint_directory: Path,
    early_stopping: ResumableEarlyStopping,
    process_group: ProcessGroup,
) -> None:
    """Start or resume training, unless it has ended, and load the weights that minimise the monitored value.

    Raises:
        ShapevalError: If training saved no checkpoint.
    """
    best_path, last_path = get_checkpoint_paths(checkpoint_directory)
    resume_path = last_path if last_path.exists() else None
    is_finished = resume_path is not None and _is_finished(resume_path, early_stopping, trainer.max_epochs)
    process_group.wait_at_barrier()
    if not is_finished:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        module.train()
        best_checkpoint = RelocatableModelCheckpoint(best_path, early_stopping.monitor)
        with use_callbacks(trainer, early_stopping, best_checkpoint, RelocatableModelCheckpoint(last_path)):
            trainer.fit(module, datamodule=datamodule, ckpt_path=resume_path, weights_only=True)
    process_group.wait_at_barrier()
    if not best_path.exists():
        raise ShapevalError("Training saved no checkpoint. It needs at least one epoch, and validation images.")
    load_state_dict_strict(module.eval(), read_weights(best_path)[0], best_path)


def _is_finished(checkpoint_path: Path, early_stopping: ResumableEarlyStopping, max_epochs: int | None) -> bool:
    """Return whether training ended with this checkpoint. Lightning would continue after an early stop."""
    checkpoint = read_checkpoint(checkpoint_path)
    has_stopped_early = get_wait_count(checkpoint, early_stopping) >= early_stopping.patience
    return has_stopped_early or 0 <= (max_epochs or -1) <= checkpoint["epoch"] + 1


def replace_damaged_checkpoints(run_path: Path, checkpoint_directory: Path) -> None:
    """Make training resume from the best checkpoint if the last is unreadable, or restart if the best is."""
    best_path, last_path = get_checkpoint_paths(checkpoint_directory)
    if not _is_readable(best_path):
        archive_stale_results(run_path, best_path, last_path)
    elif not _is_readable(last_path):
        archive_stale_results(run_path, last_path)
        write_bytes_atomic(last_path, best_path.read_bytes())


def _is_readable(checkpoint_path: Path) -> bool:
    return zipfile.is_zipfile(checkpoint_path)  # A checkpoint is a ZIP file, whose index is at its end.
