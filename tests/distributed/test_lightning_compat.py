"""Contract tests: each checks a behaviour of Lightning that ``lightning_compat`` depends on."""

import pytest
import torch
from cli_helpers import start_process, wait_for_exit
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader

from shapeval.distributed.lightning_compat import (
    add_callbacks,
    get_child_processes,
    get_start_method,
    get_wait_count,
    launch_processes,
    remove_progress_bar,
    restore_best_score,
    stop_test_loop,
    use_callbacks,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec|exists and is not empty)")

LAUNCH_SCRIPT = """
import os
from pathlib import Path

import torch.distributed as dist
from lightning import Trainer
from shapeval.distributed.lightning_compat import get_child_processes, launch_processes

trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False)
launch_processes(trainer)
child_pids = [process.pid for process in get_child_processes(trainer)]
Path(f"rank-{dist.get_rank()}").write_text(f"{os.getpid()} {child_pids}")
dist.barrier()
dist.destroy_process_group()
"""


class ScriptedLossModule(LightningModule):
    """Log ``losses[epoch]`` as the value ``loss``."""

    def __init__(self, losses):
        super().__init__()
        self.losses = losses
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        self.log("loss", self.losses[self.current_epoch])
        return self.weight * 0

    def test_step(self, batch):
        return None

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


class HookRecorder(Callback):
    def __init__(self, name, calls):
        self.name = name
        self.calls = calls

    def on_test_start(self, trainer, pl_module):
        self.calls.append(self.name)


def create_trainer(**options):
    defaults = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    return Trainer(**defaults | options)


def run_test_loop(trainer):
    trainer.test(ScriptedLossModule([]), DataLoader([0]), verbose=False)


@pytest.mark.parametrize(("strategy", "expected"), [("ddp", "popen"), ("ddp_spawn", "spawn")])
def test_get_start_method_distinguishes_ddp_variants(strategy, expected):
    assert get_start_method(create_trainer(devices=2, strategy=strategy).strategy) == expected


def test_launch_processes_connects_ranks_and_exposes_children(tmp_path):
    (tmp_path / "launch.py").write_text(LAUNCH_SCRIPT)
    process = start_process("launch.py", cwd=tmp_path)
    wait_for_exit(process)
    child_pid, grandchild_pids = (tmp_path / "rank-1").read_text().split()
    assert (tmp_path / "rank-0").read_text() == f"{process.pid} [{child_pid}]"
    assert grandchild_pids == "[]"


def test_launch_processes_starts_nothing_on_single_device():
    trainer = create_trainer()
    launch_processes(trainer)
    assert get_child_processes(trainer) == []
    assert not torch.distributed.is_initialized()


def test_add_callbacks_runs_them_after_existing_ones():
    calls = []
    trainer = create_trainer(callbacks=[HookRecorder("existing", calls)])
    add_callbacks(trainer, HookRecorder("first", calls), HookRecorder("second", calls))
    run_test_loop(trainer)
    assert calls == ["existing", "first", "second"]


def test_use_callbacks_removes_them_on_exit():
    calls = []
    trainer = create_trainer(callbacks=[HookRecorder("existing", calls)])
    with use_callbacks(trainer, HookRecorder("temporary", calls)):
        run_test_loop(trainer)
    run_test_loop(trainer)
    assert calls == ["existing", "temporary", "existing"]


def test_stop_test_loop_skips_remaining_batches_and_runs_end_hook():
    calls = []

    class Stopper(Callback):
        def on_test_batch_end(self, *_):
            calls.append("batch")
            stop_test_loop()

        def on_test_end(self, *_):
            calls.append("end")

    loader = torch.utils.data.DataLoader(torch.zeros(3))
    create_trainer(callbacks=[Stopper()]).test(ScriptedLossModule([]), loader, verbose=False)
    assert calls == ["batch", "end"]


def test_remove_progress_bar_silences_test_loop(capsys):
    trainer = create_trainer()
    run_test_loop(trainer)
    assert "Testing" in capsys.readouterr().out
    remove_progress_bar(trainer)
    run_test_loop(trainer)
    assert "Testing" not in capsys.readouterr().out


@pytest.mark.parametrize(("loss", "is_overwritten"), [(2.0, False), (0.5, True)])
def test_restore_best_score_lets_only_lower_loss_overwrite_checkpoint(tmp_path, loss, is_overwritten):
    checkpoint_path = tmp_path / "best.ckpt"
    checkpoint_path.write_bytes(b"previous")
    callback = ModelCheckpoint(tmp_path, "best", monitor="loss", enable_version_counter=False)
    restore_best_score(callback, torch.tensor(1.0))
    trainer = create_trainer(max_epochs=1, enable_checkpointing=True, callbacks=[callback])
    trainer.fit(ScriptedLossModule([loss]), DataLoader([0]))
    assert (checkpoint_path.read_bytes() != b"previous") == is_overwritten
    assert callback.best_model_score == min(loss, 1.0)
    assert list(tmp_path.iterdir()) == [checkpoint_path]


def test_get_wait_count_reads_epochs_without_improvement(tmp_path):
    callback = EarlyStopping("loss", patience=5)
    trainer = create_trainer(max_epochs=4, callbacks=[callback])
    trainer.fit(ScriptedLossModule([2.0, 1.0, 3.0, 3.0]), DataLoader([0]))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert get_wait_count(torch.load(tmp_path / "last.ckpt", weights_only=True), callback) == 2
