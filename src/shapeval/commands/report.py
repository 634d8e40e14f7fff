"""``shapeval report``. It imports torch only after the arguments are parsed, so that ``--help`` is fast."""

import argparse
import os
from pathlib import Path

DEFAULT_COMPARISON_PATH = Path("comparison.html")


def run_command(arguments: list[str]) -> int:
    """Rebuild the tables and the report of one run, or compare several.

    Args:
        arguments: the command-line arguments after ``report``.

    Returns:
        The exit code, 0.

    Raises:
        ShapevalError: a path is not a run directory, or an output cannot be written.
    """
    args = _build_parser().parse_args(arguments)

    from shapeval.commands.console import print_run
    from shapeval.report import save_charts, write_latex, write_report, write_run_outputs
    from shapeval.results import load_run

    runs = [load_run(path) for path in _find_run_directories(args.runs)]
    for run in runs:
        if args.pictures or os.access(run.path, os.W_OK):  # Read-only runs can still be compared.
            write_run_outputs(run, args.pictures, figure_limit=None, include_report=False)
        if args.latex:
            print(f"LaTeX:   {write_latex(run)}")
        if args.charts or args.latex:
            print(f"Charts:  {save_charts(run, args.charts or 'pdf')}")
    default_path = args.runs[0] if len(args.runs) == 1 else DEFAULT_COMPARISON_PATH
    report_path = write_report(runs, args.out or default_path)
    if len(runs) == 1:
        print_run(runs[0], report_path)
    else:
        print(f"Compared {len(runs)} runs in {report_path}")
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shapeval report",
        description="Rebuild the tables and the report of a finished or unfinished run, or compare several runs.",
    )
    parser.add_argument("runs", nargs="+", type=Path, help="run directories, or directories that contain runs")
    parser.add_argument(
        "--out",
        type=Path,
        help=f"the HTML file to write (default: report.html in a single directory, else {DEFAULT_COMPARISON_PATH})",
    )
    parser.add_argument(
        "--pictures", choices=["png", "svg", "pdf"], help="also save a figure per sample in this format"
    )
    parser.add_argument("--latex", action="store_true", help="also write summary.tex, and the charts as PDF")
    parser.add_argument("--charts", choices=["png", "svg", "pdf"], help="also save every chart in this format")
    return parser


def _find_run_directories(paths: list[Path]) -> list[Path]:
    """Replace each directory that contains evaluations by those, and remove duplicates."""
    from shapeval.storage import RunDirectory
    from shapeval.storage.file_names import MANIFEST_FILE

    run_paths = []
    for path in paths:
        child_runs = sorted(manifest_path.parent for manifest_path in path.glob(f"*/{MANIFEST_FILE}"))
        child_runs = [child for child in child_runs if not RunDirectory(child).read_manifest().is_search]
        if child_runs and not (path / MANIFEST_FILE).exists():
            run_paths.extend(child_runs)
        else:
            run_paths.append(path)
    return list({path.resolve(): path for path in run_paths}.values())
