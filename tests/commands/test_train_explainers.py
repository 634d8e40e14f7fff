"""``train`` with ``--fastshap`` and ``--cxplain``."""

import shutil

import pytest
import torch
from cli_helpers import FAST_OPTIONS, REPOSITORY_ROOT, run_cli, start_process, wait_for_exit

from shapeval.callbacks.wandb_logger import WandbRunLogger
from shapeval.data import Folder
from shapeval.explainers.learned import CXPlain, FastShap
from shapeval.jobs.training_images import find_training_images
from shapeval.models import ModelConfig

QUIET_OPTIONS = (*FAST_OPTIONS, "--methods", "[]", "--metrics", "[]", "--trainer.enable_progress_bar", "false")
SMALL_TASK_OPTIONS = ("--config", "tasks", "--data.samples", 40, "--data.limit", 2, "--target", "predicted")


def build_folder_arguments(workspace, method, run_name, *extra_arguments):
    arguments = ["--config", method, *workspace.build_model_arguments(), "--data.root", workspace.image_directory]
    return [*arguments, "--out", run_name, *QUIET_OPTIONS, *extra_arguments]


def test_fastshap_recovers_shapley_values_of_linear_task_and_logs_curves(workspace, monkeypatch):
    logged_metrics = {}
    log_metrics = WandbRunLogger.log_metrics

    def record_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            logged_metrics.setdefault(name, []).append(value)
        log_metrics(self, metrics, step)

    monkeypatch.setattr(WandbRunLogger, "log_metrics", record_metrics)
    options = ["--config", "fastshap", "--data", "Task", "--data.samples", 100, "--model.name", "generator"]
    options += ["--fastshap.coalitions", 8, "--trainer.max_epochs", 10, *QUIET_OPTIONS, "--metrics", "[residual]"]
    assert run_cli("train", *options, "--wandb", "offline", "--out", "run") == 0
    scores = workspace.load_run("run").scores
    assert scores.loc[scores["metric"] == "correlation", "value"].mean() > 0.95
    assert len(logged_metrics["train/fastshap_loss"]) == 10
    summary = FastShap(checkpoint="run/checkpoints/best.ckpt").record.summary
    assert min(logged_metrics["val/fastshap_loss_ratio"]) == pytest.approx(summary.loss_ratio, rel=1e-4)
    assert logged_metrics["val/fastshap_evaluations"][-1] == summary.evaluation_count
    assert list(workspace.path.glob("run/wandb/offline-run-*/*.wandb"))


def test_fastshap_resumes_to_weights_of_uninterrupted_run(workspace):
    workspace.create_images(15)

    def run_train(run_name, max_epochs, *extra_arguments):
        options = ["--trainer.max_epochs", max_epochs, "--fastshap.coalitions", 4, *extra_arguments]
        return run_cli("train", *build_folder_arguments(workspace, "fastshap", run_name, *options))

    assert run_train("resumed", 1) == run_train("resumed", 3) == run_train("uninterrupted", 3) == 0
    resumed, expected = (FastShap(checkpoint=f"{name}/checkpoints/last.ckpt") for name in ("resumed", "uninterrupted"))
    assert resumed.describe() == expected.describe()
    assert "fastshap.lr: stored 0.002, current 0.1" in run_train("resumed", 4, "--fastshap.lr", 0.1)
    assert "no such option" in run_train("other", 1, "--fastshap.gird", 3)
    assert not (workspace.path / "other").exists()


def test_cxplain_trains_without_labels_and_lists_its_images(workspace):
    shutil.rmtree(workspace.image_directory)
    for index in range(10):
        workspace.add_image(f"{index}.png", seed=index)
    assert "one map per image" in run_cli(
        "train", *build_folder_arguments(workspace, "cxplain", "run", "--target=top-2")
    )
    assert run_cli("train", *build_folder_arguments(workspace, "cxplain", "run", "--trainer.max_epochs", 1)) == 0
    data = Folder(str(workspace.image_directory)).with_split_settings(seed=5, training=False)
    names = find_training_images(data, ModelConfig(), [CXPlain(checkpoint="run/checkpoints/best.ckpt")])
    assert len(names) == 8
    assert names.isdisjoint(workspace.load_run("run").requested_samples)


def test_explainer_is_retrained_after_classifier_changes(workspace):
    options = ["--config", "mdp_table2_cxplain", "--data.samples", 20, "--data.limit", 1, "--cxplain.max_epochs", 1]
    options += ["--out", "run", *QUIET_OPTIONS]
    for max_epochs in (1, 2):
        assert run_cli("train", *options, "--trainer.max_epochs", max_epochs) == 0
        model = CXPlain(checkpoint="run/checkpoints/cxplain/best.ckpt").record.metadata.model
        assert model.weights_hash == workspace.load_run("run").manifest.identity["weights"]
    assert len(list(workspace.path.glob("run/replaced/*/best.ckpt"))) == 1


def test_every_stage_runs_on_two_ranks(workspace):
    options = [*SMALL_TASK_OPTIONS, *QUIET_OPTIONS, "--trainer.max_epochs", 1, "--trainer.devices", 2, "--out", "run"]
    options += ["--fastshap", "{surrogate: true, coalitions: 2}", "--cxplain", "{}", "--methods", "[random]"]
    options += ["--roar", "{fractions: [0.5], fills: [mean], modes: [kar], seeds: 2, epochs: 1}"]
    wait_for_exit(start_process(REPOSITORY_ROOT / "train.py", *options, cwd=workspace.path))
    run = workspace.load_run("run")
    assert set(run.costs["method"]) == {"random", "fastshap", "cxplain"}
    summary = CXPlain(checkpoint="run/checkpoints/cxplain/best.ckpt").record.summary
    # The ranks share the training images, and each validates on all 4.
    assert summary.evaluation_count == summary.image_count * (13 + 3) + 2 * 4 * (13 + 1)
    assert torch.load("run/checkpoints/fastshap/best.ckpt", weights_only=True)["global_step"] == 1
    assert len(list(workspace.path.glob("run/roar/conditions/*.json"))) == 4
