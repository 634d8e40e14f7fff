"""A resumed run computes only what is missing, and never reuses results whose inputs have changed."""

import errno
import itertools
import os

import numpy as np
import pandas as pd
import pytest
import torch
from assertions import assert_close_to_peak
from cli_helpers import assert_same_scores, pop_evaluation_count, run_cli
from PIL import Image
from query_helpers import CONTRACT_PROBE_COUNT

from shapeval.analysis import collect_run_notes, compute_rankings

SHAP_SPEC = "{name: shap-mdp, max_evals: 40}"
OCCLUSION_SPEC = "{name: occlusion, patch: 8, stride: 8}"


def test_resume_evaluates_only_added_methods_metrics_and_samples(workspace):
    batch_log_path = workspace.path / "batches.log"

    def count_evaluations(run_name, methods, metrics, limit):
        options = ["--methods", f"[{methods}]", "--metrics", f"[{metrics}]", "--data.limit", limit]
        assert workspace.run_evaluate(run_name, *options, batch_log_path=batch_log_path) == 0
        return pop_evaluation_count(batch_log_path)

    count_evaluations("run", SHAP_SPEC, "", 2)
    startup_count = count_evaluations("run", SHAP_SPEC, "", 2)
    assert startup_count <= CONTRACT_PROBE_COUNT + 2
    startup_count += 1  # To size its groups, a job with log_odds selects the targets of one sample.
    # Per sample, log_odds evaluates the original image and one perturbed image.
    assert count_evaluations("run", SHAP_SPEC, "log_odds", 2) == startup_count + 2 * (1 + 1)

    # The original image is evaluated once per sample, for all methods and metrics.
    both_methods = f"{SHAP_SPEC}, {OCCLUSION_SPEC}"
    assert count_evaluations("run", both_methods, "log_odds", 2) == startup_count + 2 * (1 + 9 + 1)
    assert count_evaluations("run", both_methods, "log_odds", 3) == startup_count + (1 + 39 + 9 + 2)
    count_evaluations("fresh", both_methods, "log_odds", 3)
    assert_same_scores(workspace.path / "fresh", workspace.path / "run")


def test_resume_keeps_rows_of_earlier_command(workspace):
    assert workspace.run_evaluate("run", "--methods", f"[{SHAP_SPEC}]") == 0
    assert workspace.run_evaluate("run", "--methods", "[centre]") == 0
    assert set(pd.read_csv("run/scores.csv")["method"]) == set(pd.read_csv("run/summary.csv")["method"])
    assert set(workspace.load_run("run").methods) == {"shap-mdp", "centre"}


def test_resume_recomputes_changed_options_and_images(workspace):
    assert workspace.run_evaluate("run", "--methods", f"[{SHAP_SPEC}]", "--metrics", "[]") == 0
    previous_maps = workspace.load_run("run").maps("a/0.png", "shap-mdp")
    workspace.add_image("a/0.png", seed=99)
    changed_options = ["--methods", "[{name: shap-mdp, max_evals: 20}]"]
    assert workspace.run_evaluate("run", *changed_options, "--metrics", "[]") == 0
    assert workspace.run_evaluate("fresh", *changed_options) == 0
    run = workspace.load_run("run")
    fresh_run = workspace.load_run("fresh")
    for sample_name in fresh_run.samples.index:
        assert_close_to_peak(run.maps(sample_name, "shap-mdp"), fresh_run.maps(sample_name, "shap-mdp"), 1e-4)
    assert not torch.allclose(run.maps("a/0.png", "shap-mdp"), previous_maps, atol=1e-5)
    assert len(list(run.path.glob("replaced/*/*/record.json"))) == 1


def test_resume_with_new_masks_recomputes_only_scores_that_read_them(workspace):
    def save_masks(row_count):
        for image_path in workspace.image_directory.glob("*/*.png"):
            mask_path = workspace.path / "masks" / image_path.relative_to(workspace.image_directory)
            mask_path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.arange(32 * 32).reshape(32, 32) < 32 * row_count).save(mask_path)

    method_options = ["--methods", f"[{SHAP_SPEC}]"]
    mask_options = [*method_options, "--metrics", "[log_odds, mass]", "--data.masks", "masks"]
    assert workspace.run_evaluate("run", *method_options, "--pictures", 2) == 0
    previous_costs = workspace.load_run("run").costs
    for row_count in (8, 20):
        save_masks(row_count)
        assert workspace.run_evaluate("run", *mask_options, "--pictures", 1) == 0
    assert workspace.load_run("run").costs.equals(previous_costs)
    assert len(list(workspace.path.glob("run/pictures/*"))) == 1
    all_metrics = "[{name: deletion, steps: 4}, log_odds, mass]"
    assert workspace.run_evaluate("fresh", *mask_options, "--metrics", all_metrics) == 0
    assert_same_scores(workspace.path / "fresh", workspace.path / "run")


