"""The ``train`` command."""

import pytest
import torch
from cli_helpers import FAST_OPTIONS, assert_same_scores, run_cli

import shapeval

SMALL_MODEL_OPTIONS = ("--model.name", "test_resnet", "--model.pretrained", "false", "--model.size", 32)


def read_epoch(checkpoint_path):
    return torch.load(checkpoint_path, weights_only=True)["epoch"]


def test_train_learns_and_checkpoint_reproduces_scores(workspace, capsys):
    options = ["--methods", "[{name: shap-grey, max_evals: 200}, zero]", *FAST_OPTIONS]
    assert run_cli("train", "--out", "trained", *options, "--pictures", 1) == 0
    assert "residual (lower is better)" in capsys.readouterr().out
    run = workspace.load_run("trained")
    assert run.manifest.test_accuracy >= 0.9
    assert run.requested_samples == ["ramp", *(f"shuffle-{index}" for index in range(1, 16))]
    residual = run.scores[run.scores["metric"] == "residual"].groupby("method")["value"].mean()
    assert residual["zero"] == pytest.approx(64 / 127.5)
    assert residual["shap-grey"] < 0.35
    assert len(list(run.path.glob("pictures/ramp-*.png"))) == 1

    model_options = ["--model.name", "trained/checkpoints/best.ckpt"]
    assert run_cli("evaluate", "--config", "shapeval", *model_options, "--out", "evaluated", *options) == 0
    assert_same_scores(workspace.path / "trained", workspace.path / "evaluated")


def test_train_resumes_to_weights_of_uninterrupted_run(workspace):
    def run_train(run_name, max_epochs, *extra_arguments):
        options = ["--out", run_name, "--trainer.max_epochs", max_epochs, "--methods", "[gradient]"]
        return run_cli("train", *options, *FAST_OPTIONS, *extra_arguments)

    assert run_train("resumed", 2) == 0
    assert run_train("resumed", 4) == 0
    assert run_train("uninterrupted", 4) == 0
    expected_weights_hash = workspace.load_run("uninterrupted").manifest.identity["weights"]
    assert workspace.load_run("resumed").manifest.identity["weights"] == expected_weights_hash
    assert_same_scores(workspace.path / "uninterrupted", workspace.path / "resumed")

    last_checkpoint_path = workspace.path / "resumed" / "checkpoints" / "last.ckpt"
    modification_time = last_checkpoint_path.stat().st_mtime_ns
    assert run_train("resumed", 4) == 0
    assert last_checkpoint_path.stat().st_mtime_ns == modification_time
    assert run_train("resumed", 3) == 0
    assert "target: stored [0, 1]" in run_train("resumed", 6, "--target", 1)
    assert last_checkpoint_path.stat().st_mtime_ns == modification_time
    assert "lr: stored 0.0001, current 0.01" in run_train("resumed", 4, "--model.lr", 0.01)


def test_train_keeps_early_stop_and_best_checkpoint_of_moved_run(workspace):
    options = ["--out", "run", "--model.lr", 0, "--patience", 1, "--methods", "[]", *FAST_OPTIONS]
    for _ in range(2):
        assert run_cli("train", *options) == 0
        assert read_epoch("run/checkpoints/last.ckpt") == 1
    (workspace.path / "run").rename("moved")
    assert run_cli("train", *options, "--out", "moved", "--patience", 3) == 0
    assert read_epoch("moved/checkpoints/best.ckpt") == 0
    assert read_epoch("moved/checkpoints/last.ckpt") == 3


@pytest.mark.filterwarnings("ignore:You passed `Trainer.accelerator='cpu', precision='16-mixed'")
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_train_with_mixed_precision_scores_as_float32_evaluation(workspace, precision):
    options = ["--config", "tasks", "--data.samples", 100, "--data.limit", 2, *FAST_OPTIONS]
    options += ["--methods", "[{name: shap-mean, max_evals: 20}, gradient]", "--precision", "fp32"]
    assert run_cli("train", *options, "--trainer.max_epochs", 1, "--trainer.precision", precision, "--out", "amp") == 0
    assert run_cli("evaluate", *options, "--model.name", "amp/checkpoints/best.ckpt", "--out", "float32") == 0
    assert_same_scores(workspace.path / "float32", workspace.path / "amp")


def test_finetune_with_zero_trunk_lr_changes_only_head(workspace):
    workspace.create_images(30)
    options = ["--config", "finetune", "--data", "Folder", "--data.root", workspace.image_directory, "--out", "run"]
    options += [*SMALL_MODEL_OPTIONS, "--model.trunk_lr", 0, "--methods", "[]", "--metrics", "[]", *FAST_OPTIONS]
    state_dicts = []
    for max_epochs in (1, 2):
        assert run_cli("train", *options, "--trainer.max_epochs", max_epochs) == 0
        state_dicts.append(shapeval.load("run/checkpoints/last.ckpt").network.model.state_dict())
    changed_names = [name for name, tensor in state_dicts[0].items() if not tensor.equal(state_dicts[1][name])]
    assert changed_names == ["fc.weight", "fc.bias"]


def test_finetune_stores_class_names_of_image_directory(workspace):
    workspace.create_images(30)
    options = ["--config", "finetune", "--data", "Folder", "--data.root", workspace.image_directory, "--data.limit", 2]
    options += [*SMALL_MODEL_OPTIONS, "--trainer.max_epochs", 1, "--methods", "[gradcam]", *FAST_OPTIONS]
    assert run_cli("train", *options, "--out", "run") == 0
    classifier = shapeval.load("run/checkpoints/best.ckpt")
    assert classifier.classes.names == ["a", "b", "c"]
    assert classifier.preprocessing.resize_crop.size == (32, 32)
    assert workspace.load_run("run").samples["correct"].notna().all()
