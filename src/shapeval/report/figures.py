"""Render one sample of a run as panels, and as a publication figure."""

import re
import zipfile
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from shapeval.classifier.class_index import is_contrast
from shapeval.errors import ShapevalError
from shapeval.hashing import hash_json
from shapeval.plotting import (
    MAX_PANEL_COUNT,
    Panel,
    PanelGroup,
    Style,
    build_image_panels,
    build_map_panels,
    format_label,
    parse_figure_format,
    render_panel_grid,
)
from shapeval.plotting.figure import FIGURE_FORMATS
from shapeval.report.selection import list_displayable_samples
from shapeval.storage import Run, SampleDirectory, write_bytes_atomic

DEFAULT_FIGURE_LIMIT = 20
MAX_TARGET_COUNT = 5
"""The maximum number of targets that are drawn for one sample. The run stores the maps of all."""


class MapGroup(NamedTuple):
    """The maps that are drawn for one explained class, or for the contrast between two.

    Attributes:
        title: the heading.
        attributions: by method, the tensors of :meth:`shapeval.storage.Run.read_attributions`.
        truth: the ground truth ``(T, H, W)``, if there is one.
        target_index: the index into the first axis of those tensors.
        is_contrast: whether the maps are differences, which have no scores.
    """

    title: str
    attributions: dict[str, dict[str, Tensor]]
    truth: Tensor | None
    target_index: int
    is_contrast: bool = False


def read_map_groups(run: Run, sample: str) -> list[MapGroup]:
    """Read the maps of ``sample``, with a group for each of its first targets and one for a requested contrast."""
    truth = run.truth(sample)
    attributions = run.read_attributions(sample)
    groups = [
        MapGroup(format_label("class", class_name), attributions, truth, target_index)
        for target_index, class_name in enumerate(run.target_names[sample][:MAX_TARGET_COUNT])
    ]
    if is_contrast((run.manifest.identity or {}).get("target")) and len(groups) == 2:
        contrasts = {
            method: {"values": tensors["values"][:1] - tensors["values"][1:]}
            for method, tensors in attributions.items()
        }
        groups.append(MapGroup(f"{groups[0].title}, not {groups[1].title}", contrasts, None, 0, is_contrast=True))
    return groups


def read_image_panels(run: Run, sample: str, image: Tensor) -> list[Panel]:
    """Render ``image``, which is that of ``sample``, with its stored mask and overview."""
    return build_image_panels(image, run.mask(sample), SampleDirectory(run.path, sample).read_overview())


def build_sample_panels(run: Run, sample: str) -> tuple[list[Panel], list[PanelGroup]]:
    """Render the stored image and maps of ``sample``.

    Returns:
        The panels of the image and its mask, and for each target a group with the ground truth and each method's map.
    """
    image = run.image(sample)
    groups = read_map_groups(run, sample)
    # Maps are compared with the ground truth by colour, which an overlaid synthetic image would distort.
    style: Style = "overlay" if all(group.truth is None for group in groups) else "map"
    panel_groups = []
    for title, attributions, truth, target_index, _ in groups:
        panels = [] if truth is None else build_map_panels("truth", image, truth, target_index, style=style)
        for method, tensors in attributions.items():
            maps = tensors["values"][:MAX_TARGET_COUNT]
            panels += build_map_panels(method, image, maps, target_index, tensors.get("negative"), style)
        panel_groups.append(PanelGroup(title, panels))
    return read_image_panels(run, sample, image), panel_groups


def save_sample_figures(
    run: Run,
    output_directory: str | PathLike[str],
    figure_format: str = "png",
    limit: int | None = DEFAULT_FIGURE_LIMIT,
) -> list[Path]:
    """Save one figure for each of the first samples that have a map, and delete outdated figures.

    Args:
        run: the source of the images and maps.
        output_directory: where to write the figures.
        figure_format: ``png``, ``svg`` or ``pdf``.
        limit: the maximum number of figures, or None for one per sample.

    Returns:
        The paths of the new figures.

    Raises:
        ShapevalError: ``figure_format`` or ``limit`` is invalid, or a figure cannot be written.
    """
    figure_format = parse_figure_format(figure_format)
    if limit is not None and limit < 0:
        raise ShapevalError(f"Expected the number of figures (--pictures) to be at least 0, but got {limit}.")
    _delete_stale_figures(run, Path(output_directory))
    samples_with_maps = set(run.costs.loc[run.costs["method"].isin(run.methods), "sample"])
    samples = [sample for sample in list_displayable_samples(run) if sample in samples_with_maps]
    paths = []
    for sample in samples[:limit]:
        try:
            image_panels, target_groups = build_sample_panels(run, sample)
        except (FileNotFoundError, ShapevalError):  # A file is deleted or corrupt. The gallery reports this.
            continue
        groups = [
            PanelGroup(f"{format_label('sample', sample)}: {group.title}", image_panels + group.panels)
            for group in target_groups
        ]
        max_group_count = max(1, MAX_PANEL_COUNT // max(len(group.panels) for group in groups))
        figure = render_panel_grid(groups[:max_group_count])
        paths.append(figure.save(Path(output_directory, f"{_make_file_stem(sample)}.{figure_format}")))
    return paths


def save_sample_values(run: Run, output_directory: Path) -> None:
    """Save each sample's maps as one ``.npz`` file beside its figure, with a ``(T, H, W)`` array per method."""
    output_directory.mkdir(exist_ok=True)
    for sample in list_displayable_samples(run):
        buffer = BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:  # np.savez would reserve the labels that are its own arguments.
            for method, tensors in run.read_attributions(sample).items():
                with archive.open(f"{method}.npy", "w") as file:
                    np.save(file, tensors["values"].numpy())
        write_bytes_atomic(output_directory / f"{_make_file_stem(sample)}.npz", buffer.getvalue())


def _delete_stale_figures(run: Run, directory: Path) -> None:
    """Delete each figure that is older than its sample's record, because it may show replaced maps."""
    samples_by_stem = {_make_file_stem(sample): sample for sample in run.samples.index}
    for path in directory.glob("*"):
        if path.stem in samples_by_stem and path.suffix[1:] in FIGURE_FORMATS:
            record_path = SampleDirectory(run.path, samples_by_stem[path.stem]).record_path
            if path.stat().st_mtime < record_path.stat().st_mtime:
                path.unlink()


def _make_file_stem(sample: str) -> str:
    """Build a readable name that is valid on every file system. The hash distinguishes ``a.jpg`` from ``A.png``."""
    slug = re.sub(r"\W+", "-", re.sub(r"\.[A-Za-z]{3,4}$", "", sample))
    return f"{slug[-50:].strip('-') or 'sample'}-{hash_json(sample)[:8]}"
