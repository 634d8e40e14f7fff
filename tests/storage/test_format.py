"""Runs and checkpoints of each released format still open. Never regenerate the fixtures."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from cli_helpers import run_cli

import shapeval
from shapeval.storage import FORMAT_VERSION, RunDirectory, SampleDirectory, read_json

FIXTURE_PATHS = sorted((Path(__file__).parents[1] / "fixtures").glob("format-*"))


@pytest.fixture(params=FIXTURE_PATHS, ids=lambda path: path.name)
def run_path(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "run")


def test_fixture_exists_for_current_format():
    assert FIXTURE_PATHS[-1].name == f"format-{FORMAT_VERSION}"


def test_load_run_reads_fixture(run_path):
    run = shapeval.load_run(run_path)
    pd.testing.assert_frame_equal(run.scores, pd.read_csv(run_path / "scores.csv"))
    for sample in run.requested_samples:
        truth = run.truth(sample)
        maps = run.maps(sample, "shap-mdp")
        residual = (truth - maps / maps.abs().max()).abs().mean()
        recorded = run.scores.set_index(["sample", "method", "metric"]).loc[(sample, "shap-mdp", "residual"), "value"]
        assert float(residual) == pytest.approx(recorded.item(), abs=1e-6)
    assert set(run.curves()) == {"deletion", "insertion"}
    assert run_cli("report", run_path) == 0


def test_schema_round_trips_fixture_json(run_path):
    manifest = RunDirectory(run_path).read_manifest()
    assert manifest.to_json() == read_json(run_path / "manifest.json")
    assert manifest.requested.samples
    for sample in manifest.requested.samples:
        directory = SampleDirectory(run_path, sample)
        assert directory.read_record().to_json() == read_json(directory.record_path)


def test_checkpoint_reproduces_recorded_predictions(run_path):
    run = shapeval.load_run(run_path)
    classifier = shapeval.load(run_path / "checkpoints" / "best.ckpt")
    for sample, row in run.samples.iterrows():
        confidence, predicted = classifier(run.image(sample)[None, :1])[0].max(0)
        assert classifier.classes.names[predicted] == row["prediction"]
        assert float(confidence) == pytest.approx(row["confidence"], abs=1e-5)


def test_resume_reuses_fixture_results(run_path):
    initial_costs = shapeval.load_run(run_path).costs
    options = ["--methods", "[{name: shap-mdp, max_evals: 20}, centre]", "--out", run_path]
    assert run_cli("train", "--config", run_path / "config.yaml", *options) == 0
    final_costs = shapeval.load_run(run_path).costs
    assert len(initial_costs.merge(final_costs)) == len(initial_costs) < len(final_costs)


def test_load_run_rejects_newer_format(run_path):
    manifest = run_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format": ', '"format": 9', 1))
    with pytest.raises(shapeval.ShapevalError, match="newer shapeval"):
        shapeval.load_run(run_path)
