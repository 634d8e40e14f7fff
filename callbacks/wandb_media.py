"""The charts and tables that are logged to W&B for a finished run. Their keys are the same in every run."""

from contextlib import suppress
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from shapeval.analysis import AnalysedRun, build_summary_table, collect_run_notes
from shapeval.errors import ShapevalError
from shapeval.plotting import render_image_tile, render_map_tile
from shapeval.report import describe_classes, describe_ranking, describe_recommendation, plot_run_charts, select_samples
from shapeval.storage import Run

MAX_IMAGE_ROWS = 50
"""The number of samples, and of classes, that have images. W&B uploads each image as a file."""
MAX_TABLE_ROWS = 10_000
"""W&B truncates a longer table, so the rest goes into further tables."""


def build_wandb_media(wandb: Any, run: AnalysedRun) -> dict[str, Any]:
    """Build the images and tables of a run.

    Args:
        wandb: the ``wandb`` module.
        run: a finished run.

    Returns:
        W&B objects under the keys ``recommendation``, ``ranking/<metric>``, ``cost/<metric>``, ``curves/<curve>``,
        ``verdict``, ``summary``, ``classes``, ``confusion``, ``scores`` and ``samples``. A table of over
        ``MAX_TABLE_ROWS`` rows continues under ``<key>_2``, ``<key>_3`` and so on.
    """
    media = {}
    verdict = describe_recommendation(run)
    sentences = [] if verdict is None else [verdict.headline, *verdict.details, *verdict.findings]
    sentences += describe_classes(run)
    if sentences:
        media["recommendation"] = wandb.Table(["recommendation"], [[sentence] for sentence in sentences])
    media |= {
        key: wandb.Image(Image.open(BytesIO(chart.to_bytes("png")))) for key, chart in plot_run_charts(run).items()
    }
    scores_table = _build_scores_table(run)
    samples_table = _build_samples_table(wandb, run, scores_table)
    selection_note = (
        f"The table of samples shows {len(samples_table)} of {len(scores_table):,}. The table of scores has all."
    )
    text_rows = [[ranking.metric, " ".join(describe_ranking(ranking))] for ranking in run.rankings]
    text_rows += [["", note] for note in [*collect_run_notes(run), selection_note]]
    media["verdict"] = wandb.Table(["metric", "verdict"], text_rows)
    tables = {
        "summary": build_summary_table(run.rankings),
        "classes": _build_classes_table(wandb, run),
        "confusion": run.classes.confusion,
        "scores": scores_table.reset_index(),
        "samples": samples_table,
    }
    for key, table in tables.items():
        for number, start in enumerate(range(0, max(1, len(table)), MAX_TABLE_ROWS), 1):
            part = table.iloc[start : start + MAX_TABLE_ROWS]
            media[key if number == 1 else f"{key}_{number}"] = _to_wandb_table(wandb, part)
    return media


def _build_scores_table(run: AnalysedRun) -> pd.DataFrame:
    """Tabulate every requested sample that has a prediction, with a column ``<metric>/<method>`` per score."""
    samples = run.samples[run.samples.index.isin(run.requested_samples)].drop(columns="mask")
    localisation = run.classes.evidence[["on_object", "object_area"]].dropna(axis="columns", how="all")
    return samples.join(localisation).join(_flatten_columns(run.sample_scores)).rename_axis("sample")


def _build_classes_table(wandb: Any, run: AnalysedRun) -> pd.DataFrame:
    """Tabulate the classes. Those with a finding come first, then the most often predicted."""
    summary = run.classes
    table = summary.table.join(_flatten_columns(summary.scores))
    table = table.sort_values(["corner_fraction", "is_off_object", "map_count"], ascending=False, kind="stable")
    images = {
        name: wandb.Image(
            render_map_tile(np.zeros((1, *summary.mean_maps[name].shape)), summary.mean_maps[name], "map")
        )
        for name in table.index[table["map_count"] > 0][:MAX_IMAGE_ROWS]
    }
    table.insert(0, "mean_map", pd.Series(images, dtype=object))
    return table.rename_axis("class").reset_index()


def _flatten_columns(scores: pd.DataFrame) -> pd.DataFrame:
    return scores.set_axis([f"{metric}/{method}" for metric, method in scores.columns], axis="columns")


def _build_samples_table(wandb: Any, run: AnalysedRun, scores_table: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for sample, reason in select_samples(run, MAX_IMAGE_ROWS).items():
        with suppress(FileNotFoundError, ShapevalError):  # A file is deleted or corrupt.
            rows.append({"sample": sample, "shown as": reason, **_render_sample_images(wandb, run, sample)})
    return pd.DataFrame(rows).join(scores_table, on="sample") if rows else pd.DataFrame()


def _render_sample_images(wandb: Any, run: Run, sample: str) -> dict[str, Any]:
    """Render the image, and the maps of the first target."""
    image = run.image(sample)
    truth = run.truth(sample)
    row = {"image": wandb.Image(render_image_tile(image, run.mask(sample))), "class": run.target_names[sample][0]}
    if truth is not None:
        row["truth"] = wandb.Image(render_map_tile(image, truth[0]))
    for method, tensors in run.read_attributions(sample).items():
        row[f"map/{method}"] = wandb.Image(render_map_tile(image, tensors["values"][0]))
    return row


def _to_wandb_table(wandb: Any, table: pd.DataFrame) -> Any:
    """Convert ``table``. W&B requires one type per column, and accepts only None as a missing value."""
    return wandb.Table(list(table.columns), table.astype(object).where(table.notna(), None).to_numpy().tolist())