def test_resume_rescores_changed_precomputed_maps(workspace):
    for image_path in workspace.image_directory.rglob("*.png"):
        np.save(image_path.with_suffix(".npy"), np.eye(24)[::-1] * np.arange(24))
    options = ["--methods", f"[{{name: maps, root: {workspace.image_directory}, label: external}}]"]
    assert workspace.run_evaluate("run", *options) == 0
    previous_scores = workspace.load_run("run").scores
    np.save(workspace.image_directory / "a" / "0.npy", -np.eye(24))
    assert workspace.run_evaluate("run", *options) == 0
    assert workspace.run_evaluate("fresh", *options) == 0
    is_changed = previous_scores["value"] != workspace.load_run("run").scores["value"]
    assert set(previous_scores["sample"][is_changed]) == {"a/0.png"}
    assert_same_scores(workspace.path / "fresh", workspace.path / "run")


def test_resume_rejects_changed_identity_and_leaves_run_unchanged(workspace):
    def resume_run(*extra_arguments, **init_args):
        return workspace.run_evaluate("run", "--methods", "[centre]", "--data.limit", 2, *extra_arguments, **init_args)

    assert resume_run() == 0
    contents = {path: path.read_bytes() for path in (workspace.path / "run").rglob("*") if path.is_file()}
    assert "mean: stored [0.5], current [0.4]" in resume_run("--model.mean", 0.4)
    assert "size: " in resume_run("--model.size", 28)
    assert "seed: stored 0, current 1" in resume_run("--seed", 1)
    assert "output: stored probability" in resume_run("--output", "logit")
    assert "the same weights give different logits" in resume_run(gain=2)
    workspace.add_image("../other_images/x.png", seed=0)
    assert "none of them is here" in resume_run("--data.root", "other_images")
    assert "'background': False" in resume_run("--background", "false")
    workspace.save_weights(seed=1)
    assert "weights: " in resume_run()
    assert "another model" in run_cli("train", "--out", "run")
    assert contents == {path: path.read_bytes() for path in contents}


def test_evaluate_does_not_overwrite_user_files(workspace):
    (workspace.path / "config.yaml").write_text("user content")
    assert "'config.yaml' would be overwritten" in workspace.run_evaluate(".")
    assert (workspace.path / "config.yaml").read_text() == "user content"


def test_evaluate_lists_failures_and_ranks_on_common_samples(workspace, capsys):
    (workspace.image_directory / "b" / "broken.jpg").write_bytes(b"\xff\xd8 not an image")
    failing_methods = "[{class_path: plugins.Brightness, fails_on: 3.png}, centre]"
    assert workspace.run_evaluate("run", "--methods", failing_methods) == 3
    run = workspace.load_run("run")
    assert run.failures[["sample", "method"]].to_numpy().tolist() == [["a/3.png", "Brightness"], ["b/broken.jpg", ""]]
    assert run.scores.groupby("method")["sample"].nunique().to_dict() == {"Brightness": 6, "centre": 7}
    assert all((ranking.table["n"] == 6).all() for ranking in compute_rankings(run))
    assert "Brightness failed on 1 sample." in collect_run_notes(run)
    assert "broken.jpg" in capsys.readouterr().out

    workspace.add_image("b/broken.jpg", seed=5)
    assert workspace.run_evaluate("run", "--methods", "[{class_path: plugins.Brightness}, centre]") == 0
    assert workspace.load_run("run").failures.empty


def test_evaluate_on_full_disk_exits_and_leaves_run_resumable(workspace, monkeypatch):
    call_counter = itertools.count()

    def fake_fsync(file_descriptor):
        if next(call_counter) >= 30:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fake_fsync)
        assert "No space left on device" in workspace.run_evaluate("run")
    assert 0 < len(workspace.load_run("run").samples) < 7
    assert not list((workspace.path / "run").rglob("*.part"))
    assert run_cli("report", "run") == 0
    assert "The run is unfinished" in (workspace.path / "run" / "report.html").read_text()
    assert workspace.run_evaluate("run") == 0
    assert workspace.run_evaluate("uninterrupted") == 0
    assert_same_scores(workspace.path / "uninterrupted", workspace.path / "run")


def test_stored_config_repeats_run_in_new_directory(workspace):
    assert workspace.run_evaluate("run", "--seed", 3, "--target", "[a, 2]", "--data.limit", 3) == 0
    assert run_cli("evaluate", "--config", "run/config.yaml") == 0
    run_directories = list((workspace.path / "runs").iterdir())
    assert len(run_directories) == 1
    assert_same_scores(workspace.path / "run", run_directories[0])
    assert set(workspace.load_run("run").scores["target"]) == {"a", "c"}


@pytest.mark.parametrize("file_name", ["=SUM(A1).png", "@x.png", "-1+2.png"])
def test_csv_files_escape_spreadsheet_formulas(workspace, file_name):
    workspace.add_image(f"flat/{file_name}", seed=0)
    options = ["--data.root", workspace.image_directory / "flat", "--methods", "[{name: centre, label: '=A1'}]"]
    assert workspace.run_evaluate("run", *options) == 0
    scores = pd.read_csv("run/scores.csv")
    assert set(scores["sample"]) == {f"'{file_name}"}
    assert set(scores["method"]) == set(pd.read_csv("run/summary.csv")["method"]) == {"'=A1"}
    assert scores["value"].dtype == float
    assert list(workspace.load_run("run").samples.index) == [file_name]
