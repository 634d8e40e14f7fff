"""Restrictions on what a ``class_path`` may import and call. A config file can come from someone else."""

import inspect
import sys
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_type_hints

from torch import nn

from shapeval.errors import ShapevalError
from shapeval.options import import_object

PACKAGE_DIRECTORY_NAMES = ("site-packages", "dist-packages")


def check_import_path(class_path: str) -> str:
    """Reject a path whose import alone can run a program: the standard library, or a package's ``__main__``.

    Args:
        class_path: A dotted import path.

    Returns:
        ``class_path``.

    Raises:
        ShapevalError: If ``class_path`` must not be imported.
    """
    package, *attributes = class_path.replace(":", ".").split(".")
    if attributes and (package in sys.stdlib_module_names or "__main__" in attributes):
        raise ShapevalError(
            f"class_path '{class_path}' is in Python's standard library or in a package's __main__, so it is not "
            f"imported. Name your own class. If '{package}' is your own module, rename it."
        )
    return class_path


def import_model_factory(class_path: str) -> Callable[..., Any]:
    """Import something that is known to build a model, without calling it.

    That is an ``nn.Module`` subclass, a function that is annotated to return one, or a function without a return
    annotation in the user's own code. Libraries are excluded from the last case, because theirs delete files and run
    commands.

    Args:
        class_path: A dotted import path.

    Returns:
        The class or function.

    Raises:
        ShapevalError: If the import fails, or yields any other object.
    """
    check_import_path(class_path)
    factory = import_object(class_path)
    if not is_model_factory(factory):
        raise ShapevalError(
            f"class_path '{class_path}' must be an nn.Module subclass, a function annotated with '-> nn.Module', or an "
            "unannotated function in your own code. To call a library's function, wrap it in one of your own."
        )
    return factory


def is_model_factory(factory: Any) -> bool:
    """Return whether :func:`import_model_factory` accepts ``factory``."""
    if isinstance(factory, partial):
        return is_model_factory(factory.func)
    if isinstance(factory, type):
        return issubclass(factory, nn.Module)
    function = inspect.unwrap(factory.__func__ if inspect.ismethod(factory) else factory)
    if not inspect.isfunction(function):
        return False
    return_type = get_return_type(function)
    if isinstance(return_type, type) and return_type is not Any:
        return issubclass(return_type, nn.Module)
    return _is_user_function(function)


def get_return_type(function: Callable[..., Any]) -> Any:
    """Return the return annotation of ``function``, or None if it has none that can be resolved."""
    try:
        return get_type_hints(function).get("return")
    except (NameError, AttributeError, TypeError):  # An annotation names a type that only type checkers import.
        return None


def _is_user_function(function: Any) -> bool:
    path = Path(function.__code__.co_filename)
    package = str(function.__module__).partition(".")[0]
    return not (
        package in (*sys.stdlib_module_names, "shapeval")
        or path.is_relative_to(sysconfig.get_path("stdlib"))
        or any(name in path.parts for name in PACKAGE_DIRECTORY_NAMES)
    )
