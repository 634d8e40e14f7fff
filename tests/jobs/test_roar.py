"""ROAR and KAR."""

import numpy as np
import pandas as pd
import pytest
import torch
from cli_helpers import FAST_OPTIONS, run_cli
from scipy.stats import spearmanr

from shapeval.jobs import roar
from shapeval.jobs.roar_summary import compute_gains, correlate_rankings, read_oriented_scores


def test_masks_remove_or_keep_top_pixels():
    ranks = roar.rank_pixels(torch.tensor([[[3.0, -9.0, 5.0, 0.0]]]), seed=0)[0]
    assert roar.build_removal_mask(ranks, "roar", 0.5).tolist() == [[True, False, True, False]]
    assert roar.build_removal_mask(ranks, "kar", 0.25).tolist() == [[True, True, False, True]]


def test_tied_pixels_are_ranked_differently_in_each_image():
    ranks = roar.rank_pixels(torch.zeros(200, 2, 2), seed=0)
    assert ranks.float().mean(0).flatten().tolist() == pytest.approx([1.5] * 4, abs=0.25)


def test_gain_is_advantage_over_random_in_both_modes():
    accuracies = {
        ("roar", "good"): [0.6, 0.5],
        ("roar", "random"): [0.9, 0.8],
        ("kar", "random"): [0.6, 0.7],
        ("kar", "good"): [0.7, 0.9],
    }
    table = pd.DataFrame(
        {"method": method, "fill": "mean", "mode": mode, "fraction": index, "seed": 0, "accuracy": accuracy}
        for (mode, method), values in accuracies.items()
        for index, accuracy in enumerate(values)
    )
    expected = {("roar", "mean", "good"): 0.3, ("kar", "mean", "good"): 0.15}
    assert compute_gains(table)[0].to_dict() == pytest.approx(expected)


def test_rank_correlation_equals_scipy_and_interval_reflects_noise():
    generator = np.random.default_rng(0)
    first, second = (pd.DataFrame(generator.normal(size=(7, count))) for count in (5, 30))
    correlation, low, high = correlate_rankings(first[::-1], second)
    assert correlation == pytest.approx(spearmanr(first.mean(axis=1), second.mean(axis=1)).statistic)
    assert low < 0 < high
    offsets = 100 * np.arange(7)[:, None]
    assert correlate_rankings(first + offsets, second - offsets) == pytest.approx((-1, -1, -1))


def test_roar_finds_that_true_cells_suffice_and_resumes(workspace, monkeypatch, capsys):
    options = ["--config", "roar", "--data.name", "saturated", "--data.samples", 100, "--data.limit", 3, "--out", "run"]
    options += ["--trainer.max_epochs", 1, "--trainer.enable_progress_bar", "false", *FAST_OPTIONS]
    options += ["--roar", "{fractions: [0.1], modes: [kar], fills: [mean], seeds: 2}", "--metrics", "[residual]"]
    options += ["--methods", "[gradient, gradcam, guided-backprop, random]"]
    assert run_cli("train", *options) == 0
    assert "Rank correlation with retraining" in capsys.readouterr().out
    accuracies = pd.read_csv("run/roar/accuracies.csv")
    means = accuracies.groupby("method")["accuracy"].mean()
    assert means["ground-truth"] > max(0.8, means["random"] + 0.1)
    scores = read_oriented_scores(workspace.load_run("run"))["residual"]
    assert set(scores.index) == {"gradient", "gradcam", "guided-backprop"}
    assert (scores < 0).all(axis=None)

    monkeypatch.delattr(roar, "retrain_classifier")
    assert run_cli("train", *options) == 0
    pd.testing.assert_frame_equal(pd.read_csv("run/roar/accuracies.csv"), accuracies)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--methods", "[gradient]"], "needs the control 'random'"),
        (["--target", "[0, 1]"], "needs one map per image"),
        (["--roar.fractions", "[1.5]"], "option 'fractions'"),
        (["--roar.fills", "[raod]"], "Did you mean road"),
    ],
)
def test_roar_rejects_invalid_input_before_training(workspace, arguments, message):
    assert message in run_cli("train", "--config", "roar", "--data.samples", 20, "--out", "run", *arguments)
    assert not (workspace.path / "run").exists()
