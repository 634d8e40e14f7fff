import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from run_builders import METRICS, PROBE, build_run, make_identity, make_method_entries

from shapeval import ShapevalError, load_run
from shapeval.reference import Reference
from shapeval.storage import (
    BackendEntry,
    Probe,
    RunDirectory,
    SampleDirectory,
    SampleRecord,
    read_json,
    read_tensors,
    run_directory,
    write_json,
)


@pytest.fixture
def directory(tmp_path):
    with RunDirectory(tmp_path / "run").open_exclusive() as directory:
        yield directory


def register_plan(directory, methods=("corner",), probe=PROBE, colour=0.5, trained=False, **identity):
    metrics = {"delta_f of mdp": METRICS["delta_f of mdp"]}
    reference = Reference(torch.tensor([colour]))
    directory.register_plan(
        make_method_entries(methods), metrics, make_identity(**identity), probe, reference, ["a"], trained
    )


def test_storage_imports_no_explainer_metric_or_lightning():
    script = "import sys, shapeval.storage; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert modules.isdisjoint({"shapeval.explainers", "shapeval.metrics", "shapeval.query", "lightning"})


def test_open_exclusive_rejects_second_job_until_released(tmp_path, monkeypatch):
    monkeypatch.setattr(run_directory, "LOCK_TIMEOUT_SECONDS", 0)
    first_job = RunDirectory(tmp_path)
    second_job = RunDirectory(tmp_path)
    for lock in (first_job.open_exclusive(), first_job.acquire_rank_lock(1)):
        with lock, pytest.raises(ShapevalError, match="in use by another job"), second_job.open_exclusive():
            pass
    run_id = first_job.read_manifest().id
    with second_job.open_exclusive():
        assert second_job.read_manifest().id == run_id


def test_manifest_omits_optional_keys_without_value(directory):
    path = directory.path / "manifest.json"
    assert list(read_json(path)) == ["format", "id", "methods", "metrics", "asked"]
    register_plan(directory)
    backend = BackendEntry(name="eager", precision="fp32", device="cpu", fallback_reason=None)
    directory.update_manifest(backends=[backend], test_accuracy=None)
    content = read_json(path)
    assert content["backends"] == [{"name": "eager", "precision": "fp32", "device": "cpu"}]
    assert list(content["methods"]["corner"]) == ["key", "control", "options", "precision"]
    assert content.keys().isdisjoint({"test_accuracy", "training", "listing"})


def test_update_manifest_keeps_unknown_keys_and_rejects_unknown_fields(directory):
    path = directory.path / "manifest.json"
    write_json(path, read_json(path) | {"comment": "kept"})
    directory.update_manifest(finished=True)
    assert read_json(path)["comment"] == "kept"
    with pytest.raises(TypeError, match="finnished"):
        directory.update_manifest(finnished=True)


def test_register_plan_keeps_earlier_methods_and_archives_changed_reference(directory):
    register_plan(directory, ["corner"], colour=0.25)
    register_plan(directory, ["random"], colour=0.75)
    manifest = directory.read_manifest()
    assert list(manifest.methods) == ["random", "corner"]
    assert manifest.requested.methods == ["random", "mdp"]
    assert directory.read_reference().colour.tolist() == [0.75]
    [archived_path] = directory.path.glob("replaced/*/reference.safetensors")
    assert read_tensors(archived_path)["colour"].tolist() == [0.25]


def test_register_plan_rejects_different_identity_or_probe(directory):
    register_plan(directory)
    with pytest.raises(ShapevalError, match="seed: stored 0, current 1"):
        register_plan(directory, seed=1)
    with pytest.raises(ShapevalError, match="same weights give different logits"):
        register_plan(directory, probe=Probe(shape=PROBE.shape, logits=[0.25, 0.76]))
    with pytest.raises(ShapevalError, match="another model"):
        directory.register_training({"lr": 0.1}, make_identity())


def test_register_plan_archives_samples_of_retrained_weights(directory):
    register_plan(directory)
    SampleDirectory(directory.path, "a").write_record(SampleRecord(name="a"))
    register_plan(directory, weights="1", trained=True)
    assert load_run(directory.path).samples.empty
    assert len(list(directory.path.glob("replaced/*/samples/*/record.json"))) == 1


def test_register_plan_skips_version_of_missing_library(directory, monkeypatch):
    monkeypatch.setattr(run_directory, "RECORDED_LIBRARIES", ("torch", "not-an-installed-library"))
    register_plan(directory)
    assert list(directory.read_manifest().versions) == ["python", "torch"]


def test_record_round_trips_undecodable_file_name(tmp_path):
    record = SampleRecord(name="caf\udce9.jpg", error="Cannot read 'caf\udce9.jpg'.")
    SampleDirectory(tmp_path, record.name).write_record(record)
    assert SampleDirectory(tmp_path, record.name).read_record() == record


@pytest.mark.parametrize("content", ["{", json.dumps({"name": "a", "targets": "cat"})])
def test_load_run_lists_corrupt_record_as_failure(directory, content):
    register_plan(directory)
    sample_directory = SampleDirectory(directory.path, "a")
    sample_directory.path.mkdir(parents=True)
    sample_directory.record_path.write_text(content)
    [failure] = load_run(directory.path).failures.itertuples()
    assert failure.sample == "a"
    assert "record.json' is corrupt" in failure.error


def test_write_json_is_atomic_across_threads(tmp_path):
    path = tmp_path / "values.json"

    def write_and_read(value):
        write_json(path, [value] * 10_000)
        return len(set(read_json(path)))

    with ThreadPoolExecutor(4) as executor:
        assert set(executor.map(write_and_read, range(20))) == {1}
    assert list(tmp_path.iterdir()) == [path]


def test_curves_average_complete_samples_without_reading_records(tmp_path, monkeypatch):
    run = build_run(tmp_path / "run")
    key = next(key for method, metric, key in run.manifest.list_score_locations() if metric == "deletion")
    complete_samples = [sample for sample in run.samples.index if sample != "07.jpg"]
    sample_curves = [run.record(sample).scores[key].curves["deletion"] for sample in complete_samples]
    subset_curve = run.curves(complete_samples[:2])["deletion"]["corner"]
    np.testing.assert_allclose(subset_curve, np.mean(sample_curves[:2], axis=(0, 1)))
    monkeypatch.delattr(SampleDirectory, "read_record")
    np.testing.assert_allclose(run.curves()["deletion"]["corner"], np.mean(sample_curves, axis=(0, 1)))
