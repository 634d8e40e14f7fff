"""Build the JSON from which the page's scripts draw a run's samples, classes and curves."""

import json
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from shapeval.analysis import AnalysedRun, describe_model_output
from shapeval.errors import ShapevalError
from shapeval.plotting import render_image_tile, truncate_label
from shapeval.report.charts import describe_curve
from shapeval.report.encoding import encode_column, encode_image, encode_map, encode_table, round_for_json
from shapeval.report.gallery import build_gallery
from shapeval.report.numbers import choose_decimal_count
from shapeval.storage import Run
from shapeval.text import escape_control_characters, make_relative_names, strip_absolute_paths

MAX_ERROR_COUNT = 1000
"""The number of distinct error messages in the page."""
MAX_ERROR_LENGTH = 300
MEAN_IMAGE_READ_BUDGET = 400
"""The number of images that are decoded for the mean images of all classes."""
MAX_IMAGES_PER_MEAN = 32
MEAN_IMAGE_PIXEL_COUNT = 112 * 112


def list_reached_samples(run: Run) -> list[str]:
    """List the requested samples that have a prediction or could not be read, in the order of evaluation."""
    reached_samples = {*run.samples.index, *run.failures["sample"]}
    return [sample for sample in run.requested_samples if sample in reached_samples]


def build_run_data(run: AnalysedRun, byte_budget: int) -> dict[str, Any]:
    """Encode all reached samples and all classes of ``run``, and the pictures that fit in the rest of ``byte_budget``.

    A user's name is never an object key, because it could collide with a property of JavaScript's objects.
    """
    names = list_reached_samples(run)
    sample_indices = {name: index for index, name in enumerate(names)}
    data = {
        "output": describe_model_output(run.manifest),
        "bestMethod": run.classes.method,
        "samples": _encode_samples(run, names),
        "metrics": _encode_metrics(run, names),
        "classes": _encode_classes(run),
        "curves": _encode_curves(run),
        **_encode_failures(run, sample_indices),
    }
    cards, description = build_gallery(run, byte_budget - len(json.dumps(data)))
    return data | {"cards": [[sample_indices[name], card] for name, card in cards.items()], "selection": description}


def _encode_samples(run: AnalysedRun, names: list[str]) -> dict[str, Any]:
    """Encode a row per sample. ``label`` and ``prediction`` are indices into the classes."""
    samples = run.samples.reindex(names)
    evidence = run.classes.evidence.reindex(names)
    class_indices = pd.Series(range(len(run.classes.table)), run.classes.table.index, dtype="Int64")
    display_names = make_relative_names(names) if names else []
    table = samples[["confidence", "correct"]].assign(
        name=[escape_control_characters(name) for name in display_names],
        label=class_indices.reindex(samples["label"]).array,
        prediction=class_indices.reindex(samples["prediction"]).array,
    )
    return encode_table(table.join(evidence[["on_object", "object_area", "is_off_object"]]))


def _encode_metrics(run: AnalysedRun, names: list[str]) -> list[dict[str, Any]]:
    """Encode each score, the deciding one first, with a column per method over the samples and over the classes."""
    sample_scores = run.sample_scores.reindex(names)
    class_scores = run.classes.scores.reindex(run.classes.table.index)
    rankings_by_metric = {ranking.metric: ranking for ranking in run.rankings}
    metrics = []
    for metric, label in run.manifest.get_score_sources().items():
        ranking = rankings_by_metric.get(metric)
        ranked_methods = [] if ranking is None else [*ranking.list_ranked_methods(), *ranking.table.index]
        columns = [
            {
                "method": method,
                "samples": encode_column(sample_scores[metric, method]),
                "classes": encode_column(class_scores[metric, method]),
            }
            for method in dict.fromkeys([*ranked_methods, *run.tabulate_score(metric)])
        ]
        if columns:
            metrics.append(
                {
                    "name": metric,
                    "higherIsBetter": run.manifest.metrics[label].higher_is_better[metric],
                    "decimalCount": choose_decimal_count(sample_scores[metric].abs().mean()),
                    "columns": columns,
                }
            )
    return sorted(metrics, key=lambda entry: entry["name"] != run.recommendation.metric)


def _encode_classes(run: AnalysedRun) -> dict[str, Any]:
    summary = run.classes
    mean_images = _encode_mean_images(run)
    return {
        **encode_table(summary.table.reset_index()),
        "meanMaps": [
            encode_map(summary.mean_maps[name]) if name in summary.mean_maps else None for name in summary.table.index
        ],
        "meanImages": [mean_images.get(name) for name in summary.table.index],
    }


def _encode_mean_images(run: AnalysedRun) -> dict[str, dict[str, Any]]:
    """Average the first images of each mean map, in which a fixed tag is the only sharp feature."""
    image_count = min(MAX_IMAGES_PER_MEAN, MEAN_IMAGE_READ_BUDGET // max(1, len(run.classes.mean_maps)))
    samples = pd.Index(run.requested_samples).intersection(run.classes.evidence.index, sort=False)
    predictions = run.samples["prediction"].reindex(samples)
    mean_images = {}
    for name, class_samples in predictions.groupby(predictions).groups.items():
        total = None
        count = 0
        for sample in class_samples[:image_count]:
            with suppress(ShapevalError):  # The file is deleted or corrupt.
                image = run.image(sample).numpy()
                if total is None or image.shape == total.shape:
                    total = image if total is None else total + image
                    count += 1
        if total is not None:
            mean_images[name] = {
                "count": count,
                **encode_image(render_image_tile(total / count), MEAN_IMAGE_PIXEL_COUNT),
            }
    return mean_images


def _encode_curves(run: Run) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "labels": describe_curve(name),
            "means": [[method, list(map(round_for_json, np.asarray(curve)))] for method, curve in curves.items()],
        }
        for name, curves in run.curves().items()
    ]


def _encode_failures(run: Run, sample_indices: dict[str, int]) -> dict[str, Any]:
    """Encode each failure as ``[sample index, method, error index]``. An index can exceed the list of ``errors``."""
    failures = run.requested_failures
    error_indices, errors = pd.factorize(failures["error"])
    rows = zip(failures["sample"], failures["method"], error_indices.tolist(), strict=True)
    return {
        "failures": [[sample_indices[sample], method, error_index] for sample, method, error_index in rows],
        "errors": [truncate_label(strip_absolute_paths(error), MAX_ERROR_LENGTH) for error in errors[:MAX_ERROR_COUNT]],
    }
