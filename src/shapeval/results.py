"""A stored run with its analysis, as the Python API returns it."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

import pandas as pd

from shapeval.analysis import AnalysedRun, build_summary_table
from shapeval.report.latex import format_latex_table
from shapeval.report.page import render_notebook_summary
from shapeval.report.verdict import describe_recommendation
from shapeval.storage import BackendEntry, RunDirectory


class EvaluationRun(AnalysedRun):
    """A run with its recommendation and rankings. A notebook displays them, and ``print`` gives the recommendation.

    It has all attributes and methods of :class:`shapeval.storage.Run`.

    Example:
        .. code-block:: python

            run = shapeval.load_run("runs/photos")
            print(run.recommendation.best, run.summary, run.to_latex())
    """

    @property
    def summary(self) -> pd.DataFrame:
        """The table of ``summary.csv``: a row per score and method, with its mean, interval and tests."""
        return build_summary_table(self.rankings)

    def to_latex(self) -> str:
        """Format the primary scores for a paper.

        Returns:
            One ``table`` environment, and a second if the run scores perturbations. They need the package booktabs.

        Example:
            ``Path("table.tex").write_text(run.to_latex())``
        """
        return format_latex_table(self.rankings, self.recommendation)

    def __str__(self) -> str:
        verdict = describe_recommendation(self)
        return repr(self) if verdict is None else "\n".join([verdict.headline, *verdict.details])

    def _repr_html_(self) -> str:
        return render_notebook_summary(self)


def load_run(path: str | PathLike[str]) -> EvaluationRun:
    """Open a finished or unfinished run. Only JSON, PNG and safetensors files are read, so no stored code executes.

    Args:
        path: The run directory, as given to ``--out``.

    Returns:
        The run's recommendation and tables, with access to its images and maps.

    Raises:
        ShapevalError: If ``path`` is not a run directory, or has a newer format.

    Example:
        .. code-block:: python

            run = shapeval.load_run("runs/photos")
            sample = run.samples.index[0]
            maps = run.maps(sample, run.methods[0])
    """
    return EvaluationRun(Path(path))


def finish_run(run_directory: RunDirectory, backends: Iterable[BackendEntry], names: Iterable[str]) -> EvaluationRun:
    """Mark a run as finished, record its ``backends`` and, if the job listed no samples, their ``names``. Load it."""
    manifest = run_directory.read_manifest()
    manifest.requested.samples = manifest.requested.samples or sorted(names)
    new_backends = [entry for entry in backends if entry not in manifest.backends]
    run_directory.update_manifest(
        finished=True, requested=manifest.requested, backends=manifest.backends + new_backends
    )
    return load_run(run_directory.path)
