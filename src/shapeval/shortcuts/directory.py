"""The output directory of a search. It has a run's manifest and locks, and an identity that no evaluation matches."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shapeval.classifier.network import make_probe_input
from shapeval.errors import ShapevalError
from shapeval.evaluation.dependencies import hash_model_code
from shapeval.hashing import hash_json, hash_weights
from shapeval.shortcuts.search import ShortcutSearch
from shapeval.storage import Probe, RunDirectory, diff_identities, diff_probes, file_names
from shapeval.storage.schema import SEARCH_JOB_NAME

SEARCH_VERSION = 1
"""Increment it when a stage computes or stores something else. Stored tasks are then computed again."""
CANDIDATES_FILE = "candidates.csv"
EVIDENCE_FILE = "evidence.csv"
PAGE_FILE = "shortcuts.html"
TASKS_DIRECTORY = "tasks"
RESULT_FILES = (CANDIDATES_FILE, EVIDENCE_FILE, PAGE_FILE, file_names.FAILURES_FILE)


@contextmanager
def open_search_directory(path: Path) -> Iterator[RunDirectory]:
    """Create or reopen the directory, and hold its lock inside the ``with`` block.

    Raises:
        ShapevalError: If it is in use, belongs to another kind of job, or holds files that a search would overwrite.
    """
    run_directory = RunDirectory(path)
    _check_ownership(run_directory)  # Opening an evaluation that has lost its manifest would archive its results.
    with run_directory.open_exclusive():
        _check_ownership(run_directory)  # Another job may have run in between.
        yield run_directory


def register_search(run_directory: RunDirectory, search: ShortcutSearch) -> str:
    """Record the model and the settings in the manifest, and return the hash under which tasks are stored.

    Raises:
        ShapevalError: If the directory holds a search with another model or other settings.
    """
    classifier = search.classifier
    identity = {
        "job": SEARCH_JOB_NAME,
        "model": classifier.name,
        "weights": hash_weights(classifier.network),
        "preprocessing": hash_json(vars(classifier.preprocessing)),
        "head": classifier.head,
        "class_names": hash_json(search.class_names),
        "layer": search.extractor.layer.name,
        "seed": search.data.seed,
    }
    image = search.predictor.example_image
    probe = Probe(shape=list(image.shape), logits=classifier.compute_logits(make_probe_input(image[None]))[0].tolist())
    manifest = run_directory.read_manifest()
    if manifest.identity is not None:
        differences = diff_identities(manifest.identity, identity)
        run_directory.raise_on_mismatch(differences or diff_probes(manifest.probe or probe, probe))
    run_directory.update_manifest(identity=identity, probe=probe, finished=False)
    (run_directory.path / TASKS_DIRECTORY).mkdir(exist_ok=True)
    return hash_json(SEARCH_VERSION, identity, hash_model_code(classifier.network.model))


def _check_ownership(run_directory: RunDirectory) -> None:
    path = run_directory.path
    if (path / file_names.MANIFEST_FILE).exists():
        manifest = run_directory.read_manifest()
        if manifest.is_search:
            return
        if manifest.identity is not None or manifest.training is not None:
            raise ShapevalError(f"'{path}' holds an evaluation or a training run. Set --out to another directory.")
    for name in (*RESULT_FILES, TASKS_DIRECTORY, *file_names.OUTPUT_NAMES):
        if os.path.lexists(path / name):
            raise ShapevalError(
                f"'{path}' is not the directory of a shortcut search, but has '{name}'. Set --out to another directory."
            )
