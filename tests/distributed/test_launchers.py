"""Jobs under mock SLURM variables, and the command that starts further ranks."""

import os
import sys
import zipapp

import pytest
import torch
from cli_helpers import assert_same_scores, start_process, wait_for_exit

from shapeval import ShapevalError
from shapeval.commands.settings import JobCLI

SLURM_VARIABLES = {
    "SLURM_JOB_ID": "1234",
    "SLURM_JOB_NAME": "job",
    "SLURM_NTASKS": "1",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
}
SMALL_JOB = ("--methods", "[gradient]", "--metrics", "[log_odds]", "--data.limit", "2")


def set_slurm_variables(monkeypatch, **overrides):
    monkeypatch.setattr(os, "environ", dict(os.environ) | SLURM_VARIABLES | overrides)


def test_slurm_job_ignores_requeue_checkpoint_of_other_job(workspace, monkeypatch):
    assert workspace.run_evaluate("expected", *SMALL_JOB) == 0
    state_dict = {f"model.{key}": -value for key, value in torch.load(workspace.weights_path).items()}
    (workspace.path / "runs").mkdir()
    torch.save({"state_dict": state_dict, "pytorch-lightning_version": "2.6.0"}, "runs/hpc_ckpt_1.ckpt")
    set_slurm_variables(monkeypatch)
    assert workspace.run_evaluate("actual", *SMALL_JOB) == 0
    assert_same_scores(workspace.path / "expected", workspace.path / "actual")


def test_slurm_job_with_one_task_per_device_does_not_requeue(monkeypatch):
    set_slurm_variables(monkeypatch, SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2")
    trainer = JobCLI("evaluate", ["--trainer.devices", "2", "--trainer.accelerator", "cpu"]).trainer
    assert trainer.strategy.cluster_environment.creates_processes_externally
    assert not trainer.strategy.cluster_environment.auto_requeue


def test_slurm_job_with_too_few_tasks_for_its_nodes_is_rejected(monkeypatch):
    set_slurm_variables(monkeypatch)
    with pytest.raises(ShapevalError, match=r"SLURM_NTASKS is 1.*needs 4 tasks"):
        JobCLI("evaluate", ["--trainer.devices", "2", "--trainer.num_nodes", "2", "--trainer.accelerator", "cpu"])


@pytest.mark.skipif(sys.platform == "win32", reason="it imitates the Windows launcher")
def test_zip_console_script_in_single_slurm_task_starts_every_rank(workspace):
    """pip's Windows launcher is a zip application that removes ``.exe`` from ``sys.argv[0]``."""
    source_directory = workspace.path / "launcher"
    source_directory.mkdir()
    (source_directory / "__main__.py").write_text(
        "import sys\nfrom shapeval.cli import main\nsys.argv[0] = sys.argv[0].removesuffix('.exe')\nmain()\n"
    )
    zipapp.create_archive(source_directory, workspace.path / "shapeval.exe")
    (workspace.path / "rank_marker.py").write_text(
        "import pathlib, lightning\n"
        "class RankMarker(lightning.Callback):\n"
        "    def on_test_start(self, trainer, module):\n"
        "        pathlib.Path(f'rank-{trainer.global_rank}').touch()\n"
    )
    options = ["--trainer.devices", 2, "--trainer.callbacks+", "rank_marker.RankMarker"]
    arguments = workspace.build_arguments("run", *SMALL_JOB, *options)
    wait_for_exit(start_process("shapeval.exe", "evaluate", *arguments, cwd=workspace.path, env=SLURM_VARIABLES))
    assert sorted(path.name for path in workspace.path.glob("rank-*")) == ["rank-0", "rank-1"]
    assert len(workspace.load_run("run").samples) == 2
