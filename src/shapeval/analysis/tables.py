"""Write ``scores.csv``, ``summary.csv``, ``failures.csv`` and ``recommendation.json``."""

import re
from dataclasses import asdict
from pathlib import Path

import pandas as pd

from shapeval.analysis.analysed_run import AnalysedRun
from shapeval.analysis.ranking import build_summary_table
from shapeval.storage import file_names, write_bytes_atomic, write_json

FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")


def write_tables(run: AnalysedRun) -> None:
    """Write the three CSV files and the recommendation into the run directory.

    Args:
        run: the source of the scores and failures.
    """
    write_csv(run.scores, run.path / file_names.SCORES_FILE)
    write_csv(build_summary_table(run.rankings), run.path / file_names.SUMMARY_FILE)
    write_csv(run.failures, run.path / file_names.FAILURES_FILE)
    write_json(run.path / file_names.RECOMMENDATION_FILE, asdict(run.recommendation), indent=1)


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write ``table``, prefixing an apostrophe to text that a spreadsheet would execute as a formula."""
    text_columns = table.select_dtypes(exclude=["number", "bool", "boolean"])
    escaped_columns = {name: _escape_formulas(text_columns[name]) for name in text_columns}
    content = table.assign(**escaped_columns).to_csv(index=False)
    write_bytes_atomic(path, content.encode(errors="backslashreplace"))


def _escape_formulas(column: pd.Series) -> pd.Series:
    """Match each distinct text once, because ``scores.csv`` repeats a few names in up to millions of rows."""
    formulas = [text for text in column.unique() if isinstance(text, str) and FORMULA_START.match(text)]
    return column.mask(column.isin(formulas), "'" + column) if formulas else column
