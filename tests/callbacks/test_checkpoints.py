"""A training run that release 0.1.0 started still resumes.

The fixture is that release's ``train --config tasks``, stopped by SIGTERM after its first epoch. Never regenerate it.
"""

import shutil

import torch
from cli_helpers import REPOSITORY_ROOT, run_cli

FIXTURE_DIRECTORY = REPOSITORY_ROOT / "tests" / "fixtures" / "interrupted-training"


def test_resumed_training_keeps_best_checkpoint_after_worse_epoch(workspace):
    run_directory = shutil.copytree(FIXTURE_DIRECTORY, workspace.path / "run")
    options = ["--trainer.max_epochs", 2, "--trainer.callbacks+", "plugins.RandomizeWeights", "--out", run_directory]
    assert run_cli("train", "--config", run_directory / "config.yaml", *options) == 0

    expected_content = (FIXTURE_DIRECTORY / "checkpoints" / "best.ckpt").read_bytes()
    is_best_unchanged = (run_directory / "checkpoints" / "best.ckpt").read_bytes() == expected_content
    assert is_best_unchanged
    stored_checkpoint = torch.load(FIXTURE_DIRECTORY / "checkpoints" / "last.ckpt", weights_only=True)
    resumed_checkpoint = torch.load(run_directory / "checkpoints" / "last.ckpt", weights_only=True)
    assert resumed_checkpoint["epoch"] == stored_checkpoint["epoch"] + 1
    assert resumed_checkpoint["callbacks"].keys() == stored_checkpoint["callbacks"].keys()
    assert len(workspace.load_run("run").samples) == 2
