"""The files of one sample in a run."""

import io
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pydantic import ValidationError
from torch import Tensor

from shapeval.errors import ShapevalError, summarize_error
from shapeval.hashing import hash_json
from shapeval.sample import Sample
from shapeval.storage.atomic_io import (
    is_tensor_file_complete,
    read_json,
    read_tensors,
    write_bytes_atomic,
    write_json,
    write_tensors,
)
from shapeval.storage.file_names import (
    ANNOTATIONS_FILE,
    ARCHIVE_DIRECTORY,
    IMAGE_FILE,
    MAP_SUFFIX,
    OVERVIEW_FILE,
    RECORD_FILE,
    SAMPLES_DIRECTORY,
)
from shapeval.storage.schema import SampleRecord

PNG_TRAILER = b"IEND\xaeB`\x82"


class SampleDirectory:
    """Read and write one sample's record, image, annotations and maps. The first write creates the directory.

    Args:
        run_path: the run directory.
        sample_name: any string. The directory is named by its hash, which is valid on every file system.

    Attributes:
        path: the sample directory.
        record_path: the sample's ``record.json``.
    """

    def __init__(self, run_path: Path, sample_name: str) -> None:
        self.path = run_path / SAMPLES_DIRECTORY / hash_json(sample_name)
        self.record_path = self.path / RECORD_FILE

    def read_record(self) -> SampleRecord | None:
        """Read the record, or return None if the sample has none."""
        return _read_record_file(self.record_path) if self.record_path.is_file() else None

    def write_record(self, record: SampleRecord) -> None:
        """Replace the record. Write the files that it lists first."""
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self.record_path, record.to_json())

    def write_sample(self, sample: Sample) -> None:
        """Store the greyscale or RGB image and its overview as 8-bit PNG, and replace the mask and the ground truth."""
        self.path.mkdir(parents=True, exist_ok=True)
        _write_png(self.path / IMAGE_FILE, (sample.image * 255).round().byte())
        if sample.overview is not None:
            _write_png(self.path / OVERVIEW_FILE, sample.overview)
        annotations = {"mask": sample.mask, "truth": sample.truth}
        tensors = {name: tensor for name, tensor in annotations.items() if tensor is not None}
        if tensors:
            write_tensors(self.path / ANNOTATIONS_FILE, tensors)
        else:
            (self.path / ANNOTATIONS_FILE).unlink(missing_ok=True)

    def list_damaged_inputs(self, sample: Sample) -> list[Path]:
        """List the files of :meth:`write_sample` that are missing or truncated, without decoding them."""
        paths = [] if _is_png_complete(self.path / IMAGE_FILE) else [self.path / IMAGE_FILE]
        has_annotations = sample.mask is not None or sample.truth is not None
        if has_annotations and not is_tensor_file_complete(self.path / ANNOTATIONS_FILE):
            paths.append(self.path / ANNOTATIONS_FILE)
        return paths

    def read_overview(self) -> Tensor | None:
        """Read the whole photo with the crop marked, if the crop drops much of it."""
        return self.read_image(OVERVIEW_FILE) if _is_png_complete(self.path / OVERVIEW_FILE) else None

    def read_image(self, file_name: str = IMAGE_FILE) -> Tensor:
        """Read the image as ``(3, H, W)`` in [0, 1].

        Raises:
            ShapevalError: the file is missing or corrupt.
        """
        path = self.path / file_name
        try:
            with Image.open(path, formats=["PNG"]) as image:
                pixels = np.array(image.convert("RGB"))
        except Exception as error:  # Pillow's decoders raise many exception types on corrupt files.
            raise ShapevalError(f"Cannot read the image '{path}': {summarize_error(error)}") from error
        return torch.from_numpy(pixels).permute(2, 0, 1).contiguous() / 255

    def read_annotations(self) -> dict[str, Tensor]:
        """Read those of ``mask`` and ``truth`` that the sample has."""
        path = self.path / ANNOTATIONS_FILE
        return read_tensors(path) if path.is_file() else {}

    def get_map_path(self, key: str) -> Path:
        """Return the path of the maps of the method with this ``key``."""
        return self.path / f"{key}{MAP_SUFFIX}"

    def write_maps(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        """Store a method's ``tensors``: the maps under ``values``, and any extra outputs."""
        self.path.mkdir(parents=True, exist_ok=True)
        write_tensors(self.get_map_path(key), tensors)

    def read_maps(self, key: str) -> dict[str, Tensor]:
        """Read the tensors that :meth:`write_maps` stored under ``key``."""
        return read_tensors(self.get_map_path(key))


def read_all_records(run_path: Path, sample_names: Iterable[str]) -> Iterator[SampleRecord]:
    """Yield the record of every sample in the run, one at a time and in a reproducible order.

    A corrupt record is replaced by one with an ``error``. Its name is looked up in ``sample_names``.
    """
    names_by_hash = {hash_json(name): name for name in sample_names}
    for path in sorted(run_path.glob(f"{SAMPLES_DIRECTORY}/*/{RECORD_FILE}"), key=str):
        try:
            yield _read_record_file(path)
        except ShapevalError:
            yield SampleRecord(
                name=names_by_hash.get(path.parent.name, path.parent.name),
                error=f"'{path.relative_to(run_path).as_posix()}' is corrupt. Resume the run to recompute it.",
            )


def archive_stale_results(run_path: Path, *paths: Path) -> None:
    """Move those ``paths`` that exist into a new subdirectory of the run's ``replaced/``. Results are never deleted."""
    existing_paths = [path for path in paths if path.exists()]
    if existing_paths:
        (run_path / ARCHIVE_DIRECTORY).mkdir(exist_ok=True)
        archive_directory = Path(tempfile.mkdtemp(dir=run_path / ARCHIVE_DIRECTORY))
        for path in existing_paths:
            path.rename(archive_directory / path.name)


def _write_png(path: Path, pixels: Tensor) -> None:
    buffer = io.BytesIO()
    Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy()).save(buffer, "PNG", compress_level=1)
    write_bytes_atomic(path, buffer.getvalue())


def _is_png_complete(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            file.seek(-len(PNG_TRAILER), os.SEEK_END)
            return file.read() == PNG_TRAILER
    except OSError:
        return False


def _read_record_file(path: Path) -> SampleRecord:
    try:
        return SampleRecord.model_validate_json(path.read_bytes())
    except ValidationError:  # The slower parser accepts a file name's lone surrogates, and raises the clearer error.
        return SampleRecord.from_json(read_json(path), path)
