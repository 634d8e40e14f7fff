"""The commands ``evaluate``, ``explain`` and ``report``, as a user calls them."""

import logging
import subprocess
import sys
import warnings

import pytest
import torch
from cli_helpers import run_cli
from plugins import TinyClassifier

import shapeval
from shapeval.commands.settings import LIGHTNING_LOG_LEVELS

IMPORT_CHECK_SCRIPT = """
import sys
from shapeval.cli import main
try:
    main(sys.argv[1:])
finally:
    print("torch" in sys.modules)
"""


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_text"),
    [
        (["--help"], 0, "evaluate"),
        (["explain", "--help"], 0, "--method METHOD"),
        (["explain", "--model", "resnet18"], 1, "Expected at least one image"),
        (["explain", "cat.jpg", "--method", "gradcma"], 1, "Did you mean gradcam"),
        (["explain", "cat.jpg", "--mehtod", "gradcam"], 1, "Did you mean --method "),
        (["evaluate", "--methods", "[shap-mpd]"], 1, "Did you mean mdp"),
        (["train", "--patiense", "2"], 1, "Did you mean --patience"),
    ],
)
def test_help_and_typos_do_not_import_torch(arguments, exit_code, expected_text):
    process = subprocess.run([sys.executable, "-c", IMPORT_CHECK_SCRIPT, *arguments], capture_output=True, text=True)
    assert process.returncode == exit_code
    assert expected_text in process.stdout + process.stderr
    assert process.stdout.endswith("False\n")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--methods", "[shap-mpd]", "--model.weights", "missing.pt"], "Did you mean mdp"),
        (["--methods", "[{name: cpda, path: 3}]"], "option 'path'"),
        (["--methods", "[{name: cpda, patch: 30}]"], "Cannot use cpda: patch=30 is too large"),
        (["--metrics", "[logodds]"], "Did you mean log_odds"),
        (["--metrics", "[{name: deletion, fil: black}]"], "no option 'fil'"),
        (["--metrics", "[residual, pointing]"], "Cannot use pointing: Metric 'pointing' requires an object mask"),
        (["--data.root", "nowhere"], "nowhere"),
        (["--data.limit", "many"], "limit"),
        (["--target", "3"], "out of range"),
        (["--model.class_path", "null", "--model.name", "resnet81"], "Unknown model 'resnet81'"),
        (["--model.init_args", "{gain: .nan}"], "NaN"),
        (["--trainer.devices", "0"], "devices"),
        (["--trainer.strategy", "ddp_spawn"], "use the strategy ddp"),
        (["--trainer.accelerator", "mps"], "--trainer.accelerator mps is not supported: scores are computed in float"),
        (["--trainer.precision", "bf16-true"], "--trainer.precision bf16-true is not supported"),
        (["--trainer.precision", "16-true"], "Set --precision"),
        (["--trainer.precision", "64"], "--trainer.precision 64-true is not supported"),
        (["--config", "pet"], "Did you mean pets"),
        (["--colour", "red"], "--colour"),
        (["--pictures", "-1"], "pictures"),
        (["--seed", "-1"], "--seed must be between 0 and 4294967295, but got -1"),
        (["--model.weights", "null"], "has random weights"),
    ],
)
def test_evaluate_rejects_invalid_input_before_writing(workspace, options, expected_message):
    assert expected_message in workspace.run_evaluate("run", *options)
    assert not (workspace.path / "run").exists()


def test_evaluate_rejects_launcher_with_more_processes_than_devices(workspace, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "1", "WORLD_SIZE": "4", "RANK": "0", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert "torchrun started 4 processes" in workspace.run_evaluate("run")


def test_evaluate_names_model_outputs_from_data_class_names(workspace):
    options = ["--model.class_names", "null", "--methods", "[centre]", "--target", "label"]
    assert "Target 'label' needs" in workspace.run_evaluate("run", *options)
    assert workspace.run_evaluate("run", *options, "--data.class_names", "[c, a, b]") == 0
    assert workspace.load_run("run").record("c/2.png").targets == [0]


@pytest.mark.parametrize("command", ["evaluate", "train"])
def test_command_restores_log_levels_and_warning_filters(workspace, caplog, command):
    assert "Unknown method" in run_cli(command, "--methods", "[unknown]")  # Imports may add filters of their own.
    for name in LIGHTNING_LOG_LEVELS:
        caplog.set_level(logging.ERROR, name)
    warnings.resetwarnings()
    assert "Unknown method" in run_cli(command, "--methods", "[unknown]")
    assert warnings.filters == []
    assert {logging.getLogger(name).level for name in LIGHTNING_LOG_LEVELS} == {logging.ERROR}


def test_explain_command_matches_python_api(workspace):
    image_paths = [workspace.image_directory / "a" / "0.png", workspace.image_directory / "b" / "1.png"]
    options = ["--method", "{name: lime, segments: 6, max_evals: 30}", "--method", "cpda", "--out", "maps"]
    assert run_cli("explain", "--format", "svg", *image_paths, *options, *workspace.build_model_arguments()) == 0
    module = TinyClassifier()
    module.load_state_dict(torch.load(workspace.weights_path))
    classifier = shapeval.Classifier(module, 0.5, 0.25, size=24)
    run = workspace.load_run("maps")
    for method, method_options in [("lime", {"segments": 6, "max_evals": 30}), ("cpda", {})]:
        expected = shapeval.explain(classifier, image_paths, method, **method_options).values
        torch.testing.assert_close(torch.stack([run.maps(name, method) for name in run.samples.index]), expected)
    assert len(list(run.path.glob("pictures/*.svg"))) == 2


def test_report_compares_directory_of_runs(workspace):
    for seed in (0, 1):
        assert workspace.run_evaluate(f"sweep/seed-{seed}", "--seed", seed, "--methods", "[centre, random]") == 0
    assert run_cli("report", "sweep") == 0
    page = (workspace.path / "sweep" / "report.html").read_text()
    assert "seed-0" in page
    assert "seed-1" in page
    assert "not a run directory" in run_cli("report", workspace.image_directory)
