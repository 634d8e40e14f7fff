"""``find_shortcuts()``: a whole shortcut search in one call."""

import logging
import tempfile
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from shapeval.classifier import Classifier
from shapeval.jobs.inputs import create_data
from shapeval.loading import to_classifier
from shapeval.shortcuts.directory import TASKS_DIRECTORY, open_search_directory, register_search
from shapeval.shortcuts.outputs import build_crop_table, write_outputs
from shapeval.shortcuts.page import list_notes
from shapeval.shortcuts.search import ShortcutSearch
from shapeval.shortcuts.tasks import StageTracker, TaskRunner
from shapeval.text import escape_control_characters

logger = logging.getLogger(__name__)


def find_shortcuts(
    model: str | Path | Classifier | Callable[[Tensor], Any],
    images: Any,
    *,
    labels: Any = None,
    masks: Any = None,
    boxes: str | PathLike[str] | None = None,
    limit: int | None = None,
    layer: str | None = None,
    out: str | PathLike[str] | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """Find recurring image regions that the model relies on, and rank first those that resemble artefacts.

    Real parts of the object are candidates too, so view the crops. Skipped images and classes are logged as warnings.

    Args:
        model: As for :func:`shapeval.evaluate`. It needs a feature map and gradients, as ``gradcam`` does.
        images: As for :func:`shapeval.evaluate`. At least 12 must be predicted as one class, and 24 as others.
            A checkpoint's own training images are included.
        labels: As for :func:`shapeval.evaluate`. Presence in misclassified images raises a candidate's rank.
        masks: As for :func:`shapeval.evaluate`. Lying off the object raises a candidate's rank.
        boxes: As for :func:`shapeval.evaluate`, in place of ``masks``.
        limit: Search a seeded sample of this many images.
        layer: A name from ``named_modules()``. The default is the layer of ``gradcam``.
        out: A directory that gets the page and the tables, and is resumed. By default, nothing is kept.
        batch_size: Images per forward pass. By default it suits the device.
        seed: The seed of the sample order and of all random draws.
        progress: Whether to show progress for work that takes over two seconds.

    Returns:
        One row per example crop, the most suspicious candidate first. ``candidate`` is its rank from 1, and
        ``class_name`` the class that it supports. ``effect`` is the rise of that class's probability from pasting the
        crops, beyond that from random regions, and ``p_value`` is its corrected p-value. ``sample_fraction`` is the
        fraction of the images predicted as that class that contain it. ``sample``, ``top``, ``left``, ``height`` and
        ``width`` locate the crop, in the pixels of the model's input.

    Raises:
        ShapevalError: If an argument is invalid, there are too few images, the model has no feature map, or ``out``
            holds an evaluation or another search.

    Example:
        >>> candidates = find_shortcuts("best.ckpt", "photos", out="runs/search")  # doctest: +SKIP
        >>> candidates.groupby("candidate").first()  # doctest: +SKIP
    """
    classifier = to_classifier(model)
    data, _ = create_data(classifier, images, seed, labels=labels, masks=masks, boxes=boxes, limit=limit)
    search = ShortcutSearch(classifier, data, layer, batch_size)
    tracker = StageTracker(progress)
    if out is None:
        with tempfile.TemporaryDirectory(prefix="shapeval-") as path:
            result = search.run_stages(TaskRunner(Path(path), tracker), model_hash="")
    else:
        with open_search_directory(Path(out).expanduser()) as run_directory:
            model_hash = register_search(run_directory, search)
            result = search.run_stages(TaskRunner(run_directory.path / TASKS_DIRECTORY, tracker), model_hash)
            write_outputs(run_directory, search, result)
    for note in list_notes(result):
        logger.warning("%s", escape_control_characters(note))
    return build_crop_table(result)
