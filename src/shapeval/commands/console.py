"""Print a run's recommendation and rankings to the terminal."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from shapeval.analysis import AnalysedRun, Ranking, collect_run_notes
from shapeval.report import (
    describe_classes,
    describe_direction,
    describe_inference,
    describe_ranking,
    describe_recommendation,
)
from shapeval.report.published import PUBLISHED_NOTE, get_published_scores
from shapeval.storage import Run, file_names
from shapeval.text import escape_control_characters

MAX_PRINTED_FAILURES = 10


def print_run(run: AnalysedRun, report_path: Path | None = None) -> None:
    """Print the recommendation, primary rankings, notes, failures, precision and output paths of a run.

    Args:
        run: a finished or unfinished run.
        report_path: the HTML report. The default is ``report.html`` in the run directory.
    """
    console = Console(markup=False, emoji=False, highlight=False)
    verdict = describe_recommendation(run)
    if verdict is not None:
        console.print("", escape_control_characters(verdict.headline), sep="\n", style="bold")
        for sentence in [*verdict.details, *verdict.findings, *describe_classes(run)]:
            console.print(Padding(Text(escape_control_characters(sentence)), (0, 0, 0, 2), expand=False))
    for ranking in run.rankings:
        if ranking.is_headline:
            published = get_published_scores(run.manifest, ranking)
            console.print("", _build_ranking_table(ranking, published), sep="\n")
            sentences = [*describe_ranking(ranking), *([PUBLISHED_NOTE] if published else [])]
            console.print(*map(escape_control_characters, sentences), sep="\n")
    console.print("", *map(escape_control_characters, collect_run_notes(run)), sep="\n")
    lines = _describe_failures(run)
    inference_description = describe_inference(run.manifest)
    if inference_description:
        lines.append(inference_description)
    figures_directory = run.path / file_names.FIGURES_DIRECTORY
    if any(figures_directory.glob("*")):
        lines.append(f"Figures: {figures_directory}")
    lines.append(f"Report:  {report_path or run.path / file_names.REPORT_FILE}")
    console.print(*map(escape_control_characters, lines), sep="\n", soft_wrap=True)


def _describe_failures(run: Run) -> list[str]:
    failures = run.requested_failures
    lines = []
    for sample, method, error in failures.head(MAX_PRINTED_FAILURES).itertuples(index=False):
        source = f"{sample} ({method})" if method else sample
        lines.append(f"  {source}: {error}")
    if len(failures) > MAX_PRINTED_FAILURES:
        lines.append(f"  All {len(failures)} failures are in {run.path / file_names.FAILURES_FILE}")
    if (failures["method"] != "").any():
        lines.append("  Repeat the evaluation with --debug to print the tracebacks.")
    return lines


def _build_ranking_table(ranking: Ranking, published: dict[str, str]) -> Table:
    scores = ranking.table
    number_format = (
        ".3f" if scores["mean"].abs().max() >= 0.05 else ".4f" if scores["mean"].abs().max() >= 0.005 else ".1e"
    )
    columns = {
        "mean": [f"{mean:{number_format}}" for mean in scores["mean"]],
        "95% interval": [
            f"{row.low:{number_format}} to {row.high:{number_format}}" if count > 1 else "-"
            for row, count in zip(scores.itertuples(), scores["n"], strict=True)
        ],
        "paper": [published.get(method, "") for method in scores.index] if published else None,
        "samples": [f"{count:,}" for count in scores["n"]] if scores["n"].nunique() > 1 else None,
        "passes": [f"{count:,.0f}" for count in scores["passes"]],
        "seconds": [f"{seconds:.2f}" for seconds in scores["seconds"]],
    }
    shown_columns = {name: cells for name, cells in columns.items() if cells is not None}
    table = Table(
        Column("method", overflow="fold"),
        *(Column(name, justify="right", no_wrap=True) for name in shown_columns),
        title=escape_control_characters(f"{ranking.metric} ({describe_direction(ranking)})"),
        title_justify="left",
        title_style="bold",
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
    )
    for method, is_control, *cells in zip(scores.index, scores["control"], *shown_columns.values(), strict=True):
        table.add_row(escape_control_characters(f"{method} (control)" if is_control else method), *cells)
    return table
