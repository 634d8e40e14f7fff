"""The exception for invalid input, and helpers that format error messages."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from typing import Any

MAX_LISTED_NAMES = 50


class ShapevalError(ValueError):
    """Invalid input. The message names the cause, and the commands print it without a traceback."""


class NonFiniteMapError(ShapevalError):
    """A method returned NaN or infinity. In reduced precision, the cause can be an overflow."""


def summarize_error(error: BaseException) -> str:
    """Shorten an exception to its first line, prefixed with its type unless it is a ShapevalError."""
    line = next(iter(str(error).strip().splitlines()), "")
    return line if isinstance(error, ShapevalError) else f"{type(error).__name__}: {line}"


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> ShapevalError:
    """Build the error for a mistyped ``name``. It suggests the closest ``valid_names``, or lists them all."""
    valid_names = list(valid_names)
    message = f"Unknown {kind} '{name}'."
    close_matches = difflib.get_close_matches(name, valid_names)
    if close_matches:
        message += f" Did you mean {' or '.join(close_matches)}?"
    elif len(valid_names) < MAX_LISTED_NAMES:
        message += f" Choose from: {', '.join(valid_names)}."
    return ShapevalError(message)


def import_extra(module_name: str, extra: str) -> Any:
    """Import an optional dependency, or raise a ShapevalError that names the ``extra`` which installs it."""
    try:
        return import_module(module_name)
    except ImportError as error:
        raise ShapevalError(f"This needs the package {module_name}: pip install 'shapeval[{extra}]'.") from error
