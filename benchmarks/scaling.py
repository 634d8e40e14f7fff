"""Time and peak memory of whole evaluations of a small model, with their summary and report."""

import argparse
import tempfile
from pathlib import Path

from harness import print_header, print_row
from processes import measure_process

COMMAND = [
    *("-m", "shapeval", "evaluate", "--config", "tasks", "--model.name", "generator"),
    *("--methods", "[{name: shap-mean, max_evals: 24}, random]"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[1000, 3000, 10_000])
    sample_counts = parser.parse_args().sizes
    print_header("Samples", "Seconds", "Peak MB", "Report, MB")
    for sample_count in sample_counts:
        with tempfile.TemporaryDirectory() as output_directory:
            # A fifth of the dataset is the test split.
            options = [
                "--data.samples",
                5 * max(sample_counts),
                "--data.limit",
                sample_count,
                "--out",
                output_directory,
            ]
            seconds, peak_megabytes = measure_process([*COMMAND, *options])
            report_megabytes = Path(output_directory, "report.html").stat().st_size / 1e6
        print_row(f"{sample_count:,}", f"{seconds:.0f}", f"{peak_megabytes:,.0f}", f"{report_megabytes:.1f}")


if __name__ == "__main__":
    main()
