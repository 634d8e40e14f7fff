"""Render ``report.html``, a self-contained page that needs no network."""

import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from shapeval.analysis import AnalysedRun, collect_run_notes, describe_model_output, run_sanity_checks
from shapeval.errors import ShapevalError, summarize_error
from shapeval.plotting import render_map_tile, truncate_label
from shapeval.report.charts import assign_line_styles
from shapeval.report.class_findings import describe_classes
from shapeval.report.comparison import make_unique_run_names
from shapeval.report.encoding import encode_table
from shapeval.report.glossary import TERM_DEFINITIONS, build_glossary
from shapeval.report.latex import format_latex_table
from shapeval.report.page_data import build_run_data, list_reached_samples
from shapeval.report.page_tables import build_comparison_contexts, build_ranking_context, list_cost_charts
from shapeval.report.provenance import describe_provenance
from shapeval.report.published import PUBLISHED_NOTE
from shapeval.report.templates import read_resources, render_template
from shapeval.report.verdict import CHECK_NAMES, describe_recommendation
from shapeval.storage import Run, file_names, write_bytes_atomic
from shapeval.text import strip_absolute_paths

STYLE_FILES = ("page.css", "dashboard.css")
SCRIPT_FILES = (
    "dom.js",
    "address.js",
    "run_data.js",
    "terms.js",
    "exports.js",
    "charts.js",
    "maps.js",
    "tables.js",
    "filters.js",
    "samples.js",
    "viewer.js",
    "confusion.js",
    "classes.js",
    "page.js",
)
"""They share one scope. The last one starts the page."""
DATA_BYTE_BUDGET = 23_000_000
"""The JSON of all runs. Every sample's scores are always included, and the pictures fill the rest."""
COLOUR_COUNT = 255
MAX_FAILURE_ROWS = 400
MAX_FAILURE_LENGTH = 400
MAX_DETAILED_RUN_COUNT = 4
"""A report on more runs than this has their primary rankings, but no curves, classes or samples."""
REPORT_SIGNATURE = re.compile(
    rb"<!doctype html>.*Content-Security-Policy.*<title>[^<]*shapeval", re.DOTALL | re.IGNORECASE
)
SIGNATURE_BYTE_COUNT = 4096


def write_report(runs: Sequence[AnalysedRun], path: str | PathLike[str]) -> Path:
    """Write the HTML report on one run, or on several with tables that compare them.

    Args:
        runs: one or more runs.
        path: the output file, or the directory to write ``report.html`` into.

    Returns:
        The path of the file.

    Raises:
        ShapevalError: ``runs`` is empty, ``path`` is an existing file other than a report, or it cannot be written.

    Example:
        ``write_report([run], "report.html")``
    """
    if not runs:
        raise ShapevalError("Expected runs to contain at least one run, but it is empty.")
    path = Path(path)
    if path.is_dir() or not path.suffix:
        path = path / file_names.REPORT_FILE
    _check_not_user_file(path, runs)
    run_contexts = [
        _build_run_context(run, name, len(runs)) for run, name in zip(runs, make_unique_run_names(runs), strict=True)
    ]
    html = render_template(
        "page.html",
        runs=run_contexts,
        comparisons=build_comparison_contexts(runs) if len(runs) > 1 else [],
        data={
            "runs": [context["data"] for context in run_contexts],
            "terms": list(TERM_DEFINITIONS.items()),
            "colours": _build_colour_table(),
        },
        style=read_resources(*STYLE_FILES),
        script='"use strict";\n' + read_resources(*SCRIPT_FILES),
        check_names=CHECK_NAMES,
        published_note=PUBLISHED_NOTE,
        max_detailed_run_count=MAX_DETAILED_RUN_COUNT,
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes_atomic(path, html.encode(errors="backslashreplace"))
    except OSError as error:
        raise ShapevalError(f"Cannot write '{path}': {summarize_error(error)}") from error
    return path


def render_notebook_summary(run: AnalysedRun) -> str:
    """Render the recommendation and the primary rankings as an HTML fragment without styles or scripts."""
    return render_template(
        "notebook.html",
        verdict=describe_recommendation(run),
        notes=collect_run_notes(run),
        rankings=[build_ranking_context(run, ranking) for ranking in run.rankings if ranking.is_headline],
    )


def _check_not_user_file(path: Path, runs: Sequence[Run]) -> None:
    if not path.is_file() or path.absolute() in [run.path.absolute() / file_names.REPORT_FILE for run in runs]:
        return
    with path.open("rb") as file:
        if not REPORT_SIGNATURE.search(file.read(SIGNATURE_BYTE_COUNT)):
            raise ShapevalError(
                f"'{path}' is not a shapeval report, and would be overwritten. Set --out to a new file."
            )


def _build_colour_table() -> list[list[int]]:
    """Return the RGB values of the figures' colour scale, from the negative limit to the positive one."""
    ramp = np.linspace(-1, 1, COLOUR_COUNT)[None]
    return np.asarray(render_map_tile(np.zeros((1, *ramp.shape)), ramp, "map", limit=1))[0].tolist()


def _build_run_context(run: AnalysedRun, name: str, run_count: int) -> dict[str, Any]:
    is_detailed = run_count <= MAX_DETAILED_RUN_COUNT
    manifest = run.manifest
    failures = run.requested_failures
    checks = run_sanity_checks(run)
    ranking_contexts = [
        build_ranking_context(run, ranking) for ranking in run.rankings if is_detailed or ranking.is_headline
    ]
    ranking_contexts.sort(key=lambda context: context["ranking"].metric != run.recommendation.metric)
    controls = [label for label, entry in manifest.methods.items() if entry.control]
    subjects = [metric.subject for metric in manifest.metrics.values() if metric.subject]
    correctness = run.samples["correct"][run.samples.index.isin(run.requested_samples)].dropna()
    glossary = build_glossary(manifest)
    return {
        "name": name,
        "manifest": manifest,
        "model_output": describe_model_output(manifest),
        "reached_count": len(list_reached_samples(run)),
        "requested_count": len(run.requested_samples),
        "accuracy": correctness.mean() if len(correctness) else None,
        "controls": controls,
        "verdict": describe_recommendation(run),
        "class_findings": describe_classes(run) if is_detailed else [],
        "checks": {method: list(rows.itertuples()) for method, rows in checks.groupby("method", sort=False)},
        "checks_export": encode_table(checks),
        "notes": collect_run_notes(run),
        "primary_rankings": [context for context in ranking_contexts if context["ranking"].is_headline],
        "secondary_rankings": [context for context in ranking_contexts if not context["ranking"].is_headline],
        "cost_charts": list_cost_charts(ranking_contexts),
        "provenance": describe_provenance(run),
        "glossary": glossary,
        "failure_count": len(failures),
        "failures": [
            [truncate_label(strip_absolute_paths(text), MAX_FAILURE_LENGTH) for text in row]
            for row in failures.head(MAX_FAILURE_ROWS // run_count).itertuples(index=False)
        ],
        "data": {
            "name": name,
            "glossary": list(glossary.items()),
            "controls": controls,
            "lineStyles": list(assign_line_styles([*run.methods, *subjects], controls).items()),
            "latex": format_latex_table(run.rankings, run.recommendation),
            "details": build_run_data(run, DATA_BYTE_BUDGET // run_count) if is_detailed else None,
        },
    }
