"""Write all files that are derived from a run's stored results."""

import re
from pathlib import Path

from shapeval.analysis import AnalysedRun, write_tables
from shapeval.report.charts import plot_run_charts
from shapeval.report.figures import DEFAULT_FIGURE_LIMIT, save_sample_figures
from shapeval.report.latex import format_latex_table
from shapeval.report.page import write_report
from shapeval.storage import file_names, write_bytes_atomic

MAX_STEM_LENGTH = 100


def write_run_outputs(
    run: AnalysedRun,
    figure_format: str | None = "png",
    figure_limit: int | None = DEFAULT_FIGURE_LIMIT,
    *,
    include_report: bool = True,
) -> None:
    """Write the CSV tables, the per-sample figures and ``report.html`` into the run directory.

    Args:
        run: a finished or unfinished run.
        figure_format: ``png``, ``svg`` or ``pdf``, or None to leave the figures unchanged.
        figure_limit: the maximum number of figures, or None for one per sample.
        include_report: whether to write ``report.html``.

    Raises:
        ShapevalError: ``figure_format`` or ``figure_limit`` is invalid, or a figure or the report cannot be written.

    Example:
        .. code-block:: python

            run = load_run("runs/photos")
            write_run_outputs(run, "pdf", 5)
    """
    write_tables(run)
    if figure_format is not None:
        save_sample_figures(run, run.path / file_names.FIGURES_DIRECTORY, figure_format, figure_limit)
    if include_report:
        write_report([run], run.path / file_names.REPORT_FILE)


def write_latex(run: AnalysedRun) -> Path:
    """Write ``summary.tex`` into the run directory, and return its path."""
    path = run.path / file_names.LATEX_FILE
    write_bytes_atomic(path, format_latex_table(run.rankings, run.recommendation).encode(errors="backslashreplace"))
    return path


def save_charts(run: AnalysedRun, figure_format: str) -> Path:
    """Save every chart of ``run`` as ``png``, ``svg`` or ``pdf``, and return their directory."""
    directory = run.path / file_names.FIGURES_DIRECTORY / file_names.CHARTS_DIRECTORY
    for name, chart in plot_run_charts(run).items():
        stem = re.sub(r"[^\w@-]+", "-", name)[:MAX_STEM_LENGTH]
        chart.save(directory / f"{stem}.{figure_format}")
    return directory
