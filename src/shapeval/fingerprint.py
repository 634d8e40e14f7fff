"""Hash a user's object together with the code and the values that it can reach.

The hash covers live objects and bytecode, not source files, so it also applies to classes from a notebook. Installed
packages are represented by their version.
"""

import copyreg
import dis
import hashlib
import io
import logging
import os
import sys
import sysconfig
import threading
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from pydantic import BaseModel
from torch import Tensor

from shapeval.hashing import hash_file, hash_json, hash_tensors

DATA_FILE_SUFFIXES = (
    *(".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".onnx", ".npy", ".npz", ".pkl", ".joblib", ".h5", ".mat"),
    *(".json", ".yaml", ".yml", ".toml", ".csv", ".png", ".jpg", ".jpeg", ".tif", ".tiff"),
)
"""A string or path that names an existing file of these types is hashed with the file's content."""
STATELESS_TYPES = (logging.Logger, io.TextIOWrapper, type(threading.Lock()), type(threading.RLock()))
NAMESPACE_FUNCTIONS = {"globals", "eval", "exec"}
DYNAMIC_IMPORT_FUNCTIONS = {"import_module", "__import__", "exec_module", "run_path"}
logger = logging.getLogger(__name__)


def compute_fingerprint(value: object) -> str:
    """Return a hash that is equal between processes only if ``value`` has the same code and state in both.

    If some reachable object cannot be inspected, the result is random, so that no stored result matches it.
    """
    try:
        return _ObjectHasher().hash_value(value)
    except Exception:  # An object's __reduce_ex__ can raise any exception.
        logger.debug("Cannot hash a %s, so its results are recomputed.", type(value).__name__, exc_info=True)
        return uuid.uuid4().hex[:16]


def get_package_version(module_name: str | None) -> str | None:
    """Return the name and version of the installed package that contains a module, or None for a user's module."""
    package = (module_name or "").partition(".")[0]
    if package in ("", "__main__"):
        return None
    if package == "shapeval":
        return _find_version(package) or package
    if package in sys.modules:
        location = getattr(sys.modules[package], "__file__", None)
        location = location or next(iter(getattr(sys.modules[package], "__path__", ())), None)
    else:
        spec = find_spec(package)
        location = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    if location and not {"site-packages", "dist-packages"}.isdisjoint(Path(location).parts):
        return _find_version(package)
    is_shadowed = location and Path(location).is_file() and not location.startswith(sysconfig.get_path("stdlib"))
    return package if package in sys.stdlib_module_names and not is_shadowed else None


@cache
def _find_version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return f"{package} {metadata.version(package)}"
    distributions = sorted(_map_packages_to_distributions().get(package, ()))
    return " ".join(f"{name} {metadata.version(name)}" for name in distributions) or None


_map_packages_to_distributions = cache(metadata.packages_distributions)  # It reads the file list of every package.


class _ObjectHasher:
    """Hash an object graph. Each object is visited once."""

    def __init__(self) -> None:
        self._visited: dict[int, tuple[object, str]] = {}  # The reference keeps a temporary object's id unique.

    def hash_value(self, value: Any) -> str:
        if value is None or value is Ellipsis or type(value) in (bool, int, float, complex):
            return repr(value)
        if type(value) is bytes:
            return hashlib.sha256(value).hexdigest()
        if type(value) is str or isinstance(value, PurePath):
            path = os.path.expanduser(value)  # noqa: PTH111  Unlike pathlib, os.path accepts any string.
            is_data_file = path.lower().endswith(DATA_FILE_SUFFIXES) and os.path.isfile(path)  # noqa: PTH113
            return repr(value) + (hash_file(Path(path)) if is_data_file else "")
        if id(value) not in self._visited:
            self._visited[id(value)] = value, f"cycle {len(self._visited)}"
            hashes = [self.hash_value(part) for part in self._list_parts(value)]
            self._visited[id(value)] = value, hash_json(type(value).__name__, hashes)
        return self._visited[id(value)][1]

    def _list_parts(self, value: Any) -> list[Any]:
        """Return the objects that determine the behaviour of ``value``."""
        if type(value) in (list, tuple):
            return list(value)
        if type(value) in (dict, MappingProxyType):
            return list(value.items())
        if type(value) in (set, frozenset):
            return sorted(map(self.hash_value, value))
        if isinstance(value, Tensor):
            return [hash_tensors(value)]
        if isinstance(value, BaseModel):
            return [type(value), vars(value), value.__pydantic_private__, value.__pydantic_extra__]
        if isinstance(value, STATELESS_TYPES):
            return []
        if isinstance(value, type | ModuleType | FunctionType | CodeType):
            return _list_definition_parts(value)
        return _list_wrapper_parts(value) or _list_pickled_parts(value)


def _list_definition_parts(value: type | ModuleType | FunctionType | CodeType) -> list[Any]:
    if isinstance(value, CodeType):  # Without the file name and the line numbers.
        signature = value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_varnames, value.co_freevars
        return [
            sys.version_info[:2],
            value.co_code,
            value.co_exceptiontable,
            value.co_consts,
            value.co_names,
            signature,
        ]
    if isinstance(value, FunctionType):
        version = get_package_version(value.__globals__.get("__name__"))
        if version:  # The closure of a library's decorator holds the user's function.
            return [version, value.__module__, value.__qualname__, value.__closure__]
        defaults = value.__defaults__, value.__kwdefaults__
        return [value.__code__, defaults, value.__closure__, vars(value), *_list_references(value)]
    version = get_package_version(value.__module__ if isinstance(value, type) else value.__name__)
    if isinstance(value, ModuleType):
        if version:
            return [version, value.__name__]
        path = Path(getattr(value, "__file__", None) or "")
        return [_filter_namespace(vars(value)), hash_file(path) if path.suffix in (".so", ".pyd") else None]
    # A class that a library creates for the user, as make_dataclass does, is not an attribute of that library.
    if version and (value.__module__ not in ("abc", "types") or hasattr(sys.modules[value.__module__], value.__name__)):
        return [version, value.__module__, value.__qualname__, getattr(value, "cache_version", None)]
    return [value.__name__, value.__bases__, _filter_namespace(vars(value))]


def _filter_namespace(namespace: Any) -> dict[str, Any]:
    """Omit the bookkeeping attributes that Python and pydantic add to a class or module."""
    return {
        name: value
        for name, value in sorted(namespace.items())
        if name != "_abc_impl" and (not name.startswith("__") or isinstance(value, FunctionType | staticmethod))
    }


def _list_wrapper_parts(value: Any) -> list[Any]:
    """Return the contents of the wrappers that cannot be pickled, or an empty list for another type."""
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, MemberDescriptorType):  # An entry of __slots__.
        return [value.__name__]
    if isinstance(value, CellType):
        with suppress(ValueError):  # The variable is unassigned.
            return [value.cell_contents]
        return [None]
    return []


