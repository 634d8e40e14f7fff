"""The run directory: its locks, its manifest, and the checks that keep different runs apart."""

import os
import platform
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from filelock import FileLock, Timeout

from shapeval.errors import ShapevalError
from shapeval.reference import Reference
from shapeval.storage import file_names
from shapeval.storage.atomic_io import read_json, read_tensors, write_json, write_tensors
from shapeval.storage.identity import diff_identities, diff_probes, hash_reference
from shapeval.storage.sample_directory import archive_stale_results
from shapeval.storage.schema import (
    FORMAT_VERSION,
    Manifest,
    MethodEntry,
    MetricEntry,
    Probe,
    ReferenceEntry,
    RequestedWork,
)

LOCK_TIMEOUT_SECONDS = 15
"""How long to wait for the remaining ranks of a killed job to exit and release their locks."""
RECORDED_LIBRARIES = (
    "shapeval",
    "torch",
    "torchvision",
    "timm",
    "lightning",
    "onnxruntime",
    "captum",
    "shap",
    "pillow",
)

Entry = TypeVar("Entry")


def create_run_directory() -> Path:
    """Create a uniquely named, timestamped directory under ``runs/`` and return its relative path."""
    parent = Path(file_names.DEFAULT_RUNS_DIRECTORY)
    parent.mkdir(exist_ok=True)
    path = Path(tempfile.mkdtemp(prefix=f"{datetime.now():%Y-%m-%d_%H-%M-%S}_", dir=parent))
    path.chmod(parent.stat().st_mode)
    return parent / path.name


