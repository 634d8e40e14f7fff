"""The tables of a search, and the files in its output directory."""

import pandas as pd

from shapeval.analysis.tables import write_csv
from shapeval.shortcuts.directory import CANDIDATES_FILE, EVIDENCE_FILE, PAGE_FILE, RESULT_FILES
from shapeval.shortcuts.page import render_page
from shapeval.shortcuts.records import SearchResult
from shapeval.shortcuts.search import ShortcutSearch
from shapeval.storage import RunDirectory, archive_stale_results, file_names, write_bytes_atomic

CANDIDATE_COLUMNS = {"candidate": int, "class_name": str, "effect": float, "p_value": float, "sample_fraction": float}
CROP_COLUMNS = {"sample": str, "top": int, "left": int, "height": int, "width": int}


def build_crop_table(result: SearchResult) -> pd.DataFrame:
    """Return one row per example crop, the most suspicious candidate first."""
    rows = [
        (*(candidate.evidence[name] for name in CANDIDATE_COLUMNS), result.sample_names[index], *box)
        for candidate in result.candidates
        for index, box in candidate.crops.items()
    ]
    column_types = CANDIDATE_COLUMNS | CROP_COLUMNS
    return pd.DataFrame(rows, columns=list(column_types)).astype(column_types)


def build_evidence_table(result: SearchResult) -> pd.DataFrame:
    """Return one row per candidate, with all its measurements."""
    rows = [candidate.evidence for candidate in result.candidates]
    return pd.DataFrame(rows, columns=list(rows[0] if rows else CANDIDATE_COLUMNS))


def write_outputs(run_directory: RunDirectory, search: ShortcutSearch, result: SearchResult) -> None:
    """Write the tables and the page, and mark the search as finished. Those of other inputs are archived."""
    path = run_directory.path
    page = render_page(search, result)
    if run_directory.read_manifest().listing != result.input_hash:
        archive_stale_results(path, *(path / name for name in RESULT_FILES))
    write_csv(build_crop_table(result), path / CANDIDATES_FILE)
    write_csv(build_evidence_table(result), path / EVIDENCE_FILE)
    write_csv(pd.DataFrame(result.failures.items(), columns=["sample", "error"]), path / file_names.FAILURES_FILE)
    write_bytes_atomic(path / PAGE_FILE, page.encode(errors="backslashreplace"))
    run_directory.update_manifest(listing=result.input_hash, finished=True)