def _list_pickled_parts(value: Any) -> list[Any]:
    reducer = copyreg.dispatch_table.get(type(value))
    reduction = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduction, str):  # The name of a global, such as a C function or a function under functools.cache.
        version = get_package_version(getattr(value, "__module__", None))
        return [reduction, version, type(value), getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduction]


def _list_references(function: FunctionType) -> Iterator[Any]:
    """Yield the globals, the imported modules and the environment variables that the function's code names."""
    namespace = function.__globals__
    for code in _walk_code(function.__code__):
        if not DYNAMIC_IMPORT_FUNCTIONS.isdisjoint(code.co_names):
            raise TypeError(f"{code.co_qualname} imports a module that is not known before it runs.")
        if not {"environ", "getenv"}.isdisjoint(code.co_names):
            yield [os.environ.get(name) for name in code.co_consts if isinstance(name, str) and name.isidentifier()]
        instructions = [
            instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"
        ]
        for index, instruction in enumerate(instructions):
            name = instruction.argval
            if instruction.opname == "IMPORT_NAME":
                level, imported_names = (operand.argval for operand in instructions[index - 2 : index])
                yield _resolve_import(name, namespace, imported_names, level)
            elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                if name in namespace:
                    yield name, namespace[name]
                elif name in NAMESPACE_FUNCTIONS:
                    yield _filter_namespace(namespace)


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _resolve_import(name: str, namespace: dict[str, Any], imported_names: Any, level: int) -> object:
    """Return the version of an installed package without importing it, or else the imported module."""
    version = None if level else get_package_version(name)
    try:
        return version or __import__(name, namespace, None, imported_names or (), level)
    except ImportError:  # An optional dependency.
        return None
