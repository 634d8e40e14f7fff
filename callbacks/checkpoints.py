"""Checkpointing and early stopping that are safe to interrupt, move and resume."""

import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from shapeval.distributed.lightning_compat import restore_best_score
from shapeval.storage import write_bytes_atomic


class AtomicCheckpointIO(TorchCheckpointIO):
    """Write checkpoints atomically.

    Lightning writes to the system's temporary directory first. From another file system, that file is then copied
    over the previous checkpoint, and an interrupt leaves it truncated.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Serialise ``checkpoint``, and replace the file at ``path`` with it."""
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        Path(path).parent.mkdir(exist_ok=True)
        write_bytes_atomic(Path(path), buffer.getvalue())


class RelocatableModelCheckpoint(ModelCheckpoint):
    """Keep one checkpoint file, and store no path in it.

    Lightning's callback stores its directory, and discards the best score on resume if that directory has moved.

    Args:
        path: The checkpoint file, with the suffix ``.ckpt``.
        monitor: The logged value to minimise. With None, the file holds the latest epoch.
    """

    def __init__(self, path: Path, monitor: str | None = None) -> None:
        super().__init__(dirpath=path.parent, filename=path.stem, monitor=monitor, enable_version_counter=False)

    @property
    def state_key(self) -> str:
        """The key of this callback's state in a checkpoint.

        It must never change. Under another key the best score is not restored, and the next epoch overwrites the
        best checkpoint.
        """
        return (
            f"Keeper{{'monitor': {self.monitor!r}, 'mode': 'min', "
            "'every_n_train_steps': 0, 'every_n_epochs': 1, 'train_time_interval': None}"
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the best score."""
        return {"score": self.best_model_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the best score, for the checkpoint file at its current path."""
        if state_dict["score"] is not None:
            restore_best_score(self, state_dict["score"])


class ResumableEarlyStopping(EarlyStopping):
    """Stop early, and keep the constructor's ``patience`` on resume. Lightning's callback takes the checkpoint's."""

    @property
    def state_key(self) -> str:
        """The key of this callback's state in a checkpoint. It must never change, or stored runs cannot resume."""
        return f"Patience{{'monitor': {self.monitor!r}, 'mode': {self.mode!r}}}"

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore all state except ``patience``."""
        super().load_state_dict(state_dict | {"patience": self.patience})
