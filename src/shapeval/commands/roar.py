"""The last stage of ``shapeval train --roar``: run the experiment on all ranks, and write and print its tables."""

from functools import partial

import pandas as pd
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from shapeval.analysis.tables import write_csv
from shapeval.distributed import ProcessGroup
from shapeval.jobs.roar import RoarExperiment
from shapeval.jobs.roar_summary import compare_with_metrics, compute_gains, read_oriented_scores, summarize_gains
from shapeval.results import load_run
from shapeval.storage import RunDirectory, file_names
from shapeval.text import escape_control_characters


def run_roar(
    experiment: RoarExperiment, run_directory: RunDirectory, process_group: ProcessGroup, world_size: int
) -> None:
    """Run this rank's part of ``experiment``. Rank 0 then writes and prints the results."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), disable=not process_group.is_global_zero) as progress:
        update_progress = partial(progress.update, progress.add_task("Retraining on perturbed datasets", total=None))
        experiment.run(
            run_directory,
            process_group.rank,
            world_size,
            lambda count, total: update_progress(completed=count, total=total),
        )
    process_group.wait_at_barrier(process_group.check_peers_alive)
    if not process_group.is_global_zero:
        return
    accuracies = experiment.read_accuracies(run_directory)
    gains = compute_gains(accuracies)
    summary = summarize_gains(gains)
    correlations = compare_with_metrics(gains, read_oriented_scores(load_run(run_directory.path)))
    directory = run_directory.path / file_names.ROAR_DIRECTORY
    write_csv(accuracies, directory / file_names.ROAR_ACCURACIES_FILE)
    write_csv(summary, directory / file_names.ROAR_GAINS_FILE)
    write_csv(correlations, directory / file_names.ROAR_CORRELATIONS_FILE)
    console = Console(markup=False, highlight=False, emoji=False)
    console.print("\nAccuracy gain over random removal (higher is better)", _build_table(summary, "method", "gain"))
    if len(correlations):
        console.print("\nRank correlation with retraining", _build_table(correlations, "metric", "correlation"))
    console.print(escape_control_characters(f"ROAR tables: {directory}"), soft_wrap=True)


def _build_table(results: pd.DataFrame, row_name: str, value_name: str) -> Table:
    """Show each value with its 95% interval, in one column per mode and fill."""
    cells = results.assign(
        column=results["mode"].str.upper() + ", " + results["fill"],
        text=results.apply(lambda row: f"{row[value_name]:+.2f}\n[{row['low']:+.2f}, {row['high']:+.2f}]", axis=1),
    ).pivot_table("text", row_name, "column", aggfunc="first", sort=False)
    table = Table(row_name, *cells.columns, box=None)
    for label, row in cells.iterrows():
        table.add_row(Text(escape_control_characters(str(label))), *map(Text, row))
    return table
