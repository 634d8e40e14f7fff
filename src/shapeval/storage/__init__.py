"""The stored format of a run: its schema, its writers and its reader."""

from shapeval.storage import file_names
from shapeval.storage.atomic_io import read_json, read_tensors, write_bytes_atomic, write_json, write_tensors
from shapeval.storage.identity import diff_identities, diff_probes
from shapeval.storage.reader import Run
from shapeval.storage.run_directory import RunDirectory, create_run_directory
from shapeval.storage.sample_directory import SampleDirectory, archive_stale_results
from shapeval.storage.schema import (
    FORMAT_VERSION,
    BackendEntry,
    Manifest,
    MapEntry,
    MethodEntry,
    MetricEntry,
    Probe,
    ReferenceEntry,
    RequestedWork,
    SampleRecord,
    ScoreEntry,
    ScoreLocation,
    TrainingEntry,
    make_score_key,
)

__all__ = [
    "FORMAT_VERSION",
    "BackendEntry",
    "Manifest",
    "MapEntry",
    "MethodEntry",
    "MetricEntry",
    "Probe",
    "ReferenceEntry",
    "RequestedWork",
    "Run",
    "RunDirectory",
    "SampleDirectory",
    "SampleRecord",
    "ScoreEntry",
    "ScoreLocation",
    "TrainingEntry",
    "archive_stale_results",
    "create_run_directory",
    "diff_identities",
    "diff_probes",
    "file_names",
    "make_score_key",
    "read_json",
    "read_tensors",
    "write_bytes_atomic",
    "write_json",
    "write_tensors",
]