class RunDirectory:
    """Access the files that all samples of a run share. Only the holder of :meth:`open_exclusive` may write them.

    Args:
        path: the run directory. The constructor does not access it.

    Example:
        >>> with tempfile.TemporaryDirectory() as path, RunDirectory(Path(path)).open_exclusive() as run_directory:
        ...     run_directory.update_manifest(finished=True)
        ...     run_directory.read_manifest().finished
        True
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def runtime_directory(self) -> Path:
        """The directory of a running job's lock and progress files."""
        return self.path / file_names.RUNTIME_DIRECTORY

    @contextmanager
    def open_exclusive(self) -> Iterator[Self]:
        """Create or reopen the run, and hold the lock of rank 0 inside the ``with`` block.

        Raises:
            ShapevalError: another job uses the run, the run has a newer format, or ``path`` is not a run and
                holds files that a run would overwrite.
        """
        self._check_no_files_overwritten()
        self.runtime_directory.mkdir(parents=True, exist_ok=True)
        with self.acquire_rank_lock(0):
            for lock_path in self.runtime_directory.glob(f"*{file_names.LOCK_SUFFIX}"):
                if lock_path != self._get_lock_path(0):
                    self._acquire_lock(lock_path, LOCK_TIMEOUT_SECONDS).close()
            if self._has_lost_manifest():  # Nothing shows which model and data the results belong to.
                names = {file_names.MANIFEST_FILE, *file_names.OUTPUT_NAMES} - {file_names.ARCHIVE_DIRECTORY}
                archive_stale_results(self.path, *(self.path / name for name in names))
            if not (self.path / file_names.MANIFEST_FILE).exists():
                requested = RequestedWork(methods=[], metrics=[], samples=[])
                self._write_manifest(
                    Manifest(format=FORMAT_VERSION, id=uuid.uuid4().hex, methods={}, metrics={}, requested=requested)
                )
            yield self

    @contextmanager
    def acquire_rank_lock(self, rank: int) -> Iterator[None]:
        """Mark the run as in use by ``rank`` inside the ``with`` block. The lock is released if the process dies.

        :meth:`open_exclusive` already holds the lock of rank 0.

        Raises:
            ShapevalError: another job holds the lock.
        """
        with self._acquire_lock(self._get_lock_path(rank), timeout=0):
            yield

    def read_manifest(self) -> Manifest:
        """Read and validate ``manifest.json``.

        Raises:
            ShapevalError: the manifest is missing or corrupt, or has a newer format.
        """
        path = self.path / file_names.MANIFEST_FILE
        content = read_json(path) if path.is_file() else None
        if not isinstance(content, dict) or not isinstance(content.get("format"), int):
            raise ShapevalError(f"'{self.path}' is not a run directory: it has no {path.name} written by shapeval.")
        if content["format"] > FORMAT_VERSION:
            raise ShapevalError(
                f"'{self.path}' was written by a newer shapeval: it has format={content['format']}, and this version "
                f"reads up to format={FORMAT_VERSION}. Upgrade shapeval to read it."
            )
        return Manifest.from_json(content, path)

    def update_manifest(self, **fields: Any) -> None:
        """Replace the given ``fields`` of the stored :class:`Manifest`.

        Raises:
            TypeError: a keyword is not a field of the manifest.
        """
        unknown_fields = fields.keys() - Manifest.model_fields.keys()
        if unknown_fields:
            raise TypeError(f"Expected fields of Manifest, but got {sorted(unknown_fields)}.")
        manifest = self.read_manifest()
        stored_fields = {name: value for name, value in manifest if name in manifest.model_fields_set}
        self._write_manifest(Manifest.model_validate(stored_fields | fields))

    def read_reference(self) -> Reference | None:
        """Read the stored reference set, or return None if it is missing or corrupt. Only version 0.1 stored images."""
        try:
            tensors = read_tensors(self.path / file_names.REFERENCE_FILE)
        except (FileNotFoundError, ShapevalError):
            return None
        images = tensors["images"] / 255 if "images" in tensors else None
        return Reference(tensors["colour"], images, int(tensors["cell"]))

    def describe_reference(self, reference: Reference, sources: Sequence[str] = ()) -> ReferenceEntry:
        """Compare ``reference``, whose image names have the hashes ``sources``, with that of the run's first job."""
        manifest = self.read_manifest()
        current_hash = hash_reference(reference)
        initial_hash = current_hash
        if manifest.reference is not None:
            initial_hash = manifest.reference.initial_hash
        elif manifest.identity is not None:
            stored = self.read_reference()
            if stored is None:
                initial_hash = "unknown"
            elif hash_reference(stored, is_quantized=True) != hash_reference(reference, is_quantized=True):
                initial_hash = hash_reference(stored)
        return ReferenceEntry(hash=current_hash, initial_hash=initial_hash, sources=list(sources))

    def register_training(self, recipe: dict[str, Any], identity: dict[str, Any]) -> None:
        """Record that the model is trained in this run.

        Args:
            recipe: everything that the trained weights depend on.
            identity: the identity of the evaluation that follows. It is checked now, apart from ``weights``, so
                that a mismatch is reported before training.

        Raises:
            ShapevalError: the run evaluates another model, or has a different recipe or identity.
        """
        manifest = self.read_manifest()
        if manifest.training is not None:
            self.raise_on_mismatch(diff_identities(manifest.training, recipe))
        elif manifest.identity is not None:
            raise ShapevalError(
                f"'{self.path}' holds the evaluation of another model. Set --out to a new directory for training."
            )
        if manifest.identity is not None:
            self.raise_on_mismatch(diff_identities(manifest.identity | {"weights": identity["weights"]}, identity))
        self.update_manifest(training=recipe)

    def register_plan(
        self,
        methods: dict[str, MethodEntry],
        metrics: dict[str, MetricEntry],
        identity: dict[str, Any],
        probe: Probe,
        reference: Reference,
        samples: list[str],
        trained: bool = False,
        reference_entry: ReferenceEntry | None = None,
        model_code_hash: str | None = None,
        until_decided: bool = False,
        margin: float | None = None,
    ) -> None:
        """Add a job's methods and metrics to the manifest, and mark the run as unfinished.

        Args:
            methods: the methods by label. Stored methods with other labels are kept.
            metrics: the metrics by label. Stored metrics with other labels are kept.
            identity: the model, data and settings that the results depend on.
            probe: the model's output on fixed noise.
            reference: the reference set. Its colour and cell size are stored, but not its images.
            samples: the names of the samples to evaluate.
            trained: whether the model was trained in this run. If so, results for earlier weights are archived.
            reference_entry: the result of :meth:`describe_reference`.
            model_code_hash: the hash of the model's code. If the stored one differs, all results are archived.
            until_decided: whether the job stops as soon as the recommendation is decided.
            margin: the recommendation's relative margin.

        Raises:
            ShapevalError: ``identity`` or ``probe`` differs from the stored one.
        """
        manifest = self.read_manifest()
        if manifest.identity is not None:
            differences = diff_identities(manifest.identity, identity)
            is_retrained = trained and list(differences) == ["weights"]
            if not is_retrained:
                self.raise_on_mismatch(differences or diff_probes(manifest.probe or probe, probe))
            if is_retrained or manifest.model_code_hash not in (None, model_code_hash):
                archive_stale_results(self.path, self.path / file_names.SAMPLES_DIRECTORY)

        subjects = [metric.subject for metric in metrics.values() if metric.subject]
        self.update_manifest(
            methods=_merge_entries(methods, manifest.methods),
            metrics=_merge_entries(metrics, manifest.metrics),
            requested=RequestedWork(
                methods=[*methods, *subjects],
                metrics=list(metrics),
                samples=samples,
                until_decided=until_decided or None,
                margin=margin,
            ),
            identity=identity,
            probe=probe,
            versions=_collect_library_versions(),
            finished=False,
            reference=reference_entry,
            model_code_hash=model_code_hash,
        )
        self._write_reference(reference)

    def raise_on_mismatch(self, differences: Mapping[str, str]) -> None:
        """Reject the job if there are ``differences``, which are descriptions by setting name.

        Raises:
            ShapevalError: ``differences`` is not empty.
        """
        if differences:
            details = "; ".join(f"{key}: {description}" for key, description in differences.items())
            raise ShapevalError(f"'{self.path}' belongs to another run ({details}). Set --out to another directory.")

    def _check_no_files_overwritten(self) -> None:
        if self.path.is_file():
            raise ShapevalError(f"'{self.path}' is a file. Set --out to a directory.")
        if self._has_lost_manifest():
            return
        if (self.path / file_names.MANIFEST_FILE).exists():
            self.read_manifest()  # Raises if the file is not a manifest.
            return
        for name in file_names.OUTPUT_NAMES:
            if os.path.lexists(self.path / name):
                raise ShapevalError(
                    f"'{self.path}' is not a run directory, and its '{name}' would be overwritten. "
                    "Set --out to another directory."
                )

    def _has_lost_manifest(self) -> bool:
        """Return whether the directory holds a run's results, but its manifest is missing or is not valid JSON."""
        with suppress(FileNotFoundError, ShapevalError):
            read_json(self.path / file_names.MANIFEST_FILE)
            return False
        records = self.path.glob(f"{file_names.SAMPLES_DIRECTORY}/*/{file_names.RECORD_FILE}")
        return (self.path / file_names.REFERENCE_FILE).is_file() and any(records)

    def _get_lock_path(self, rank: int) -> Path:
        return self.runtime_directory / f"{rank}{file_names.LOCK_SUFFIX}"

    def _acquire_lock(self, lock_path: Path, timeout: float) -> ExitStack:
        """Acquire a file lock. Closing the returned stack releases it."""
        stack = ExitStack()
        try:
            stack.enter_context(FileLock(lock_path, timeout=timeout, thread_local=False))
        except Timeout:
            raise ShapevalError(
                f"'{self.path}' is in use by another job. Wait for it to end, or set --out to another directory."
            ) from None
        return stack

    def _write_reference(self, reference: Reference) -> None:
        path = self.path / file_names.REFERENCE_FILE
        stored = self.read_reference()
        if stored is None or stored.cell != reference.cell or not stored.colour.equal(reference.colour.cpu()):
            archive_stale_results(self.path, path)
            write_tensors(path, {"colour": reference.colour, "cell": torch.tensor(reference.cell)})

    def _write_manifest(self, manifest: Manifest) -> None:
        write_json(self.path / file_names.MANIFEST_FILE, manifest.to_json(), indent=1)


def _merge_entries(current: dict[str, Entry], stored: dict[str, Entry]) -> dict[str, Entry]:
    """Return the ``current`` entries, followed by the ``stored`` entries that have other labels."""
    return current | {label: entry for label, entry in stored.items() if label not in current}


def _collect_library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in RECORDED_LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
