"""The ``shapeval evaluate`` command."""

from shapeval.commands.job import EvaluationJob
from shapeval.commands.settings import JobCLI, suppress_lightning_messages


def run_command(arguments: list[str]) -> int:
    """Explain a model on a dataset, score the attribution maps and rank the methods.

    Args:
        arguments: The command-line arguments after ``evaluate``.

    Returns:
        The exit code.

    Raises:
        ShapevalError: If the arguments, the model or the data are invalid.
    """
    with suppress_lightning_messages():
        return EvaluationJob(JobCLI("evaluate", arguments)).run()
