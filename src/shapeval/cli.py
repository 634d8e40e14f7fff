"""The ``shapeval`` command. It imports torch only after the arguments have passed the preflight check."""

import argparse
import logging
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

from shapeval.commands.import_path import allow_local_imports
from shapeval.commands.preflight import run_preflight
from shapeval.errors import ShapevalError, summarize_error
from shapeval.text import escape_control_characters

DEBUG_FLAG = "--debug"
COMMAND_SUMMARIES = {
    "train": "train a classifier, then explain it and score the attribution maps",
    "evaluate": "explain a model on a dataset, score the attribution maps and rank the methods",
    "explain": "compute and plot attribution maps for a few images",
    "inspect": "search a model for shortcuts, such as tags and watermarks",
    "report": "rebuild a run's tables and report, or compare several runs",
}


def main(arguments: list[str] | None = None) -> None:
    """Run a subcommand, and exit with its exit code.

    Args:
        arguments: The subcommand's name and its arguments. Defaults to ``sys.argv[1:]``.

    Raises:
        SystemExit: Always. The exit code is 0 on success, 1 or 2 for invalid input, 3 if the job finished but some
            samples failed, and 128 plus the signal number after an interrupt.
    """
    if arguments is None:
        arguments = sys.argv[1:]
    is_debug = DEBUG_FLAG in arguments
    arguments = [argument for argument in arguments if argument != DEBUG_FLAG]
    parser = argparse.ArgumentParser(
        prog="shapeval",
        description="Explain image classifiers, and find out which explanation to trust.",
        epilog=f"Each command lists its options with --help, and prints the traceback of each error with {DEBUG_FLAG}.",
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMAND_SUMMARIES.items():
        subparsers.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    try:
        with ExitStack() as stack:
            if is_debug:
                stack.enter_context(_enable_debug_logging())
            if command != "report":
                stack.enter_context(allow_local_imports(arguments[1:]))
            if command in ("train", "evaluate"):  # The others check their own arguments.
                run_preflight(command, arguments[1:])
            exit_code = import_module(f"shapeval.commands.{command}").run_command(arguments[1:])
    except Exception as error:
        if is_debug:
            traceback.print_exception(error)
        sys.exit(_format_error(error, is_debug))
    except KeyboardInterrupt:
        exit_code = 128 + signal.SIGINT
    sys.exit(exit_code)


@contextmanager
def _enable_debug_logging() -> Iterator[None]:
    """Print the package's debug records, which hold the tracebacks of the errors that a job survives."""
    logger = logging.getLogger("shapeval")
    handler = logging.StreamHandler()
    previous_level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def _format_error(error: Exception, is_debug: bool) -> str:
    message = str(error)
    if not isinstance(error, ShapevalError | OSError):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{summarize_error(error)} ({frame.filename}, line {frame.lineno})."
        message += "" if is_debug else f" Add {DEBUG_FLAG} to print the traceback."
    return "Error: " + "\n".join(map(escape_control_characters, message.split("\n")))
